"""Watches modules being built, to page their parameters as they appear."""

import contextlib
import threading
import weakref
from collections.abc import Callable, Iterator

import torch
from torch import nn
from torch.nn.modules import module as module_hooks

from offload_core._paging.pager import Pager
from offload_core._tensor.subclasses import allow_parameters_of_paged_tensors, page_in_place

_builders = threading.local()


@contextlib.contextmanager
def paging_at_birth(
    pager: Pager, on_birth: Callable[[nn.Module, object], None] | None = None
) -> Iterator[Callable[[], list[nn.Module]]]:
    """Yields a function that lists the outermost modules built on this thread inside the block."""
    built: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()

    def on_member(module: nn.Module, name: str, member: object) -> None:
        if getattr(_builders, "innermost", None) is not on_member:
            return
        built[id(module)] = module
        is_loading = getattr(_builders, "is_loading", False)
        # Only the finished model says whether its kernels can take paged buffers.
        kind = nn.Parameter if is_loading else torch.Tensor
        if isinstance(member, kind) and getattr(_builders, "pages_at_birth", True):
            page_in_place(pager, member)
        if on_birth is not None and not is_loading:
            on_birth(module, member)

    def roots() -> list[nn.Module]:
        modules = list(built.values())
        inner = {id(child) for module in modules for child in module.modules() if child is not module}
        return [module for module in modules if id(module) not in inner]

    allow_parameters_of_paged_tensors()
    outer, _builders.innermost = getattr(_builders, "innermost", None), on_member
    try:
        with (
            module_hooks.register_module_parameter_registration_hook(on_member),
            module_hooks.register_module_buffer_registration_hook(on_member),
            module_hooks.register_module_module_registration_hook(on_member),
        ):
            yield roots
    finally:
        _builders.innermost = outer


def is_building() -> bool:
    return getattr(_builders, "innermost", None) is not None


@contextlib.contextmanager
def loading_weights(*, pages_at_birth: bool = True) -> Iterator[None]:
    """Holds back `on_birth`, which needs one order on all ranks. A loader may go through a set of names."""
    outer = getattr(_builders, "is_loading", False), getattr(_builders, "pages_at_birth", True)
    _builders.is_loading, _builders.pages_at_birth = True, pages_at_birth
    try:
        yield
    finally:
        _builders.is_loading, _builders.pages_at_birth = outer
