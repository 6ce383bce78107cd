"""AdamW's arithmetic on plain tensors, by torch's own kernels. It never makes the host wait for a device."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.optim.adam import adam

from offload_core import _torch_private
from offload_core._tensor.layout import have_same_layout, is_dense

HALF_DTYPES = (torch.float16, torch.bfloat16)
_LOOP_TEMPORARIES = 4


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
    fused: bool | None
    decoupled_weight_decay: bool
    gradient_factor: float  # applied in the state's dtype, where a half-precision gradient cannot underflow
    foreach: bool | None = False
    has_masters: bool = True  # for half-precision weights, whose state is then in fp32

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


def adamw_kernel(
    settings: Hyperparameters,
    step: float,
    factors: Sequence[torch.Tensor | float | None],
    trusts_masters: bool,
    operands: Sequence[torch.Tensor],
) -> Callable[[], None]:
    """Does all that needs memory, and returns the rest of the update.

    For each clipping factor, the operands have a weight, its gradient, its moments and maybe its master.
    """
    width = len(operands) // len(factors)
    weights, gradients, *moments = (list(operands[index::width]) for index in range(width))
    gradients = [g if factor is None else g * factor for g, factor in zip(gradients, factors, strict=True)]
    masters = moments.pop() if settings.has_masters and weights[0].dtype in HALF_DTYPES else weights
    if masters is not weights and not trusts_masters:
        for weight, master in zip(weights, masters, strict=True):
            _take_edits(weight, master)  # doing it again changes nothing
    gradients = [gradient.to(masters[0].dtype) for gradient in gradients]
    if settings.gradient_factor != 1:
        gradients = [gradient * settings.gradient_factor for gradient in gradients]
    # The fused kernel walks memory in order, whatever the strides say.
    is_fused = bool(settings.fused) and all(
        is_dense(master) and not master.is_complex() and all(have_same_layout(t, master) for t in others)
        for master, *others in zip(masters, gradients, *moments, strict=True)
    )
    if is_fused:
        steps = [torch.full((), step, dtype=torch.float32, device=masters[0].device)] * len(masters)
    else:
        steps = [torch.full((), step - 1, dtype=torch.float32, device="cpu") for _ in masters]
        if not masters[0].is_cpu:  # the loop allocates after it has written, so see now that it can
            sizes = [master.numel() for master in masters]
            masters[0].new_empty(_LOOP_TEMPORARIES * (max if settings.foreach is False else sum)(sizes))

    def write() -> None:
        _apply(settings, steps, masters, gradients, moments, is_fused=is_fused)
        if masters is not weights:
            torch.ops.aten._foreach_copy_(weights, masters)

    return write


def _take_edits(weight: torch.Tensor, master: torch.Tensor) -> None:
    """A weight that is not its master's rounding was edited or loaded since the last step, and wins."""
    rounded = master.to(weight.dtype)
    if not (weight.is_cpu and torch.equal(rounded, weight)):
        torch.where(rounded == weight, master, weight, out=master)


def _apply(
    settings: Hyperparameters,
    steps: list[torch.Tensor],
    weights: list[torch.Tensor],
    gradients: list[torch.Tensor],
    moments: Sequence[list[torch.Tensor]],
    *,
    is_fused: bool,
) -> None:
    averages, squares, peaks = (*moments, [])[:3]
    options = dict(vars(settings))
    del options["gradient_factor"], options["fused"], options["foreach"], options["has_masters"]
    if is_fused:
        kernel = (
            _torch_private.fused_adamw if options.pop("decoupled_weight_decay") else _torch_private.fused_adam
        )
        kernel(weights, gradients, averages, squares, peaks, steps, **options)
    else:
        options.update(foreach=settings.foreach, fused=None if settings.fused is None else False)
        adam(weights, gradients, averages, squares, peaks, steps, **options)
