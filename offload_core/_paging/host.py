"""The host cache: gives pages frames, on demand or ahead of it, and takes them back."""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence

import torch

from accelerators import Event
from aio_kernels import Priority
from offload_core._errors import StorageError
from offload_core._paging.arena import Arena
from offload_core._paging.block import (
    Access,
    Block,
    Content,
    Frame,
    Home,
    Kind,
    Page,
    Span,
    Window,
    are_adjacent,
)
from offload_core._paging.disk import Disk
from offload_core._paging.eviction import EvictionOrder, choose_victims
from offload_core._paging.trace import Trace
from offload_core._sizes import MIB

# Work that is only a hint looks at this many pages, so its cost does not grow with the cache.
_HINT_PAGES = 48
_MAX_CLEAN_RESERVE_BYTES = 256 * MIB
_NEVER = 1 << 52  # a tick


def write_ahead_bytes(capacity: int) -> int:
    return min(capacity // 4, _MAX_CLEAN_RESERVE_BYTES)


class HostCache:
    def __init__(self, arena: Arena, disk: Disk, trace: Trace) -> None:
        self.arena = arena
        self.disk = disk
        self.prefetched: dict[Page, None] = {}  # fetched ahead, and not used yet
        self.may_be_dirty = False  # a hint, which spares inference the search for pages to save
        self._resident = EvictionOrder[Page]()
        self._trace = trace
        self._stats = disk.stats
        self._recycled: Event | None = None  # until this is done, copies may be using frames that are free

    @property
    def is_oversubscribed(self) -> bool:
        """Until this is true the cache can hold everything, and nothing need be written."""
        return self._stats.paged_bytes > self.arena.capacity

    @property
    def batch_bytes(self) -> int:
        """For work that goes through the cache piece by piece."""
        return self.arena.capacity // 8

    @contextlib.contextmanager
    def pin(
        self, spans: Sequence[Span], meanwhile: Callable[[], None] | None = None
    ) -> Iterator[dict[Span, Window]]:
        """Hold each span's pages side by side. `meanwhile` runs once their reads have started."""
        try:
            self._hold(spans)
            if meanwhile is not None:
                meanwhile()
            windows = {}
            for span in spans:
                self._await(span)
                windows[span] = _window(span)
                if span.access is Access.READ and len(span.pages) == len(span.block.pages):
                    span.block.window, span.block.was_read_whole = windows[span], True
            yield windows
            for span in spans:
                if span.access is Access.OVERWRITE:
                    for page in span.pages:
                        self._mark_dirty(page)
        finally:
            self._set_pinned(spans, False)

    def prefetch(self, span: Span, tick: int) -> bool:
        """Start reading a span that is due at `tick`, unless that would wait or evict something sooner."""
        # A pinned page with no bytes is about to be overwritten. As a prefetch, it could be dropped unsaved.
        absent = [
            page for page in span.pages if page.is_on_disk_only and not (page.pinned or span.replaces(page))
        ]
        self.expect(span.pages, tick)
        if not absent:
            return True
        now = self._trace.tick

        def can_wait(page: Page) -> bool:
            return not (page.pinned or now < page.next_use_tick <= tick or page in self.prefetched)

        def may_evict(page: Page) -> bool:
            return can_wait(page) and self._is_at_rest(page) and page.content is not Content.DIRTY

        if not span.on_device:
            self._place_whole(span.block, tick, may_evict)
        if not are_adjacent(span.pages):
            can_move = not span.on_device and all(self._is_at_rest(page) for page in span.pages)
            pages = span.pages if can_move else [page for page in absent if page.frame is None]
            if pages and not self.place(pages, may_evict, _HINT_PAGES):
                # The clean pages may lie apart. Saving a run of neighbours lets the next try succeed.
                self._write_ahead(self._victims_for(pages, can_wait, _HINT_PAGES) or ())
                return False
        for page in absent:
            self.prefetched[page] = None
            self.disk.start_read(page, Priority.BACKGROUND)
        return True

    def expect(self, pages: Iterable[Page], tick: int) -> None:
        """File the pages under their next use."""
        for page in pages:
            page.next_use_tick = tick
            if page.frame is not None:
                self._resident.file(page, tick)

    def load(self, span: Span) -> None:
        """Start reading a span to stay, if it fits in free memory."""
        absent = [page for page in span.pages if page.frame is None and page.is_on_disk_only]
        if absent and self.place(absent, _is_unpinned, seeds=0):
            for page in absent:
                self.disk.start_read(page, Priority.BACKGROUND)

    def mark_used(self, span: Span) -> bool:
        """File the span's pages under their next use. Says whether any had been prefetched."""
        hit = False
        for page in span.pages:
            if page.frame is not None:
                self._resident.file(page, page.next_use_tick)
            if page in self.prefetched:
                del self.prefetched[page]
                hit = True
        return hit

    def clean_ahead(self) -> None:
        """Start writing the next victims, so that taking their frames will not have to wait."""
        victims = []
        wanted = write_ahead_bytes(self.arena.capacity) - (self.arena.capacity - self.arena.used_bytes)
        for page in itertools.islice(self._resident.furthest_first(self._trace.tick), _HINT_PAGES):
            if wanted <= 0:
                break
            wanted -= page.frame_bytes
            victims.append(page)
        self._write_ahead(victims)

    def check_dirty(self) -> None:
        self.may_be_dirty = self.may_be_dirty and any(p.content is Content.DIRTY for p in self._resident)

    def read(self, block: Block, pieces: Iterable[tuple[int, torch.Tensor]]) -> None:
        """Fill each byte tensor from the given byte of the block on, leaving the cache as it is."""
        from_disk = []
        for start, memory in pieces:
            for part in Span(block, start, start + memory.numel(), Access.READ).split():
                page, target = part.pages[0], memory[part.start - start : part.stop - start]
                if page.content is not Content.NOTHING:
                    _await_download(page)
                    target.copy_(page.memory[part.start - page.start : part.stop - page.start])
                elif page.home is Home.ZERO:
                    target.zero_()
                else:
                    from_disk.append((page, part.start, target))
        self.disk.read_around_cache(from_disk)

    def evict(self, pages: Sequence[Page]) -> None:
        """Take the pages' frames, after saving what is dirty. A page that cannot be saved stays."""
        for page in pages:
            if page.content is Content.DIRTY and page.request is None:
                _await_download(page)
                if page.slot is None and not self._find_spare_slot(page, pages):
                    self.disk.finish_transfers()
                    self._take_slots(self._resident, pages)
                self.disk.start_write(page, Priority.DEMAND)
        for page in pages:
            if page.content is Content.DIRTY:
                self.disk.finish(page)
            self.drop(page)

    def drop(self, page: Page, after_copies: Event | None = None) -> None:
        """Take the page's frame without saving it. Given an event that follows its copies, do not wait for them."""
        if page.frame is None:
            return
        page.block.window = None
        self.disk.abandon(page)
        if after_copies is None:
            _await_copies(page)
        else:
            self._recycled = after_copies
        if page in self.prefetched:
            del self.prefetched[page]
            self._stats.prefetch_discarded += 1
        self._resident.remove(page)
        frame, page.frame, page.content = page.frame, None, Content.NOTHING
        self.arena.free(frame)
        page.upload = page.download = None

    def empty(self) -> None:
        self.evict(list(self._resident))
        self._await_recycled()
        self.arena.drop_empty_slabs()

    def shrink(self, capacity: int) -> None:
        """Give whole slabs back to the system, until the rest are within the new capacity."""
        self._await_recycled()
        while self.arena.slab_bytes > capacity:
            frames = [page.frame for page in self._resident if page.frame is not None]
            newest = max((frame.slab.number for frame in frames), default=0)
            self.evict([frame.page for frame in frames if frame.slab.number == newest and frame.page])
            self.arena.drop_empty_slabs()
        self.arena.capacity = capacity

    def _write_ahead(self, victims: Iterable[Page]) -> None:
        """The victims then stay first in line.

        Otherwise each newly updated page, whose use is further off still, would take their place, and
        everything would be written however little had to go.
        """
        now = self._trace.tick
        for page in victims:
            if page.content is Content.DIRTY and page.request is None and self._is_at_rest(page):
                if page.slot is None and not self._find_spare_slot(page):
                    return
                with contextlib.suppress(StorageError):  # evicting the page will raise it
                    self.disk.start_write(page, Priority.BACKGROUND)
                    self.expect([page], _NEVER + now + abs(page.next_use_tick - now))

    def _await_recycled(self) -> None:
        if self._recycled is not None:
            self._recycled.synchronize()
            self._recycled = None

    def _hold(self, spans: Sequence[Span]) -> None:
        scattered = []
        for span in spans:
            if are_adjacent(span.pages):
                self._set_pinned([span], True)
            else:
                scattered.append(span)
        for span in sorted(scattered, key=lambda span: -span.frame_bytes):
            if not (self._place_apart(span) or self.place(span.pages, _is_unpinned)):
                self._place_as_one_run(spans)
                break
            self._set_pinned([span], True)
        for span in spans:
            self._fill(span)

    def _place_apart(self, span: Span) -> bool:
        """A tile's own pages already have the forecast that follows this use, and would be the first victims."""
        own = {page for page in span.pages if page.frame is not None}
        is_tile = len(span.pages) < len(span.block.pages) and span.frame_bytes <= 2 * self.batch_bytes
        if not (own and is_tile):
            return False
        return self.place(span.pages, lambda page: not page.pinned and page not in own, _HINT_PAGES)

    def _place_whole(self, block: Block, tick: int, may_evict: Callable[[Page], bool]) -> None:
        """A weight that is updated tile by tile and then used whole would otherwise be copied together."""
        pages = block.pages
        if not block.was_read_whole or block.frame_bytes > self.batch_bytes or are_adjacent(pages):
            return
        if all(self._is_at_rest(page) for page in pages):
            self.expect(pages, tick)
            self.place(pages, may_evict, _HINT_PAGES)

    def _place_as_one_run(self, spans: Sequence[Span]) -> None:
        """For when the spans' own pins, or the slabs' ends, are in the way. Whatever fits succeeds."""
        self._set_pinned(spans, False)
        pages = [page for span in spans for page in span.pages]
        if not self.place(pages, _is_unpinned):
            self.empty()
            placed = self.place(pages, _is_unpinned)
            assert placed
        self._set_pinned(spans, True)

    def place(
        self,
        pages: Sequence[Page],
        may_evict: Callable[[Page], bool],
        seeds: int | None = None,
        *,
        for_download: bool = False,
    ) -> bool:
        if not for_download:
            self._await_recycled()
        frames = self.arena.take(pages)
        if frames is None:
            if (victims := self._victims_for(pages, may_evict, seeds)) is None:
                return False
            try:
                self.evict(victims)
            except StorageError:
                self._compact()
                if (frames := self.arena.take(pages)) is None:
                    raise
            frames = frames or self.arena.take(pages)
            assert frames is not None
        try:
            for page, frame in zip(pages, frames, strict=True):
                self._move(page, frame)
        finally:
            for page, frame in zip(pages, frames, strict=True):
                if page.frame is not frame:  # interrupted
                    self.arena.free(frame)
        return True

    def _compact(self) -> None:
        """Close the gaps between frames. It is slow, and only for when the swap space can take no more."""
        self._await_recycled()
        offsets = {page: page.frame.offset for page in self._resident if page.frame and not page.pinned}
        for page in sorted(offsets, key=offsets.__getitem__):
            if page.frame is not None and page.frame.before is not None and page.frame.before.page is None:
                self.disk.finish_quietly(page)
                _await_copies(page)
                page.block.window = None
                self.arena.slide(page)

    def _victims_for(
        self, pages: Sequence[Page], may_evict: Callable[[Page], bool], seeds: int | None
    ) -> list[Page] | None:
        now = self._trace.tick
        candidates = itertools.islice(self._resident.furthest_first(now), seeds)
        return choose_victims(candidates, sum(page.frame_bytes for page in pages), now, may_evict)

    def _move(self, page: Page, frame: Frame) -> None:
        previous, page.block.window = page.frame, None
        if previous is not None:
            self.disk.finish_quietly(page)
            _await_copies(page)
            if page.content is not Content.NOTHING:
                frame.first_bytes(frame.nbytes).copy_(page.memory)
        page.frame = frame
        self._resident.file(page, page.next_use_tick)
        if previous is not None:
            self.arena.free(previous)

    def _fill(self, span: Span) -> None:
        hit, missed = self.mark_used(span), False
        for page in span.pages:
            if page.is_on_disk_only and not span.replaces(page):
                self.disk.start_read(page, Priority.DEMAND)
                missed = True
            elif page.request is not None and page.content is Content.NOTHING:
                page.request.expedite()
        if missed:
            self._stats.prefetch_misses += 1
        elif hit:
            self._stats.prefetch_hits += 1

    def _await(self, span: Span) -> None:
        for page in span.pages:
            if span.access is Access.READ:
                _await_download(page)
            else:
                _await_copies(page)
                if page.content is not Content.NOTHING or span.replaces(page):
                    self.disk.abandon(page)
            if page.content is Content.NOTHING and not span.replaces(page):
                if page.home is Home.ZERO:
                    page.memory.zero_()
                    page.content = Content.CLEAN
                else:
                    self.disk.finish(page)
            # Marked before the op, which may raise after it has written.
            if span.access is not Access.READ and page.content is Content.CLEAN:
                self._mark_dirty(page)

    def _mark_dirty(self, page: Page) -> None:
        page.content, self.may_be_dirty = Content.DIRTY, True
        self.disk.take_slot(page)

    def _find_spare_slot(self, page: Page, victims: Sequence[Page] = ()) -> bool:
        """Give the page a slot, if that costs neither a write nor the room that a checkpoint and a result need."""
        swap = self.disk.swap
        if not swap.has_gap(page.frame_bytes):  # state that was prefetched is about to change anyway
            self._take_slots(
                [other for other in self.prefetched if other.block.kind is Kind.OPTIMIZER], victims
            )
        if swap.has_gap(page.frame_bytes) or swap.free_disk_bytes() >= 2 * self._stats.paged_bytes:
            with contextlib.suppress(StorageError):
                self.disk.give_slot(page)
        return page.slot is not None

    def _take_slots(self, pages: Iterable[Page], spared: Sequence[Page]) -> None:
        """Cached pages give up their copies in the swap space, and will have to be written again."""
        for page in set(pages).difference(spared):
            if self.disk.is_idle(page) and page.content is Content.CLEAN and page.home is Home.SWAP:
                self.prefetched.pop(page, None)
                self._mark_dirty(page)

    def _is_at_rest(self, page: Page) -> bool:
        return not (
            page.pinned
            or (page.request is not None and not self.disk.is_idle(page))
            or (page.upload is not None and not page.upload.done())
            or (page.download is not None and not page.download.done())
        )

    @staticmethod
    def _set_pinned(spans: Iterable[Span], pinned: bool) -> None:
        for span in spans:
            for page in span.pages:
                page.pinned = pinned


def _is_unpinned(page: Page) -> bool:
    return not page.pinned


def _await_download(page: Page) -> None:
    """Before the frame is read."""
    if page.download is not None:
        page.download.synchronize()
        page.download = None


def _await_copies(page: Page) -> None:
    """Before the frame is written or given up."""
    _await_download(page)
    if page.upload is not None:
        page.upload.synchronize()
        page.upload = None


def _window(span: Span) -> Window:
    first = span.pages[0]
    assert first.frame is not None
    storage, shift = first.frame.slab.window
    return Window(storage, shift + first.frame.offset - first.start)
