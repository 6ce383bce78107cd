"""This rank's share of each sharded tensor, by a name that all ranks use for it."""

import dataclasses
import weakref
from collections import Counter, deque
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

import torch

from offload_core._errors import DistributedError
from offload_core._tensor.layout import CPU, first_byte
from offload_core._tensor.paged import PagedTensor, handle_of


class Piece(NamedTuple):
    """Bytes of a sharded tensor, as it is after so many changes."""

    name: Hashable
    version: int
    start: int
    stop: int


@dataclasses.dataclass(eq=False)
class Bucket:
    """Parameters, by number, that are gathered and reduced together."""

    numbers: list[int]
    shards: weakref.WeakValueDictionary[int, "Shard"] = dataclasses.field(
        default_factory=weakref.WeakValueDictionary
    )


def share_of(numel: int, rank: int, ranks: int) -> slice:
    """Rank r has the r-th run of a tensor's elements, in memory order. The last run may be shorter."""
    length = -(-numel // ranks)
    return slice(rank * length, min((rank + 1) * length, numel))


class Shard:
    def __init__(self, name: Hashable, title: str, like: torch.Tensor, rank: int, ranks: int) -> None:
        self.name, self.title = name, title  # a title is for messages, and can change
        self.dtype, self.nbytes = like.dtype, like.nbytes  # of the whole tensor
        self.share, self.length = share_of(like.numel(), rank, ranks), share_of(like.numel(), 0, ranks).stop
        self.local: torch.Tensor | None = None  # flat; a gradient has none until it arrives
        self.version = 0  # goes up with each change, on every rank
        self.bucket: Bucket | None = None
        self.is_in_use = True
        self.gathered: tuple[range, torch.Tensor] | None = None

    @property
    def is_worth_sending(self) -> bool:
        """Along with others, though nobody has asked for it."""
        work = handle_of(self.local).pending if isinstance(self.local, PagedTensor) else None
        return self.is_in_use and self.local is not None and (work is None or work.can_resolve())

    def has_gathered(self, start: int, stop: int) -> bool:
        return self.gathered is not None and self.gathered[0].start <= start and stop <= self.gathered[0].stop

    def piece(self, start: int = 0, stop: int | None = None) -> Piece:
        return Piece(self.name, self.version, start, stop or self.nbytes)

    def overlap(self, rank: int, start: int, stop: int) -> range:
        """Which of the bytes `[start, stop)` that rank has."""
        share_bytes = self.length * self.dtype.itemsize
        return range(max(start, rank * share_bytes), min(stop, (rank + 1) * share_bytes))

    def values(self) -> torch.Tensor:
        assert self.local is not None
        return self.local

    def bytes(self, part: range) -> torch.Tensor:
        """A view of the share, given as bytes of the whole tensor."""
        first = self.share.start * self.dtype.itemsize
        return self.values().view(torch.uint8)[part.start - first : part.stop - first]

    def read_local(self, parts: Sequence[range]) -> torch.Tensor:
        """A copy on the host, for any thread. It goes around the caches."""
        memory = torch.empty(sum(map(len, parts)), dtype=torch.uint8, device=CPU)
        if isinstance(local := self.local, PagedTensor):
            handle, shift = handle_of(local), first_byte(local) - self.share.start * local.itemsize
            pieces = zip(parts, memory.split(list(map(len, parts))), strict=True)
            handle.read_newest([(part.start + shift, place) for part, place in pieces if part])
            return memory
        raise DistributedError(f"{self.title} has not been averaged yet")

    def note_change(self) -> None:
        self.version += 1
        self.gathered = None


class Shards(dict[Hashable, Shard]):
    """A shard stays until every rank has dropped its tensor, because one of them may yet read it."""

    def __init__(self, ranks: int) -> None:
        self.dropped: deque[Hashable] = deque()  # here, since the ranks last compared these
        self._ranks = ranks
        self._drops: Counter[Hashable] = Counter()

    def of(self, piece: Piece) -> Shard:
        shard = self.get(piece.name)
        if shard is None or shard.version != piece.version:
            title = "a tensor" if shard is None else shard.title
            raise DistributedError(f"another rank asks for {title}, and has changed it more or fewer times")
        return shard

    def count_drops(self, own: int, everyones: Iterable[Hashable]) -> None:
        for _ in range(own):
            self.dropped.popleft()
        for name in everyones:
            self._drops[name] += 1
            if self._drops[name] == self._ranks:
                del self._drops[name]
                self.pop(name, None)
