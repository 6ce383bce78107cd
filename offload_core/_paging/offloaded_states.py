"""Empties the caches of some kinds of block on request, and remembers what to bring back."""

from collections.abc import Collection

from offload_core._paging.aliases import Aliases
from offload_core._paging.block import Access, Kind, Page, Span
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
        offloaded = (
            [span for span in caches.resident_spans() if span.block.kind in kinds] if from_host else []
        )
        for block in caches.blocks.values():
            if block.kind in kinds:
                offloaded += [
                    Span(block, b.start, b.stop, Access.READ, True) for b in buffers_of(block.pages)
                ]
                caches.leave_device(block.pages)
        self._offloaded.update({(span.pages[0], span.on_device): span for span in offloaded})
        resident = caches.resident_spans()
        staying = [span for span in resident if span.block.kind not in kinds]
        if from_host and (len(staying) < len(resident) or not resident):
            # Pinned memory goes back by the slab, so what stays moves to fresh ones.
            caches.host.empty()
            caches.load(staying, wait=True)

    def reload(self, *, wait: bool) -> None:
        spans, self._offloaded = list(self._offloaded.values()), {}
        live = [span for span in spans if span.block.pages and self._aliases.storage(span.block) is None]
        self._caches.load(live, wait=wait)

    def forget(self) -> None:
        self._offloaded.clear()
