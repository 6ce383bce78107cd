"""The ranks of an engine, as a checkpoint sees them."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import TypeVar

import torch

from offload_core._checkpoint.crew import Crew
from offload_core._errors import UnsupportedError
from offload_core._ranks.partition import Site, partition_of
from offload_core._tensor.paged import PagedTensor, is_whole_block

T = TypeVar("T")


class Ranks(Crew):
    def __init__(self, site: Site) -> None:
        self._site = site
        self.rank, self.size = site.courier.wire.rank, site.courier.wire.size

    def meet(self, activity: str, note: T) -> list[T]:
        return self._site.lockstep.meet(activity, activity, note)

    def fail(self, reason: str) -> None:
        self._site.courier.fail(reason)

    def shares(self, numel: int) -> list[slice]:
        return [self._site.divide(numel).share(rank) for rank in range(self.size)]

    @contextlib.contextmanager
    def overwriting(self, tensors: Sequence[torch.Tensor]) -> Iterator[list[torch.Tensor]]:
        with self._site.lockstep.changing(("load", len(tensors)), "load a checkpoint"):
            yield [self._give_up_values(tensor) for tensor in tensors]

    def _give_up_values(self, tensor: torch.Tensor) -> torch.Tensor:
        partition = partition_of(tensor)
        assert partition is not None and isinstance(tensor, PagedTensor)
        if partition.site is not self._site or not is_whole_block(tensor):
            raise UnsupportedError(
                f"A checkpoint cannot be loaded into part of {partition.title}, or by another engine than its own."
            )
        values = partition.values()
        assert isinstance(values, PagedTensor)
        values._handle.abandon_pending()
        partition.note_change()
        return values
