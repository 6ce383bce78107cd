"""Turns a module's parameters into paged tensors in place, so that ties, optimizers and hooks carry over."""

import functools
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import NoReturn

import torch
from torch import nn

from offload_core import _torch_private
from offload_core._errors import ConfigError, OffloadError
from offload_core._paging.block import Kind
from offload_core._paging.pager import Pager
from offload_core._tensor import foreach
from offload_core._tensor.large import LargeTensor, is_large
from offload_core._tensor.layout import byte_range
from offload_core._tensor.lazy.head import note_widths
from offload_core._tensor.moving import moved_handle
from offload_core._tensor.paged import (
    PagedTensor,
    adopt,
    is_ordinary,
    is_worth_paging,
    page_gradient_of,
    paged_copy,
    plain_copy,
    user_attributes,
    wrap,
)
from offload_core._tensor.passes import ModuleHook, is_watched, watch_forward
from offload_core._tensor.saving import watch_saving

# Engines that the program did not make itself. They give their weights up to any other.
provisional: weakref.WeakSet[Pager] = weakref.WeakSet()


def offload_module(
    pager: Pager, module: nn.Module, page: Callable[[torch.Tensor], PagedTensor] | None = None
) -> None:
    """Page the large parameters, by `page` if given, and put the small ones and the buffers on the device."""
    page = page or functools.partial(paged_copy, pager, device=pager.device, kind=Kind.PARAMETERS)
    _take_over(pager, module)
    for name, parameter in module.named_parameters():
        if parameter.is_meta:
            raise ConfigError(
                f"Parameter {name!r} is on the meta device and has no values. "
                "Build the model inside `with engine.init():`, or load it with engine.from_pretrained()."
            )
        if isinstance(parameter, PagedTensor) and parameter._handle.pager is not pager:
            raise ConfigError(f"Parameter {name!r} is already paged by another engine. Use that one.")
    foreach.install()
    tensors = list(dict.fromkeys([*module.parameters(), *module.buffers()]))
    with torch.inference_mode(False), torch.no_grad():
        for group in _overlapping(tensor for tensor in tensors if is_ordinary(tensor)):
            if any(isinstance(tensor, nn.Parameter) and is_worth_paging(pager, tensor) for tensor in group):
                if len(group) == 1:
                    _become(group[0], page(group[0]))
                else:
                    _page_together(pager, group)
        for tensor in tensors:
            _place(pager, tensor)
    pager.collect_loans()
    note_widths(pager, module)
    watch_forward(pager, module)
    watch_saving(pager, module)


def page_at_birth(pager: Pager, parameter: nn.Parameter) -> None:
    """For a parameter under construction, whose constructor may still hold its data and write to it."""
    with torch.inference_mode(False), torch.no_grad():
        if is_ordinary(parameter) and is_worth_paging(pager, parameter):
            _become(parameter, adopt(pager, parameter, Kind.PARAMETERS))
            pager.collect_loans()


def _take_over(pager: Pager, module: nn.Module) -> None:
    sources = set(provisional) - {pager}

    def foreign(part: nn.Module) -> list[PagedTensor]:
        tensors = dict.fromkeys([*part.parameters(), *part.buffers()])
        return [t for t in tensors if isinstance(t, PagedTensor) and t._handle.pager in sources]

    if not (sources and (tensors := foreign(module))):
        return
    for part in filter(foreign, module.modules()):
        _torch_private.remove_forward_hooks(part, ModuleHook)
        if is_watched(part):
            watch_forward(pager, part)
            watch_saving(pager, part)
    sources = {tensor._handle.pager for tensor in tensors}
    sharers = defaultdict(list)
    for tensor in tensors:
        sharers[id(tensor._handle)].append(tensor)
    with torch.inference_mode(False), torch.no_grad():
        for group in sharers.values():
            handle = moved_handle(group[0], pager)
            for tensor in group:
                _become(tensor, wrap(handle, tensor, tensor.device))
    for source in sources:
        source.offload(set(Kind), from_host=True)


def _place(pager: Pager, tensor: torch.Tensor) -> None:
    """Settle a tensor that was small, or was paged on its way in, as what it turned out to be."""
    if not isinstance(tensor, PagedTensor):
        if is_ordinary(tensor) and tensor.device != pager.device:
            _become(tensor, tensor.to(pager.device))
        return
    block = tensor._handle.block
    is_loaded_buffer = not tensor._is_param and block.origin is not None
    if block.kind is not Kind.PARAMETERS and (is_loaded_buffer or not is_worth_paging(pager, tensor)):
        _become(tensor, plain_copy(tensor, pager.device))
        return
    is_misclassed = tensor._is_param and isinstance(tensor, LargeTensor) != is_large(pager, tensor)
    if is_misclassed or tensor.device != pager.device:
        _become(tensor, wrap(tensor._handle, tensor, pager.device))
    if tensor._is_param:
        block.kind = Kind.PARAMETERS
        page_gradient_of(tensor)


def _overlapping(tensors: Iterable[torch.Tensor]) -> Iterator[list[torch.Tensor]]:
    """Groups of tensors that share bytes, though they are different objects."""
    by_storage = defaultdict(list)
    for tensor in tensors:
        if tensor.numel():
            by_storage[_torch_private.storage_id(tensor.untyped_storage())].append(tensor)
    for sharers in by_storage.values():
        group: list[torch.Tensor] = []
        reach = 0
        for tensor in sorted(sharers, key=byte_range):
            start, stop = byte_range(tensor)
            if group and start >= reach:
                yield group
                group = []
            group.append(tensor)
            reach = max(reach, stop)
        yield group


def _page_together(pager: Pager, group: list[torch.Tensor]) -> None:
    storage = group[0].untyped_storage()
    everything = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
    handle = paged_copy(pager, everything, pager.device, kind=Kind.PARAMETERS)._handle
    for tensor in group:
        _become(tensor, wrap(handle, tensor, pager.device))


def _become(tensor: torch.Tensor, value: torch.Tensor) -> None:
    """Give `tensor` the bytes and the nature of `value`, keeping its identity, attributes and hooks."""
    is_parameter, gradient = isinstance(tensor, nn.Parameter), tensor.grad if tensor.is_leaf else None
    if tensor.requires_grad and tensor.is_leaf and _torch_private.has_other_owners(tensor):
        with torch.enable_grad():
            torch.autograd.graph.get_gradient_edge(tensor).node.register_prehook(_refuse_stale_graph)
    own_class = _own_class(tensor)
    value.requires_grad = tensor.requires_grad
    attributes = user_attributes(tensor)
    had_hook = vars(tensor).get("_pages_gradient", False)
    _torch_private.swap_contents(tensor, value)
    if isinstance(value, PagedTensor):
        pager = value._handle.pager
        paged_class = LargeTensor if is_parameter and is_large(pager, tensor) else PagedTensor
        new_class = _blend(paged_class, own_class)
        attributes.update(_handle=value._handle, _is_param=is_parameter, _pages_gradient=had_hook)
    else:
        new_class = own_class
    # `value` now has the old contents, which a view or an old graph may keep alive.
    tensor.__class__, value.__class__ = new_class, type(tensor)
    tensor.__dict__, value.__dict__ = attributes, dict(vars(tensor))
    _torch_private.reinstall_hooks(tensor)
    if gradient is not None:
        tensor.grad = gradient.to(tensor.device)
    if isinstance(tensor, PagedTensor) and is_parameter:
        page_gradient_of(tensor)


def _own_class(tensor: torch.Tensor) -> type[torch.Tensor]:
    """The class that the tensor has, or would have, as a plain one."""
    if not isinstance(tensor, PagedTensor):
        return type(tensor)
    if type(tensor) in (PagedTensor, LargeTensor):
        return nn.Parameter if tensor._is_param else torch.Tensor
    return type(tensor).__bases__[1]


@functools.cache
def _blend(paged_class: type[PagedTensor], own_class: type[torch.Tensor]) -> type[torch.Tensor]:
    """A user's subclass of Parameter keeps its methods."""
    if own_class in (torch.Tensor, nn.Parameter):
        return paged_class
    return type(own_class.__name__, (paged_class, own_class), {})


def _refuse_stale_graph(_: object) -> NoReturn:
    raise OffloadError(
        "This graph was built before engine.offload(), so its gradients would miss the paged parameters. "
        "Run the forward pass again."
    )
