"""One AdamW update of one weight: its state, and its arithmetic."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch.optim.adam import adam

from offload_core import _torch_private
from offload_core._paging.block import Access, Kind
from offload_core._paging.handle import Handle
from offload_core._tensor.call import resident
from offload_core._tensor.deferred import Deferred, Scaling
from offload_core._tensor.layout import have_same_layout, is_dense
from offload_core._tensor.paged import PagedTensor, meta_like, new_paged
from offload_core._tensor.sharing import split_of

STATE_NAMES = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq", "master")
_HALF_DTYPES = (torch.float16, torch.bfloat16)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Hyperparameters:
    """A group's settings at one moment. A scheduler may change them before the update has run."""

    lr: float
    beta1: float
    beta2: float
    eps: float
    weight_decay: float
    maximize: bool
    amsgrad: bool
    fused: bool
    decoupled_weight_decay: bool
    gradient_factor: float  # applied in the state's dtype, where a half-precision gradient cannot underflow

    @classmethod
    def of(cls, group: dict[str, Any], gradient_factor: float = 1.0) -> "Hyperparameters":
        return cls(
            lr=float(group["lr"]),
            beta1=float(group["betas"][0]),
            beta2=float(group["betas"][1]),
            eps=float(group["eps"]),
            weight_decay=float(group["weight_decay"]),
            maximize=group["maximize"],
            amsgrad=group["amsgrad"],
            fused=group["fused"] is not False,
            decoupled_weight_decay=group.get("decoupled_weight_decay", True),
            gradient_factor=gradient_factor,
        )


def state_dtype(weight: torch.Tensor) -> torch.dtype:
    return torch.float32 if weight.dtype in _HALF_DTYPES else weight.dtype


def state_names(weight: torch.Tensor, amsgrad: bool) -> list[str]:
    average, square, peak, master = STATE_NAMES
    return [
        average,
        square,
        *([peak] if amsgrad else []),
        *([master] if weight.dtype in _HALF_DTYPES else []),
    ]


def new_state(weight: torch.Tensor, name: str) -> torch.Tensor:
    """Zeros, which serve for a master too: an update takes the weight wherever the two disagree."""
    if not isinstance(weight, PagedTensor):
        return torch.zeros_like(weight, dtype=state_dtype(weight))
    if (split := split_of(weight)) is not None:
        return split.new_state(name, state_dtype(weight))
    layout = torch.empty_like(meta_like(weight), dtype=state_dtype(weight))
    handle = weight._handle
    return new_paged(
        handle.pager, layout, weight.device, kind=Kind.OPTIMIZER, lineage=(name, handle.block.key)
    )


def own_handle(weight: torch.Tensor, tensor: PagedTensor) -> Handle:
    """Of the bytes that this rank updates, of a weight or its state."""
    part = tensor if (split := split_of(weight)) is None else split.own_part(tensor)
    assert isinstance(part, PagedTensor)
    return part._handle


class Update:
    """Preparing one does all that can fail, and changes no value. Committing it does no I/O."""

    def __init__(self, weight: torch.Tensor, state: dict[str, Any], settings: Hyperparameters) -> None:
        gradient = weight.grad
        assert gradient is not None
        names = state_names(weight, settings.amsgrad)
        state.update({name: new_state(weight, name) for name in names if name not in state})
        state.setdefault("step", torch.zeros((), dtype=torch.float32, device="cpu"))
        if (split := split_of(weight)) is not None:
            split.split_state(state)
        if not have_same_layout(gradient, state["exp_avg"]):
            gradient = torch.empty_like(state["exp_avg"], dtype=gradient.dtype).copy_(gradient)
        self._operands = [weight, gradient, *(state[name] for name in names)]
        if split is not None:
            self._operands = [split.own_part(t, changes=t is not gradient) for t in self._operands]
        self._weight, self._state, self._settings = weight, state, settings
        self._catch_up()

    def commit(self) -> Deferred | None:
        """Returns the work that is left, if the weight is paged."""
        weight = self._weight
        factor = self._catch_up()  # again, in case an earlier commit shares a block with this one
        accesses = [Access.READ if index == 1 else Access.UPDATE for index in range(len(self._operands))]
        kernel = functools.partial(_update_tile, self._settings, self._state["step"] + 1, factor)
        self._state["step"] += 1
        torch.autograd.graph.increment_version(weight)
        if isinstance(weight, PagedTensor):
            return Deferred("adamw", self._operands, accesses, kernel)
        with resident("adamw", self._operands, accesses, as_they_are=True) as tensors:
            kernel(tensors)
        return None

    def _catch_up(self) -> torch.Tensor | float | None:
        """Finish earlier work on the operands, except a clipping factor, which is returned."""
        factor = None
        for operand in self._operands:
            while isinstance(operand, PagedTensor) and (pending := operand._handle.pending) is not None:
                if (
                    operand is self._operands[1]
                    and isinstance(pending, Scaling)
                    and pending.is_waiting_on(operand)
                ):
                    factor = pending.factor
                    break
                pending.resolve(operand._handle)
        return factor


def _update_tile(
    settings: Hyperparameters,
    step: torch.Tensor,
    factor: torch.Tensor | float | None,
    tiles: Sequence[torch.Tensor],
) -> None:
    weight, gradient, *moments = tiles
    if factor is not None:
        gradient = gradient * factor
    if weight.dtype not in _HALF_DTYPES:
        _apply(settings, step, weight, gradient.to(weight.dtype), moments)
        return
    master = moments.pop()
    # A weight that is not its master's rounding was edited or loaded since the last step, and wins.
    rounded = master.to(weight.dtype)
    if not torch.equal(rounded, weight):
        torch.where(rounded == weight, master, weight, out=master)
    _apply(settings, step, master, gradient.float(), moments)
    weight.copy_(master)


def _apply(
    settings: Hyperparameters,
    step: torch.Tensor,
    weight: torch.Tensor,
    gradient: torch.Tensor,
    moments: Sequence[torch.Tensor],
) -> None:
    average, square, *peak = moments
    options = dict(vars(settings))
    if (factor := options.pop("gradient_factor")) != 1:
        gradient = gradient * factor
    # The fused kernel walks memory in order, whatever the strides say.
    is_flat = is_dense(weight) and all(have_same_layout(tensor, weight) for tensor in (gradient, *moments))
    if options.pop("fused") and is_flat and not weight.is_complex():
        kernel = (
            _torch_private.fused_adamw if options.pop("decoupled_weight_decay") else _torch_private.fused_adam
        )
        kernel([weight], [gradient], [average], [square], peak, [step.to(weight.device)], **options)
    else:
        adam([weight], [gradient], [average], [square], peak, [step - 1], foreach=False, **options)
