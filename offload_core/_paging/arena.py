"""The host cache's memory: a few slabs, cut into frames. No I/O and no policy."""

import itertools
from collections.abc import Callable, Sequence

import torch
from sortedcontainers import SortedKeyList

from offload_core._paging.block import Frame, Page, Slab, Window
from offload_core._sizes import GIB

# Slabs come on demand, because a driver touches all that it pins and a budget may go unused.
_SLAB_BYTES = GIB


class Arena:
    def __init__(self, capacity: int, allocate: Callable[[int], torch.Tensor]) -> None:
        self.capacity = capacity
        self.used_bytes = 0
        self.slab_bytes = 0
        self._allocate = allocate
        self._slab_numbers = itertools.count()
        self._free = SortedKeyList[Frame, tuple[int, int, int]](
            key=lambda frame: (frame.nbytes, frame.slab.number, frame.offset)
        )

    def take(self, pages: Sequence[Page]) -> list[Frame] | None:
        """Adjacent frames for `pages`, from the smallest free run that holds them."""
        nbytes = sum(page.frame_bytes for page in pages)
        index = self._free.bisect_key_left((nbytes, 0, 0))
        run = self._free.pop(index) if index < len(self._free) else self._new_slab(nbytes)
        return None if run is None else self._cut(run, pages)

    def free(self, frame: Frame) -> Frame:
        """Returns the free run that it has become part of."""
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
        return frame

    def slide(self, page: Page) -> None:
        """Move the page, with its bytes, to the start of the free run before it."""
        assert page.frame is not None
        data, run = page.memory.clone(), self.free(page.frame)
        self._free.remove(run)
        (page.frame,) = self._cut(run, [page])
        page.memory.copy_(data)

    def drop_empty_slabs(self) -> None:
        for frame in [frame for frame in self._free if frame.before is None and frame.after is None]:
            self._free.remove(frame)
            self.slab_bytes -= frame.nbytes

    def _cut(self, run: Frame, pages: Sequence[Page]) -> list[Frame]:
        """Frames from the start of a run. The rest of it is free."""
        frames, rest = [], run
        for page in pages:
            frames.append(frame := rest)
            frame.page, nbytes = page, page.frame_bytes
            self.used_bytes += nbytes
            if frame.nbytes > nbytes:
                rest = Frame(frame.slab, frame.offset + nbytes, frame.nbytes - nbytes, frame, frame.after)
                if frame.after is not None:
                    frame.after.before = rest
                frame.nbytes, frame.after = nbytes, rest
        if rest.page is None:
            self._free.add(rest)
        return frames

    def _new_slab(self, least_bytes: int) -> Frame | None:
        room = self.capacity - self.slab_bytes
        if least_bytes > room:
            return None
        nbytes = max(least_bytes, _SLAB_BYTES)
        if room < nbytes + _SLAB_BYTES:
            nbytes = room
        memory = self._allocate(nbytes)
        self.slab_bytes += nbytes
        window = Window(memory.untyped_storage(), int(memory.storage_offset()))
        return Frame(Slab(memory, window, next(self._slab_numbers)), 0, nbytes)


def _merge_with_next(frame: Frame) -> None:
    absorbed = frame.after
    assert absorbed is not None
    frame.nbytes += absorbed.nbytes
    frame.after = absorbed.after
    if frame.after is not None:
        frame.after.before = frame
    absorbed.before = absorbed.after = None
