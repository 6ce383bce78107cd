"""Empties the caches of some kinds of block on request, and remembers what to bring back."""

from collections.abc import Collection

from offload_core._paging.block import Kind, Page, Span
from offload_core._paging.caches import Caches
from offload_core._paging.loans import Loans


class Parking:
    """Not thread-safe: the pager serialises calls."""

    def __init__(self, caches: Caches, loans: Loans) -> None:
        self._caches = caches
        self._loans = loans
        self._parked: dict[Page, Span] = {}

    def park(self, kinds: Collection[Kind], *, from_host: bool) -> None:
        caches = self._caches
        self._loans.collect(addresses=True)
        caches.settle()
        caches.drop_mirrors([block for block in caches.blocks.values() if block.kind in kinds])
        if not from_host:
            return
        resident = caches.resident_spans()
        leaving = [span for span in resident if span.block.kind in kinds]
        if leaving or not resident:
            # Pinned memory goes back by the slab, so what stays moves to fresh ones.
            caches.host.empty()
            self._parked.update({span.pages[0]: span for span in leaving})
            caches.load([span for span in resident if span.block.kind not in kinds], wait=True)

    def bring_back(self, *, wait: bool) -> None:
        spans, self._parked = list(self._parked.values()), {}
        live = [span for span in spans if span.block.pages and self._loans.storage(span.block) is None]
        self._caches.load(live, wait=wait)

    def forget(self) -> None:
        self._parked.clear()
