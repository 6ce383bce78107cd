"""AdamW that streams each weight, its gradient and its state through the cache once, tile by tile."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.optim.adamw import adamw
from torch.optim.optimizer import ParamsT, StateDict

from aio_kernels import ALIGNMENT
from offload_core import _torch_private
from offload_core._errors import ConfigError, UnsupportedError
from offload_core._paging.block import Access, Kind
from offload_core._paging.pager import Pager
from offload_core._sizes import round_up
from offload_core._tensor.call import resident
from offload_core._tensor.layout import have_same_layout, is_dense
from offload_core._tensor.paged import PagedTensor, meta_like, new_paged
from offload_core._tensor.passes import untraced
from offload_core._tensor.tiles import cuts

_HALF_DTYPES = (torch.float16, torch.bfloat16)
_MOMENTS = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")
_MASTER = "master"


class AdamW(torch.optim.Optimizer):
    """`torch.optim.AdamW`, with its arguments and defaults, for any mix of paged and plain parameters.

    bf16 and fp16 weights get fp32 moments and an fp32 master copy. The arithmetic is that of torch's
    `fused=True`; with `fused=False` it is that of torch's for-loop, which is slower.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | torch.Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
    ) -> None:
        for name, value in (("lr", lr), ("eps", eps), ("weight_decay", weight_decay)):
            if not value >= 0:
                raise ConfigError(f"{name}={value} must not be negative.")
        if len(betas) != 2 or not all(0 <= beta < 1 for beta in betas):
            raise ConfigError(f"betas={betas} must be two numbers, each at least 0 and below 1.")
        if capturable or differentiable:
            raise ConfigError(
                "offload_core.AdamW waits for the disk and updates in place, so it can be neither "
                "capturable nor differentiable. Leave both False."
            )
        defaults = {
            "lr": lr,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "amsgrad": amsgrad,
            "maximize": maximize,
            "foreach": foreach,
            "capturable": False,
            "differentiable": False,
            "fused": fused,
            "decoupled_weight_decay": True,
        }
        super().__init__(params, defaults)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        try:
            self._reserve_swap_space()
        except BaseException:
            self.param_groups.pop()
            raise

    @untraced
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        with torch.no_grad():
            work = [(group, p) for group in self.param_groups for p in group["params"] if p.grad is not None]
            # Whatever can be refused is refused before any weight has changed.
            for group, weight in work:
                if weight.grad.layout is not torch.strided:
                    raise UnsupportedError(
                        "AdamW does not support sparse gradients. Use torch.optim.SparseAdam."
                    )
                self._complete_state(group, weight)
            for group, weight in work:
                _update(weight, self.state[weight], group)
        return loss

    def load_state_dict(self, state_dict: StateDict) -> None:
        """Unlike torch's, this keeps fp32 state in fp32, and pages it."""
        loaded: dict[torch.Tensor, dict[str, Any]] = {}

        def take_state(_: torch.optim.Optimizer, saved: StateDict) -> StateDict:
            if [len(g["params"]) for g in saved["param_groups"]] == [
                len(g["params"]) for g in self.param_groups
            ]:
                for saved_group, group in zip(saved["param_groups"], self.param_groups, strict=True):
                    for index, weight in zip(saved_group["params"], group["params"], strict=True):
                        if index in saved["state"]:
                            loaded[weight] = _copy_state(saved["state"][index], weight, index)
            return {**saved, "state": {}}

        # As the last hook before and the first after, so that the user's hooks see what they would with torch's.
        with (
            self.register_load_state_dict_pre_hook(take_state),
            self.register_load_state_dict_post_hook(lambda _: self.state.update(loaded), prepend=True),
        ):
            super().load_state_dict(state_dict)

    def _complete_state(self, group: dict[str, Any], weight: torch.Tensor) -> None:
        state = self.state[weight]
        state.setdefault("step", torch.zeros((), dtype=torch.float32, device="cpu"))
        for name in _state_names(weight, group):
            if name not in state:
                state[name] = _new_state(weight, name)

    def _reserve_swap_space(self) -> None:
        """So that a disk that is too small stops the run here, not in the middle of its first step."""
        weights: dict[Pager, list[PagedTensor]] = defaultdict(list)
        more_bytes: dict[Pager, int] = defaultdict(int)
        for group in self.param_groups:
            for weight in group["params"]:
                if isinstance(weight, PagedTensor) and weight.requires_grad:
                    missing = [
                        name for name in _state_names(weight, group) if name not in self.state.get(weight, ())
                    ]
                    state_bytes = round_up(weight.numel() * _state_dtype(weight).itemsize, ALIGNMENT)
                    gradient_bytes = round_up(weight.nbytes, ALIGNMENT) if weight.grad is None else 0
                    weights[weight._handle.pager].append(weight)
                    more_bytes[weight._handle.pager] += gradient_bytes + len(missing) * state_bytes
        for pager, paged in weights.items():
            pager.reserve({weight._handle.block for weight in paged}, more_bytes[pager])


def _state_dtype(weight: torch.Tensor) -> torch.dtype:
    return torch.float32 if weight.dtype in _HALF_DTYPES else weight.dtype


def _state_names(weight: torch.Tensor, group: dict[str, Any]) -> list[str]:
    moments = _MOMENTS if group["amsgrad"] else _MOMENTS[:2]
    return [*moments, _MASTER] if weight.dtype in _HALF_DTYPES else list(moments)


def _new_state(weight: torch.Tensor, name: str) -> torch.Tensor:
    """Zeros, which serve for a master too: `_update_tile` takes the weight wherever the two disagree."""
    if not isinstance(weight, PagedTensor):
        return torch.zeros_like(weight, dtype=_state_dtype(weight))
    layout = torch.empty_like(meta_like(weight), dtype=_state_dtype(weight))
    handle = weight._handle
    return new_paged(
        handle.pager, layout, weight.device, kind=Kind.OPTIMIZER, lineage=(name, handle.block.key)
    )


@torch.no_grad()
def _copy_state(saved: dict[str, Any], weight: torch.Tensor, index: int) -> dict[str, Any]:
    state = dict(saved)
    for name, value in saved.items():
        if name == "step":
            state[name] = torch.tensor(float(value), dtype=torch.float32, device="cpu")
        elif name in (*_MOMENTS, _MASTER):
            if value.shape != weight.shape:
                raise ConfigError(
                    f"The saved {name} of parameter {index} has shape {tuple(value.shape)}, but the parameter "
                    f"has {tuple(weight.shape)}. Load the state that was saved for this model."
                )
            state[name] = _new_state(weight, name).copy_(value)
    return state


def _update(weight: torch.Tensor, state: dict[str, Any], group: dict[str, Any]) -> None:
    gradient = weight.grad
    assert gradient is not None
    if not have_same_layout(gradient, state["exp_avg"]):
        gradient = torch.empty_like(state["exp_avg"], dtype=gradient.dtype).copy_(gradient)
    operands = [weight, gradient, *(state[name] for name in _state_names(weight, group))]
    accesses = [Access.READ if operand is gradient else Access.UPDATE for operand in operands]
    step = state["step"] + 1
    if isinstance(weight, PagedTensor):
        for cut in cuts(weight, operands, on_host=True):
            with resident("adamw", [cut(operand) for operand in operands], accesses, on_host=True) as tiles:
                _update_tile(tiles, step, group)
    else:
        with resident("adamw", operands, accesses) as tiles:
            _update_tile(tiles, step.to(weight.device), group)
    state["step"].copy_(step)
    torch.autograd.graph.increment_version(weight)


def _update_tile(tiles: Sequence[torch.Tensor], step: torch.Tensor, group: dict[str, Any]) -> None:
    weight, gradient, *moments = tiles
    if weight.dtype not in _HALF_DTYPES:
        _apply(weight, gradient.to(weight.dtype), moments, step, group)
        return
    master = moments.pop()
    # A weight that is not its master's rounding was edited or loaded since the last step, and wins.
    rounded = master.to(weight.dtype)
    if not torch.equal(rounded, weight):
        torch.where(rounded == weight, master, weight, out=master)
    _apply(master, gradient.float(), moments, step, group)
    weight.copy_(master)


def _apply(
    weight: torch.Tensor,
    gradient: torch.Tensor,
    moments: Sequence[torch.Tensor],
    step: torch.Tensor,
    group: dict[str, Any],
) -> None:
    settings: dict[str, Any] = {name: float(group[name]) for name in ("lr", "weight_decay", "eps")}
    settings.update(
        beta1=float(group["betas"][0]), beta2=float(group["betas"][1]), maximize=group["maximize"]
    )
    # The fused kernel walks memory in order, whatever the strides say.
    is_flat = is_dense(weight) and all(have_same_layout(tensor, weight) for tensor in (gradient, *moments))
    if group["fused"] is not False and is_flat and not weight.is_complex():
        _torch_private.fused_adamw(weight, gradient, moments, step, **settings)
        return
    average, square, *peak = moments
    adamw(
        *([weight], [gradient], [average], [square], peak, [step.cpu() - 1]),
        foreach=False,
        amsgrad=bool(peak),
        **settings,
    )
