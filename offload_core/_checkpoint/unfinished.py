"""Reads a paged tensor without writing to the swap space, so that a run can be saved from a failing drive."""

import torch

from offload_core._paging.block import Access
from offload_core._tensor.deferred import Deferred
from offload_core._tensor.layout import CPU, first_byte
from offload_core._tensor.paged import PagedTensor
from offload_core._tensor.tiles import cuts


def read_up_to_date(tensor: PagedTensor, start: int, memory: torch.Tensor) -> None:
    """Fill `memory` from byte `start` of the tensor's block on.

    An update that was put off has nowhere to leave its results. It runs here on copies, and stays pending.
    """
    handle = tensor._handle
    if handle.block.remote is not None:  # other ranks are served meanwhile, which takes the lock
        handle.bring_up_to_date()
        handle.pager.read(handle.block, [(start, memory)])
        return
    with handle.pager.lock:
        work = handle.pending
        if not isinstance(work, Deferred) or (index := _result_index(work, tensor)) is None:
            handle.bring_up_to_date()
            handle.pager.read(handle.block, [(start, memory)])
            return
        handle.pager.read(handle.block, [(start, memory)])
        lead = work._tensors[0]
        assert isinstance(lead, PagedTensor)
        # The same tiles as the update's own, because a vector kernel may round its last elements differently.
        for cut in list(cuts(lead, work._tensors, on_host=True))[work._tiles_done :]:
            tile = cut(work._tensors[index])
            tile_start = first_byte(tile)
            low, high = max(start, tile_start), min(start + len(memory), tile_start + tile.nbytes)
            if low < high:
                copies = [_copy_as_it_is(cut(operand)) for operand in work._tensors]
                work._kernel(copies)
                memory[low - start : high - start] = _bytes(copies[index])[
                    low - tile_start : high - tile_start
                ]


def _result_index(work: Deferred, tensor: PagedTensor) -> int | None:
    """Which of the work's results shares the tensor's block, if the work can run on copies."""
    if work.can_resolve() and work.can_wait and all(operand.is_contiguous() for operand in work._tensors):
        for index, (operand, access) in enumerate(zip(work._tensors, work._accesses, strict=True)):
            if isinstance(operand, PagedTensor) and operand._handle is tensor._handle:
                return None if access is Access.READ else index
    return None


def _copy_as_it_is(tile: torch.Tensor) -> torch.Tensor:
    assert isinstance(tile, PagedTensor)
    copy = torch.empty(tile.shape, dtype=tile.dtype, device=CPU)
    tile._handle.pager.read(tile._handle.block, [(first_byte(tile), _bytes(copy))])
    return copy


def _bytes(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.view(-1).view(torch.uint8)
