"""Moves pages between their frames and the disk, and keeps their state true while they travel."""

import contextlib
import mmap
import time
from collections.abc import Iterable, Mapping

import torch

import aio_kernels
from accelerators import Accelerator
from aio_kernels import ALIGNMENT, CHECKSUM_BYTES, File, IoQueue, Priority, Request
from offload_core._errors import ConfigError, StorageError
from offload_core._folders import advice_for
from offload_core._paging.block import Block, Content, Home, Page
from offload_core._paging.stats import Stats
from offload_core._paging.timeline import Timeline
from offload_core._sizes import round_up
from offload_core._storage.mapping import is_mappable, map_slots
from offload_core._storage.swap import Slot, SwapSpace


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
        self.in_flight: dict[Page, None] = {}
        self._timeline = timeline
        self._queue: IoQueue = self._handle.queue
        self._takes_checksums = checksums
        # A backend's own queue need not know `checksums=`. Its bytes are summed on the thread that waits.
        self._queue_sums = checksums and all(
            getattr(getattr(self._queue, name), "__func__", None) is getattr(IoQueue, name)
            for name in ("read", "write")
        )
        self._swap_options = {"checksums": True} if self._queue_sums else {}

    def give_slot(self, page: Page) -> Slot:
        if page.slot is None:
            page.slot = self.swap.allocate(page.frame_bytes)
        return page.slot

    def take_slot(self, page: Page) -> None:
        """Once the bytes there are out of date. So the swap space needs to hold only what the caches do not."""
        if page.slot is not None and page.block.mapping is None:
            self.swap.free(page.slot)
            page.slot, page.home = None, Home.ZERO

    def start_read(self, page: Page, priority: Priority) -> None:
        assert page.frame is not None
        self.in_flight[page] = None
        page.request = self._read(page, 0, page.frame.first_bytes(_read_bytes(page)), priority)

    def start_write(self, page: Page, priority: Priority) -> None:
        slot = self.give_slot(page)
        self.in_flight[page] = None
        page.request = self._queue.write(slot.file, slot.offset, page.memory, priority, **self._swap_options)
        self._timeline.begin_transfer(page.request, "write", page.frame_bytes)

    def finish(self, page: Page) -> None:
        """Wait for the page's request. If it failed, the page is as it was before it started."""
        if page.request is None:
            return
        reading = page.content is Content.NOTHING
        try:
            self._wait(page.request, page if reading else None)
            if reading and self._is_checked(page):
                _verify(page, self._sums(page.request, page))
        except StorageError:
            self._forget_request(page)
            raise
        if reading:
            self.stats.bytes_read += _read_bytes(page)
        elif page.content is Content.DIRTY:
            self.stats.bytes_written += page.frame_bytes
            if self._takes_checksums:
                page.checksums = self._sums(page.request, page)
            page.home = Home.SWAP
        page.content = Content.CLEAN
        self._forget_request(page)

    def finish_quietly(self, page: Page) -> None:
        """For background work, whose failure loses nothing: it recurs, and raises, when it matters."""
        with contextlib.suppress(StorageError):
            self.finish(page)

    def finish_transfers(self, *, only_writes: bool = False) -> None:
        for page in list(self.in_flight):
            if page.content is Content.DIRTY or not only_writes:
                self.finish_quietly(page)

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
            first, memory = start - page.start, target
            if self._is_checked(page) and (first % ALIGNMENT or len(target) % ALIGNMENT):
                stop = round_up(first + len(target), ALIGNMENT)
                first -= first % ALIGNMENT
                memory = torch.empty(stop - first, dtype=torch.uint8, device="cpu")
            request = self._read(page, first, memory, Priority.DEMAND)
            requests.append((request, page, first, memory, target, start - page.start - first))
        for request, page, first, memory, target, skipped in requests:
            self._wait(request, page)
            self.stats.bytes_read += len(memory)
            if self._is_checked(page):
                _verify(page, self._sums(request, memory), first)
            if memory is not target:
                target.copy_(memory[skipped : skipped + len(target)])

    def map(self, block: Block) -> mmap.mmap:
        """Map the block's slots. All its pages must be at home in the swap space, and none in_flight."""
        slots = slots_of(block)
        return map_slots(slots if is_mappable(slots) else self._move_together(block))

    def check_mapping(self, block: Block) -> None:
        """Before the block's mapping is read."""
        if self._takes_checksums:
            for page in block.pages:
                _verify(page, _mapped_sums(page))

    def accept_mapping(self, block: Block) -> None:
        """After the block's mapping may have been written: what it holds now is what later reads must give."""
        if self._takes_checksums:
            for page in block.pages:
                page.checksums = _mapped_sums(page)

    def close(self) -> None:
        self._queue.close()
        self.swap.close()

    def _move_together(self, block: Block) -> list[Slot]:
        """Copy the block to mappable slots. If that fails, it stays where it was."""
        new = spare = self.swap.allocate_mappable([page.frame_bytes for page in block.pages])
        buffer = aio_kernels.locked_empty(block.pages[0].frame_bytes, lock=False)
        try:
            for page, slot in zip(block.pages, new, strict=True):
                memory = buffer[: page.frame_bytes]
                self.read_around_cache([(page, page.start, memory)])
                self._wait(self._queue.write(slot.file, slot.offset, memory, Priority.DEMAND), None)
                self.stats.bytes_written += page.frame_bytes
            spare = slots_of(block)
            for page, slot in zip(block.pages, new, strict=True):
                page.slot = slot
        finally:
            for slot in spare:
                self.swap.free(slot)
        return new

    def _read(self, page: Page, first: int, memory: torch.Tensor, priority: Priority) -> Request:
        file, offset = _locate(page)
        options = self._swap_options if page.home is Home.SWAP else {}
        request = self._queue.read(file, offset + first, memory, priority, **options)
        self._timeline.begin_transfer(request, "read", memory.numel())
        return request

    def _is_checked(self, page: Page) -> bool:
        return self._takes_checksums and page.home is Home.SWAP

    def _sums(self, request: Request, moved: Page | torch.Tensor) -> bytes:
        if self._queue_sums:
            return request.checksums()
        return aio_kernels.checksums((moved.memory if isinstance(moved, Page) else moved).numpy().data)

    def _wait(self, request: Request, page_read: Page | None) -> None:
        began, is_late = time.perf_counter(), self._timeline.is_recording and not request.done()
        try:
            request.expedite()
            request.wait()
        except OSError as error:
            if page_read is not None:
                raise StorageError(f"Reading a paged tensor failed: {error}") from error
            message = f"Writing to the swap space failed: {error}. The data is still in memory."
            raise StorageError(f"{message} {advice_for(error)}".rstrip()) from error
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
        self.in_flight.pop(page, None)


def slots_of(block: Block) -> list[Slot]:
    return [page.slot for page in block.pages if page.slot is not None]


def _mapped_sums(page: Page) -> bytes:
    assert page.block.mapping is not None
    return aio_kernels.checksums(memoryview(page.block.mapping)[page.start : page.start + page.frame_bytes])


def _verify(page: Page, sums: bytes, offset: int = 0) -> None:
    assert page.checksums is not None
    if not page.checksums.startswith(sums, offset // ALIGNMENT * CHECKSUM_BYTES):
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
    assert page.slot is not None
    return page.slot[:2]


def _read_bytes(page: Page) -> int:
    # Swap slots are padded for direct I/O; a checkpoint may end with the tensor.
    return page.stop - page.start if page.home is Home.SOURCE else page.frame_bytes
