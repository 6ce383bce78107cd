"""Ops that each rank can run on its own shards. Any other op gathers its operands, by the usual rules."""

import functools
from typing import Any

import torch
import torch.distributed as dist

from offload_core import _torch_private
from offload_core._paging.block import Access, Kind
from offload_core._ranks.collectives import sum_dtype
from offload_core._ranks.schedule import Op, Patience, Request
from offload_core._ranks.storage import Context, ShardedStorage, storage_of
from offload_core._tensor import clipping, creation, elementwise, rows
from offload_core._tensor.call import Call, budget_of, fits, op_name, run
from offload_core._tensor.dispatch import Rule
from offload_core._tensor.layout import have_same_layout
from offload_core._tensor.paged import PagedTensor, handle_of, is_ordinary, is_whole_block, paged_copy

_MAKING_RULES = {creation.copy, creation.filled_like}
_SINGLE_RULES = {elementwise.elementwise, elementwise.zero_, clipping.multiply, *_MAKING_RULES}
_LIST_RULES: dict[Rule, Rule] = {
    elementwise.for_each: elementwise.elementwise_entry,
    elementwise.zero_each: elementwise.zero_,
    clipping.multiply_each: clipping.multiply,
}


def dispatch(context: Context, call: Call, rule: Rule) -> Any:
    first, rendezvous = storage_of(call.tensors[0]), context.rendezvous
    is_addend = call.op is torch.ops.aten.add_.Tensor and _torch_private.is_accumulating_gradient()
    if first is not None and is_addend and first.take_addend(call.args[1]):
        return call.tensors[0]
    if first is not None and call.op is torch.ops.aten.embedding_renorm_.default:
        table, ids, *options = call.args  # `max_norm` would otherwise shrink only the rows of rank 0
        notes = rendezvous.barrier(first.name, f"apply max_norm to {first.title}", ids.flatten().tolist())
        ids = ids.new_tensor(sorted(set().union(*notes)))
        return rule(Call(call.op, (table, ids, *options), call.kwargs))
    if rule is rows.look_up and first is not None and fits(call.paged[:1], budget_of(call.paged[0])):
        return run(call)  # all ranks gather it together, whichever rows each needs
    if rule is clipping.norm:
        return _norm(context, call)
    if rule is clipping.norm_each:
        return elementwise.one_at_a_time(call, functools.partial(_norm, context))
    if rule not in _SINGLE_RULES and rule not in _LIST_RULES:
        return rule(call)
    elementwise.mark_gradients_read(call)
    if rule in _SINGLE_RULES:
        work = functools.partial(_by_shards, context, rule, call)
    else:
        entry = functools.partial(_by_shards, context, _LIST_RULES[rule])
        work = functools.partial(elementwise.one_at_a_time, call, entry)
    if not (changed := [tensor for tensor in call.written if storage_of(tensor)]):
        return work()
    for tensor in changed:
        assert isinstance(tensor, PagedTensor)
        handle_of(tensor).release_dependents()
    with rendezvous.writing(*(("", "") if rendezvous.is_writing else _describe(call, changed))):
        result = work()
    if op_name(call.op) == "_amp_foreach_non_finite_check_and_unscale_":
        with rendezvous.lock:
            found = call.argument("found_inf").to(context.collectives.device)
            rendezvous.barrier("overflow", "check gradients for overflow")
            call.argument("found_inf").copy_(context.collectives.all_reduce(found, dist.ReduceOp.MAX))
    return result


def gather_norms(context: Context, request: Request) -> bool:
    """One collective for the norms of many tensors, which stay on the device."""
    _, order, pieces = request.key
    collectives, rendezvous = context.collectives, context.rendezvous
    storages: list[Any] = [rendezvous.shards.of(piece) for piece in pieces]
    norms = [torch.linalg.vector_norm(each.values(), order, dtype=sum_dtype(each.dtype)) for each in storages]
    by_rank = torch.stack(norms).to(collectives.device).repeat(collectives.size, 1)
    with rendezvous.lock:
        if rendezvous.agree(request) is None:
            return False
        by_rank = collectives.all_gather(by_rank)().to(context.pager.device)
    totals = torch.linalg.vector_norm(by_rank, order, dim=0) if order else by_rank.sum(0)
    for storage, piece, total in zip(storages, pieces, totals, strict=True):
        storage.norm = (piece.version, order), total
    return True


def _norm(context: Context, call: Call) -> Any:
    """Whoever asks for the norm of one gradient is about to ask for those of all."""
    tensor, order = call.tensors[0], float(call.argument("ord"))
    storage = _whole_storage(context, tensor)
    if storage is None or not tensor.is_floating_point() or call.argument("dim") or call.argument("keepdim"):
        return clipping.norm(call)
    storage.values_of(tensor, Access.READ)
    if storage.norm is None or storage.norm[0] != (storage.version, order):
        storages: list[Any] = [storage]
        if storage.owner is not None and not _torch_private.in_backward():
            storages = list(context.rendezvous.shards.values())
            storages = [
                s for s in storages if s.is_in_use and s.owner is not None and s.dtype.is_floating_point
            ]
        pieces = sorted((each.piece() for each in storages if each.local is not None), key=repr)
        patience = Patience.ENDLESS if storage.is_changing else Patience.LONG
        key, activity = ("norms", order, pieces), f"take the norm of {storage.title}"
        if not gather_norms(context, Request(Op.COLLECTIVE, activity, key, patience=patience)):
            return clipping.norm(call)
    assert storage.norm is not None
    result = storage.norm[1].to(call.argument("dtype") or tensor.dtype, copy=True)
    return [result] if op_name(call.op).startswith("_foreach") else result


def _whole_storage(context: Context, tensor: torch.Tensor) -> ShardedStorage | None:
    storage = storage_of(tensor)
    if storage is None or storage.context is not context or tensor.dtype != storage.dtype:
        return None
    assert isinstance(tensor, PagedTensor)
    return storage if is_whole_block(tensor) and not (tensor.is_conj() or tensor.is_neg()) else None


def _by_shards(context: Context, rule: Rule, call: Call) -> Any:
    elementwise.mark_gradients_read(call)
    storages = [_whole_storage(context, tensor) for tensor in call.tensors]
    operands = list(zip(call.tensors, storages, call.accesses, strict=True))
    lead = next((tensor for tensor, storage, _ in operands if storage), None)
    if lead is None or not _suits_shards(context, call, lead, operands):
        return rule(call)
    result = call.invoke([_local(context, *operand) for operand in operands])
    if call.written:
        return None if result is None else call.written[0]
    local = result[0] if isinstance(result, list | tuple) else result
    assert context.step is not None
    like = torch.empty(lead.numel(), dtype=local.dtype, device="meta")
    made = ShardedStorage(context, next(context.step), "a tensor that the optimizer made", like)
    made.local = local if isinstance(local, PagedTensor) else paged_copy(context.pager, local, local.device)
    tensor = made.new_tensor(lead, Kind.OTHER)
    return [tensor] if isinstance(result, list | tuple) else tensor


def _suits_shards(context: Context, call: Call, lead: torch.Tensor, operands: list[Any]) -> bool:
    """Only in a step are a new tensor, or the values of a whole one, sure to be the same on every rank."""
    usual = {"memory_format": torch.preserve_format, "layout": torch.strided, "device": lead.device}
    keeps_layout = all(call.kwargs.get(name) in (None, value) for name, value in usual.items())
    can_make = context.step and keeps_layout and not call.argument("pin_memory")
    if not (operands[0][1] if call.written else can_make):
        return False
    for tensor, storage, access in operands:
        if storage is None and tensor.numel() == 1 and tensor.dim() <= lead.dim():
            continue
        is_whole_here = is_ordinary(tensor) or (isinstance(tensor, PagedTensor) and not storage_of(tensor))
        is_usable = storage or (context.step and is_whole_here and access is Access.READ)
        if not (is_usable and have_same_layout(tensor, lead)):
            return False
    return True


def _local(context: Context, tensor: torch.Tensor, storage: ShardedStorage | None, access: Access) -> Any:
    if storage is None and tensor.numel() == 1:
        return tensor.view(1) if tensor.dim() > 1 else tensor
    return context.own_slice(tensor) if storage is None else storage.values_of(tensor, access)


def _describe(call: Call, changed: list[torch.Tensor]) -> tuple[str, str]:
    """Ranks that differ in any number would leave a tensor that is partly one thing and partly another."""
    storages = list(filter(None, map(storage_of, changed)))
    may_wait = storages[0].owner is None  # a gradient is changed in every step, by a factor on the device
    values = [item for each in (*call.args, *call.kwargs.values()) for item in _listed(each)]
    read = (t for t, access in zip(call.tensors, call.accesses, strict=True) if access is Access.READ)
    numbers = [value for value in values if not isinstance(value, torch.Tensor)]
    numbers += [tensor.item() for tensor in read if tensor.dim() == 0 and (may_wait or tensor.is_cpu)]
    names = [storage.piece() for storage in storages if storage.values() is not None]
    text = f"{op_name(call.op)}({', '.join(map(str, numbers))})"
    return repr((str(call.op), names, text)), f"change {storages[0].title} by {text[:200]}"


def _listed(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]
