"""Blocks whose memory code outside the engine can reach.

A NumPy array over a paged tensor, or a plain tensor assigned to its `.data`, shares its bytes.
For as long as that lasts the block lives in the shared memory and ops run there, so both sides
see each other's writes. Then it goes back to the caches.
"""

import mmap
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable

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


class _Alias(ABC):
    # An address has no lifetime to watch, so once one is given its memory is held here.
    held: torch.UntypedStorage | None = None
    is_held_for_long = may_be_written = False

    @abstractmethod
    def shared_storage(self) -> torch.UntypedStorage | None:
        """None once the outside has let go."""

    @abstractmethod
    def end(self, block: Block) -> None: ...


class _Mapped(_Alias):
    """The outside holds a mapping: of the block's slots in the swap space or, if that has no room, of RAM."""

    def __init__(self, mapping: mmap.mmap, caches: Caches, trimmer: MappingTrimmer) -> None:
        self.mapping = mapping
        self._caches = caches
        self._storage: Callable[[], torch.UntypedStorage | None] = lambda: None
        self._address = 0
        self._trimmer = trimmer

    def new_storage(self, block: Block) -> torch.UntypedStorage:
        return torch.frombuffer(self.mapping, dtype=torch.uint8, count=block.nbytes).untyped_storage()

    def share(self, block: Block) -> torch.UntypedStorage:
        storage = self.new_storage(block)
        self._storage, self._address = weakref.ref(storage), storage.data_ptr()
        return storage

    def shared_storage(self) -> torch.UntypedStorage | None:
        storage = self._storage()
        # Sending a storage to another process moves it to shared memory, which makes it a copy.
        return storage if storage is not None and storage.data_ptr() == self._address else None

    def end(self, block: Block) -> None:
        if self.mapping is block.mapping:
            if self.may_be_written:
                self._caches.disk.accept_mapping(block)
            self.unmap(block)
        else:
            self._caches.take_in("adopt", block, self.new_storage(block))

    def unmap(self, block: Block) -> None:
        if self.mapping is block.mapping:
            self._trimmer.forget(self.mapping)
            uncache_slots(slots_of(block), self.mapping)


class _Adopted(_Alias):
    """The block's bytes are a plain tensor's."""

    def __init__(self, storage: torch.UntypedStorage, caches: Caches, heap: Heap) -> None:
        self.storage = storage
        self._caches = caches
        self._heap = heap

    def shared_storage(self) -> torch.UntypedStorage | None:
        return self.storage if self.held is not None or storage_users(self.storage) else None

    def end(self, block: Block) -> None:
        self._caches.take_in("adopt", block, self.storage)
        self._heap.note_turnover(block.nbytes)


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
            alias.end(block)
            del self._aliases[block]
            block.is_aliased = False
        alias.may_be_written |= access is not Access.READ
        return storage

    def share_mapping(
        self, block: Block, keep_alive: object, *, only_reads: bool, checks_again: bool
    ) -> torch.UntypedStorage:
        alias = self._aliases.get(block)
        if isinstance(alias, _Mapped):  # one that has only been let go of is handed out as it is
            if (
                alias.mapping is block.mapping
                and not alias.may_be_written
                and (checks_again or not only_reads)
            ):
                self._caches.disk.check_mapping(block)
            alias.may_be_written |= not only_reads
        storage = alias.shared_storage() if isinstance(alias, _Mapped) else self.storage(block)
        if storage is not None:
            return storage
        if not isinstance(alias, _Mapped):
            alias = _Mapped(self._map(block), self._caches, self._trimmer)
            self._aliases[block], block.is_aliased = alias, True
            alias.may_be_written = not only_reads
        storage = alias.share(block)
        # The slots must not pass to another tensor while anyone can still look at it.
        weakref.finalize(storage, _let_go, keep_alive).atexit = False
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
        self._aliases[block], block.is_aliased = _Adopted(storage, self._caches, self._heap), True

    def hold_for_address(self, block: Block, *, for_long: bool) -> None:
        """Keep the block in its alias until it dies, or until `collect` ends holds of this length."""
        alias = self._aliases[block]
        alias.is_held_for_long |= for_long
        if isinstance(alias, _Adopted):
            alias.held = alias.storage
        elif isinstance(alias, _Mapped) and alias.held is None:
            alias.held = alias.new_storage(block)  # not the outside's, which keeps the block alive
            self._mapped_storages.add(alias.held)

    def quiet_for_mappings(self) -> None:
        """Call this before the user's code runs again, if a write may have been started."""
        # The kernel caches a mapped file in units that can span two slots, and a write through
        # the mapping would race with a direct write to its neighbour.
        self.may_be_mapped = bool(self._mapped_storages)
        if self.may_be_mapped:
            self._caches.finish_writes()

    def collect(self, *, brief_holds: bool = False, long_holds: bool = False) -> None:
        """Take in the plain tensors that nobody else holds any more, and with them what was held for an address."""
        for block, alias in list(self._aliases.items()):
            if long_holds or (brief_holds and not alias.is_held_for_long):
                alias.held, alias.is_held_for_long = None, False
            if isinstance(alias, _Adopted) or brief_holds or long_holds:
                self.storage(block)

    def forget(self, block: Block) -> None:
        if isinstance(alias := self._aliases.pop(block, None), _Mapped):
            alias.unmap(block)

    def close(self) -> None:
        self._aliases.clear()
        self._trimmer.close()


def _let_go(_: object) -> None:
    pass
