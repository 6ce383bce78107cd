"""Gives every rank rank 0's values, whole or sharded."""

from collections.abc import Hashable, Iterator
from typing import Any

import torch

from offload_core._paging.block import Kind, Origin
from offload_core._ranks.storage import Context, ShardedStorage
from offload_core._sizes import MIB
from offload_core._tensor.layout import flattened, is_dense
from offload_core._tensor.paged import PagedTensor, handle_of, is_whole_block, plain_copy
from offload_core._torch_private import foreach_copy


def scatter(context: Context, name: Hashable, title: str, weight: torch.Tensor) -> ShardedStorage:
    storage = ShardedStorage(context, name, title, weight)
    if (origin := _common_origin(context, title, weight)) is not None:
        offset = origin.offset + storage.share.start * weight.itemsize
        storage.new_local(Kind.PARAMETERS, origin=Origin(origin.source, offset))
    else:
        storage.new_local(Kind.PARAMETERS)
        for start, memory in _chunks_of_rank_0(context, title, weight):
            storage.keep_own_bytes(start, memory)
    return storage


def broadcast(context: Context, tensors: dict[str, torch.Tensor]) -> None:
    small = []
    for title, tensor in tensors.items():
        if not is_dense(tensor) or (tensor.nbytes <= MIB and not isinstance(tensor, PagedTensor)):
            small.append((title, tensor))
        elif _common_origin(context, title, tensor) is None:
            for start, memory in _chunks_of_rank_0(context, title, tensor):
                if context.collectives.rank != 0:
                    flattened(tensor).view(torch.uint8)[start : start + len(memory)].copy_(memory)
    broadcast_together(context, small, compares=True)


def broadcast_together(context: Context, named: list[tuple[str, Any]], *, compares: bool) -> list[str]:
    """In one collective. To say which of them differed, the host waits for the device."""
    if not named:
        return []
    named = sorted(named, key=lambda item: -item[1].itemsize)  # keeps them aligned
    targets, sizes = [tensor.data for _, tensor in named], [tensor.nbytes for _, tensor in named]
    plain = [(plain_copy(t) if isinstance(t, PagedTensor) else t).contiguous() for t in targets]
    own = torch.cat([flattened(t).view(torch.uint8).to(context.collectives.device) for t in plain])
    new = context.from_rank_0("small", "share small tensors", own.clone() if compares else own)
    if compares and torch.equal(own, new):
        return []
    values = [part.view(t.dtype).view(t.shape) for t, part in zip(targets, new.split(sizes), strict=True)]
    if not compares:
        foreach_copy(targets, values)
        return []
    are_same = map(torch.equal, own.split(sizes), new.split(sizes))
    differing = [index for index, is_same in enumerate(are_same) if not is_same]
    for index in differing:  # a constant may be expanded, and cannot be written
        with torch.inference_mode(targets[index].is_inference()):
            targets[index].copy_(values[index])
    return [named[index][0] for index in differing]


def _common_origin(context: Context, title: str, tensor: torch.Tensor) -> Origin | None:
    """Where the tensor is in a pretrained model's file, if that is the very same file for all ranks."""
    origin = None
    if isinstance(tensor, PagedTensor) and is_whole_block(tensor):
        origin = handle_of(tensor).untouched_origin()
    own = origin and (origin.source.identity, origin.offset)
    activity = f"offload {title}, {tensor.dtype} of shape {tuple(tensor.shape)}"
    notes = context.rendezvous.barrier((tensor.shape, tensor.stride(), tensor.dtype), activity, own)
    return origin if all(note == own for note in notes) else None


def _chunks_of_rank_0(
    context: Context, title: str, tensor: torch.Tensor
) -> Iterator[tuple[int, torch.Tensor]]:
    for index, chunk in enumerate(flattened(tensor).view(torch.uint8).split(context.chunk_bytes)):
        memory = context.collectives.empty(len(chunk))
        if context.collectives.rank == 0:
            memory.copy_(chunk)
        yield index * context.chunk_bytes, context.from_rank_0("offload", f"offload {title}", memory)
        context.pager.heap.note_turnover(len(chunk))
