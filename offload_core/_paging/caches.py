"""The host and device caches as one memory, with the prefetcher that feeds them."""

import contextlib
import itertools
import logging
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence

import torch

from accelerators import Accelerator
from offload_core._paging.arena import Arena
from offload_core._paging.block import Access, Block, Content, Home, Span, Window
from offload_core._paging.device import DeviceCache
from offload_core._paging.disk import Disk
from offload_core._paging.host import HostCache
from offload_core._paging.order import Order, Pass, side_purpose
from offload_core._paging.prefetch import Prefetcher
from offload_core._sizes import format_size

logger = logging.getLogger(__name__)


class Caches:
    """Not thread-safe: the pager serialises calls."""

    def __init__(self, accelerator: Accelerator, disk: Disk, arena: Arena, device_bytes: int) -> None:
        self.disk = disk
        self.stats = disk.stats
        self.blocks: dict[int, Block] = {}
        self.order = Order()
        self.host = HostCache(arena, disk, self.order)
        self.device: DeviceCache | None = None
        if accelerator.device.type != "cpu":
            self.device = DeviceCache(accelerator, device_bytes, self.host, self.order, self.stats)
        self._prefetchers = [Prefetcher(self.order, self.host, self.device, self.blocks)]  # by lane
        self._accelerator = accelerator
        self._exceeded_budgets: set[str] = set()
        self._may_be_dirty = False  # a hint, which spares inference the search for pages to save

    @property
    def is_oversubscribed(self) -> bool:
        """Until this is true the host cache can hold everything, and nothing need be written."""
        return self.stats.paged_bytes > self.host.arena.capacity

    def unused_key(self, lineage: Hashable) -> int:
        key = hash(lineage)
        while key in self.blocks:
            key = hash((key, "twin"))
        return key

    def add(self, block: Block) -> None:
        self.blocks[block.key] = block
        self.stats.paged_bytes += block.frame_bytes

    def remove(self, block: Block) -> None:
        self.clear(block)
        if block.extent is not None:
            self.disk.swap.free(block.extent)
        del self.blocks[block.key]
        self.stats.paged_bytes -= block.frame_bytes
        block.pages.clear()
        block.extent = block.mapping = None

    def clear(self, block: Block) -> None:
        """Make the block all zeros, without touching a byte."""
        self.drop(block)
        for page in block.pages:
            page.home = Home.ZERO
        block.origin = None

    def drop(self, block: Block) -> None:
        """Forget the block's cached bytes, without saving them."""
        self.drop_mirrors([block])
        for page in block.pages:
            self.host.drop(page)

    @contextlib.contextmanager
    def pin(self, label: Hashable, spans: Sequence[Span]) -> Iterator[list[Window]]:
        """Hold the spans, each of a different block, in memory for one op."""
        look_ahead = self._record(label, spans)
        if spans and self.device is None:
            with self._pin_on_host(spans, look_ahead) as windows:
                yield windows
        else:
            with contextlib.ExitStack() as pins:
                yield self._pin_on_both(spans, look_ahead, pins)
        self._clean_ahead()

    def write(self, label: Hashable, block: Block, start: int, memory: torch.Tensor) -> None:
        """Copy a byte tensor, on the host or the device, into the block."""
        span = Span(block, start, start + memory.numel(), Access.OVERWRITE)
        if self.device is not None and not memory.is_cpu:
            self._record(label, [span])()
            self.device.store(span, memory)
            self._clean_ahead()
            return
        # Frames that start out adjacent need not be moved together later.
        batch_bytes = self.host.batch_bytes if self.is_oversubscribed else self.host.arena.capacity
        for part in span.split(batch_bytes):
            with self.pin(label, [part]) as (window,):
                window.bytes(part.start, part.stop).copy_(memory[part.start - start : part.stop - start])

    def move_to_swap(self, block: Block) -> None:
        """Put all of the block's bytes in its extent, and none in a cache."""
        self.drop_mirrors([block])
        for part in Span(block, 0, block.nbytes, Access.UPDATE).split(self.host.batch_bytes):
            if any(page.home is not Home.SWAP and page.content is not Content.DIRTY for page in part.pages):
                with self.host.pin([part]):
                    pass
            self.host.evict(part.pages)
        block.origin = None

    def drop_mirrors(self, blocks: Iterable[Block]) -> None:
        if self.device is not None:
            for block in blocks:
                self.device.drop_block(block)

    def resident_spans(self) -> list[Span]:
        spans = []
        for block in self.blocks.values():
            for is_resident, run in itertools.groupby(block.pages, lambda page: page.frame is not None):
                if is_resident:
                    pages = list(run)
                    spans.append(Span(block, pages[0].start, pages[-1].stop, Access.READ))
        return spans

    def load(self, spans: Iterable[Span], *, wait: bool) -> None:
        """Read the spans into the host cache, as far as there is room without evicting."""
        for span in spans:
            self.host.load(span)
        if wait:
            self.finish_transfers()

    def begin_pass(self, label: Pass) -> None:
        for lane, prefetcher in enumerate(self._prefetchers):
            use = self.order.record(("begin", label, lane), is_boundary=True, is_side=bool(lane))
            prefetcher.only_reads = label.is_inference and self.device is None
            prefetcher.follow(use, ())
            prefetcher.fetch()

    def end_pass(self, label: Pass) -> None:
        for lane, prefetcher in enumerate(self._prefetchers):
            prefetcher.only_reads = False
            self.order.record(("end", label, lane), is_boundary=True, is_side=bool(lane))
        if label.kind != "forward":
            self.order.is_first_batch = label.kind == "step"
        self._may_be_dirty = self._may_be_dirty and (not label.is_inference or self.host.has_dirty_pages())

    def settle(self) -> None:
        """Cancel or finish all that is in flight, and free what was prefetched in vain. Idempotent."""
        self._stop_prefetchers()
        if self.device is not None:
            self.device.finish_downloads()
        self.finish_transfers()

    def finish_transfers(self) -> None:
        for page in list(self.disk.travelling):
            self.disk.finish_quietly(page)

    def finish_writes(self) -> None:
        for page in list(self.disk.travelling):
            if page.content is Content.DIRTY:
                self.disk.finish_quietly(page)

    def close(self) -> None:
        self._stop_prefetchers()
        for block in list(self.blocks.values()):
            self.remove(block)
        self.settle()
        self._accelerator.synchronize()
        self.host.empty()
        self.disk.close()

    def _record(self, label: Hashable, spans: Sequence[Span]) -> Callable[[], None]:
        self._may_be_dirty = self._may_be_dirty or any(span.access is not Access.READ for span in spans)
        is_side = (purpose := side_purpose()) is not None
        use = self.order.record((purpose, label) if is_side else label, spans, is_side=is_side)
        if (
            self.device is None
            and self.host.arena.used_bytes == self.stats.paged_bytes
            and not self.host.prefetched
        ):
            return lambda: None
        if is_side and len(self._prefetchers) == 1:
            main, side = self._prefetchers[0], Prefetcher(self.order, self.host, self.device, self.blocks)
            main.sibling, side.sibling = side, main
            self._prefetchers.append(side)
        prefetcher = self._prefetchers[is_side]
        prefetcher.follow(use, spans)
        return prefetcher.fetch

    def _stop_prefetchers(self) -> None:
        for prefetcher in self._prefetchers:
            prefetcher.stop()

    def _clean_ahead(self) -> None:
        if self._may_be_dirty and self.is_oversubscribed:
            self.host.clean_ahead()

    def _pin_on_both(
        self, spans: Sequence[Span], look_ahead: Callable[[], None], pins: contextlib.ExitStack
    ) -> list[Window]:
        windows: dict[Span, Window] = {}
        if on_device := [span for span in spans if span.on_device]:
            assert self.device is not None
            self._check_budget("device_memory", self.device.capacity, on_device)
            pinned = pins.enter_context(self.device.pin(on_device, look_ahead))
            windows.update(zip(on_device, pinned, strict=True))
        if on_host := [span for span in spans if not span.on_device]:
            pinned = pins.enter_context(self._pin_on_host(on_host, look_ahead))
            windows.update(zip(on_host, pinned, strict=True))
        return [windows[span] for span in spans]

    def _pin_on_host(
        self, spans: Sequence[Span], look_ahead: Callable[[], None]
    ) -> contextlib.AbstractContextManager[list[Window]]:
        for span in spans:
            if self.device is not None and span.access is not Access.READ:
                self.device.invalidate(span)
        if self._check_budget("host_memory", self.host.arena.capacity, spans):
            return self.host.pin(spans, look_ahead)
        return self._in_temporary_memory(spans)

    @contextlib.contextmanager
    def _in_temporary_memory(self, spans: Sequence[Span]) -> Iterator[list[Window]]:
        windows = []
        for span in spans:
            first = span.pages[0].start  # keeps the alignment that the bytes have in a frame
            memory = torch.empty(span.stop - first, dtype=torch.uint8, device="cpu")
            windows.append(Window(memory.untyped_storage(), -first))
            if span.access is not Access.OVERWRITE:
                self.host.read(span.block, [(first, memory)])
            self.host.mark_used(span)
        yield windows
        for span, window in zip(spans, windows, strict=True):
            if span.access is not Access.READ:
                self.write("write back", span.block, span.start, window.bytes(span.start, span.stop))

    def _check_budget(self, setting: str, capacity: int, spans: Sequence[Span]) -> bool:
        nbytes = sum(span.stop - span.start if span.on_device else span.frame_bytes for span in spans)
        if nbytes > capacity and setting not in self._exceeded_budgets:
            self._exceeded_budgets.add(setting)
            logger.warning(
                "An op needs %s of paged tensors at once, and %s is %s. Such ops run in temporary memory, "
                "beyond the budget. Raise %s to avoid that.",
                *(format_size(nbytes), setting, format_size(capacity), setting),
            )
        return nbytes <= capacity
