"""This rank's share of each partitioned tensor, by a name that all ranks use for it."""

import dataclasses
import math
from collections import Counter, deque
from collections.abc import Iterable

import torch

from offload_core._errors import DistributedError


@dataclasses.dataclass(frozen=True)
class Division:
    """Rank r has the r-th run of `length` elements, in memory order. The last run may be shorter."""

    numel: int
    ranks: int

    @property
    def length(self) -> int:
        return -(-self.numel // self.ranks)

    def share(self, rank: int) -> slice:
        return slice(rank * self.length, min((rank + 1) * self.length, self.numel))

    def overlap(self, rank: int, start: int, stop: int, itemsize: int) -> range:
        """Which of the bytes `[start, stop)` the rank has."""
        share = self.share(rank)
        return range(max(start, share.start * itemsize), min(stop, share.stop * itemsize))


class Shard:
    def __init__(self, name: str, division: Division, rank: int, dtype: torch.dtype) -> None:
        self.name, self.division, self.dtype = name, division, dtype
        self.share = division.share(rank)
        self.values: torch.Tensor | None = None  # flat and on the host; a gradient has none until it arrives
        self.version = 0  # goes up before each change, on every rank
        self.known_norm: float | None = None

    @property
    def nbytes(self) -> int:
        """Of the whole tensor."""
        return self.division.numel * self.dtype.itemsize

    def bytes(self, part: range) -> torch.Tensor:
        """A view, given as bytes of the whole tensor."""
        assert self.values is not None
        first = self.share.start * self.dtype.itemsize
        return self.values.view(torch.uint8)[part.start - first : part.stop - first]

    def norm(self, order: float) -> float:
        if order == 2 and self.known_norm is not None:
            return self.known_norm
        assert self.values is not None
        return norm_of(self.values, order)


def norm_of(values: torch.Tensor, order: float) -> float:
    return float(
        torch.linalg.vector_norm(values, order, dtype=torch.float32 if values.itemsize < 4 else None)
    )


def join_norms(norms: list[float], order: float) -> float:
    if order == 0:
        return math.fsum(norms)
    return float(torch.linalg.vector_norm(torch.tensor(norms, dtype=torch.float64, device="cpu"), order))


class Shards:
    """A shard stays until every rank has dropped its tensor, because one of them may yet read it."""

    def __init__(self, ranks: int) -> None:
        self._ranks = ranks
        self._by_name: dict[str, Shard] = {}
        self._unreported: deque[str] = deque()
        self._drops: Counter[str] = Counter()

    def add(self, shard: Shard) -> None:
        self._by_name[shard.name] = shard

    def find(self, name: str) -> Shard | None:
        return self._by_name.get(name)

    def check(self, name: str, version: int) -> Shard:
        shard = self._by_name.get(name)
        if shard is None or shard.values is None or shard.version != version:
            raise DistributedError("it does not have that tensor, or has changed it more or fewer times")
        return shard

    def drop(self, name: str, *, at_once: bool) -> None:
        """Safe in a finalizer."""
        self._unreported.append(name)
        if at_once:
            self._by_name.pop(name, None)

    def take_unreported(self) -> list[str]:
        return [self._unreported.popleft() for _ in range(len(self._unreported))]

    def count_drops(self, names: Iterable[str]) -> None:
        for name in names:
            self._drops[name] += 1
            if self._drops[name] == self._ranks:
                del self._drops[name]
                self._by_name.pop(name, None)

    def clear(self) -> None:
        self._by_name.clear()
