"""Copies a block into another engine."""

import torch

from offload_core._paging.handle import Handle, new_block
from offload_core._paging.pager import Pager
from offload_core._tensor.layout import CPU
from offload_core._tensor.paged import PagedTensor, plain_copy, wrap


def moved_handle(tensor: PagedTensor, pager: Pager) -> Handle:
    """Bytes that are still in a model's file stay there."""
    old, block = tensor._handle, tensor._handle.block
    origin = old.untouched_origin()
    new = new_block(pager, block.nbytes, tensor.shape, tensor.itemsize, kind=block.kind, origin=origin)
    if origin is None:
        everything = torch.empty(block.nbytes, dtype=torch.uint8, device="meta")
        for part in everything.split(new.block.page_bytes):
            wrap(new, part, CPU).copy_(plain_copy(wrap(old, part, CPU)))
    return new
