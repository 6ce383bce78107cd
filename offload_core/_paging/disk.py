"""Moves pages between their frames and the disk, and keeps their state true while they travel."""

import contextlib
import time
from collections.abc import Iterable, Mapping

import torch

from accelerators import Accelerator
from aio_kernels import File, IoQueue, Priority, Request
from offload_core._errors import ConfigError, StorageError
from offload_core._paging.block import Block, Content, Home, Kind, Page
from offload_core._paging.stats import Stats
from offload_core._paging.timeline import Timeline
from offload_core._sizes import KIB, round_up
from offload_core._storage.checksums import Checksums
from offload_core._storage.swap import Extent, SwapSpace

# Rows of a weight are looked up alone, and each must be read with the whole of its granules.
_WEIGHT_GRANULE_BYTES = 8 * KIB


class Disk:
    def __init__(
        self,
        accelerator: Accelerator,
        io: Mapping[str, int],
        swap: SwapSpace,
        timeline: Timeline,
        *,
        checksums: bool,
    ) -> None:
        try:
            self._handle = accelerator.aio_handle(**io)
        except (TypeError, ValueError) as error:
            raise ConfigError(f"The I/O settings cannot be used: {error}") from error
        if not hasattr(self._handle, "queue"):
            raise ConfigError(
                f"The aio_handle() of accelerator {accelerator.name!r} has no `queue`, which the engine does its "
                "I/O through. Derive the handle from aio_kernels.aio_handle."
            )
        self.swap = swap
        self.stats = Stats()
        self.travelling: dict[Page, None] = {}
        self._timeline = timeline
        self._queue: IoQueue = self._handle.queue
        self._takes_checksums = checksums

    def reserve(self, block: Block) -> Extent:
        if block.extent is None:
            block.extent = self.swap.allocate([page.frame_bytes for page in block.pages])
        return block.extent

    def start_read(self, page: Page, priority: Priority) -> None:
        assert page.frame is not None
        (file, offset), nbytes = _locate(page), _read_bytes(page)
        self.travelling[page] = None
        page.request = self._queue.read(file, offset, page.frame.first_bytes(nbytes), priority)
        self._timeline.begin_transfer(page.request, "read", nbytes)

    def start_write(self, page: Page, priority: Priority) -> None:
        slot = self.reserve(page.block).slots[page.index]
        self._take_checksums(page)
        self.travelling[page] = None
        page.request = self._queue.write(slot.file, slot.offset, page.memory, priority)
        self._timeline.begin_transfer(page.request, "write", page.frame_bytes)

    def finish(self, page: Page) -> None:
        """Wait for the page's request. If it failed, the page is as it was before it started."""
        if page.request is None:
            return
        reading = page.content is Content.NOTHING
        try:
            self._wait(page.request, page if reading else None)
            if reading and page.home is Home.SWAP:
                self._check(page)
        except StorageError:
            self._forget_request(page)
            raise
        if reading:
            self.stats.bytes_read += _read_bytes(page)
        elif page.content is Content.DIRTY:
            self.stats.bytes_written += page.frame_bytes
            page.home = Home.SWAP
        page.content = Content.CLEAN
        self._forget_request(page)

    def finish_quietly(self, page: Page) -> None:
        """For background work, whose failure loses nothing: it recurs, and raises, when it matters."""
        with contextlib.suppress(StorageError):
            self.finish(page)

    def abandon(self, page: Page) -> None:
        """Cancel the page's request or, if it is too late for that, let it finish."""
        if page.request is not None and page.request.cancel():
            self._timeline.drop_transfer(page.request)
            self._forget_request(page)
        self.finish_quietly(page)

    def is_idle(self, page: Page) -> bool:
        if page.request is not None and page.request.done():
            self.finish_quietly(page)
        return page.request is None

    def read_around_cache(self, pieces: Iterable[tuple[Page, int, torch.Tensor]]) -> None:
        """Fill each tensor with its page's bytes, from the given byte of the block on."""
        requests = []
        for page, start, target in pieces:
            file, offset = _locate(page)
            first, memory = start - page.start, target
            if page.home is Home.SWAP and page.checksums is not None:
                granule = page.checksums.granule_bytes
                stop = min(round_up(first + len(target), granule), page.frame_bytes)
                if first % granule or stop != first + len(target):
                    first -= first % granule
                    memory = torch.empty(stop - first, dtype=torch.uint8, device="cpu")
            request = self._queue.read(file, offset + first, memory, Priority.DEMAND)
            self._timeline.begin_transfer(request, "read", len(memory))
            requests.append((request, page, first, memory, target, start - page.start - first))
        for request, page, first, memory, target, skipped in requests:
            self._wait(request, page)
            self.stats.bytes_read += len(memory)
            if page.home is Home.SWAP:
                verify(page, memory.numpy().data, first)
            if memory is not target:
                target.copy_(memory[skipped : skipped + len(target)])

    def close(self) -> None:
        self._queue.close()
        self.swap.close()

    def _take_checksums(self, page: Page) -> None:
        if self._takes_checksums:
            assert page.frame is not None
            # Until its second write, nobody knows whether a block is a table.
            is_looked_up = page.block.rows_were_read or (
                page.block.kind is not Kind.GRADIENTS and page.home is not Home.SWAP
            )
            page.checksums = Checksums(
                page.frame.buffer, _WEIGHT_GRANULE_BYTES if is_looked_up else page.frame_bytes
            )

    def _check(self, page: Page) -> None:
        assert page.frame is not None
        if page.checksums is None:  # it was lent out, and may have been changed
            self._take_checksums(page)
        else:
            verify(page, page.frame.buffer)

    def _wait(self, request: Request, page_read: Page | None) -> None:
        began, is_late = time.perf_counter(), self._timeline.is_recording and not request.done()
        try:
            request.expedite()
            request.wait()
        except OSError as error:
            if page_read is not None:
                raise StorageError(f"Reading a paged tensor failed: {error}") from error
            raise StorageError(
                f"Writing to the swap space failed: {error}. The data is still in memory."
            ) from error
        finally:
            self.stats.stall_seconds += time.perf_counter() - began
            self._timeline.end_transfer(request)
            if is_late:
                self._timeline.span("stall", f"wait for a {'write' if page_read is None else 'read'}", began)
        if page_read is not None and page_read.home is Home.SOURCE:
            assert page_read.block.origin is not None
            page_read.block.origin.source.check_unchanged()

    def _forget_request(self, page: Page) -> None:
        page.request = None
        self.travelling.pop(page, None)


def verify(page: Page, data: memoryview, offset: int = 0) -> None:
    if page.checksums is not None and not page.checksums.match(data, offset):
        file, start = _locate(page)
        raise StorageError(
            f"The swap file in {file.path} returned damaged data, between bytes {start} and "
            f"{start + page.frame_bytes}. Check that drive, and go on from a checkpoint."
        )


def _locate(page: Page) -> tuple[File, int]:
    block = page.block
    if page.home is Home.SOURCE:
        assert block.origin is not None
        return block.origin.source.file, block.origin.offset + page.start
    assert block.extent is not None
    return block.extent.slots[page.index][:2]


def _read_bytes(page: Page) -> int:
    # Swap slots are padded for direct I/O; a checkpoint may end with the tensor.
    return page.stop - page.start if page.home is Home.SOURCE else page.frame_bytes
