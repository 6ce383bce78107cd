"""What to evict: whatever is used furthest from now. No I/O."""

import bisect
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Generic, TypeVar

from offload_core._paging.block import Frame, Page

_RUNS_COMPARED = 4

T = TypeVar("T")


class EvictionOrder(Generic[T]):
    """Cached things, by the tick at which each is expected to be used next.

    One whose tick has passed counts as further away the longer it is overdue. One with no
    forecast is filed under its last use, so among those the order is least recently used.
    """

    def __init__(self) -> None:
        self._sorted: list[tuple[int, int, T]] = []
        self._entries: dict[T, tuple[int, int, T]] = {}
        self._serials = itertools.count()

    def __iter__(self) -> Iterator[T]:
        return iter(self._entries)

    def file(self, item: T, tick: int) -> None:
        if (entry := self._entries.get(item)) is not None:
            del self._sorted[bisect.bisect_left(self._sorted, entry)]
        self._entries[item] = entry = (tick, next(self._serials), item)
        bisect.insort(self._sorted, entry)

    def remove(self, item: T) -> None:
        if (entry := self._entries.pop(item, None)) is not None:
            del self._sorted[bisect.bisect_left(self._sorted, entry)]

    def furthest_first(self, now: int) -> Iterator[T]:
        """The order must not change while this is consumed."""
        entries, early, late = self._sorted, 0, len(self._sorted) - 1
        while early <= late:
            if now - entries[early][0] > entries[late][0] - now:
                yield entries[early][2]
                early += 1
            else:
                yield entries[late][2]
                late -= 1


def choose_victims(
    seeds: Iterable[Page], nbytes: int, now: int, may_evict: Callable[[Page], bool]
) -> list[Page] | None:
    """Pages whose eviction leaves a free run of `nbytes`. `seeds` come furthest first."""

    def distance(frame: Frame | None) -> float:
        if frame is None:
            return -1
        if frame.page is None:
            return math.inf
        return abs(frame.page.next_use_tick - now) if may_evict(frame.page) else -1

    best: list[Page] | None = None
    best_distance = -1.0
    walled_in: set[Page] = set()
    compared = 0
    for seed in seeds:
        seed_distance = distance(seed.frame)
        if seed_distance < 0 or seed in walled_in:
            continue
        if compared == _RUNS_COMPARED or seed_distance <= best_distance:
            break
        assert seed.frame is not None
        run = _grow_run(seed.frame, nbytes, distance)
        pages = [frame.page for frame in run if frame.page is not None]
        if sum(frame.nbytes for frame in run) < nbytes:
            walled_in.update(pages)
            continue
        compared += 1
        if (nearest := min(map(distance, run))) > best_distance:
            best, best_distance = pages, nearest
    return best


def _grow_run(seed: Frame, nbytes: int, distance: Callable[[Frame | None], float]) -> list[Frame]:
    """Widen the run towards the further neighbour until it is long enough or cannot grow."""
    run, length = [seed], seed.nbytes
    left, right = seed.before, seed.after
    while length < nbytes:
        left_distance, right_distance = distance(left), distance(right)
        if left is not None and left_distance >= max(right_distance, 0):
            run.append(left)
            left = left.before
        elif right is not None and right_distance >= 0:
            run.append(right)
            right = right.after
        else:
            break
        length += run[-1].nbytes
    return run
