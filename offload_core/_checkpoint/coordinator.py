"""The processes that save or load one checkpoint."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import torch

from offload_core._errors import CheckpointError
from offload_core._tensor.paged import PagedTensor, block_of

T = TypeVar("T")


class _Failure(NamedTuple):
    reason: str


class Coordinator:
    """A process on its own. `_ranks/data_parallel.py` has the subclass for several."""

    rank, size = 0, 1

    def all_gather(self, activity: str, note: T) -> list[T]:
        """Wait for all ranks, and return their notes."""
        return [note]

    def fail(self, reason: str) -> None:
        """This rank cannot go on, and the others must not wait for it."""

    def shares(self, numel: int) -> list[slice]:
        """Which elements of a partitioned tensor each rank has."""
        return [slice(0, numel)]

    @contextlib.contextmanager
    def overwriting(self, tensors: Sequence[torch.Tensor]) -> Iterator[list[torch.Tensor]]:
        """This rank's share of each partitioned tensor, flat, for all ranks to fill together."""
        yield list(tensors)

    def run_on_all(self, activity: str, work: Callable[[], T]) -> list[T]:
        """Every rank's result. If the work fails on one rank, this raises on all."""
        try:
            result = work()
        except Exception as error:
            self.all_gather(activity, _Failure(str(error)))
            raise
        except BaseException as error:
            self.fail(f"It was interrupted when it was to {activity} ({error!r}).")
            raise
        notes: list[Any] = self.all_gather(activity, result)
        for rank, note in enumerate(notes):
            if isinstance(note, _Failure):
                raise CheckpointError(f"Rank {rank} could not {activity}: {note.reason}")
        return notes

    def assign(self, sizes: Mapping[str, int], head_start: int = 0) -> dict[str, int]:
        """A rank for each name, so that all get about as many bytes. Rank 0 has `head_start` already."""
        loads, ranks = [head_start] + [0] * (self.size - 1), {}
        for name in sorted(sizes, key=lambda name: (-sizes[name], name)):
            ranks[name] = loads.index(min(loads))
            loads[ranks[name]] += sizes[name]
        return ranks


def is_partitioned(tensor: torch.Tensor) -> bool:
    return isinstance(tensor, PagedTensor) and block_of(tensor).remote is not None
