"""Decides when autograd's saving goes through `Activations`, and hooks into it for the length of a forward pass.

Hooks change what a program can do, as with `torch.func`. So by default there are none until memory runs short.
"""

import functools
import sys
import threading
import time
import traceback
import weakref
from dataclasses import dataclass
from typing import Any

import torch

from offload_core import _torch_private
from offload_core._paging.pager import Pager
from offload_core._tensor.activations import Activations, Saved
from offload_core._tensor.passes import listeners, watch_forward
from offload_core._torch_private import SavingHooks

# Between two looks at the memory, a pass is taken to save at most this much for each element that reaches a weight.
_BYTES_PER_INPUT = 128
# The backward pass, and copies on their way, hold some tensors like the largest input at once.
_TRANSIENT_BYTES_PER_INPUT = 24
_POLL_SECONDS = 0.05


class _Saving:
    """One engine's."""

    def __init__(self, pager: Pager) -> None:
        self.activations = Activations(pager)
        pager.passes.at_end = self.activations.settle
        self.activations.limit_bytes = pager.settings.activation_bytes or 0
        self.is_needed = pager.settings.activation_bytes is not None
        self.safe_inputs, self.next_poll = 0, 0.0


@dataclass
class _Forward:
    """The outermost forward pass of a paged module on this thread."""

    module_id: int
    pager: Pager
    outer_count: int  # of the program's own hooks
    sent_count: int
    largest_input: int = 0
    hooks: SavingHooks | None = None
    replaced: SavingHooks | None = None


class _Current(threading.local):
    forward: _Forward | None = None


_current = _Current()
_savings: weakref.WeakKeyDictionary[Pager, _Saving] = weakref.WeakKeyDictionary()


def watch_saving(pager: Pager, module: torch.nn.Module) -> None:
    if pager not in _savings:
        _savings[pager] = _Saving(pager)
    watch_forward(pager, module)


def look_at_memory(pager: Pager, input_numel: int = 0) -> None:
    """For when `pager.unwatched_inputs` has run out."""
    forward, pager.unwatched_inputs = _current.forward, sys.maxsize
    if forward is None or forward.pager is not pager or pager.settings.activation_bytes is not None:
        return
    forward.largest_input = max(forward.largest_input, input_numel)
    saving, room_bytes = _savings[pager], _room(forward)
    saving.activations.limit_bytes = saving.activations.plain_bytes + room_bytes
    pager.unwatched_inputs = saving.safe_inputs = (
        max(room_bytes, pager.activation_budget.reserve_bytes // 2) // _BYTES_PER_INPUT
    )
    saving.next_poll = time.monotonic() + _POLL_SECONDS
    if not room_bytes and forward.hooks is None:
        _hook_in(forward)


def _room(forward: _Forward) -> int:
    return max(forward.pager.activation_budget.room() - _TRANSIENT_BYTES_PER_INPUT * forward.largest_input, 0)


def _at_edge(pager: Pager, module_id: int, begins: bool) -> None:
    # A pass that Ctrl-C has cut short gets no call at its end.
    forward = _current.forward
    if forward is not None and (forward.module_id == module_id or not _is_running(forward.module_id)):
        _end(forward)
    is_outermost = begins and _current.forward is None
    if is_outermost and torch.is_grad_enabled() and pager.is_usable and not _torch_private.in_backward():
        _begin(pager, module_id)


def _is_running(module_id: int) -> bool:
    frames = (frame for frame, _ in traceback.walk_stack(None) if frame.f_code.co_name == "_call_impl")
    return any(id(frame.f_locals.get("self")) == module_id for frame in frames)


def _begin(pager: Pager, module_id: int) -> None:
    saving = _savings[pager]
    outer_count = len(_torch_private.saving_hooks())
    _current.forward = forward = _Forward(module_id, pager, outer_count, saving.activations.sent_count)
    pager.unwatched_inputs = saving.safe_inputs
    if saving.is_needed or time.monotonic() >= saving.next_poll:
        look_at_memory(pager)
    if saving.is_needed and forward.hooks is None:
        _hook_in(forward)


def _end(forward: _Forward) -> None:
    _current.forward, pager = None, forward.pager
    if forward.hooks is None:
        return
    hooks = [forward.replaced if each == forward.hooks else each for each in _torch_private.saving_hooks()]
    _torch_private.set_saving_hooks([each for each in hooks if each is not None])
    saving = _savings[pager]
    saving.is_needed = pager.settings.activation_bytes is not None or (
        saving.activations.sent_count > forward.sent_count or not _room(forward)
    )


def _hook_in(forward: _Forward) -> None:
    """Beneath any hooks that the model has set meanwhile, as checkpointing does, and in place of the program's.

    In their place, not over them, so that the program's exit from its block is right even if ours never comes.
    """
    if _torch_private.is_transform_active() or not _torch_private.can_hook_saving():
        return
    hooks, count = _torch_private.saving_hooks(), forward.outer_count
    activations = _savings[forward.pager].activations
    forward.replaced = hooks[count - 1] if count else None
    forward.hooks = (
        functools.partial(_pack, forward.pager, activations, forward.replaced),
        functools.partial(_unpack, forward.pager, activations, forward.replaced),
    )
    hooks[max(count - 1, 0) : count] = [forward.hooks]
    _torch_private.set_saving_hooks(hooks)


# The pager is an argument so that a graph keeps its engine alive.
def _pack(_: Pager, activations: Activations, outer: SavingHooks | None, tensor: torch.Tensor) -> Any:
    packed = tensor if outer is None else outer[0](tensor)
    return activations.pack(packed) if outer is None or type(packed) is torch.Tensor else packed


def _unpack(_: Pager, activations: Activations, outer: SavingHooks | None, packed: Any) -> Any:
    if outer is None:
        packed.check_unchanged()
    value = activations.unpack(packed) if isinstance(packed, Saved) else packed
    return value if outer is None else outer[1](value)


listeners.append(_at_edge)
_torch_private.never_compile(_pack)
_torch_private.never_compile(_unpack)
