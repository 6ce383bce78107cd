"""Follows the recorded order a little ahead of execution, once for each cache. Only ever a hint."""

from collections import deque
from collections.abc import Mapping, Sequence

from offload_core._paging.block import Access, Block, Span
from offload_core._paging.device import DeviceCache
from offload_core._paging.host import HostCache
from offload_core._paging.trace import Trace, Use
from offload_core._sizes import MIB

_MAX_READ_USES = 48
_MAX_READ_BYTES = 512 * MIB
# Uploads look past whatever is cached, so that the link has work meanwhile, but only a little further in each op.
_MAX_UPLOAD_USES, _UPLOAD_USES_PER_OP = 512, 16


class _Prefetcher:
    """Keeps a plan: the uses that are likely to come next."""

    def __init__(self, trace: Trace, blocks: Mapping[int, Block], *, crosses_passes: bool) -> None:
        self._trace = trace
        self._blocks = blocks
        self._crosses_passes = crosses_passes
        self._plan: deque[Use] = deque()
        self._planned_bytes = 0
        self._started = 0  # how many uses at the front of the plan have had their transfers started
        self._last: Use | None = None  # the end of the plan, or where execution is
        self._is_first_batch = True  # what `Trace.is_first_batch` will be there

    def _advance(self, use: Use | None) -> bool:
        """Move on to what follows `use`. Says whether that was the next in the plan."""
        plan = self._plan
        as_planned = bool(plan) and plan[0] is use
        if as_planned or use in plan:
            passed = None
            while passed is not use:
                passed = plan.popleft()
                self._planned_bytes -= passed.nbytes
                self._started -= self._started > 0
        else:
            plan.clear()
            self._planned_bytes = self._started = 0
        if not plan:
            self._last, self._is_first_batch = use, self._trace.is_first_batch
        return as_planned

    def _extend(self, max_bytes: int) -> bool:
        """Plan one more use, if one is likely."""
        if (last := self._last) is None:
            return False
        if last.is_first_batch_after is not None:
            self._is_first_batch = last.is_first_batch_after
        use = last.likely_successor(self._is_first_batch)
        # Across passes, the plan could go round and round.
        if use is None or (use in self._plan if self._crosses_passes else use.is_boundary):
            return False
        if self._plan and self._planned_bytes + use.nbytes > max_bytes:
            return False
        self._plan.append(use)
        self._planned_bytes += use.nbytes
        self._last = use
        return True

    def _spans(self, index: int) -> list[Span]:
        """What a planned use will read, except what the one before it makes, as an update does a weight."""
        spans, made_keys = [], self._plan[index - 1].overwritten_keys if index else ()
        for key, start, stop, access, on_device in self._plan[index].reaches:
            block = self._blocks.get(key)
            if block is None or block.is_aliased or stop > block.nbytes or access is Access.OVERWRITE:
                continue
            if not on_device:
                spans.append(Span(block, start, stop, access))
            elif key not in made_keys:
                is_whole = stop - start == block.nbytes
                spans.append(block.read_on_device if is_whole else Span(block, start, stop, access, True))
        return spans


class ReadAhead(_Prefetcher):
    """From the disk into the host cache."""

    def __init__(
        self, trace: Trace, blocks: Mapping[int, Block], host: HostCache, *, has_device: bool
    ) -> None:
        super().__init__(trace, blocks, crosses_passes=has_device)
        self._host = host
        # Uploads take their own window out of this one.
        self._max_bytes = _MAX_READ_BYTES * (1 + has_device)
        # Set for inference on the host, whose reads seldom wait behind a write, and never for an upload.
        self.only_reads = False

    def follow(self, use: Use | None, spans: Sequence[Span] = ()) -> None:
        """Move the plan on to what follows `use`, and give up what it left behind."""
        as_planned = self._advance(use)
        # Every byte ahead is a byte less that stays cached from one pass to the next.
        capacity, (parts, least_uses) = self._host.arena.capacity, (8, 2) if self.only_reads else (3, 4)
        wanted_bytes = min(capacity // parts, self._max_bytes)
        while len(self._plan) < (_MAX_READ_USES if self._planned_bytes < wanted_bytes else least_uses):
            if not self._extend(capacity // 2):
                break
        if not as_planned and self._host.prefetched:
            self._discard_unwanted(spans)

    def fetch(self) -> None:
        now = self._trace.tick
        while self._started < len(self._plan):
            for span in self._spans(self._started):
                is_on_device = span.on_device and span.buffer is not None
                if not (is_on_device or self._host.prefetch(span, now + 1 + self._started)):
                    return
            self._started += 1

    def _discard_unwanted(self, current: Sequence[Span]) -> None:
        wanted = [*current, *(span for index in range(len(self._plan)) for span in self._spans(index))]
        wanted_pages = {page for span in wanted for page in span.pages}
        # Last first: those are the likeliest to be still queued, where they can be cancelled.
        for page in [page for page in reversed(self._host.prefetched) if page not in wanted_pages]:
            self._host.drop(page)


class UploadAhead(_Prefetcher):
    """From the host cache into the device's."""

    def __init__(self, trace: Trace, blocks: Mapping[int, Block], device: DeviceCache) -> None:
        super().__init__(trace, blocks, crosses_passes=True)
        self._device = device

    def follow(self, use: Use | None, spans: Sequence[Span] = ()) -> None:
        device = self._device
        if self._advance(use) or not device.prefetched:
            return
        while len(self._plan) < _MAX_UPLOAD_USES and self._extend(device.capacity):
            pass
        wanted = {span.block.key for span in spans}
        wanted.update(reach.key for planned in self._plan for reach in planned.reaches)
        for buffer in [buffer for buffer in device.prefetched if buffer.pages[0].block.key not in wanted]:
            device.drop(buffer)

    def fetch(self) -> None:
        device, plan, now = self._device, self._plan, self._trace.tick
        if device.soonest_evicted_tick is not None:  # it may have been passed over as cached
            self._started = max(min(self._started, device.soonest_evicted_tick - now - 1), 0)
            device.soonest_evicted_tick = None
        window_bytes = device.window_bytes
        for _ in range(_UPLOAD_USES_PER_OP):
            if device.prefetched_bytes >= window_bytes:
                return
            if self._started == len(plan) and (len(plan) == _MAX_UPLOAD_USES or not self._extend(1 << 62)):
                return
            for span in self._spans(self._started):
                if span.on_device and not device.prefetch(span, now + 1 + self._started):
                    return
            self._started += 1
