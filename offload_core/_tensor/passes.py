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

_backward_ends: "weakref.WeakKeyDictionary[Pager, weakref.ref[_BackwardEnd]]" = weakref.WeakKeyDictionary()


def untraced(function: F) -> F:
    """Keep `torch.compile` out: it would trace the bookkeeping, and run it only once."""
    disabled: F = torch.compiler.disable(function)
    return disabled


def note_use(pager: Pager, op: Hashable) -> Hashable:
    """The label under which a use is recorded: the same op is a different use in another phase."""
    backward = in_backward()
    if backward and not _is_watching_backward(pager):
        end = _BackwardEnd(pager)
        _backward_ends[pager] = weakref.ref(end)
        after_backward(end)
        pager.timeline.begin_pass(Pass("backward"))
    return op, backward, torch.is_grad_enabled()


def watch_forward(pager: Pager, module: torch.nn.Module) -> None:
    if pager not in _watched.setdefault(module, weakref.WeakSet()):
        _watched[module].add(pager)
        module.register_forward_pre_hook(_ForwardHook(pager, id(module), begins=True), with_kwargs=True)
        module.register_forward_hook(_ForwardHook(pager, id(module), begins=False), always_call=True)


def is_watched(module: torch.nn.Module) -> bool:
    return module in _watched


_watched: weakref.WeakKeyDictionary[torch.nn.Module, weakref.WeakSet[Pager]] = weakref.WeakKeyDictionary()


def _is_watching_backward(pager: Pager) -> bool:
    reference = _backward_ends.get(pager)
    end = reference() if reference is not None else None
    return end is not None and end.pager is not None


class _BackwardEnd:
    def __init__(self, pager: Pager) -> None:
        self.pager: Pager | None = pager

    def __call__(self) -> None:
        pager, self.pager = self.pager, None
        if pager is not None:
            pager.passes.end(Pass("backward"))

    __del__ = __call__  # a backward pass that raises drops its callbacks instead of calling them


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
        pager = self._pager()
        if pager is None or not pager.is_usable or in_backward() or is_transform_active():
            return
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
