"""The host cache's own policies, on memory without bytes and a disk that only counts."""

from collections.abc import Hashable

import torch

from aio_kernels import Priority
from offload_core._paging.arena import Arena
from offload_core._paging.block import Block, Content, Home, Kind, Page, Span
from offload_core._paging.disk import Disk
from offload_core._paging.host import HostCache
from offload_core._paging.order import Order
from offload_core._paging.prefetch import Prefetcher
from offload_core._paging.stats import Stats


class _InstantDisk(Disk):
    """No page ever has a request, so the rest of `Disk` has nothing to do."""

    def __init__(self, stats: Stats) -> None:
        self._stats = stats

    def start_read(self, page: Page, priority: Priority) -> None:
        self._stats.bytes_read += page.frame_bytes
        page.content = Content.CLEAN

    def start_write(self, page: Page, priority: Priority) -> None:
        self._stats.bytes_written += page.frame_bytes
        page.home, page.content = Home.SWAP, Content.CLEAN


class DryRun:
    """Does what `Caches` does for an engine that computes on the host."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.stats = Stats()
        self._order = Order()
        self._blocks: dict[int, Block] = {}
        arena = Arena(capacity, lambda nbytes: torch.empty(nbytes, dtype=torch.uint8, device="meta"))
        self.host = HostCache(arena, _InstantDisk(self.stats), self._order, self.stats)
        self._prefetcher = Prefetcher(self.host, None, self._blocks)

    def add(self, lineage: Hashable, nbytes: int, page_bytes: int, home: Home) -> Block:
        key = hash(lineage)
        while key in self._blocks:
            key = hash((key, "twin"))
        block = Block(key=key, nbytes=nbytes, page_bytes=page_bytes, kind=Kind.OTHER, origin=None)
        for page in block.pages:
            page.home = home
        self._blocks[block.key] = block
        self.stats.paged_bytes += block.frame_bytes
        return block

    def remove(self, block: Block) -> None:
        for page in block.pages:
            self.host.drop(page)
        del self._blocks[block.key]
        self.stats.paged_bytes -= block.frame_bytes

    def use(self, label: Hashable, spans: list[Span]) -> None:
        self._prefetcher.follow(self._order.record(label, spans), spans)
        with self.host.pin(spans, lambda: self._prefetcher.fetch(self._order.tick)):
            pass
        if self.stats.paged_bytes > self.capacity:
            self.host.clean_ahead()

    def end_pass(self, label: Hashable) -> None:
        self._order.record(label, is_boundary=True)
        self._prefetcher.stop()
