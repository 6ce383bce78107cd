"""Moves whole storages between plain memory and the host cache, around the device cache and the recorded order.

It is for bytes that are written once and read once, in the reverse order, whatever their sizes in this step.
"""

from collections import deque
from typing import NamedTuple

import torch

from accelerators import Event, Stream
from offload_core._paging.block import Access, Block, Window
from offload_core._paging.caches import Caches
from offload_core._paging.handle import Handle
from offload_core._paging.staging import Staging

_FAR_TICK = 1 << 39


class Transfer(NamedTuple):
    """A copy, and both sides of it, which must outlive it."""

    storage: torch.UntypedStorage
    handle: Handle
    stream: Stream | None  # the one in whose order the storage is used and freed
    done: Event | None


class Spill:
    """Not thread-safe: the pager serialises calls."""

    def __init__(self, caches: Caches, device: torch.device) -> None:
        self._caches = caches
        self._host, self._staging = caches.host, Staging(caches.host)
        self._link = None if caches.device is None else caches.device.link
        self._device = device
        self._departing: deque[Transfer] = deque()
        self._departing_bytes = 0

    def send(
        self, storage: torch.UntypedStorage, stream: Stream | None, handle: Handle, position: int
    ) -> None:
        """Copy the storage into a new block. One with a lower position will be needed later."""
        link, window, done = self._link, Window(storage, 0), None
        if link is not None:
            link.join()
            link.begin_downloads(after=stream)
        try:
            for pages, frames in self._staging.stage(
                handle.block.pages, Access.OVERWRITE, _FAR_TICK - position
            ):
                source = window.bytes(pages[0].start, pages[-1].stop)
                if link is None:
                    frames.copy_(source)
                else:
                    done = link.download(frames, source)
                self._staging.receive(pages, done)
        finally:
            if done is not None:
                self._departing.append(Transfer(storage, handle, stream, done))
                self._departing_bytes += handle.block.nbytes
        self._caches.write_ahead()

    def release_sent(self, down_to_bytes: int) -> None:
        while self._departing_bytes > down_to_bytes:
            self.finish(self._departing[0])
            self._departing_bytes -= self._departing.popleft().handle.block.nbytes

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
        link, block, done = self._link, handle.block, None
        with torch.inference_mode(False):
            storage = torch.empty(block.nbytes, dtype=torch.uint8, device=self._device).untyped_storage()
        window = Window(storage, 0)
        if link is not None:
            link.join()
            link.begin_uploads()
        try:
            for pages, frames in self._staging.stage(block.pages, Access.READ, self._caches.trace.tick):
                target = window.bytes(pages[0].start, pages[-1].stop)
                if link is None:
                    target.copy_(frames)
                else:
                    done = link.upload(target, frames)
                    for page in pages:
                        page.upload = done
        except BaseException:
            self.finish(Transfer(storage, handle, None, done))
            raise
        return Transfer(storage, handle, None if link is None else link.compute, done)

    def finish(self, transfer: Transfer) -> None:
        """Only streams wait."""
        if self._link is not None and transfer.done is not None:
            for stream in {self._link.compute, transfer.stream or self._link.compute}:
                stream.wait(transfer.done)
