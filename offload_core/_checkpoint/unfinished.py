"""Reads a paged tensor without writing to the swap space, so that a run can be saved from a failing drive."""

import torch

from offload_core._tensor.deferred import Deferred
from offload_core._tensor.paged import PagedTensor, handle_of


def read_up_to_date(tensor: PagedTensor, start: int, memory: torch.Tensor) -> None:
    """Fill `memory` from byte `start` of the tensor's block on.

    An update that was put off has nowhere to leave its results. It runs here on copies, and stays pending.
    """
    handle = handle_of(tensor)
    if handle.block.remote is not None:  # other ranks are served meanwhile, which takes the lock
        handle.bring_up_to_date()
        handle.pager.read(handle.block, [(start, memory)])
        return
    with handle.pager.guard.lock:
        work = handle.pending
        if not (isinstance(work, Deferred) and work.can_preview(handle)):
            handle.bring_up_to_date()
            handle.pager.read(handle.block, [(start, memory)])
            return
        handle.pager.read(handle.block, [(start, memory)])
        work.preview(handle, start, memory)
