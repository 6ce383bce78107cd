"""One update by any optimizer, in fp32 whatever the weights' dtype."""

from collections.abc import Iterator

import torch
from torch.optim import Optimizer

from offload_core._errors import OffloadError
from offload_core._interrupts import interrupts_held
from offload_core._optim.adamw import AdamW

MASTER = "master"
HALF_DTYPES = (torch.float16, torch.bfloat16)


def weights_of(optimizer: Optimizer) -> Iterator[torch.Tensor]:
    for group in optimizer.param_groups:
        yield from group["params"]


def gradient_norm(optimizer: Optimizer) -> torch.Tensor:
    norms = []
    for weight in weights_of(optimizer):
        if (gradient := weight.grad) is not None:
            gradient = gradient.coalesce().values() if gradient.is_sparse else gradient
            # The norm of a scaled fp16 gradient may not fit in fp16.
            dtype = torch.float32 if gradient.dtype in HALF_DTYPES else None
            norms.append(torch.linalg.vector_norm(gradient.detach(), dtype=dtype))
    if not norms:
        return torch.zeros((), dtype=torch.float64)
    # The step's one wait for the device: whether it is skipped is the host's decision.
    on_host = torch.stack([norm.to(norms[0].device) for norm in norms]).cpu()
    total: torch.Tensor = torch.linalg.vector_norm(on_host.double())
    return total


def refuse_lossy_step(dtype: torch.dtype, optimizer: Optimizer, *_: object) -> None:
    """A hook for the steps that the Trainer takes itself, on weights that a config has cast to `dtype`."""
    if isinstance(optimizer, AdamW) and (dtype is torch.bfloat16 or "_gradient_factor" in vars(optimizer)):
        return  # it keeps masters itself, and only `update` sets that factor
    if any(weight.dtype is dtype and weight.grad is not None for weight in weights_of(optimizer)):
        lack = (
            "the loss scale that fp16 needs. Use bf16 or fp32"
            if dtype is torch.float16
            else "the fp32 masters that bf16 needs. Use the config's Adam or AdamW, one from ops.adam, or fp32"
        )
        raise OffloadError(
            f"A step that does not come from engine.step(), such as the Trainer's, lacks {lack}."
        )


def update(optimizer: Optimizer, factor: float) -> None:
    """Step as if each gradient had been multiplied by `factor` in fp32."""
    if isinstance(optimizer, AdamW):
        optimizer._gradient_factor = factor
        try:
            optimizer.step()
        finally:
            del optimizer._gradient_factor
        return
    halves: dict[torch.Tensor, torch.Tensor] = {}
    try:
        for weight in weights_of(optimizer):
            if weight.grad is not None and weight.dtype in HALF_DTYPES:
                _widen(weight, optimizer, halves)
            if weight.grad is not None and factor != 1:
                weight.grad.mul_(factor)
        optimizer.step()
    finally:
        with interrupts_held:
            masters = {weight: weight.data for weight in halves}
            for weight, half in halves.items():
                weight.grad, weight.data = None, half
                optimizer.state[weight][MASTER] = masters[weight]
            for weight, half in halves.items():
                half.copy_(masters[weight])


def widened(tensor: torch.Tensor) -> torch.Tensor:
    """An fp32 copy that is paged and partitioned if the tensor is."""
    if tensor.is_sparse:
        return tensor.float()
    return torch.zeros_like(tensor, dtype=torch.float32).copy_(tensor.detach())


def current_master(weight: torch.Tensor, master: torch.Tensor) -> torch.Tensor:
    """Where a weight is not its master's rounding, it was edited since the last step, and wins."""
    return torch.where(master.to(weight.dtype) == weight, master, weight)


def _widen(weight: torch.Tensor, optimizer: Optimizer, halves: dict[torch.Tensor, torch.Tensor]) -> None:
    """Show the optimizer the master in place of the weight, so that its groups and state keep their keys."""
    assert weight.grad is not None
    state, half, gradient = optimizer.state[weight], weight.data, widened(weight.grad)
    for name, value in state.items():
        if isinstance(value, torch.Tensor) and value.dtype in HALF_DTYPES:
            state[name] = widened(value)
    master = state[MASTER].copy_(current_master(half, state[MASTER])) if MASTER in state else widened(half)
    with interrupts_held:
        state.pop(MASTER, None)  # optimizers take an empty state as their cue to fill it
        halves[weight] = half
        weight.grad, weight.data = None, master
        weight.grad = gradient
