"""What tensors hold of a block."""

from __future__ import annotations

import weakref
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable, Sequence

import torch

from offload_core._errors import OffloadError, UnsupportedError
from offload_core._paging.block import Access, Block, Content, Home, Kind, Origin, Remote, Span, Window
from offload_core._paging.pager import Pager
from offload_core._torch_private import storage_id


class Pending(ABC):
    """Something that stands between a block's bytes and the values that they are meant to have."""

    is_lasting = False  # whether it is the way in which the block is kept, as for a packed weight

    @abstractmethod
    def resolve(self, handle: Handle) -> None:
        """Bring the bytes up to date and leave the handle, or raise."""

    @abstractmethod
    def can_resolve(self) -> bool:
        """False if `resolve` is bound to raise."""

    def abandon(self) -> None:  # noqa: B027
        """One of the blocks is replaced without this having been resolved, so it never can be."""

    @abstractmethod
    def is_moot_once_overwritten(self) -> bool:
        """Whether replacing every byte of the block leaves nothing to resolve."""


class Refusal(Pending):
    """The block does not have the values that plain PyTorch would, so using it is an error."""

    def __init__(self, reason: str, *, until_overwritten: bool) -> None:
        self._reason = reason
        self._until_overwritten = until_overwritten

    def resolve(self, handle: Handle) -> None:
        raise OffloadError(self._reason)

    def can_resolve(self) -> bool:
        return False

    def is_moot_once_overwritten(self) -> bool:
        return self._until_overwritten


class Recomputed(Pending):
    """The block has no bytes, and need not get any for a read: its values are computed again for each."""

    @abstractmethod
    def window(self, start: int, stop: int) -> Window:
        """New plain memory with at least these bytes."""

    def can_resolve(self) -> bool:
        return True

    def is_moot_once_overwritten(self) -> bool:
        return False  # its own dependents may need it


class Dependent(ABC):
    """Something that will need the values that a block has now."""

    @abstractmethod
    def before_write(self) -> None:
        """Stop depending on this block."""

    @abstractmethod
    def before_close(self) -> None:
        """Stop depending on any block, if it is to outlive the engine."""


class Handle:
    """The block lives as long as its handle, and the pager as long as any handle."""

    def __init__(self, pager: Pager, block: Block) -> None:
        self.pager = pager
        self.block = block
        self.pending: Pending | None = None
        self.has_had_gradient = self.is_buffer = False
        # What is known of its values, until they are written.
        self.norm: tuple[Hashable, torch.Tensor] | None = None  # of all its elements, and how it was taken
        self.twin: object = None  # a weight shares this with the master that it is the rounding of
        self.dependents: weakref.WeakValueDictionary[Hashable, Dependent] | None = None
        pager.handles.add(self)

    def add_dependent(self, key: Hashable, dependent: Dependent) -> None:
        if self.dependents is None:
            self.dependents = weakref.WeakValueDictionary()
        self.dependents[key] = dependent

    def release_dependents(self, *, closing: bool = False) -> None:
        """They read the block, so this can fail as any read can."""
        while self.dependents:
            for key, dependent in list(self.dependents.items()):
                if closing:
                    dependent.before_close()
                else:
                    dependent.before_write()
                self.dependents.pop(key, None)
        self.dependents = None

    def note_write(self) -> None:
        """Call this before the write, and before any work is hung on the handle."""
        if self.dependents is not None:
            self.release_dependents()
        self.norm = self.twin = None

    def bring_up_to_date(self) -> None:
        while (pending := self.pending) is not None:
            self.pager.check_usable()
            pending.resolve(self)

    def finish_pending(self) -> None:
        """Do the work that was put off, and leave refusals and lasting work as they are."""
        while (pending := self.pending) is not None and pending.can_resolve() and not pending.is_lasting:
            pending.resolve(self)

    def store(self) -> None:
        """For a block that is to last, as a parameter does, and so must not keep its sources alive."""
        if isinstance(self.pending, Recomputed) and not self.pending.is_lasting:
            self.bring_up_to_date()

    def prepare_to_overwrite(self) -> None:
        """Like `bring_up_to_date`, for one who will replace every byte and read none."""
        while (pending := self.pending) is not None:
            self.pager.check_usable()
            if pending.is_moot_once_overwritten():
                self.pager.admit(self.block)
                self.pending = None
            else:
                pending.resolve(self)
        self.note_write()

    def abandon_pending(self) -> None:
        """For one who restores the block from a checkpoint, whatever state it is in."""
        if isinstance(self.pending, Recomputed):
            self.bring_up_to_date()
        if self.pending is not None:
            self.pending.abandon()
            self.pending = None
            self.note_write()

    def untouched_origin(self) -> Origin | None:
        """Where all of the block's bytes are in a user's file, if they still are."""
        block = self.block
        with self.pager.guard.exclusive():
            is_untouched = all(p.home is Home.SOURCE and p.content is not Content.DIRTY for p in block.pages)
            return block.origin if is_untouched and self.pending is None else None

    def give_away(self, remote: Remote) -> None:
        """From now on `remote` has the bytes, and their memory and swap space here are free."""
        with self.pager.guard.exclusive():
            old = self.block
            self.block = Block(
                key=old.key, nbytes=old.nbytes, page_bytes=old.page_bytes, kind=old.kind, origin=None
            )
            self.block.remote = remote
            self.pager.guard.dead_blocks.append(old)
            self.pager.guard.free_dead_blocks()

    def read_newest(self, pieces: Iterable[tuple[int, torch.Tensor]]) -> None:
        """Like `Pager.read`, for another thread."""
        with self.pager.on_side_stream():
            work = self.pending  # its operands must outlast this stream's use of them
            self.bring_up_to_date()
            self.pager.read(self.block, pieces)
            del work

    def alias_on_host(self, *, only_reads: bool, checks_again: bool = True) -> torch.UntypedStorage:
        """Real memory that is the block's for as long as anyone holds it."""
        handle = self._for_alias()
        with self.pager.guard.exclusive():
            return self.pager.aliases.share_mapping(
                handle.block, handle, only_reads=only_reads, checks_again=checks_again
            )

    def alias_on_device(self, *, until_next_pass: bool = True) -> torch.UntypedStorage:
        """Device memory that is the block's for as long as a tensor holds it, and by default until the next pass."""
        block, pager = self._for_alias().block, self.pager
        with pager.guard.exclusive():
            storage = pager.aliases.storage(block)
            if storage is None:
                whole = Span(block, 0, block.nbytes, Access.READ, True)
                with pager.caches.pin("address", [whole]) as windows:
                    storage = windows[whole].storage
                pager.aliases.adopt(block, storage)
            if storage.device.type == "cpu":
                raise UnsupportedError(
                    "This paged tensor has no device address while its storage is shared with the host. "
                    "Drop the result of untyped_storage() first."
                )
            if until_next_pass:
                pager.aliases.hold_for_address(block, for_long=False)
            return storage

    def hold_for_address(self, *, for_long: bool) -> None:
        """Keep the newest alias until the next optimizer step has ended, or only until the next pass."""
        block = self._for_alias().block
        with self.pager.guard.exclusive():
            self.pager.aliases.hold_for_address(block, for_long=for_long)

    def _for_alias(self) -> Handle:
        self.pager.check_usable()
        self.bring_up_to_date()
        self.note_write()
        return self if self.block.remote is None else self.block.remote.whole_copy()

    def __del__(self) -> None:
        # This can run in the middle of anything, so it only leaves a note.
        self.pager.guard.dead_blocks.append(self.block)


def new_block(
    pager: Pager,
    nbytes: int,
    shape: Sequence[int],
    itemsize: int,
    *,
    kind: Kind,
    stable_key: Hashable | None = None,
    origin: Origin | None = None,
) -> Handle:
    """A block of zeros, or of a checkpoint's bytes. Blocks of one `stable_key` take each other's place."""
    with pager.guard.exclusive():
        handle = Handle(pager, pager.make_block(nbytes, shape, itemsize, kind, stable_key, origin))
        pager.caches.add(handle.block)
        return handle


def new_absent_block(
    pager: Pager, nbytes: int, shape: Sequence[int], itemsize: int, pending: Pending | None
) -> Handle:
    """A block that counts for nothing until it is admitted, such as a gradient that refuses to be used."""
    with pager.guard.exclusive():
        handle = Handle(pager, pager.make_block(nbytes, shape, itemsize, Kind.GRADIENTS))
        handle.pending = pending
        return handle


def adopted_block(pager: Pager, tensor: torch.Tensor, kind: Kind) -> Handle:
    """A block that shares a plain tensor's storage, and takes it in once nothing else does."""
    storage = tensor.untyped_storage()
    with pager.guard.exclusive():
        pager.aliases.collect()
        known = pager.adopted.get(storage_id(storage))
        if (
            isinstance(known, Handle)
            and known.block.remote is None
            and pager.aliases.storage(known.block) is storage
        ):
            return known
    handle = new_block(pager, storage.nbytes(), tensor.shape, tensor.itemsize, kind=kind)
    with pager.guard.exclusive():
        pager.aliases.adopt(handle.block, storage)
        pager.adopted[storage_id(storage)] = handle
    return handle
