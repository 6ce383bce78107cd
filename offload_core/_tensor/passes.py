"""Tells the pager where forward and backward passes begin and end, so that it can clean up after them.

Nothing here is needed for a right result.
"""

import weakref
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import torch

from offload_core._errors import UnsupportedError
from offload_core._paging.pager import Pager
from offload_core._paging.trace import Pass
from offload_core._torch_private import after_backward, in_backward, is_transform_active

F = TypeVar("F", bound=Callable[..., Any])

_in_backward: weakref.WeakSet[Pager] = weakref.WeakSet()
_watched: weakref.WeakKeyDictionary[torch.nn.Module, weakref.WeakSet[Pager]] = weakref.WeakKeyDictionary()
# Each hears where a watched module's forward pass begins or ends: the pager, the module's id, and which of the two.
listeners: list[Callable[[Pager, int, bool], None]] = []


def untraced(function: F) -> F:
    """Keep `torch.compile` out: it would trace the bookkeeping, and run it only once."""
    disabled: F = torch.compiler.disable(function)
    return disabled


def note_use(pager: Pager, op: Hashable) -> Hashable:
    """The label under which a use is recorded: the same op is a different use in another phase."""
    backward = in_backward()
    if backward and pager not in _in_backward:
        _watch_backward(pager)
    return op, backward, torch.is_grad_enabled()


def watch_forward(pager: Pager, module: torch.nn.Module) -> None:
    if pager not in _watched.setdefault(module, weakref.WeakSet()):
        _watched[module].add(pager)
        module.register_forward_pre_hook(_ForwardHook(pager, id(module), begins=True), with_kwargs=True)
        module.register_forward_hook(_ForwardHook(pager, id(module), begins=False), always_call=True)


def is_watched(module: torch.nn.Module) -> bool:
    return module in _watched


def _watch_backward(pager: Pager) -> None:
    def callback() -> None:
        end_once()

    # A backward pass that raises drops its callbacks instead of calling them.
    end_once = weakref.finalize(callback, _end_backward, pager)
    end_once.atexit = False
    _in_backward.add(pager)
    after_backward(callback)
    pager.timeline.begin_pass(Pass("backward"))


def _end_backward(pager: Pager) -> None:
    _in_backward.discard(pager)
    pager.passes.end(Pass("backward"))


class ModuleHook:
    def __deepcopy__(self, memo: object) -> "ModuleHook":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        # A pickled model must load without this library; `().__init__` takes anything and does nothing.
        return getattr, ((), "__init__")


class _ForwardHook(ModuleHook):
    def __init__(self, pager: Pager, module_id: int, *, begins: bool) -> None:
        self._pager = weakref.ref(pager)
        self._module_id = module_id
        self._begins = begins

    @untraced
    def __call__(self, _: object, args: tuple[Any, ...], kwargs_or_result: Any) -> None:
        if (pager := self._pager()) is None:
            return
        if pager.is_usable and not (in_backward() or is_transform_active()):
            self._tell(pager, args, kwargs_or_result)
        for listener in listeners:
            listener(pager, self._module_id, self._begins)

    def _tell(self, pager: Pager, args: tuple[Any, ...], kwargs_or_result: Any) -> None:
        if self._begins and torch.jit.is_tracing():  # type: ignore[attr-defined, no-untyped-call]
            raise UnsupportedError(
                "torch.jit.trace would keep the addresses of paged weights, which move. Trace a plain copy."
            )
        label = Pass("forward", self._module_id, is_inference=not torch.is_grad_enabled())
        if self._begins:
            inputs = [each for each in (*args, *kwargs_or_result.values()) if isinstance(each, torch.Tensor)]
            lengths = [each.size(1) for each in inputs if each.dim() > 1 and not each.is_nested]
            pager.passes.begin(label, max(lengths, default=0))
        else:
            pager.passes.end(label)
