"""Turns a module's weights into paged tensors in place."""

import functools
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator

import torch
from torch import nn

from offload_core import _torch_private
from offload_core._errors import ConfigError
from offload_core._paging.block import Kind
from offload_core._paging.pager import Pager
from offload_core._tensor import foreach
from offload_core._tensor.gradients import page_gradient_of
from offload_core._tensor.large import LargeTensor, is_large
from offload_core._tensor.layout import CPU, byte_range
from offload_core._tensor.lazy.head import note_widths
from offload_core._tensor.paged import PagedTensor, copy_block, paged_copy, plain_copy, wrap
from offload_core._tensor.passes import ModuleHook, is_watched
from offload_core._tensor.saving import watch_saving
from offload_core._tensor.subclasses import (
    allow_parameters_of_paged_tensors,
    become,
    page_in_place,
    should_page,
)
from offload_core._tensor.weights import (
    carries_state,
    inner_tensors,
    is_pageable,
    is_wrapper,
    layer_state,
    named_buffers,
    named_weights,
    report_unpaged,
    rewrap,
)

Page = Callable[[torch.Tensor], PagedTensor]

# Engines that the program did not make itself. They give their weights up to any other.
provisional: weakref.WeakSet[Pager] = weakref.WeakSet()
# Layers whose kernels cannot take a paged tensor.
with_plain_buffers: weakref.WeakSet[nn.Module] = weakref.WeakSet()


def offload_module(pager: Pager, module: nn.Module, page: Page | None = None) -> None:
    """Page the large buffers and, by `page` if given, the large weights. Put the small ones on the device."""
    copy = functools.partial(paged_copy, pager, device=pager.device, kind=Kind.PARAMETERS)
    _take_over(pager, module)
    for name, weight in named_weights(module).items():
        if weight.is_meta and isinstance(weight, nn.Parameter):
            raise ConfigError(
                f"Parameter {name!r} is on the meta device and has no values. "
                "Build the model inside `with engine.init():`, or load it with engine.from_pretrained()."
            )
        if isinstance(weight, PagedTensor) and weight._handle.pager is not pager:
            raise ConfigError(f"Parameter {name!r} is already paged by another engine. Use that one.")
    foreach.install()
    allow_parameters_of_paged_tensors()
    with torch.inference_mode(False), torch.no_grad():
        _let_weights_quantize(pager, module)
        buffers = set(named_buffers(module).values())
        tensors = _all_tensors(module)
        native = [layer for layer in module.modules() if layer in with_plain_buffers]
        plain = {t for layer in native for _, t in (*layer.named_buffers(recurse=False), *layer_state(layer))}
        with _torch_private.without_torch_function():
            for group in _overlapping(filter(is_pageable, tensors)):
                if plain.isdisjoint(group) and any(should_page(pager, tensor) for tensor in group):
                    _page_group(pager, group, page if page and buffers.isdisjoint(group) else copy)
            for tensor in tensors:
                _place(pager, tensor)
                if isinstance(tensor, PagedTensor) and tensor in buffers:
                    tensor._handle.is_buffer = True
    pager.collect_aliases()
    report_unpaged(module, pager.settings.min_paged_bytes)
    note_widths(pager, module)
    watch_saving(pager, module)


def _all_tensors(module: nn.Module) -> list[torch.Tensor]:
    return list(dict.fromkeys([*named_weights(module).values(), *named_buffers(module).values()]))


def _let_weights_quantize(pager: Pager, module: nn.Module) -> None:
    """Some quantize themselves in place when they are moved to a device, which `offload` stands for."""
    for weight in module.parameters():
        if carries_state(weight) and weight.is_floating_point():
            before = weight.dtype, weight.shape
            weight.to(pager.device)
            if (weight.dtype, weight.shape) != before:
                page_in_place(pager, weight)


def _take_over(pager: Pager, module: nn.Module) -> None:
    sources = set(provisional) - {pager}

    def foreign(part: nn.Module) -> list[PagedTensor]:
        return [t for t in _all_tensors(part) if isinstance(t, PagedTensor) and t._handle.pager in sources]

    if not (sources and (tensors := foreign(module))):
        return
    for part in filter(foreign, module.modules()):
        _torch_private.remove_forward_hooks(part, ModuleHook)
        if is_watched(part):
            watch_saving(pager, part)
    sources = {tensor._handle.pager for tensor in tensors}
    sharers = defaultdict(list)
    for tensor in tensors:
        sharers[id(tensor._handle)].append(tensor)
    with torch.inference_mode(False), torch.no_grad():
        for group in sharers.values():
            handle = copy_block(group[0], pager, CPU, group[0]._handle.untouched_origin())
            for tensor in group:
                become(tensor, wrap(handle, tensor, tensor.device))
    for source in sources:
        source.offload(set(Kind), from_host=True)


def _place(pager: Pager, tensor: torch.Tensor) -> None:
    """Settle a tensor that was small, or was paged on its way in, as what it turned out to be."""
    if not isinstance(tensor, PagedTensor):
        if tensor.device != pager.device and is_pageable(tensor):
            become(tensor, tensor.detach().to(pager.device))
        elif tensor.device != pager.device and is_wrapper(tensor):  # its inner tensors have moved
            become(tensor, rewrap(tensor, inner_tensors(tensor)))
        return
    handle = tensor._handle
    if handle.pager is not pager:
        return
    if handle.block.kind is not Kind.PARAMETERS and not should_page(pager, tensor):
        if tensor.is_leaf:
            become(tensor, plain_copy(tensor, pager.device))
        return
    is_misclassed = tensor._is_param and isinstance(tensor, LargeTensor) != is_large(pager, tensor)
    if is_misclassed or tensor.device != pager.device:
        become(tensor, wrap(handle, tensor, pager.device))
    handle.store()
    handle.block.kind = Kind.PARAMETERS
    if tensor._is_param:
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


def _page_group(pager: Pager, group: list[torch.Tensor], page: Page) -> None:
    layouts = {(t.dtype, t.shape, t.stride(), t.storage_offset()) for t in group}
    if len(layouts) == 1 and sum(isinstance(tensor, nn.Parameter) for tensor in group) <= 1:
        paged = page(group[0].detach())
        values = [paged, *(wrap(paged._handle, paged, pager.device) for _ in group[1:])]
    else:
        storage = group[0].untyped_storage()
        everything = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
        handle = paged_copy(pager, everything, pager.device, kind=Kind.PARAMETERS)._handle
        values = [wrap(handle, tensor, pager.device) for tensor in group]
    for tensor, value in zip(group, values, strict=True):
        become(tensor, value)
