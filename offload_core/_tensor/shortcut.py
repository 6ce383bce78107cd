"""The hot path: an op that only reads tensors which are whole in the cache that it runs in. It needs no pin."""

from collections.abc import Sequence
from typing import Any

import torch

from offload_core._interrupts import interrupts_held
from offload_core._paging.block import Buffer, Span
from offload_core._tensor.call import detach_from_cache
from offload_core._tensor.paged import PagedTensor, plain_over
from offload_core._tensor.passes import note_use
from offload_core._tensor.saving import look_at_memory
from offload_core._torch_private import Op, kernel_of, schema

NOT_TAKEN = object()
_PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)
_MAX_VIEWS = 8


def suits(op: Op) -> bool:
    """Whether the op writes nothing, and takes its tensors one by one, by position."""
    return not any(
        argument.alias_info is not None
        or argument.name.startswith("running_")
        or ("Tensor" in str(argument.type) and (argument.kwarg_only or "List" in str(argument.type)))
        for argument in schema(op).arguments
    )


def read(op: Op, args: Sequence[Any], kwargs: dict[str, Any], *, is_product: bool) -> Any:
    paged, input_numel = {}, 0
    for position, value in enumerate(args):
        if isinstance(value, PagedTensor):
            paged[position] = last = value
        elif type(value) in _PLAIN_TYPES:
            input_numel = max(input_numel, value.numel())
        elif isinstance(value, torch.Tensor):
            return NOT_TAKEN
    pager = last._handle.pager
    guard, device = pager.guard, pager.device_cache
    if guard.refusal is not None:
        return NOT_TAKEN
    pager.unwatched_inputs -= input_numel
    if pager.unwatched_inputs < 0:
        look_at_memory(pager, input_numel)
    with guard.lock:
        if guard.is_busy or (device is not None and pager.is_capturing()):
            return NOT_TAKEN
        try:
            guard.is_busy = True
            if pager.device_budget is not None:
                pager.device_budget.before_op(last._handle.block.key, input_numel)
            elif pager.host_budget is not None:
                pager.host_budget.poll()
            if last._handle.block.remote is not None or pager.timeline.is_recording:
                return NOT_TAKEN
            if device is not None:
                device.link.join()
            plain_args, spans = list(args), list[Span]()
            for position, tensor in paged.items():
                handle = tensor._handle
                if handle.pending is not None or handle.pager is not pager:
                    return NOT_TAKEN
                if tensor.is_cpu:
                    if (window := pager.caches.find_on_host(handle.block)) is None:
                        return NOT_TAKEN
                    plain_args[position] = plain_over(window, tensor)
                    continue
                # Where reads are planned, any other op may do better than to read everything.
                buffer = pager.caches.find_on_device(
                    handle.block, tensor.nbytes, spans if is_product else None
                )
                if buffer is None:
                    return NOT_TAKEN
                plain_args[position] = _view(buffer, tensor)
            result = kernel_of(op)(*plain_args, **kwargs)
            if spans:
                with interrupts_held:
                    if guard.dead_blocks:
                        guard.free_dead_blocks()
                    pager.caches.note_read(note_use(pager, op), spans)
            if is_product:
                return result
            return detach_from_cache(
                result, [plain_args[position] for position in paged], list(paged.values())
            )
        finally:
            guard.is_busy = False
            if guard.peers is not None and device is not None:
                device.link.mark_end_of_work()
            if pager.aliases.may_be_mapped:
                pager.aliases.quiet_for_mappings()


def _view(buffer: Buffer, tensor: PagedTensor) -> torch.Tensor:
    layout = (
        tensor.shape,
        tensor.stride(),
        tensor.storage_offset(),
        tensor.dtype,
        tensor.is_conj(),
        tensor.is_neg(),
    )
    if (view := buffer.views.get(layout)) is None:
        if len(buffer.views) == _MAX_VIEWS:
            buffer.views.clear()
        view = buffer.views[layout] = plain_over(buffer.window, tensor)
    return view
