"""Follows the recorded order a little ahead of execution. Only ever a hint."""

from collections import deque
from collections.abc import Iterator, Mapping, Sequence

from offload_core._paging.block import Access, Block, Span
from offload_core._paging.device import DeviceCache
from offload_core._paging.host import HostCache
from offload_core._paging.order import Order, Use
from offload_core._sizes import MIB

_MAX_AHEAD_USES = 48
_MAX_AHEAD_BYTES = 512 * MIB


class Prefetcher:
    def __init__(
        self, order: Order, host: HostCache, device: DeviceCache | None, blocks: Mapping[int, Block]
    ) -> None:
        self._order = order
        self._host = host
        self._device = device
        self._blocks = blocks
        # Set for inference on the host, whose reads seldom wait behind a write, and never for an upload.
        self.only_reads = False
        self.sibling: Prefetcher | None = None  # it follows another lane, through the same caches
        self._plan: deque[Use] = deque()
        self._planned_bytes = 0
        self._reading = 0  # how many uses at the front of the plan have had their reads started
        self._uploading = 0  # likewise for copies to the device

    def follow(self, use: Use, spans: Sequence[Span]) -> None:
        """Move the plan on to what follows `use`, and give up what it left behind."""
        as_planned = bool(self._plan) and self._plan[0] is use
        if use in self._plan:
            while self._pop() is not use:
                pass
        else:
            self._forget_plan()
        self._extend(use)
        if not as_planned:
            self._discard_unwanted(spans)

    def fetch(self) -> None:
        now = self._order.tick
        while self._reading < len(self._plan):
            tick = now + 1 + self._reading
            spans = self._spans(self._plan[self._reading])
            if not all(self._is_on_device(span) or self._host.prefetch(span, tick) for span in spans):
                break
            self._reading += 1
        while self._device is not None and self._uploading < self._reading:
            tick = now + 1 + self._uploading
            spans = self._spans(self._plan[self._uploading])
            if not all(not span.on_device or self._device.prefetch(span, tick) for span in spans):
                break
            self._uploading += 1

    def stop(self) -> None:
        self._forget_plan()
        self._discard_unwanted(())

    def _is_on_device(self, span: Span) -> bool:
        return span.on_device and self._device is not None and self._device.holds(span)

    def _pop(self) -> Use:
        use = self._plan.popleft()
        self._planned_bytes -= use.nbytes
        self._reading, self._uploading = max(self._reading - 1, 0), max(self._uploading - 1, 0)
        return use

    def _forget_plan(self) -> None:
        self._plan.clear()
        self._planned_bytes = self._reading = self._uploading = 0

    def _extend(self, current: Use) -> None:
        plan = self._plan
        # Every byte ahead is a byte less that stays cached from one pass to the next.
        parts, least_uses = (8, 2) if self.only_reads else (3, 4)
        wanted_bytes = min(self._host.arena.capacity // parts, _MAX_AHEAD_BYTES)
        while len(plan) < (_MAX_AHEAD_USES if self._planned_bytes < wanted_bytes else least_uses):
            use = self._order.likely_after(plan[-1] if plan else current)
            if use is None or use.is_boundary:
                return
            if plan and self._planned_bytes + use.nbytes > self._host.arena.capacity // 2:
                return
            plan.append(use)
            self._planned_bytes += use.nbytes

    def _spans(self, use: Use) -> Iterator[Span]:
        for key, start, stop, access, on_device in use.reaches:
            block = self._blocks.get(key)
            if block is not None and stop <= block.nbytes and access is not Access.OVERWRITE:
                yield Span(block, start, stop, access, on_device)

    def _discard_unwanted(self, current: Sequence[Span]) -> None:
        if self._device is None and not self._host.prefetched:
            return
        planned = self._plan if self.sibling is None else [*self._plan, *self.sibling._plan]
        wanted = [*current, *(span for use in planned for span in self._spans(use))]
        if self._device is not None:
            self._device.discard_prefetches(keep=wanted)
        wanted_pages = {page for span in wanted for page in span.pages}
        # Last first: those are the likeliest to be still queued, where they can be cancelled.
        for page in [page for page in reversed(self._host.prefetched) if page not in wanted_pages]:
            self._host.drop(page)
