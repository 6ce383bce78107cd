"""Ops that make a tensor in the image of paged ones. What is as large as they are stays paged."""

from typing import Any

import torch

from offload_core._tensor.call import Call, op_name, run
from offload_core._tensor.elementwise import is_function_of_weights
from offload_core._tensor.paged import (
    PagedTensor,
    is_ordinary,
    is_worth_paging,
    meta_like,
    new_paged,
    paged_copy,
    plain_copy,
)


def from_layout(call: Call) -> Any:
    """`new_zeros`, `rand_like` and the others that never look at their operand's values."""
    template = call.args[0]
    if len(call.paged) != 1 or call.paged[0] is not template:
        return run(call)
    device = call.kwargs.get("device") or template.device
    return call.op(meta_like(template), *call.args[1:], **{**call.kwargs, "device": device})


def random_like(call: Call) -> Any:
    result, template = from_layout(call), call.paged[0]
    return _paged_if_like(result, call, template)


def any_other(call: Call) -> Any:
    """The rule of last resort. If room is short, a weight made from weights, as by `weight_norm`, is paged."""
    result, lead = run(call), max(call.paged, key=torch.Tensor.numel)
    if (
        call.written
        or lead._handle.pager.admission.has_room(lead.nbytes)
        or not is_function_of_weights(call, lead)
    ):
        return result
    if isinstance(result, tuple):
        return tuple(_paged_if_like(item, call, lead) for item in result)
    return _paged_if_like(result, call, lead)


def keeps_operands(call: Call) -> Any:
    """An op that returns an object, like a packed weight, may have kept a tensor inside it."""
    return call.invoke([plain_copy(t) if isinstance(t, PagedTensor) else t for t in call.tensors])


def _paged_if_like(result: Any, call: Call, lead: PagedTensor) -> Any:
    pager = lead._handle.pager
    is_plain = isinstance(result, torch.Tensor) and is_ordinary(result)
    if (
        is_plain
        and (result.shape, result.device) == (lead.shape, lead.device)
        and is_worth_paging(pager, result)
    ):
        return paged_copy(
            pager, result, lead.device, stable_key=(call.op, lead._handle.block.key), is_ours=True
        )
    return result


def filled_like(call: Call) -> Any:
    """`zeros_like` and its kin: this is what pages the state of any optimizer."""
    result = _paged_like(call)
    if result is None:
        return from_layout(call)
    if op_name(call.op) in ("ones_like", "full_like"):
        result.fill_(call.args[1] if len(call.args) > 1 else 1)
    return result


def copy(call: Call) -> Any:
    """`clone`, and conversions such as autocast's, whose results autograd keeps until the backward pass."""
    result = _paged_like(call)
    if result is None:
        return run(call)
    result.__class__ = call.args[0]._view_class
    return result.copy_(call.args[0])


def join(call: Call) -> Any:
    """`cat` and `stack` of paged tensors, as when a checkpoint's experts are merged."""
    parts, dim = call.paged, call.argument("dim")
    first = parts[0]
    if len(parts) < len(call.tensors) or any(p.device != first.device or not p.numel() for p in parts):
        return run(call)
    layout = call.invoke([meta_like(part) for part in parts])
    if not is_worth_paging(first._handle.pager, layout):
        return run(call)
    result = new_paged(
        first._handle.pager, layout, first.device, stable_key=(call.op, first._handle.block.key)
    )
    stacked = op_name(call.op) == "stack"
    places = result.unbind(dim) if stacked else result.split([part.size(dim) for part in parts], dim)
    for place, part in zip(places, parts, strict=True):
        place.copy_(part)
    return result


def _paged_like(call: Call) -> PagedTensor | None:
    template, options = call.args[0], call.kwargs
    pager = template._handle.pager
    device = torch.device(options.get("device") or template.device)
    if device.type == pager.device.type and device.index in (None, pager.device.index):
        device = pager.device
    elif device.type != "cpu":
        return None
    if options.get("pin_memory") or options.get("layout") not in (None, torch.strided):
        return None
    memory_format = options.get("memory_format") or torch.preserve_format
    layout = torch.empty_like(meta_like(template), dtype=options.get("dtype"), memory_format=memory_format)
    if not is_worth_paging(pager, layout):
        return None
    return new_paged(pager, layout, device, stable_key=(call.op, template._handle.block.key))
