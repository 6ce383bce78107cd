"""Free-space bookkeeping for one growing file. No I/O."""

from sortedcontainers import SortedList


class FreeList:
    """Best-fit allocation in `[0, size)`. Freed neighbours merge."""

    def __init__(self) -> None:
        self.size = 0
        self.free_bytes = 0
        self._by_length: SortedList[tuple[int, int]] = SortedList()
        self._stop_of: dict[int, int] = {}
        self._start_of: dict[int, int] = {}

    def shortfall(self, nbytes: int) -> int:
        """How much the file must grow before `take(nbytes)` can succeed."""
        if self._by_length and self._by_length[-1][0] >= nbytes:
            return 0
        return nbytes - (self.size - self._start_of.get(self.size, self.size))

    def grow(self, nbytes: int) -> None:
        self.size += nbytes
        self.give_back(self.size - nbytes, nbytes)

    def take(self, nbytes: int) -> int:
        length, start = self._by_length[self._by_length.bisect_left((nbytes, 0))]
        self._remove(start, start + length)
        if length > nbytes:
            self._add(start + nbytes, start + length)
        return start

    def give_back(self, start: int, nbytes: int) -> None:
        stop = start + nbytes
        if (before := self._start_of.get(start)) is not None:
            self._remove(before, start)
            start = before
        if (after := self._stop_of.get(stop)) is not None:
            self._remove(stop, after)
            stop = after
        self._add(start, stop)

    def _add(self, start: int, stop: int) -> None:
        self._by_length.add((stop - start, start))
        self._stop_of[start], self._start_of[stop] = stop, start
        self.free_bytes += stop - start

    def _remove(self, start: int, stop: int) -> None:
        self._by_length.remove((stop - start, start))
        del self._stop_of[start], self._start_of[stop]
        self.free_bytes -= stop - start
