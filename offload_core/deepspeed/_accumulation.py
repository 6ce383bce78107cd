"""Keeps gradients between micro-steps as DeepSpeed does, whatever the loop calls in between."""

import contextlib
import functools
import weakref
from collections.abc import Iterable, Iterator
from typing import ClassVar

import torch

from offload_core._errors import OffloadError


class Accumulation:
    # Of all engines, because one engine's loss may have come through another's model.
    _managed_passes: ClassVar[int] = 0

    def __init__(self, weights: Iterable[torch.Tensor], steps: int, *, needs_loss_scale: bool) -> None:
        self.steps = steps
        self.has_run_forward = False
        self.has_scaled_loss = False
        self._needs_loss_scale = needs_loss_scale
        self._weights = list(weights)
        self._set_aside: dict[torch.Tensor, torch.Tensor] = {}
        hook = functools.partial(_on_gradient, weakref.ref(self))
        self._hooks = [weight.register_hook(hook) for weight in self._weights if weight.requires_grad]

    @contextlib.contextmanager
    def managed_backward(self) -> Iterator[None]:
        """For a pass whose loss has been divided and scaled already."""
        self.put_back()
        Accumulation._managed_passes += 1
        try:
            yield
        finally:
            Accumulation._managed_passes -= 1

    def set_aside(self) -> None:
        """From stage 2 on, DeepSpeed's sums are out of reach of `zero_grad`, and scripts rely on that."""
        for weight in self._weights:
            if weight.grad is not None:
                self._set_aside[weight], weight.grad = weight.grad, None

    def put_back(self) -> None:
        while self._set_aside:
            weight, gradient = self._set_aside.popitem()
            weight.grad = gradient if weight.grad is None else gradient.add_(weight.grad)

    def clear(self) -> None:
        self._set_aside.clear()
        for weight in self._weights:
            weight.grad = None

    def close(self) -> None:
        self.clear()
        for hook in self._hooks:
            hook.remove()

    def _adjusted(self, gradient: torch.Tensor) -> torch.Tensor | None:
        """A script may call `loss.backward()` itself, and DeepSpeed still divides by the steps."""
        self.put_back()
        if self._managed_passes or not self.has_run_forward:
            return None
        if self._needs_loss_scale and not self.has_scaled_loss:
            raise OffloadError(
                "fp16 needs a scaled loss. Call engine.backward(loss), or engine.scale(loss).backward()."
            )
        return gradient / self.steps if self.steps > 1 else None


def _on_gradient(owner: "weakref.ref[Accumulation]", gradient: torch.Tensor | None) -> torch.Tensor | None:
    accumulation = owner()
    return None if accumulation is None or gradient is None else accumulation._adjusted(gradient)
