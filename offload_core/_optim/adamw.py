"""AdamW that streams each weight, its gradient and its state through the cache once, tile by tile."""

import functools
import weakref
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch.optim.optimizer import ParamsT, StateDict

from aio_kernels import ALIGNMENT
from offload_core._errors import ConfigError, UnsupportedError
from offload_core._optim.in_backward import EarlyUpdates
from offload_core._optim.kernel import Hyperparameters
from offload_core._optim.update import (
    STATE_NAMES,
    Update,
    new_state,
    own_handle,
    state_dtype,
    state_names,
    take_step,
)
from offload_core._paging.block import Block
from offload_core._paging.pager import Pager
from offload_core._sizes import round_up
from offload_core._tensor.paged import PagedTensor, pager_of
from offload_core._tensor.passes import untraced
from offload_core._tensor.sharing import split_of


class AdamW(torch.optim.Optimizer):
    """`torch.optim.AdamW`, with its arguments and defaults, for any mix of paged and plain parameters.

    bf16 and fp16 weights get fp32 moments and an fp32 master copy. The arithmetic is that of torch's
    `fused=True`; with `fused=False` it is that of torch's for-loop, which is slower.

    With `step_in_backward`, each paged weight is updated as soon as its gradient is complete, so gradients
    never reach the disk. The loop stays the same, and whatever would then give other numbers raises:
    clipping, accumulation, a second backward pass, a skipped step.
    """

    # Not pickled, like the hooks that it goes with.
    _early: EarlyUpdates | None = None
    _is_built = True
    # For a caller that unscales or clips: `step()` takes every gradient as multiplied by this.
    _gradient_factor = 1.0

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
        step_in_backward: bool = False,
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
        self._early = EarlyUpdates() if step_in_backward else None
        self._is_built = False
        super().__init__(params, defaults)
        self._is_built = True
        self._reserve_swap_space()  # once for all the groups, of which there may be thousands

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        try:
            if self._is_built:
                self._reserve_swap_space()
        except BaseException:
            self.param_groups.pop()
            raise
        if self._early is None:
            for weight in self.param_groups[-1]["params"]:
                vars(weight).pop(
                    "_take_gradient", None
                )  # an earlier optimizer may not have been collected yet
        else:
            # By index, because loading a state dict replaces the groups.
            take = functools.partial(_take_gradient, weakref.ref(self), len(self.param_groups) - 1)
            for weight in self.param_groups[-1]["params"]:
                if isinstance(weight, PagedTensor):
                    weight._take_gradient = take

    @untraced
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        with torch.no_grad():
            take_step(self, self._prepare_updates())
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
        if self._early is not None:
            self._early.give_up()

    def _prepare_updates(self) -> list[Update]:
        updates = []
        for group in self.param_groups:
            settings = Hyperparameters.of(group, self._gradient_factor)
            for weight in group["params"]:
                if weight.grad is None or (self._early is not None and weight in self._early):
                    continue
                if weight.grad.layout is not torch.strided:
                    raise UnsupportedError(
                        "AdamW does not support sparse gradients. Use torch.optim.SparseAdam."
                    )
                updates.append(Update(weight, self.state[weight], settings))
        if self._early is not None:
            self._early.finish(self.param_groups)
        return updates

    def _reserve_swap_space(self) -> None:
        """So that a disk that is too small stops the run here, not in the middle of its first step."""
        blocks: dict[Pager, set[Block]] = defaultdict(set)
        coming: dict[Pager, list[int]] = defaultdict(list)
        for group in self.param_groups:
            for weight in group["params"]:
                if isinstance(weight, PagedTensor) and weight.requires_grad:
                    missing = [
                        name
                        for name in state_names(weight, group["amsgrad"])
                        if name not in self.state.get(weight, ())
                    ]
                    numel = weight.numel() if (split := split_of(weight)) is None else split.own_numel
                    state_bytes = round_up(numel * state_dtype(weight).itemsize, ALIGNMENT)
                    gradient_bytes = (
                        round_up(numel * weight.itemsize, ALIGNMENT)
                        if weight.grad is None and self._early is None
                        else 0
                    )
                    blocks[pager_of(weight)].add(own_handle(weight, weight).block)
                    coming[pager_of(weight)] += [gradient_bytes, *[state_bytes] * len(missing)]
        for pager, sizes in coming.items():
            pager.reserve(blocks[pager], sizes)


def _take_gradient(reference: "weakref.ref[AdamW]", group_index: int, weight: PagedTensor) -> bool:
    optimizer = reference()
    if optimizer is None or optimizer._early is None:
        return False
    return optimizer._early.update(weight, optimizer.state[weight], optimizer.param_groups[group_index])


@torch.no_grad()
def _copy_state(saved: dict[str, Any], weight: torch.Tensor, index: int) -> dict[str, Any]:
    state = dict(saved)
    for name, value in saved.items():
        if name == "step":
            state[name] = torch.tensor(float(value), dtype=torch.float32, device="cpu")
        elif name in STATE_NAMES:
            if value.shape != weight.shape:
                raise ConfigError(
                    f"The saved {name} of parameter {index} has shape {tuple(value.shape)}, but the parameter "
                    f"has {tuple(weight.shape)}. Load the state that was saved for this model."
                )
            state[name] = new_state(weight, name).copy_(value)
    return state
