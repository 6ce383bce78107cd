"""A step of torch's own Adam or AdamW, streamed like ours, with torch's numbers and torch's state."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch

from offload_core._optim.kernel import Hyperparameters
from offload_core._optim.update import Update, take_step
from offload_core._tensor.paged import PagedTensor, is_ordinary
from offload_core._tensor.passes import untraced


@untraced
def streamed_step(
    step: Callable[..., Any], optimizer: torch.optim.Adam, closure: Callable[[], Any] | None
) -> Any:
    """Stands in for `step`, which is torch's, and leaves to it what only it can do."""
    groups = optimizer.param_groups
    is_paged = any(isinstance(weight, PagedTensor) for group in groups for weight in group["params"])
    if not is_paged or any(group["differentiable"] for group in groups):
        return step(optimizer, closure)
    with torch.enable_grad():
        loss = None if closure is None else closure()
    # A GradScaler leaves these two for the fused kernel.
    is_scaled = any(getattr(optimizer, name, None) is not None for name in ("grad_scale", "found_inf"))
    if is_scaled or not all(map(_can_stream, groups)):
        _put_steps_on_devices(optimizer)
        step(optimizer)
        return loss
    updates = []
    with torch.no_grad():
        for group in groups:
            settings = dataclasses.replace(
                Hyperparameters.of(group), fused=group["fused"], foreach=group["foreach"], has_masters=False
            )
            for weight in group["params"]:
                if weight.grad is not None:
                    updates.append(Update(weight, state := optimizer.state[weight], settings))
                    state["step"] = state["step"].cpu()  # or the host would wait for it in every step
        take_step(optimizer, updates)
    return loss


def _can_stream(group: dict[str, Any]) -> bool:
    return (
        not group["capturable"]
        and not any(isinstance(value, torch.Tensor) for value in (group["lr"], *group["betas"]))
        and all(
            tensor.is_floating_point() and (isinstance(tensor, PagedTensor) or is_ordinary(tensor))
            for weight in group["params"]
            if weight.grad is not None
            for tensor in (weight, weight.grad)
        )
    )


def _put_steps_on_devices(optimizer: torch.optim.Adam) -> None:
    for group in optimizer.param_groups:
        for weight in group["params"]:
            if group["fused"] and (state := optimizer.state.get(weight)):
                state["step"] = state["step"].to(weight.device)
