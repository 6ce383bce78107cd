"""Moves whole storages between plain memory and the host cache, around the device cache and the recorded order.

It is for bytes that are written once and read once, in the reverse order, whatever their sizes in this step.
"""

from collections import deque

import torch

from accelerators import Stream
from offload_core._paging.block import Block, Buffer
from offload_core._paging.caches import Caches
from offload_core._paging.handle import Handle

_FAR_TICK = 1 << 39


class Transfer(Buffer):
    """Both sides of a copy, which must outlive it."""

    def __init__(self, handle: Handle, storage: torch.UntypedStorage, stream: Stream) -> None:
        super().__init__(handle.block.pages, storage, stream)
        self.handle = handle


class Spill:
    """Not thread-safe: the pager serialises calls."""

    def __init__(self, caches: Caches, device: torch.device) -> None:
        self._caches = caches
        self._host, self._staging, self._link = caches.host, caches.staging, caches.link
        self._device = device
        self._departing: deque[Transfer] = deque()
        self._departing_bytes = 0

    def send(
        self, storage: torch.UntypedStorage, stream: Stream | None, handle: Handle, position: int
    ) -> None:
        """Copy the storage into a new block. One with a lower position will be needed later."""
        self._link.join()
        transfer = Transfer(handle, storage, stream or self._link.compute)
        try:
            self._staging.download(transfer, transfer.pages, _FAR_TICK - position, after=transfer.stream)
        finally:
            if transfer.download is not None and not transfer.download.done():
                self._departing.append(transfer)
                self._departing_bytes += transfer.nbytes
        self._caches.clean_ahead()

    def release_sent(self, down_to_bytes: int) -> None:
        while self._departing_bytes > down_to_bytes:
            self.finish(self._departing[0])
            self._departing_bytes -= self._departing.popleft().nbytes

    def read_ahead(self, block: Block) -> bool:
        """Start the block's disk reads, if there is room. Says whether it is all in RAM."""
        soon = self._caches.trace.tick + 1
        self._host.expect(block.pages, soon)
        is_ready = self._staging.has_ready(block.pages, soon)
        for page in block.pages:  # they are on no plan, and would be taken for prefetches in vain
            self._host.prefetched.pop(page, None)
        return is_ready

    def fetch(self, handle: Handle) -> Transfer:
        """Start copying the block into plain memory. `finish` the result before it is used or dropped."""
        self._link.join()
        with torch.inference_mode(False):
            memory = torch.empty(handle.block.nbytes, dtype=torch.uint8, device=self._device)
        transfer = Transfer(handle, memory.untyped_storage(), self._link.compute)
        self._staging.upload(transfer, transfer.pages, self._caches.trace.tick)
        return transfer

    def finish(self, transfer: Transfer) -> None:
        self._link.release(transfer)
