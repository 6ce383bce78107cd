"""The paging layer's face: makes blocks, and reaches their bytes in the caches or in an alias."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import os
import sys
import weakref
from collections.abc import Collection, Hashable, Iterable, Iterator, Sequence
from typing import Any, Protocol

import torch

from accelerators import Accelerator, Stream
from offload_core._cpu_tuning import CoreClaim
from offload_core._errors import OffloadError
from offload_core._heap import Heap
from offload_core._paging.admission import Admission
from offload_core._paging.aliases import Aliases
from offload_core._paging.arena import Arena
from offload_core._paging.block import Access, Block, Kind, Origin, Span, Window, choose_page_bytes
from offload_core._paging.budgets import ActivationBudget, DeviceBudget, HostBudget
from offload_core._paging.caches import Caches
from offload_core._paging.disk import Disk
from offload_core._paging.guard import Guard
from offload_core._paging.host import write_ahead_bytes
from offload_core._paging.offloaded_states import OffloadedStates
from offload_core._paging.passes import Passes
from offload_core._paging.settings import Settings
from offload_core._paging.stats import Stats
from offload_core._paging.timeline import Timeline
from offload_core._storage.swap import SwapSpace

_CPU = torch.device("cpu")
_open_pagers: weakref.WeakSet[Pager] = weakref.WeakSet()
_inherited_pagers: list[Pager] = []


class _Holder(Protocol):
    """A `Handle`, which is built on the pager."""

    pending: Any

    def finish_pending(self) -> None: ...

    def release_dependents(self, *, closing: bool = False) -> None: ...


class Pager:
    def __init__(self, accelerator: Accelerator, swap: SwapSpace, settings: Settings) -> None:
        self.settings = settings
        self.device = accelerator.device
        self.heap = Heap(settings.host_bytes)
        self.timeline = Timeline()
        self.norm_form: Hashable = None  # how a gradient's norm was last asked for
        self.is_capturing = accelerator.is_capturing
        self.accelerator = accelerator
        # Elements that may reach weights before the next look at the memory.
        self.unwatched_inputs = sys.maxsize
        disk = Disk(accelerator, settings.io, swap, self.timeline, checksums=settings.checksums)
        arena = Arena(settings.host_bytes + settings.spare_host_bytes, accelerator.pinned_empty)
        self.caches = Caches(accelerator, disk, arena, settings.device_bytes)
        self.device_cache = self.caches.device
        self.admission = Admission(self.caches, settings.host_bytes)
        self.host_budget: HostBudget | None = None
        if settings.spare_host_bytes:
            self.host_budget = HostBudget(
                self.caches.host, settings.host_bytes, settings.host_sharers, disk.stats
            )
        self.device_budget: DeviceBudget | None = None
        if settings.borrows_device_memory and self.device_cache and accelerator.peak_bytes() is not None:
            self.device_budget = DeviceBudget(accelerator, self.device_cache, disk.stats)
        self.activation_budget = ActivationBudget(accelerator, self.caches, settings)
        self.aliases = Aliases(self.caches, self.heap)
        self.guard = Guard(accelerator, self.caches, self.aliases)
        self.passes = Passes(self.guard, self.caches, self.device_budget, self.aliases, self.timeline)
        self._exclusive = self.guard.exclusive
        self._offloaded_states = OffloadedStates(self.caches, self.aliases)
        self.handles: weakref.WeakSet[_Holder] = weakref.WeakSet()
        self.adopted: weakref.WeakValueDictionary[int, _Holder] = weakref.WeakValueDictionary()  # by storage
        self._serials = itertools.count()
        self._side_stream: torch.Stream | None = None
        self._tear_down = weakref.finalize(
            self, _tear_down, self.aliases, self.caches, self.passes.core_claim
        )
        self._tear_down.atexit = False
        _open_pagers.add(self)

    @property
    def is_usable(self) -> bool:
        return self.guard.refusal is None

    def check_usable(self) -> None:
        self.guard.check_usable()

    def is_aliased(self, block: Block) -> bool:
        if not block.is_aliased:
            return False
        with self._exclusive():
            return block.remote is None and self.aliases.storage(block) is not None

    def finish_pending(self) -> None:
        """Do all the work that was put off."""
        with self.guard.lock:
            handles = list(self.handles)
        for handle in handles:
            handle.finish_pending()

    def release_dependents(self) -> None:
        """Before closing. If a block cannot be read now, what depends on it raises when it is used."""
        for handle in list(self.handles):
            with contextlib.suppress(OffloadError, torch.OutOfMemoryError):
                handle.release_dependents(closing=True)

    def settle(self) -> None:
        self.passes.settle_peers()
        with self._exclusive():
            self.aliases.collect(brief_holds=True)
            self.caches.settle()

    def make_block(
        self,
        nbytes: int,
        shape: Sequence[int],
        itemsize: int,
        kind: Kind,
        stable_key: Hashable = None,
        origin: Origin | None = None,
    ) -> Block:
        """Under the guard. It counts for nothing until it is admitted."""
        key = self.caches.unused_key(("serial", next(self._serials)) if stable_key is None else stable_key)
        budget_bytes = self.settings.host_bytes
        if self.device_cache is not None:  # a tile is at least a page of each operand
            budget_bytes = min(budget_bytes, self.settings.device_bytes // 2)
        page_bytes = choose_page_bytes(shape, itemsize, budget_bytes)
        return Block(key=key, nbytes=nbytes, page_bytes=page_bytes, kind=kind, origin=origin)

    def admit(self, block: Block) -> None:
        """Before an absent block is overwritten. Any other block is admitted already."""
        with self._exclusive():
            if block.key not in self.caches.blocks and block.remote is None:
                self.caches.add(block)

    def reserve(self, blocks: Iterable[Block], coming: Sequence[int] = ()) -> None:
        """Set aside swap space for these blocks and for others of these sizes, or say what is missing."""
        with self._exclusive():
            self.caches.reserve_swap(blocks, coming)

    def reserve_for_mappings(self, nbytes: int) -> None:
        """On top of what `reserve` has set aside, and of what the file would grow by as pages are written ahead."""
        with self._exclusive():
            swap = self.caches.disk.swap
            nbytes += write_ahead_bytes(self.caches.host.arena.capacity) if swap.nbytes else 0
            swap.grow_to(min(swap.nbytes + nbytes, self.caches.expected_bytes))

    @contextlib.contextmanager
    def pin(self, label: Hashable, spans: Sequence[Span]) -> Iterator[list[Window]]:
        """Hold the spans, each of a different block, in memory. Other threads wait meanwhile."""
        with self._exclusive():
            if self.host_budget is not None:
                self.host_budget.poll()
            aliased = {s: self.aliases.storage(s.block, s.access) for s in spans if s.block.is_aliased}
            cached = [span for span in spans if not span.block.is_aliased]
            with self.caches.pin(label, cached) as windows, contextlib.ExitStack() as stages:
                self.aliases.quiet_for_mappings()
                for span, storage in aliased.items():
                    if storage is not None:
                        # A new dict, since the caches still use theirs.
                        windows = windows | {span: stages.enter_context(self._staged(span, storage))}
                yield [windows[span] for span in spans]
            if self.caches.host.is_oversubscribed:
                self.heap.note_turnover(sum(span.frame_bytes for span in cached if not span.on_device))

    def write(self, label: Hashable, block: Block, memory: torch.Tensor, *, is_ours: bool) -> None:
        """Fill a new block from a byte tensor. If nobody else will write to that, the block may keep its memory."""
        with self._exclusive():
            if self.host_budget is not None:
                self.host_budget.poll()
            if is_ours and memory.storage_offset() == 0:
                self.caches.take_in(label, block, memory.untyped_storage())
            else:
                self.caches.write(label, block, 0, memory)
            if memory.is_cpu:
                self.heap.note_turnover(memory.numel())

    def upload(self, memory: torch.Tensor) -> torch.Tensor:
        """A plain copy on the device of a host byte tensor."""
        with self._exclusive():
            copy = torch.empty_like(memory, device=self.device)
            self._copy_now(copy, memory)
            return copy

    def make_room_on_device(self, nbytes: int) -> None:
        """For a large plain tensor that is about to be made, and then paged."""
        with self._exclusive():
            assert self.device_cache is not None
            self.device_cache.link.join()
            self.device_cache.make_room(nbytes)

    def current_stream(self) -> Stream | None:
        return None if self.device_cache is None else self.accelerator.current_stream()

    def give_back_device_memory(self) -> bool:
        """After running out of it. Says whether that freed any."""
        with self._exclusive():
            return self.device_budget is not None and self.device_budget.give_back()

    def read(self, block: Block, pieces: Iterable[tuple[int, torch.Tensor]]) -> None:
        """Fill host byte tensors, each from the given byte on, moving no more than that."""
        if block.remote is not None:
            self.check_usable()
            block.remote.read(pieces)
            return
        with self._exclusive():
            if (storage := self.aliases.storage(block)) is None:
                self.caches.read(block, pieces)
                return
            for start, memory in pieces:
                memory.copy_(Window(storage, 0).bytes(start, start + memory.numel()))

    @contextlib.contextmanager
    def on_side_stream(self) -> Iterator[None]:
        """For another thread, while the program's stream may be waiting for that very thread."""
        with self.guard.lock, contextlib.ExitStack() as stack:
            if self.device_cache is not None:
                self._side_stream = self._side_stream or torch.Stream(self.device)
                stack.enter_context(self._side_stream)
                self.device_cache.link.join()
            yield

    def zero(self, block: Block) -> None:
        with self._exclusive():
            if (storage := self.aliases.storage(block, Access.OVERWRITE)) is None:
                self.caches.clear(block)
            else:
                Window(storage, 0).bytes(0, block.nbytes).zero_()

    def collect_aliases(self) -> None:
        with self._exclusive():
            self.aliases.collect()

    def offload(self, kinds: Collection[Kind], *, from_host: bool) -> None:
        """Give back the memory that these kinds of block hold, and remember what it held."""
        self.passes.settle_peers(release=True)
        self.finish_pending()
        with self._exclusive():
            self._offloaded_states.offload(kinds, from_host=from_host)
            self.passes.core_claim.give_up()
            self._return_to_system()

    def reload(self, *, wait: bool) -> None:
        with self._exclusive():
            self._offloaded_states.reload(wait=wait)

    def stats(self) -> Stats:
        with self.guard.lock:
            caches = self.caches
            if self.is_usable and not self.guard.is_busy:
                self.guard.free_dead_blocks()
                for page in list(caches.disk.in_flight):
                    caches.disk.is_idle(page)
            return dataclasses.replace(
                caches.stats,
                in_flight=len(caches.disk.in_flight),
                host_bytes=caches.host.arena.used_bytes,
                device_bytes=0 if caches.device is None else caches.device.used_bytes,
                swap_bytes=caches.disk.swap.nbytes,
            )

    def close(self) -> None:
        with self.guard.lock:
            if not self.is_usable:
                return
            self.release_dependents()
            with self._exclusive():
                self.guard.refusal = (
                    "This paged tensor's engine is closed. Save or copy what you need before "
                    "engine.close(), or before the `with` block ends."
                )
                for handle in list(self.handles):
                    handle.pending = None
                self._tear_down()
        self._return_to_system()

    @contextlib.contextmanager
    def _staged(self, span: Span, storage: torch.UntypedStorage) -> Iterator[Window]:
        """A window on an alias, through a copy if the op runs on the other side."""
        window, device = Window(storage, 0), self.device if span.on_device else _CPU
        if storage.device.type == device.type:
            yield window
            return
        copy = torch.empty(span.stop - span.start, dtype=torch.uint8, device=device)
        self._copy_now(copy, window.bytes(span.start, span.stop))
        yield Window(copy.untyped_storage(), -span.start)
        if span.access is not Access.READ:
            self._copy_now(window.bytes(span.start, span.stop), copy)

    def _copy_now(self, destination: torch.Tensor, source: torch.Tensor) -> None:
        self.caches.link.join()
        self.caches.link.copy_now(destination, source)

    def _return_to_system(self) -> None:
        self.accelerator.synchronize()
        self.accelerator.empty_cache()
        self.heap.give_back()


def _tear_down(aliases: Aliases, caches: Caches, core_claim: CoreClaim) -> None:
    core_claim.give_up()
    aliases.close()
    caches.close()


def _after_fork_in_child() -> None:
    # Kept for good: their memory was not inherited, so freeing it could unmap something else.
    _inherited_pagers.extend(_open_pagers)
    for pager in _inherited_pagers:
        pager._tear_down.detach()
        pager.guard.refuse_after_fork()


os.register_at_fork(after_in_child=_after_fork_in_child)
