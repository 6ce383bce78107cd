"""Empties the caches of some kinds of block on request, and remembers what to bring back."""

import itertools
from collections.abc import Collection, Sequence

from offload_core._paging.aliases import Aliases
from offload_core._paging.block import Access, Content, Kind, Page, Span
from offload_core._paging.caches import Caches
from offload_core._paging.device import buffers_of


class OffloadedStates:
    """Not thread-safe: the pager serialises calls."""

    def __init__(self, caches: Caches, aliases: Aliases) -> None:
        self._caches = caches
        self._aliases = aliases
        self._offloaded: dict[tuple[Page, bool], Span] = {}

    def offload(self, kinds: Collection[Kind], *, from_host: bool) -> None:
        caches = self._caches
        self._aliases.collect(brief_holds=True, long_holds=from_host and set(kinds) == set(Kind))
        caches.settle()
        offloaded = [span for span in self._in_host_cache() if span.block.kind in kinds] if from_host else []
        for block in caches.blocks.values():
            if block.kind in kinds:
                for buffer in buffers_of(block.pages):
                    offloaded.append(Span(block, buffer.start, buffer.stop, Access.READ, on_device=True))
                caches.leave_device(block.pages)
        self._offloaded.update({(span.pages[0], span.on_device): span for span in offloaded})
        resident = self._in_host_cache()
        staying = [span for span in resident if span.block.kind not in kinds]
        if from_host and (len(staying) < len(resident) or not resident):
            # Pinned memory goes back by the slab, so what stays moves to fresh ones.
            caches.host.empty()
            self._load(staying, wait=True)

    def reload(self, *, wait: bool) -> None:
        """Without `wait`, the device gets only what is in RAM."""
        spans, self._offloaded = list(self._offloaded.values()), {}
        live = [span for span in spans if span.block.pages and self._aliases.storage(span.block) is None]
        self._load(live, wait=wait)

    def _in_host_cache(self) -> list[Span]:
        spans = []
        for block in self._caches.blocks.values():
            for is_resident, run in itertools.groupby(block.pages, lambda page: page.frame is not None):
                if is_resident:
                    pages = list(run)
                    spans.append(Span(block, pages[0].start, pages[-1].stop, Access.READ))
        return spans

    def _load(self, spans: Sequence[Span], *, wait: bool) -> None:
        """Bring each span into the cache of its side, as far as there is room without evicting."""
        host, device = self._caches.host, self._caches.device
        for span in spans:
            if not span.on_device:
                host.load(span)
        for span in spans:
            if not span.on_device or device is None or device.used_bytes + span.frame_bytes > device.capacity:
                continue
            if wait or not any(page.content is Content.NOTHING for page in span.pages):
                passing = [page for page in span.pages if page.frame is None]
                device.link.join()
                with device.pin([span]):
                    pass
                host.evict(passing)
        if wait:
            host.disk.finish_transfers()
