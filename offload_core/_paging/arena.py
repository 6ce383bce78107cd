"""The host cache's memory: a few slabs, cut into frames. No I/O and no policy."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Generic, Protocol, TypeVar

import torch
from sortedcontainers import SortedKeyList

from offload_core._sizes import GIB

# Slabs come on demand, because a driver touches all that it pins and a budget may go unused.
_SLAB_BYTES = GIB


class _Occupant(Protocol):
    frame_bytes: int


P = TypeVar("P", bound=_Occupant)


class Slab:
    def __init__(self, memory: torch.Tensor, number: int) -> None:
        self.memory = memory
        self.storage = memory.untyped_storage()
        self.storage_offset = int(memory.storage_offset())
        self.number = number


class Frame(Generic[P]):
    """A run of a slab, linked to its neighbours. It is free if it has no page."""

    __slots__ = ("after", "before", "nbytes", "offset", "page", "slab")

    def __init__(self, slab: Slab, offset: int, nbytes: int) -> None:
        self.slab = slab
        self.offset = offset
        self.nbytes = nbytes
        self.page: P | None = None
        self.before: Frame[P] | None = None
        self.after: Frame[P] | None = None

    @property
    def memory(self) -> torch.Tensor:
        return self.first_bytes(self.nbytes)

    def first_bytes(self, nbytes: int) -> torch.Tensor:
        return self.slab.memory[self.offset : self.offset + nbytes]


class Arena(Generic[P]):
    def __init__(self, capacity: int, allocate: Callable[[int], torch.Tensor]) -> None:
        self.capacity = capacity
        self.used_bytes = 0
        self.slab_bytes = 0
        self._allocate = allocate
        self._slab_numbers = itertools.count()
        self._free = SortedKeyList[Frame[P], tuple[int, int, int]](
            key=lambda frame: (frame.nbytes, frame.slab.number, frame.offset)
        )

    def take(self, pages: Sequence[P]) -> list[Frame[P]] | None:
        """Adjacent frames for `pages`, from the smallest free run that holds them."""
        nbytes = sum(page.frame_bytes for page in pages)
        index = self._free.bisect_key_left((nbytes, 0, 0))
        run = self._free.pop(index) if index < len(self._free) else self._new_slab(nbytes)
        if run is None:
            return None
        frames = []
        for page in pages:
            assert run is not None
            frame, run = run, _split(run, page.frame_bytes)
            frame.page = page
            frames.append(frame)
        if run is not None:
            self._free.add(run)
        self.used_bytes += nbytes
        return frames

    def free(self, frame: Frame[P]) -> None:
        """For a frame that nothing uses any more."""
        self.recycle(frame)

    def recycle(self, frame: Frame[P]) -> None:
        """For a frame that a copy may still be using. The caller keeps the host away from it until that is done."""
        frame.page = None
        self.used_bytes -= frame.nbytes
        if frame.after is not None and frame.after.page is None:
            self._free.remove(frame.after)
            _merge_with_next(frame)
        if frame.before is not None and frame.before.page is None:
            frame = frame.before
            self._free.remove(frame)
            _merge_with_next(frame)
        self._free.add(frame)

    def slide(self, frame: Frame[P]) -> None:
        """Move a frame, with its bytes, to the start of the free run before it, which then joins the next."""
        gap, after, data = frame.before, frame.after, frame.memory.clone()
        assert gap is not None and gap.page is None
        self._free.remove(gap)
        frame.offset, gap.offset = gap.offset, gap.offset + frame.nbytes
        frame.before, frame.after, gap.before, gap.after = gap.before, gap, frame, after
        if frame.before is not None:
            frame.before.after = frame
        if after is not None:
            after.before = gap
            if after.page is None:
                self._free.remove(after)
                _merge_with_next(gap)
        self._free.add(gap)
        frame.memory.copy_(data)

    def drop_empty_slabs(self) -> None:
        for frame in [frame for frame in self._free if frame.before is None and frame.after is None]:
            self._free.remove(frame)
            self.slab_bytes -= frame.nbytes

    def _new_slab(self, least_bytes: int) -> Frame[P] | None:
        room = self.capacity - self.slab_bytes
        if least_bytes > room:
            return None
        nbytes = max(least_bytes, _SLAB_BYTES)
        if room < nbytes + _SLAB_BYTES:
            nbytes = room
        frame = Frame[P](Slab(self._allocate(nbytes), next(self._slab_numbers)), 0, nbytes)
        self.slab_bytes += nbytes
        return frame


def _split(frame: Frame[P], nbytes: int) -> Frame[P] | None:
    """Shorten `frame` to `nbytes`, and return the rest, if any."""
    if frame.nbytes == nbytes:
        return None
    rest = Frame[P](frame.slab, frame.offset + nbytes, frame.nbytes - nbytes)
    rest.before, rest.after = frame, frame.after
    if frame.after is not None:
        frame.after.before = rest
    frame.nbytes, frame.after = nbytes, rest
    return rest


def _merge_with_next(frame: Frame[P]) -> None:
    absorbed = frame.after
    assert absorbed is not None
    frame.nbytes += absorbed.nbytes
    frame.after = absorbed.after
    if frame.after is not None:
        frame.after.before = frame
    absorbed.before = absorbed.after = None
