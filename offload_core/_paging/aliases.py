"""Blocks whose memory code outside the engine can reach.

A NumPy array over a paged tensor, or a plain tensor assigned to its `.data`, shares its bytes.
For as long as that lasts the block lives in the shared memory and ops run there, so both sides
see each other's writes. Then it goes back to the caches.
"""

import mmap
import weakref
from dataclasses import dataclass

import torch

from accelerators import CpuAccelerator
from offload_core._errors import StorageError
from offload_core._heap import Heap
from offload_core._paging.block import Access, Block
from offload_core._paging.caches import Caches
from offload_core._paging.disk import slots_of
from offload_core._storage.mapping import MappingTrimmer, uncache_slots
from offload_core._torch_private import storage_users

_RAM_MARGIN = 4


@dataclass(eq=False, repr=False)
class _Alias:
    # A plain tensor's storage, or a mapping: of the block's slots in the swap space or, if that has no room, of RAM.
    memory: torch.UntypedStorage | mmap.mmap
    shared: weakref.ref[torch.UntypedStorage] | None = None  # what the outside got of a mapping
    address: int = 0
    # An address has no lifetime to watch, so once one is given its memory is held here.
    held: torch.UntypedStorage | None = None
    is_held_for_long: bool = False
    may_be_written: bool = False

    def own_storage(self, block: Block) -> torch.UntypedStorage:
        if isinstance(self.memory, torch.UntypedStorage):
            return self.memory
        return torch.frombuffer(self.memory, dtype=torch.uint8, count=block.nbytes).untyped_storage()

    def shared_storage(self) -> torch.UntypedStorage | None:
        """None once the outside has let go."""
        if isinstance(self.memory, torch.UntypedStorage):
            return self.memory if storage_users(self.memory) else None
        storage = None if self.shared is None else self.shared()
        # Sending a storage to another process moves it to shared memory, which makes it a copy.
        return storage if storage is not None and storage.data_ptr() == self.address else None


class Aliases:
    def __init__(self, caches: Caches, heap: Heap) -> None:
        self._caches = caches
        self._heap = heap
        self._aliases: dict[Block, _Alias] = {}
        self._trimmer = MappingTrimmer()
        # Storages whose memory is a mapping that the outside may write through.
        self._mapped_storages: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self.may_be_mapped = False  # quicker to ask

    def storage(self, block: Block, access: Access = Access.READ) -> torch.UntypedStorage | None:
        """The shared memory that the block lives in, or None, in which case the caches have it."""
        assert block.remote is None
        alias = self._aliases.get(block)
        if alias is None:
            return None
        storage = alias.shared_storage()
        if storage is None and (storage := alias.held) is None:
            self._end(block, alias)
        alias.may_be_written |= access is not Access.READ
        return storage

    def share_mapping(
        self, block: Block, keep_alive: object, *, only_reads: bool, checks_again: bool
    ) -> torch.UntypedStorage:
        alias = self._aliases.get(block)
        if alias is None or not isinstance(alias.memory, mmap.mmap):
            if (storage := self.storage(block)) is not None:
                return storage
            alias = _Alias(self._map(block))
            self._aliases[block], block.is_aliased = alias, True
        elif alias.memory is block.mapping and not alias.may_be_written and (checks_again or not only_reads):
            self._caches.disk.check_mapping(block)
        alias.may_be_written |= not only_reads
        if (storage := alias.shared_storage()) is not None:
            return storage
        storage = alias.own_storage(block)
        alias.shared, alias.address = weakref.ref(storage), storage.data_ptr()
        # The slots must not pass to another tensor while anyone can still look at it.
        weakref.finalize(storage, lambda _: None, keep_alive).atexit = False
        self._mapped_storages.add(storage)
        self.may_be_mapped = True
        return storage

    def _map(self, block: Block) -> mmap.mmap:
        caches = self._caches
        try:
            caches.move_to_swap(block)
            caches.disk.finish_transfers()
            block.mapping = block.mapping or caches.disk.map(block)
        except StorageError:
            # A model must not be lost for want of swap space, which was not reserved for saving it.
            if CpuAccelerator().memory_info().free_bytes < _RAM_MARGIN * block.nbytes:
                raise
            mapping = mmap.mmap(-1, block.nbytes, flags=mmap.MAP_PRIVATE)
            caches.read(block, [(0, torch.frombuffer(mapping, dtype=torch.uint8))])
            caches.clear(block)
            return mapping
        self._trimmer.watch(block.mapping)
        caches.disk.check_mapping(block)
        return block.mapping

    def adopt(self, block: Block, storage: torch.UntypedStorage) -> None:
        self._caches.clear(block)
        self._aliases[block], block.is_aliased = _Alias(storage), True

    def hold_for_address(self, block: Block, *, for_long: bool) -> None:
        """Keep the block in its alias until it dies, or until `collect` ends holds of this length."""
        alias = self._aliases[block]
        alias.is_held_for_long |= for_long
        if alias.held is None:
            alias.held = alias.own_storage(block)  # not the outside's, which keeps the block alive
            if isinstance(alias.memory, mmap.mmap):
                self._mapped_storages.add(alias.held)

    def quiet_for_mappings(self) -> None:
        """Call this before the user's code runs again, if a write may have been started."""
        # The kernel caches a mapped file in units that can span two slots, and a write through
        # the mapping would race with a direct write to its neighbour.
        self.may_be_mapped = bool(self._mapped_storages)
        if self.may_be_mapped:
            self._caches.disk.finish_transfers(only_writes=True)

    def collect(self, *, brief_holds: bool = False, long_holds: bool = False) -> None:
        """Take in the plain tensors that nobody else holds any more, and with them what was held for an address."""
        for block, alias in list(self._aliases.items()):
            if long_holds or (brief_holds and not alias.is_held_for_long):
                alias.held, alias.is_held_for_long = None, False
            if isinstance(alias.memory, torch.UntypedStorage) or brief_holds or long_holds:
                self.storage(block)

    def forget(self, block: Block) -> None:
        alias, block.is_aliased = self._aliases.pop(block, None), False
        if alias is not None and alias.memory is block.mapping:
            self._trimmer.forget(block.mapping)
            uncache_slots(slots_of(block), block.mapping)

    def close(self) -> None:
        self._aliases.clear()
        self._trimmer.close()

    def _end(self, block: Block, alias: _Alias) -> None:
        """The caches have the block again."""
        if alias.memory is not block.mapping:
            self._caches.take_in("adopt", block, alias.own_storage(block))
            self._heap.note_turnover(block.nbytes)
        elif alias.may_be_written:
            self._caches.disk.accept_mapping(block)
        self.forget(block)
