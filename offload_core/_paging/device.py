"""The device cache: a write-back cache over the host's, as that is over the disk.

Nothing here waits for the device. Its memory is torch's, which is reused in the order of the compute stream, so
freeing a buffer only makes that stream wait for the buffer's copies.
"""

import contextlib
import itertools
import operator
from collections.abc import Iterable, Iterator, Sequence

import torch

from offload_core._paging.block import Access, Block, Buffer, Home, Page, Span, Window
from offload_core._paging.eviction import EvictionOrder
from offload_core._paging.staging import Staging
from offload_core._paging.stats import Stats
from offload_core._paging.trace import Trace
from offload_core._sizes import MIB

# Moving a small tensor costs more time than its room is worth, so up to a share of the cache they stay.
_MAX_SMALL_BYTES = 4 * MIB
_SMALL_PER_BUDGET, _SMALL_SHARE = 128, 4
# Uploads run this many of the largest ops ahead, and downloads as far behind.
_OPS_PER_WINDOW = 2
# Updates come in bursts, which reads do not.
_WINDOWS_PER_BUDGET, _READ_WINDOWS_PER_BUDGET = 4, 6


def is_small(nbytes: int, budget_bytes: int) -> bool:
    return nbytes <= min(budget_bytes // _SMALL_PER_BUDGET, _MAX_SMALL_BYTES)


class DeviceCache:
    def __init__(self, staging: Staging, capacity: int, trace: Trace, stats: Stats) -> None:
        self.link = staging.link
        self.capacity = capacity
        self.used_bytes = 0
        self.least_used_bytes = 0  # since a reader last set it
        self.prefetched: dict[Buffer, None] = {}  # uploaded ahead, and not used yet
        self.prefetched_bytes = 0
        self.soonest_evicted_tick: int | None = None  # likewise
        self._staging = staging
        self._trace = trace
        self._stats = stats
        # Each buffer is in one of these three. They are evicted in this order.
        self._leaving: dict[Buffer, None] = {}  # their downloads have started
        self._by_next_use = EvictionOrder[Buffer]()
        self._small: dict[Buffer, None] = {}
        self._leaving_bytes = self._small_bytes = 0
        self._dirty: set[Buffer] = set()  # without the small ones
        # How far copies run from compute. Every byte of it is a byte less that stays cached between steps.
        self.window_bytes = self._largest_op_bytes = 0

    @contextlib.contextmanager
    def pin(self, spans: Sequence[Span]) -> Iterator[dict[Span, Window]]:
        """Hold the spans for an op on the compute stream. They may exceed the budget until it ends."""
        held: dict[Span, Buffer] = {}
        blank, has_run = [], False  # the buffers with pages that the op has yet to fill
        try:
            # What is here already goes first, or making room for the rest could evict it.
            for span in sorted(spans, key=lambda span: span.buffer is None):
                if (buffer := span.buffer) is None:
                    buffer, is_blank = self._load(span)
                    blank += [buffer] * is_blank
                self.use(buffer)
                # Also to read: a fused optimizer declares its gradients written.
                if buffer.download is not None:
                    self.link.compute.wait(buffer.download)
                    buffer.download = None
                buffer.pinned, held[span] = True, buffer
            self._fit_window(sum([s.stop - s.start for s, buffer in held.items() if not buffer.is_small]))
            has_run = True  # an op may raise after it has written
            yield {span: buffer.window for span, buffer in held.items()}
            blank = []
        finally:
            for span, buffer in held.items():
                buffer.pinned = False
                if buffer in blank:
                    self.drop(buffer)
                elif has_run and span.access is not Access.READ:
                    self._mark_dirty(buffer, span.pages)

    def use(self, buffer: Buffer) -> None:
        """Before compute reads it."""
        if buffer.upload is not None:
            self.link.compute.wait(buffer.upload)
            buffer.upload = None
        if buffer in self.prefetched:
            del self.prefetched[buffer]
            self.prefetched_bytes -= buffer.nbytes
            self._stats.prefetch_hits += 1

    def expect(self, buffer: Buffer, tick: int) -> None:
        """File the buffer under its next use."""
        if buffer.is_small:
            return
        if buffer in self._leaving:
            del self._leaving[buffer]
            self._leaving_bytes -= buffer.nbytes
        buffer.next_use_tick = tick
        self._by_next_use.file(buffer, tick)

    def adopt(self, block: Block, storage: torch.UntypedStorage) -> None:
        """Make a new block of device memory that nobody else will write, without a copy."""
        for buffer in buffers_of(block.pages):  # another thread's op may have prefetched its zeros
            self.drop(buffer)
        self.make_room(block.nbytes)
        buffer = Buffer(block.pages, storage, self.link.compute)
        self._add(buffer)
        self._mark_dirty(buffer, block.pages)

    def prefetch(self, span: Span, tick: int) -> bool:
        """Start uploading a span that is due at `tick`, unless the host lacks it or something sooner must go."""
        now, absent = self._trace.tick, []
        for buffer, run in itertools.groupby(span.pages, operator.attrgetter("buffer")):
            if buffer is None:
                absent.append(list(run))
            elif buffer in self._leaving or not now < buffer.next_use_tick <= tick:
                self.expect(buffer, tick)
        for pages in absent:
            nbytes = pages[-1].stop - pages[0].start
            if not (self._staging.has_ready(pages, tick) and self.make_room(nbytes, sooner_than=tick)):
                return False
            buffer = self._fill(pages, pages)
            self._add(buffer)
            self.expect(buffer, tick)
            self.prefetched[buffer] = None
            self.prefetched_bytes += nbytes
        return True

    def clean_ahead(self) -> None:
        """Start downloading the next victims, so that compute will not have to wait for their memory."""
        excess = self.used_bytes - self._leaving_bytes + self.window_bytes - self.capacity
        if excess <= 0 or not self._dirty:
            return
        victims = []
        for buffer in self._by_next_use.furthest_first(self._trace.tick):
            if excess <= 0 or buffer in self.prefetched:
                break
            if not buffer.pinned:
                victims.append(buffer)
                excess -= buffer.nbytes
        for buffer in victims:
            self.write_back(buffer)
            self._by_next_use.remove(buffer)
            self._leaving[buffer] = None
            self._leaving_bytes += buffer.nbytes

    def make_room(self, nbytes: int, sooner_than: int | None = None) -> bool:
        """Evict until `nbytes` fit. A prefetch spares what is needed before its own tick."""
        excess = self.used_bytes + nbytes - self.capacity
        if excess <= 0:
            return True
        now, victims = self._trace.tick, []
        last_resort = self._small if sooner_than is None else ()
        for buffer in itertools.chain(self._leaving, self._by_next_use.furthest_first(now), last_resort):
            is_spared = sooner_than is not None and now < buffer.next_use_tick <= sooner_than
            if not (buffer.pinned or is_spared):
                victims.append(buffer)
                excess -= buffer.nbytes
                if excess <= 0:
                    break
        if excess > 0 and sooner_than is not None:
            return False
        self.evict(victims)
        return True

    def evict(self, buffers: Sequence[Buffer]) -> None:
        """Free the buffers, after saving what is dirty. One that cannot be saved stays."""
        for buffer in buffers:
            self.write_back(buffer)
            self.drop(buffer)

    def write_back(self, buffer: Buffer) -> None:
        """Start downloading the pages whose newest bytes are here."""
        if not buffer.is_dirty:
            return
        dirty = [page for page in buffer.pages if page.home is Home.DEVICE]
        self._staging.download(buffer, dirty, buffer.next_use_tick, after=self.link.compute)
        buffer.is_dirty = False
        self._dirty.discard(buffer)

    def drop(self, buffer: Buffer) -> None:
        """Free the buffer without saving it."""
        self.link.release(buffer)
        if buffer in self.prefetched:
            del self.prefetched[buffer]
            self.prefetched_bytes -= buffer.nbytes
            self._stats.prefetch_discarded += 1
        if buffer.is_small:
            del self._small[buffer]
            self._small_bytes -= buffer.nbytes
        elif buffer in self._leaving:
            del self._leaving[buffer]
            self._leaving_bytes -= buffer.nbytes
        self._by_next_use.remove(buffer)
        self._dirty.discard(buffer)
        if self._trace.tick < buffer.next_use_tick < (self.soonest_evicted_tick or 1 << 62):
            self.soonest_evicted_tick = buffer.next_use_tick
        for page in buffer.pages:
            page.buffer = None
        buffer.pages[0].block.buffer = None
        self.used_bytes -= buffer.nbytes
        self.least_used_bytes = min(self.least_used_bytes, self.used_bytes)

    def _fit_window(self, op_bytes: int) -> None:
        if self._stats.paged_bytes > self.capacity:  # until then, ops are not cut into tiles
            self._largest_op_bytes = max(self._largest_op_bytes, op_bytes)
            windows = _WINDOWS_PER_BUDGET if self._dirty else _READ_WINDOWS_PER_BUDGET
            self.window_bytes = min(_OPS_PER_WINDOW * self._largest_op_bytes, self.capacity // windows)

    def _load(self, span: Span) -> tuple[Buffer, bool]:
        """One buffer for the span, out of those that hold parts of it and of the host's bytes.

        Says whether it has pages that the op is left to fill.
        """
        start, stop = span.pages[0].start, span.pages[-1].stop
        self.evict([part for part in buffers_of(span.pages) if part.start < start or stop < part.stop])
        self.make_room(stop - start)
        parts = buffers_of(span.pages)
        absent = [page for page in span.pages if page.buffer is None]
        # If the op fails, a buffer with blank pages is dropped, so it must not hold the only copy of others.
        needed = absent if parts else [page for page in absent if not span.replaces(page)]
        if not all(page.is_zero for page in needed):
            self._stats.prefetch_misses += 1
        buffer = self._fill(span.pages, needed)
        self.use(buffer)
        for part in parts:
            self.use(part)
            buffer.bytes_of(part.pages).copy_(part.bytes_of(part.pages))
            self.drop(part)
        self._add(buffer)
        if any(part.is_dirty for part in parts):
            self._mark_dirty(buffer, ())
        return buffer, len(needed) < len(absent)

    def _fill(self, pages: list[Page], needed: Sequence[Page]) -> Buffer:
        """A buffer for `pages`, with the bytes of the needed ones on their way."""
        with torch.inference_mode(False):
            memory = torch.empty(pages[-1].stop - pages[0].start, dtype=torch.uint8, device=self.link.device)
        buffer = Buffer(pages, memory.untyped_storage(), self.link.compute)
        stored = [page for page in needed if not page.is_zero]
        if len(stored) < len(needed):
            memory.zero_()
        if stored:
            self._staging.upload(buffer, stored, self._trace.tick)
        return buffer

    def _add(self, buffer: Buffer) -> None:
        block = buffer.pages[0].block
        for page in buffer.pages:
            page.buffer = buffer
        self.used_bytes += buffer.nbytes
        if buffer.nbytes == block.nbytes:
            block.buffer = buffer
            has_room = self._small_bytes + buffer.nbytes <= self.capacity // _SMALL_SHARE
            if has_room and is_small(buffer.nbytes, self.capacity):
                buffer.is_small, self._small[buffer] = True, None
                self._small_bytes += buffer.nbytes
        self.expect(buffer, self._trace.tick)

    def _mark_dirty(self, buffer: Buffer, pages: Iterable[Page]) -> None:
        self._staging.supersede([page for page in pages if page.home is not Home.DEVICE])
        buffer.is_dirty = True
        if not buffer.is_small:
            self._dirty.add(buffer)


def buffers_of(pages: Iterable[Page]) -> list[Buffer]:
    return list({page.buffer: None for page in pages if page.buffer is not None})
