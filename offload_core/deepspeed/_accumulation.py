"""Keeps gradients between micro-steps as DeepSpeed does, whatever the loop calls in between."""

import contextlib
import functools
import weakref
from collections.abc import Iterable, Iterator
from typing import Any, ClassVar

import torch
from torch import nn
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle, unserializable_hook

from offload_core._errors import OffloadError
from offload_core.deepspeed._config import Config
from offload_core.deepspeed._keys import ZERO
from offload_core.deepspeed._update import HALF_DTYPES, refuse_lossy_step, weights_of, widened

_NEEDS_SCALE = "fp16 needs a scaled loss. Call engine.backward(loss), or engine.scale(loss).backward()."

#: A dict, to keep the newest last.
_all: "weakref.WeakKeyDictionary[Accumulation, None]" = weakref.WeakKeyDictionary()


class Accumulation:
    # Of all engines, because one engine's loss may have come through another's model.
    _managed_passes: ClassVar[int] = 0

    def __init__(self, model: nn.Module, optimizer: Optimizer | None, steps: int, config: Config) -> None:
        self.steps = steps
        self._has_run_forward = False
        self._has_scaled_loss = False
        self._awaits_update = False
        self._needs_loss_scale = config["fp16.enabled"]
        self._sums_in_fp32 = config.dtype("data_types.grad_accum_dtype") is torch.float32
        # From stage 2 on, DeepSpeed's sums are out of reach of `zero_grad`, and scripts rely on that.
        self._hides_gradients = config[f"{ZERO}.stage"] >= 2
        self.may_skip_sync = not (self._hides_gradients or self._sums_in_fp32)
        self._set_aside: dict[torch.Tensor, torch.Tensor] = {}
        self._fp32_sums: dict[torch.Tensor, torch.Tensor] = {}
        self._weights: list[torch.Tensor] = []
        self._hooks: list[RemovableHandle] = []
        self.optimizer, self._watched_groups = optimizer, 0
        if optimizer is not None:
            self._hooks.append(
                optimizer.register_step_pre_hook(functools.partial(_on_step, weakref.ref(self)))
            )
            if config.half_dtype:  # a Trainer's script drops the engine
                refuse = functools.partial(refuse_lossy_step, config.half_dtype)
                self._hooks.append(optimizer.register_step_pre_hook(refuse))
            self._watch(model.parameters())
            self._watch_new_groups()
            for earlier in _all:  # it may be garbage, and its hooks would still add to our gradients
                if not set(earlier._weights).isdisjoint(self._weights):
                    earlier.clear()
            _all[self] = None

    def note_forward(self) -> None:
        self._has_run_forward = True
        self._watch_new_groups()

    def note_scaled_loss(self) -> None:
        self._has_scaled_loss = True
        self._watch_new_groups()

    @contextlib.contextmanager
    def managed_backward(self) -> Iterator[None]:
        """For a pass whose loss has been divided and scaled already."""
        self._watch_new_groups()
        self._put_back()
        self._awaits_update = True
        Accumulation._managed_passes += 1
        try:
            yield
        finally:
            Accumulation._managed_passes -= 1

    def carry_over(self) -> None:
        """To the next micro-step."""
        self._refuse_unscaled_gradients()
        self._has_run_forward = self._has_scaled_loss = False
        for weight in self._weights:
            if (gradient := weight.grad) is None:
                continue
            if self._sums_in_fp32 and gradient.dtype in HALF_DTYPES and not gradient.is_sparse:
                earlier = self._fp32_sums.get(weight)
                self._fp32_sums[weight] = widened(gradient) if earlier is None else earlier.add_(gradient)
                weight.grad = None
            elif self._hides_gradients:
                self._set_aside[weight], weight.grad = gradient, None

    def collect(self) -> None:
        """Put each whole sum in its weight's `grad`."""
        self._put_back()
        while self._fp32_sums:
            weight, total = self._fp32_sums.popitem()
            if weight.grad is None:
                weight.grad = torch.zeros_like(weight)
            weight.grad.copy_(total.add_(weight.grad))

    def begin_update(self, optimizer: Optimizer) -> None:
        self._refuse_unscaled_gradients()
        self.collect()
        for weight in weights_of(optimizer):
            # In DeepSpeed, decay and momentum move a weight that was not used.
            if weight.grad is None and weight.requires_grad:
                weight.grad = torch.zeros_like(weight)
        self._awaits_update = False

    def clear(self) -> None:
        self._awaits_update = self._has_run_forward = self._has_scaled_loss = False
        self._set_aside.clear()
        self._fp32_sums.clear()
        for weight in self._weights:
            weight.grad = None

    def close(self) -> None:
        self.clear()
        self.optimizer = None
        for hook in self._hooks:
            hook.remove()

    def _watch_new_groups(self) -> None:
        """A script may call `add_param_group` at any time."""
        if self.optimizer is not None and len(self.optimizer.param_groups) != self._watched_groups:
            self._watched_groups = len(self.optimizer.param_groups)
            self._watch(weights_of(self.optimizer))

    def _watch(self, weights: Iterable[torch.Tensor]) -> None:
        hook = unserializable_hook(functools.partial(_on_gradient, weakref.ref(self)))
        known = set(self._weights)
        for weight in dict.fromkeys(weight for weight in weights if weight not in known):
            self._weights.append(weight)
            if weight.is_floating_point() or weight.is_complex():
                required, weight.requires_grad = weight.requires_grad, True  # it may be unfrozen later
                self._hooks.append(weight.register_hook(hook))
                weight.requires_grad = required

    def _refuse_unscaled_gradients(self) -> None:
        """The hooks let a pass through the bare model go by, because the Trainer makes those."""
        is_unscaled = self._needs_loss_scale and not self._awaits_update
        if is_unscaled and any(weight.grad is not None for weight in self._weights):
            raise OffloadError(_NEEDS_SCALE)

    def _put_back(self) -> None:
        while self._set_aside:
            weight, gradient = self._set_aside.popitem()
            weight.grad = gradient if weight.grad is None else gradient.add_(weight.grad)

    def _adjusted(self, gradient: torch.Tensor) -> torch.Tensor | None:
        """A script may call `loss.backward()` itself, and DeepSpeed still divides by the steps."""
        self._put_back()
        if self._managed_passes or not (self._has_run_forward or self._has_scaled_loss):
            return None
        if self._needs_loss_scale and not self._has_scaled_loss:
            raise OffloadError(_NEEDS_SCALE)
        self._awaits_update = True
        return gradient / self.steps if self.steps > 1 else None


def accumulation_of(param: torch.Tensor) -> Accumulation | None:
    """That of the newest engine that trains it."""
    for each in reversed(list(_all)):
        if each.optimizer is not None and any(weight is param for weight in weights_of(each.optimizer)):
            return each
    return None


def _on_gradient(owner: "weakref.ref[Accumulation]", gradient: torch.Tensor | None) -> torch.Tensor | None:
    accumulation = owner()
    return None if accumulation is None or gradient is None else accumulation._adjusted(gradient)


def _on_step(owner: "weakref.ref[Accumulation]", *_: Any) -> None:
    if (accumulation := owner()) is not None and accumulation._awaits_update:
        raise OffloadError(
            "These gradients came through the DeepSpeed engine, which has yet to clip and unscale them. "
            "Call engine.step() in place of optimizer.step()."
        )
