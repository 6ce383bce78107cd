"""The device cache: mirrors of spans, filled from the host cache on a stream of their own.

It writes through: what an op writes goes straight back to the host on a third stream, so a
mirror is never the only copy and can always be dropped.
"""

import contextlib
from collections import deque
from collections.abc import Callable, Iterator, Sequence

import torch

from accelerators import Accelerator, Event, Stream
from offload_core._errors import OffloadError
from offload_core._paging.block import Access, Block, Content, Span, Window
from offload_core._paging.eviction import EvictionOrder
from offload_core._paging.host import HostCache
from offload_core._paging.order import Order
from offload_core._paging.stats import Stats

# Kernels choose their code by alignment, so a mirror keeps the alignment that a plain tensor has.
_ALIGNMENT = 512


class Mirror:
    def __init__(self, span: Span, device: torch.device, owner: Stream) -> None:
        self.block, self.start, self.stop = span.block, span.start, span.stop
        padding = span.start % _ALIGNMENT
        self.nbytes = padding + span.stop - span.start
        with torch.inference_mode(False):
            memory = torch.empty(self.nbytes, dtype=torch.uint8, device=device)
        self.window = Window(memory.untyped_storage(), padding - span.start)
        self.owner = owner  # the stream in whose order this memory is reused once it is freed
        self.upload: Event | None = None
        self.download: Event | None = None
        self.next_use_tick = 0
        self.pinned = False


class DeviceCache:
    def __init__(
        self, accelerator: Accelerator, capacity: int, host: HostCache, order: Order, stats: Stats
    ) -> None:
        self.capacity = capacity
        self.used_bytes = 0
        self._accelerator = accelerator
        self._device = accelerator.device
        self._host = host
        self._order = order
        self._stats = stats
        self._uploads = accelerator.new_stream()
        self._downloads = accelerator.new_stream()
        self._mirrors: dict[Block, list[Mirror]] = {}
        self._by_next_use = EvictionOrder[Mirror]()
        self._prefetched: set[Mirror] = set()
        self._departing: deque[tuple[torch.Tensor, Event]] = deque()  # gradients on their way to the host
        self._departing_bytes = 0

    @property
    def held_bytes(self) -> int:
        return self.used_bytes + self._departing_bytes

    def holds(self, span: Span) -> bool:
        return self._find(span) is not None

    @contextlib.contextmanager
    def pin(self, spans: Sequence[Span], meanwhile: Callable[[], None]) -> Iterator[list[Window]]:
        """Mirror the spans for an op on the current stream. They may exceed the budget until it ends."""
        compute = self._compute_stream()
        mirrors: list[Mirror] = []
        succeeded = False
        try:
            for span in spans:
                mirrors.append(self._acquire(span, compute))
            meanwhile()
            yield [mirror.window for mirror in mirrors]
            for span, mirror in zip(spans, mirrors, strict=True):
                if span.access is not Access.READ:
                    self.invalidate(span, keep=mirror)
                    self._write_through(span, mirror)
            succeeded = True
        finally:
            finished = compute.record()
            for span, mirror in zip(spans, mirrors, strict=False):
                mirror.pinned = False
                mirror.owner.wait(finished)  # in case the op ran on another stream
                if span.access is not Access.READ and not succeeded:
                    self._drop(mirror)
            self._make_room(0)

    def prefetch(self, span: Span, tick: int) -> bool:
        """Start copying a span that is due at `tick`, once the host has it and there is room."""
        if (mirror := self._find(span)) is not None:
            self._file(mirror, tick)
            return True
        if any(page.pinned for page in span.pages):
            return False  # the op that is starting may write them
        if not all(self._host.is_readable(page) for page in span.pages):
            return not any(page.request or page.download for page in span.pages)  # else: ask again later
        if not self._make_room(_ALIGNMENT + span.stop - span.start, sooner_than=tick):
            return False
        mirror = self._new_mirror(span, self._compute_stream(), tick)
        self._prefetched.add(mirror)
        with self._dropped_on_failure(mirror):
            for part in span.split():
                page = part.pages[0]
                self._upload(part, page.memory[part.start - page.start : part.stop - page.start], mirror)
        return True

    def store(self, span: Span, memory: torch.Tensor) -> None:
        """Start copying device bytes into `span`, and keep them alive until that is done."""
        self.invalidate(span)
        try:
            self._download(span, memory)
        finally:
            self._departing.append((memory, self._downloads.record()))
            self._departing_bytes += memory.numel()
        self._release_departed(down_to_bytes=self.capacity // 4)
        self._make_room(0)

    def hold_compute_for_stores(self) -> None:
        """For when someone else still has the bytes that were given to `store`, and may write to them."""
        if self._departing:
            self._compute_stream().wait(self._departing[-1][1])

    def invalidate(self, span: Span, keep: Mirror | None = None) -> None:
        for mirror in list(self._mirrors.get(span.block, ())):
            if mirror is not keep and mirror.start < span.stop and span.start < mirror.stop:
                self._drop(mirror)

    def drop_block(self, block: Block) -> None:
        for mirror in list(self._mirrors.get(block, ())):
            self._drop(mirror)

    def discard_prefetches(self, keep: Sequence[Span]) -> None:
        for mirror in self._prefetched - {self._find(span) for span in keep}:
            self._drop(mirror)

    def finish_downloads(self) -> None:
        self._release_departed(down_to_bytes=0)

    def _compute_stream(self) -> Stream:
        if self._accelerator.device != self._device:
            raise OffloadError(
                f"This engine computes on {self._device}, but this thread's current device is "
                f"{self._accelerator.device}. Select {self._device} in each thread that uses the model."
            )
        return self._accelerator.current_stream()

    def _find(self, span: Span) -> Mirror | None:
        for mirror in self._mirrors.get(span.block, ()):
            if mirror.start <= span.start and span.stop <= mirror.stop:
                return mirror
        return None

    def _acquire(self, span: Span, compute: Stream) -> Mirror:
        tick = span.pages[0].next_use_tick
        mirror = self._find(span)
        if mirror is None:
            self._make_room(_ALIGNMENT + span.stop - span.start)
            mirror = self._new_mirror(span, compute, tick)
            if span.access is not Access.OVERWRITE:
                with self._dropped_on_failure(mirror):
                    self._upload_on_demand(span, mirror)
        else:
            self._file(mirror, tick)
            if self._host.mark_used(span) or mirror in self._prefetched:
                self._stats.prefetch_hits += 1
            self._prefetched.discard(mirror)
        if mirror.upload is not None:
            compute.wait(mirror.upload)
        if mirror.download is not None and span.access is not Access.READ:
            compute.wait(mirror.download)
        mirror.pinned = True
        return mirror

    def _new_mirror(self, span: Span, owner: Stream, tick: int) -> Mirror:
        mirror = Mirror(span, self._device, owner)
        # The memory may have been freed by an op that is still running.
        self._uploads.wait(owner.record())
        self._mirrors.setdefault(span.block, []).append(mirror)
        self.used_bytes += mirror.nbytes
        self._file(mirror, tick)
        return mirror

    @contextlib.contextmanager
    def _dropped_on_failure(self, mirror: Mirror) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self._drop(mirror)
            raise

    def _upload_on_demand(self, span: Span, mirror: Mirror) -> None:
        for part in Span(span.block, span.start, span.stop, Access.READ).split(self._host.batch_bytes):
            with self._host.pin([part]) as (window,):
                self._upload(part, window.bytes(part.start, part.stop), mirror)

    def _upload(self, part: Span, host_memory: torch.Tensor, mirror: Mirror) -> None:
        self._uploads.copy(mirror.window.bytes(part.start, part.stop), host_memory)
        mirror.upload = self._uploads.record()
        for page in part.pages:
            page.upload = mirror.upload

    def _write_through(self, span: Span, mirror: Mirror) -> None:
        try:
            self._download(span, mirror.window.bytes(span.start, span.stop))
        finally:
            mirror.download = self._downloads.record()

    def _download(self, span: Span, memory: torch.Tensor) -> None:
        self._downloads.wait(self._compute_stream().record())
        for part in Span(span.block, span.start, span.stop, Access.OVERWRITE).split(self._host.batch_bytes):
            with self._host.pin([part]) as (window,):
                source = memory[part.start - span.start : part.stop - span.start]
                self._downloads.copy(window.bytes(part.start, part.stop), source)
                landed = self._downloads.record()
                for page in part.pages:
                    page.download, page.content = landed, Content.DIRTY

    def _release_departed(self, down_to_bytes: int) -> None:
        while self._departing and (self._departing_bytes > down_to_bytes or self._departing[0][1].done()):
            self._departing[0][1].synchronize()
            self._departing_bytes -= self._departing.popleft()[0].numel()

    def _make_room(self, nbytes: int, sooner_than: int | None = None) -> bool:
        """Evict until `nbytes` fit. A prefetch spares what is needed before its own tick."""
        excess = self.held_bytes + nbytes - self.capacity
        now = self._order.tick
        victims = []
        for mirror in self._by_next_use.furthest_first(now):
            if excess <= 0:
                break
            spared = sooner_than is not None and now < mirror.next_use_tick <= sooner_than
            if not mirror.pinned and not spared:
                victims.append(mirror)
                excess -= mirror.nbytes
        if excess > 0:
            if sooner_than is not None:
                return False
            self.finish_downloads()
        for mirror in victims:
            self._drop(mirror)
        return True

    def _file(self, mirror: Mirror, tick: int) -> None:
        mirror.next_use_tick = tick
        self._by_next_use.file(mirror, tick)

    def _drop(self, mirror: Mirror) -> None:
        if mirror.upload is not None:
            mirror.owner.wait(mirror.upload)
        if mirror.download is not None:
            mirror.owner.wait(mirror.download)
        if mirror in self._prefetched:
            self._prefetched.remove(mirror)
            self._stats.prefetch_discarded += 1
        self._by_next_use.remove(mirror)
        self._mirrors[mirror.block].remove(mirror)
        if not self._mirrors[mirror.block]:
            del self._mirrors[mirror.block]
        self.used_bytes -= mirror.nbytes
