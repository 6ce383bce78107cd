"""What tensors hold of a block."""

from __future__ import annotations

import weakref
from abc import ABC, abstractmethod
from collections.abc import Hashable
from typing import TYPE_CHECKING

from offload_core._errors import OffloadError

if TYPE_CHECKING:
    import torch

    from offload_core._paging.block import Block, Window
    from offload_core._paging.pager import Pager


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

    __slots__ = (
        *("__weakref__", "block", "dependents", "has_had_gradient", "is_buffer"),
        *("norm", "pager", "pending", "twin"),
    )

    def __init__(self, pager: Pager, block: Block) -> None:
        self.pager = pager
        self.block = block
        self.pending: Pending | None = None
        self.has_had_gradient = self.is_buffer = False
        # What is known of its values, until they are written.
        self.norm: tuple[Hashable, torch.Tensor] | None = None  # of all its elements, and how it was taken
        self.twin: object = None  # a weight shares this with the master that it is the rounding of
        self.dependents: weakref.WeakValueDictionary[Hashable, Dependent] | None = None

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

    def __del__(self) -> None:
        # This can run in the middle of anything, so it only leaves a note.
        self.pager.guard.dead_blocks.append(self.block)
