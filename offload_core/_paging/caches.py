"""The host and device caches as one memory, with the prefetchers that feed them."""

import contextlib
import itertools
import logging
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence

import torch

from accelerators import Accelerator
from offload_core._errors import OffloadError, StorageError
from offload_core._paging.arena import Arena
from offload_core._paging.block import Access, Block, Buffer, Content, Home, Kind, Page, Span, Window
from offload_core._paging.device import DeviceCache, buffers_of
from offload_core._paging.disk import Disk
from offload_core._paging.host import HostCache
from offload_core._paging.link import Link
from offload_core._paging.prefetch import ReadAhead, UploadAhead
from offload_core._paging.staging import Staging
from offload_core._paging.trace import Pass, Trace, Use
from offload_core._sizes import MIB, format_size

logger = logging.getLogger(__name__)

_MAX_LAG_BYTES = 256 * MIB
_MAX_GAPS_BYTES = 512 * MIB  # a small cache has pages of many sizes, and loses more between them


def rest_of(total_bytes: int, host_bytes: int, largest_bytes: int) -> int:
    """The swap space that tensors need. The cache is never quite full: an op's room is made before it is filled."""
    if total_bytes <= host_bytes:
        return 0
    gaps_bytes = max(host_bytes // 8, min(host_bytes // 4, _MAX_GAPS_BYTES))
    return total_bytes - max(host_bytes - gaps_bytes - 2 * largest_bytes, 0)


class Caches:
    """Not thread-safe: the pager serialises calls."""

    def __init__(self, accelerator: Accelerator, disk: Disk, arena: Arena, device_bytes: int) -> None:
        self.disk = disk
        self.stats = disk.stats
        self.blocks: dict[int, Block] = {}
        self.trace = Trace()
        self.host = HostCache(arena, disk, self.trace)
        self.link = Link(accelerator, self.stats)
        self.staging = Staging(self.host, self.link)
        self.device: DeviceCache | None = None
        self._upload_ahead: UploadAhead | None = None
        if accelerator.device.type != "cpu":
            self.device = DeviceCache(self.staging, device_bytes, self.trace, self.stats)
            self._upload_ahead = UploadAhead(self.trace, self.blocks, self.device)
        self._reads = ReadAhead(self.trace, self.blocks, self.host, has_device=self.device is not None)
        self._accelerator = accelerator
        self._exceeded_budgets: set[str] = set()
        self._in_place: dict[Block, int] = {}  # in a user's file, and not expected to change
        self._in_place_bytes = self._largest_bytes = self._activation_bytes = 0
        self.expected_bytes = 0  # the most that the swap space could be asked to hold
        # Gradients come and go, so the device counts as short until a whole step has fitted.
        self.most_paged_bytes = self._most_paged_bytes_of_step = 0

    @property
    def is_short(self) -> bool:
        """Whether the cache that ops run in is too small for everything. Until it is, there is nothing to plan."""
        if self.device is None:
            return self.stats.paged_bytes > self.host.arena.capacity
        return self.most_paged_bytes > self.device.capacity

    @property
    def tensor_bytes(self) -> int:
        """All that is paged but activations, which come and go within a step."""
        return self.stats.paged_bytes - self._activation_bytes

    def unused_key(self, stable_key: Hashable) -> int:
        key = hash(stable_key)
        while key in self.blocks:
            key = hash((key, "twin"))
        return key

    def add(self, block: Block) -> None:
        self.blocks[block.key] = block
        self.stats.paged_bytes += block.frame_bytes
        self._largest_bytes = max(self._largest_bytes, block.frame_bytes)
        if block.origin is not None:
            self._in_place[block] = block.frame_bytes
            self._in_place_bytes += block.frame_bytes
        self._activation_bytes += block.frame_bytes * (block.kind is Kind.ACTIVATIONS)
        self.most_paged_bytes = max(self.most_paged_bytes, self.tensor_bytes)
        self._most_paged_bytes_of_step = max(self._most_paged_bytes_of_step, self.tensor_bytes)
        if block.origin is None and self.host.is_oversubscribed:
            self.reserve_swap(())

    def reserve_swap(self, blocks: Iterable[Block], coming: Sequence[int] = ()) -> None:
        """Set aside what the caches will not hold, once these blocks change and others of these sizes come."""
        for block in blocks:
            self._in_place_bytes -= self._in_place.pop(block, 0)
        total_bytes = self.stats.paged_bytes + sum(coming)
        self._largest_bytes = max([self._largest_bytes, *coming])
        self.expected_bytes = max(self.expected_bytes, total_bytes - self._in_place_bytes)
        if self.device is None or total_bytes > self.device.capacity or self._activation_bytes:
            rest_bytes = rest_of(total_bytes, self.host.arena.capacity, self._largest_bytes)
            try:
                self.disk.swap.grow_to(min(rest_bytes, total_bytes - self._in_place_bytes))
            except StorageError:
                # In the middle of a step, a tensor that nobody foresaw can use up the slack.
                if (
                    coming
                    or total_bytes - self.host.arena.capacity + self._largest_bytes > self.disk.swap.nbytes
                ):
                    raise

    def remove(self, block: Block) -> None:
        self._in_place_bytes -= self._in_place.pop(block, 0)
        block.mapping = None
        self.clear(block)
        del self.blocks[block.key]
        self.stats.paged_bytes -= block.frame_bytes
        self._activation_bytes -= block.frame_bytes * (block.kind is Kind.ACTIVATIONS)
        block.pages.clear()
        vars(block).pop("read_on_device", None)  # it refers to the block

    def clear(self, block: Block) -> None:
        """Make the block all zeros, without touching a byte."""
        after_copies = None
        if self.device is not None:
            for buffer in buffers_of(block.pages):
                self.device.drop(buffer)
            if any(page.upload or page.download for page in block.pages):
                after_copies = self.link.compute.record()
        for page in block.pages:
            self.host.drop(page, after_copies)
            self.disk.take_slot(page)
            page.home = Home.ZERO
        block.origin = None

    @contextlib.contextmanager
    def pin(self, label: Hashable, spans: Sequence[Span]) -> Iterator[dict[Span, Window]]:
        """Hold the spans, each of a different block, in memory for one op."""
        if self.device is None:
            read_ahead = self._read_ahead(self.trace.record(label, spans), spans)
            with self._pin_on_host(spans, read_ahead) as windows:
                yield windows
            self.clean_ahead()
            return
        on_device, on_host = [span for span in spans if span.on_device], [s for s in spans if not s.on_device]
        for span in on_host:
            self.leave_device(span.pages, stays_there=span.access is Access.READ)
        use = self._record(label, spans) if on_host or self.is_short else None
        windows, read_ahead = {}, self._read_ahead(use, spans)
        with contextlib.ExitStack() as pins:
            if on_device:
                self.link.join()
                self._check_budget("device_memory", self.device.capacity, on_device)
                windows |= pins.enter_context(self.device.pin(on_device))
            if on_host:
                windows |= pins.enter_context(self._pin_on_host(on_host, read_ahead))
            yield windows
        self._after_op(use, spans, read_ahead)

    def find_on_host(self, block: Block) -> Window | None:
        """For a read without a pin, which is possible while there is nothing to plan."""
        return None if self.is_short else block.window

    def find_on_device(self, block: Block, nbytes: int, to_note: list[Span] | None) -> Buffer | None:
        """For a read without a pin. If reads are being planned, it must be of all of the block, and be noted."""
        if (buffer := block.buffer) is None or (device := self.device) is None:
            return None
        if self.most_paged_bytes > device.capacity:  # `is_short`, without the call
            if to_note is None or not (buffer.is_small or nbytes == block.nbytes):
                return None
            if not buffer.is_small:
                to_note.append(block.read_on_device)
        if buffer.upload is not None or device.prefetched:
            device.use(buffer)
        return buffer

    def note_read(self, label: Hashable, spans: Sequence[Span]) -> None:
        """After an op that found all that it read on the device, and so needed no pin."""
        use = self._record(label, spans)
        self._after_op(use, spans, self._read_ahead(use, spans))

    def write(self, label: Hashable, block: Block, start: int, memory: torch.Tensor) -> None:
        """Copy a byte tensor, on the host or the device, into the block."""
        on_device = self.device is not None and not memory.is_cpu
        span = Span(block, start, start + memory.numel(), Access.OVERWRITE, on_device)
        capacity = self.device.capacity if self.device is not None and on_device else self.host.arena.capacity
        # What starts out in one piece need not be moved together later.
        is_short = self.is_short if on_device else self.host.is_oversubscribed
        for part in span.split(capacity // 8 if is_short else capacity):
            with self.pin(label, [part]) as windows:
                source = memory[part.start - start : part.stop - start]
                windows[part].bytes(part.start, part.stop).copy_(source)

    def take_in(self, label: Hashable, block: Block, storage: torch.UntypedStorage) -> None:
        """Fill an empty block from memory that nobody else will write. The device's becomes its buffer as it is."""
        if self.device is None or storage.device != self.link.device or storage.nbytes() != block.nbytes:
            self.write(label, block, 0, Window(storage, 0).bytes(0, block.nbytes))
            return
        self.link.join()
        spans = [Span(block, 0, block.nbytes, Access.OVERWRITE, True)]
        use = self._record(label, spans) if self.is_short else None
        self.device.adopt(block, storage)
        self._after_op(use, spans, self._read_ahead(use, spans))

    def read(self, block: Block, pieces: Iterable[tuple[int, torch.Tensor]]) -> None:
        """Fill each host byte tensor from the given byte of the block on, leaving the caches as they are."""
        from_host = []
        for start, memory in pieces:
            span = Span(block, start, start + memory.numel(), Access.READ)
            for buffer, run in itertools.groupby(span.pages, lambda p: p.home is Home.DEVICE and p.buffer):
                pages = list(run)
                first, stop = max(span.start, pages[0].start), min(span.stop, pages[-1].stop)
                target = memory[first - start : stop - start]
                if buffer:
                    self.link.copy_now(target, buffer.window.bytes(first, stop))
                else:
                    from_host.append((first, target))
        self.host.read(block, from_host)

    def leave_device(self, pages: Iterable[Page], *, stays_there: bool = False) -> None:
        """Have the newest bytes of the pages on their way to the host."""
        if self.device is not None:
            for buffer in buffers_of(pages):
                self.device.write_back(buffer)
                if not stays_there:
                    self.device.drop(buffer)

    def move_to_swap(self, block: Block) -> None:
        """Put all of the block's bytes in the swap space, and none in a cache."""
        self.leave_device(block.pages)
        for part in Span(block, 0, block.nbytes, Access.UPDATE).split(self.host.batch_bytes):
            if any(page.home is not Home.SWAP and page.content is not Content.DIRTY for page in part.pages):
                with self.host.pin([part]):
                    pass
            self.host.evict(part.pages)
        block.origin = None

    def begin_pass(self, label: Pass) -> None:
        self._reads.only_reads = label.is_inference and self.device is None
        self._cross("begin", label)

    def end_pass(self, label: Pass) -> None:
        """On a device, prefetch goes on for the pass that is expected next. No disk request stays in flight."""
        if label.kind == "step" or label.is_inference:
            self.most_paged_bytes = self._most_paged_bytes_of_step
            self._most_paged_bytes_of_step = self.tensor_bytes
        if label.is_inference:
            self.host.check_dirty()
        self._cross("end", label)
        self._reads.only_reads = False
        if self.device is None:
            self._stop_prefetchers()
        self.disk.finish_transfers()

    def settle(self) -> None:
        """Cancel or finish all disk requests, and free what was prefetched. Idempotent."""
        self._stop_prefetchers()
        self.disk.finish_transfers()

    def clean_ahead(self) -> None:
        if self.host.is_oversubscribed:
            if self.device is not None:
                self.link.catch_up(min(self.host.arena.capacity // 4, _MAX_LAG_BYTES))
            if self.host.may_be_dirty:
                self.host.clean_ahead()

    def close(self) -> None:
        for block in list(self.blocks.values()):
            self.remove(block)
        self._accelerator.synchronize()
        self.host.empty()
        self.disk.close()

    def _record(self, label: Hashable, spans: Sequence[Span]) -> Use | None:
        """Small tensors that stay on the device are no part of the trace."""
        assert self._upload_ahead is not None
        planned = []
        for span in spans:  # a comprehension would cost the hot path a call
            if not span.on_device or (buffer := span.block.buffer) is None or not buffer.is_small:
                planned.append(span)
        if spans and not planned:
            return None
        use = self.trace.record(label, planned)
        self._upload_ahead.follow(use, planned)
        return use

    def _read_ahead(self, use: Use | None, spans: Sequence[Span]) -> Callable[[], None] | None:
        """Moves the plan of reads on, and returns what starts them, unless the disk has nothing to give."""
        host = self.host
        # Beside a device, what the host lacks is usually there. `has_ready` reads the rest.
        in_memory_bytes = host.arena.used_bytes if self.device is None else host.arena.capacity
        if use is None or (self.stats.paged_bytes <= in_memory_bytes and not host.prefetched):
            return None
        self._reads.follow(use, spans)
        return self._reads.fetch

    def _after_op(
        self, use: Use | None, spans: Sequence[Span], read_ahead: Callable[[], None] | None
    ) -> None:
        """Forecast the op's operands, and start the transfers that later ops will need."""
        device, now = self.device, self.trace.tick
        assert device is not None and self._upload_ahead is not None
        if use is not None:
            for span in spans:
                if span.on_device and (buffer := span.pages[0].buffer) is not None:
                    # The next tile is needed at once.
                    gap = 1 if span.stop < buffer.stop else use.forecasts[span.block.key, False].gap
                    device.expect(buffer, now + gap)
                    if read_ahead is not None:  # a frame that the device has superseded awaits its download
                        self.host.expect(span.pages, now + gap * (span.access is Access.READ))
        try:
            if read_ahead is not None:
                self.clean_ahead()
                read_ahead()
            if device.used_bytes > device.capacity:
                device.make_room(0)
            if use is not None:
                self.link.join()  # memory is allocated on this thread's stream
                self._upload_ahead.fetch()
                device.clean_ahead()
        except (OffloadError, torch.OutOfMemoryError):
            pass  # the op is done; the failure recurs, and raises, when it matters

    def _cross(self, edge: str, label: Pass) -> None:
        if self.device is not None and not (self.is_short or self.host.is_oversubscribed):
            return
        use = self.trace.record((edge, label), is_boundary=True)
        if edge == "end" and label.kind != "forward":
            use.is_first_batch_after = self.trace.is_first_batch = label.kind == "step"
        self._reads.follow(use)
        if self.device is not None or edge == "begin":
            self._reads.fetch()
        if self._upload_ahead is not None:
            self._upload_ahead.follow(use)
            self._after_op(use, (), None)

    def _stop_prefetchers(self) -> None:
        self._reads.follow(None)
        if self._upload_ahead is not None:
            self._upload_ahead.follow(None)

    def _pin_on_host(
        self, spans: Sequence[Span], read_ahead: Callable[[], None] | None
    ) -> contextlib.AbstractContextManager[dict[Span, Window]]:
        if self._check_budget("host_memory", self.host.arena.capacity, spans):
            return self.host.pin(spans, read_ahead)
        return self._in_temporary_memory(spans)

    @contextlib.contextmanager
    def _in_temporary_memory(self, spans: Sequence[Span]) -> Iterator[dict[Span, Window]]:
        windows = {}
        for span in spans:
            first = span.pages[0].start  # keeps the alignment that the bytes have in a frame
            memory = torch.empty(span.stop - first, dtype=torch.uint8, device="cpu")
            windows[span] = Window(memory.untyped_storage(), -first)
            if span.access is not Access.OVERWRITE:
                self.host.read(span.block, [(first, memory)])
            self.host.mark_used(span)
        yield windows
        for span in spans:
            if span.access is not Access.READ:
                self.write("write back", span.block, span.start, windows[span].bytes(span.start, span.stop))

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
