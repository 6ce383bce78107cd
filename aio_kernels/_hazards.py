"""Finds the calls on a handle that must not overtake an earlier one."""

from bisect import bisect_left, bisect_right
from collections.abc import Hashable


class _Spans:
    """A union of half-open ranges, as a sorted list of their edges: begin, end, begin, end."""

    __slots__ = ("_edges",)

    def __init__(self) -> None:
        self._edges: list[int] = []

    def overlaps(self, begin: int, end: int) -> bool:
        index = bisect_right(self._edges, begin)
        return index % 2 == 1 or bisect_left(self._edges, end, index) > index

    def add(self, begin: int, end: int) -> None:
        first, last = bisect_left(self._edges, begin), bisect_right(self._edges, end)
        self._edges[first:last] = [begin, end][first % 2 : 2 - last % 2]


class Hazards:
    """The bytes that pending calls read and write, in each place: a file, or a device's memory."""

    def __init__(self) -> None:
        self._used: dict[Hashable, _Spans] = {}
        self._written: dict[Hashable, _Spans] = {}

    def conflicts(self, place: Hashable, begin: int, end: int, write: bool) -> bool:
        spans = (self._used if write else self._written).get(place)
        return spans is not None and begin < end and spans.overlaps(begin, end)

    def add(self, place: Hashable, begin: int, end: int, write: bool) -> None:
        if begin < end:
            for table in (self._used, self._written) if write else (self._used,):
                spans = table.get(place)
                if spans is None:
                    spans = table[place] = _Spans()
                spans.add(begin, end)

    def clear(self) -> None:
        self._used.clear()
        self._written.clear()
