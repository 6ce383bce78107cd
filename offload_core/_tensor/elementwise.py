"""Elementwise ops, single, `foreach` and fused: they run tile by tile, so any size fits any budget."""

from collections.abc import Sequence
from typing import Any

import torch

from offload_core import _torch_private
from offload_core._paging.block import Access
from offload_core._paging.handle import Refusal
from offload_core._tensor.call import Call, budget_of, fits, op_name, run
from offload_core._tensor.layout import (
    broadcasts_to,
    byte_range,
    distinct_elements,
    have_same_layout,
    is_dense,
)
from offload_core._tensor.paged import (
    PagedTensor,
    is_whole_block,
    is_worth_paging,
    meta_like,
    new_paged,
    paged_copy,
)
from offload_core._tensor.tiles import Cut, cuts, suit_one_op, whole
from offload_core._torch_private import Op

_TORN = (
    "{} failed half-way through this tensor, so its values are neither the old nor the new ones. "
    "Overwrite all of it, or load a checkpoint."
)


def is_elementwise(op: Op) -> bool:
    schema = _torch_private.schema(op)
    # Some in-place ops lack the tag that their out-of-place twin has.
    twin = getattr(
        getattr(torch.ops.aten, op_name(op).removesuffix("_"), None), schema.overload_name or "default", op
    )
    return (
        (torch.Tag.pointwise in op.tags or torch.Tag.pointwise in twin.tags)
        and torch.Tag.nondeterministic_seeded not in op.tags
        and [str(result.type) for result in schema.returns] == ["Tensor"]
    )


def elementwise(call: Call) -> Any:
    lead = max(call.paged, key=torch.Tensor.numel)
    written = call.written
    if not all(t.layout is torch.strided and broadcasts_to(t, lead.shape) for t in call.tensors):
        return run(call)
    if written:
        return _in_place(call, lead, written)
    if is_function_of_weights(call, lead):
        return _out_of_place(call, lead, paged_result=True)
    if fits(call.tensors, budget_of(lead)):
        return run(call)
    return _out_of_place(call, lead, paged_result=False)


def is_function_of_weights(call: Call, lead: PagedTensor) -> bool:
    """Then a result of the lead's shape is paged, as they are. With an activation in it, it is an activation."""
    others = [tensor for tensor in call.tensors if not isinstance(tensor, PagedTensor)]
    return (
        lead.numel() > 1
        and is_dense(lead)
        and is_worth_paging(lead._handle.pager, lead)
        and all(
            tensor.layout is torch.strided and distinct_elements(tensor) < lead.numel() for tensor in others
        )
    )


def zero_(call: Call) -> Any:
    """`zero_`, or one entry of `_foreach_zero_`."""
    tensor = call.paged[0]
    if not is_whole_block(tensor) or tensor._handle.block.remote is not None:
        return elementwise(call)
    tensor._handle.prepare_to_overwrite()
    tensor._handle.pager.zero(tensor._handle.block)
    return tensor


def zero_each(call: Call) -> None:
    one_at_a_time(call, zero_)


def index_put_(call: Call) -> Any:
    """`tensor[mask] = number` is elementwise in all but name."""
    tensor, indices, value = call.args[:3]
    is_mask = len(indices) == 1 and indices[0] is not None and indices[0].dtype is torch.bool
    if (
        is_mask
        and indices[0].shape == tensor.shape
        and value.numel() == 1
        and not call.argument("accumulate")
    ):
        return tensor.masked_fill_(indices[0].to(tensor.device), value.item())
    return run(call)


def random_fill(call: Call) -> Any:
    """The host's generator gives the same numbers to consecutive tiles as to the whole; a device's does not."""
    tensor = call.args[0]
    if tensor.is_cpu and tensor.is_contiguous() and not fits([tensor], budget_of(tensor)):
        return elementwise(call)
    return run(call)


def for_each(call: Call) -> Any:
    """An elementwise op over lists of tensors, which may name every parameter at once."""
    paged = call.paged
    is_ready = all(not tensor.is_cpu and tensor._handle.pending is None for tensor in paged)
    # A device does in one launch what fits. New results are then plain, so they must be smaller still.
    is_small = bool(call.written) or fits(paged, budget_of(paged[0]) // 16)
    if not (is_ready and is_small and suit_one_op(paged, paged[0])):
        return one_at_a_time(call, elementwise_entry)
    mark_gradients_read(call)
    result = run(call)
    _count_writes(call)
    return result


def one_at_a_time(call: Call, rule: Any = run) -> Any:
    """Entries with no paged tensor stay together."""
    count = len(call.args[0])
    lists = [
        value for value in (*call.args, *call.kwargs.values()) if isinstance(value, list | tuple) and value
    ]
    if any(len(value) != count for value in lists):
        return run(call)  # for torch's own error
    is_paged = [any(isinstance(value[index], PagedTensor) for value in lists) for index in range(count)]
    batches = [[index] for index in range(count) if is_paged[index]]
    if not all(is_paged):
        batches.append([index for index in range(count) if not is_paged[index]])
    names = [argument.name for argument in _torch_private.schema(call.op).arguments]
    results: dict[int, torch.Tensor] = {}
    for batch in batches:
        args = [_entries(value, name, batch) for value, name in zip(call.args, names, strict=False)]
        entry = Call(
            call.op, args, {name: _entries(value, name, batch) for name, value in call.kwargs.items()}
        )
        result = rule(entry) if entry.paged and len(batch) == 1 else run(entry)
        if _torch_private.schema(call.op).returns:
            results.update(zip(batch, result, strict=True))
    _count_writes(call)
    return [results[index] for index in range(count)] if results else None


def _entries(value: Any, name: str, indices: list[int]) -> Any:
    if isinstance(value, list | tuple):
        return [value[index] for index in indices] if value else value
    return value[indices] if name == "scalars" and isinstance(value, torch.Tensor) else value


def _count_writes(call: Call) -> None:
    """torch counts those of a list op in the kernel, which saw only stand-ins."""
    torch.autograd.graph.increment_version([t for t in call.written if isinstance(t, PagedTensor)])


def mark_gradients_read(call: Call) -> None:
    """A fused optimizer writes its second list only to unscale it."""
    if op_name(call.op).startswith("_fused") and call.argument("grad_scale") is None:
        count = len(call.args[0])
        call.accesses[count : 2 * count] = [Access.READ] * count


def elementwise_entry(call: Call) -> Any:
    mark_gradients_read(call)
    return elementwise(call)


def _is_transfer(call: Call) -> bool:
    """A copy to or from the host needs no device: the host cache is where its bytes would pass."""
    return (
        op_name(call.op) == "copy_"
        and any(tensor.is_cpu for tensor in call.tensors)
        and all(tensor.is_cpu or isinstance(tensor, PagedTensor) for tensor in call.tensors)
    )


def _plan(call: Call, lead: PagedTensor, on_host: bool = False) -> list[Cut]:
    if suit_one_op(call.tensors, lead, on_host=on_host):
        return [whole]
    return list(cuts(lead, call.tensors, on_host=on_host))


def _in_place(call: Call, lead: PagedTensor, written: Sequence[torch.Tensor]) -> Any:
    on_host = _is_transfer(call)
    # The list ops also write flags and counters, which any number of tiles leave the same.
    targets = [tensor for tensor in written if tensor.numel() > 1 or tensor is written[0]]
    if any(target.shape != lead.shape or _overlaps_another(target, call.paged) for target in targets):
        return run(call, on_host=on_host)
    paged_targets = [target for target in targets if isinstance(target, PagedTensor)]
    plan, result, tiles_done = _plan(call, lead, on_host), None, 0
    try:
        for cut in plan:
            tiles = [cut(tensor) for tensor in call.tensors]
            if tiles_done == 0 and _replaces_refused_block(call):
                paged_targets[0]._handle.prepare_to_overwrite()
                tiles_done = 1  # from here on, a failure must refuse it again
            result = run(call, tiles, on_host=on_host)
            tiles_done += 1
    except BaseException:
        for target in paged_targets if tiles_done else ():
            target._handle.pending = Refusal(_TORN.format(op_name(call.op)), until_overwritten=True)
        raise
    return None if result is None else written[0]


def _replaces_refused_block(call: Call) -> bool:
    target = call.tensors[0]
    return (
        isinstance(target, PagedTensor)
        and target._handle.pending is not None
        and not target._handle.pending.can_resolve()
        and call.accesses[0] is Access.OVERWRITE
        and is_whole_block(target)
        and all(source._handle is not target._handle for source in call.paged[1:])
    )


def _overlaps_another(target: torch.Tensor, operands: Sequence[PagedTensor]) -> bool:
    """Whether writing one tile of the target could change what a later tile reads."""
    return isinstance(target, PagedTensor) and any(
        operand._handle is target._handle
        and not (byte_range(operand) == byte_range(target) and have_same_layout(operand, target))
        for operand in operands
    )


def _out_of_place(call: Call, lead: PagedTensor, *, paged_result: bool) -> Any:
    pager, stable_key = lead._handle.pager, (call.op, lead._handle.block.key)
    output: torch.Tensor | None = None
    in_list = False
    for cut in _plan(call, lead):
        result = run(call, [cut(tensor) for tensor in call.tensors])
        in_list = isinstance(result, list | tuple)
        tile = result[0] if in_list else result
        if cut is whole:
            is_copied = paged_result and not isinstance(tile, PagedTensor)
            output = (
                paged_copy(pager, tile, lead.device, stable_key=stable_key, is_ours=True)
                if is_copied
                else tile
            )
            break
        if output is None:
            layout = torch.empty_like(meta_like(lead), dtype=tile.dtype)
            if paged_result:
                output = new_paged(pager, layout, lead.device, stable_key=stable_key)
            else:
                output = torch.empty_like(layout, device=lead.device)
        cut(output).copy_(tile)
    return [output] if in_list else output
