"""The processes that torchrun started for one command, or the only one, and how they agree."""

import contextlib
import logging
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import typer

from offload_core._cli.display import complain
from offload_core._cli.options import refuse
from offload_core._errors import OffloadError
from offload_core._ranks.side_group import side_group

T = TypeVar("T")


class Group:
    def __init__(self, rank: int, size: int, gather: Callable[[Any], list[Any]]) -> None:
        self.rank, self.size, self.gather, self.is_leader = rank, size, gather, rank == 0

    def agree(self, value: object, complaint: str) -> None:
        """Stop unless all ranks have the same value."""
        differs = any(other != value for other in self.gather(value))
        self.each(lambda: refuse((differs, complaint)))

    def each(self, work: Callable[[], T]) -> T:
        """Do work that involves no other rank. If it fails on any, all stop, with one message."""
        if self.size == 1:
            return work()
        try:
            result, failure = work(), None
        except OffloadError as error:
            failure = str(error)
        failures = self.gather(failure)
        for rank, message in enumerate(failures):
            if message is not None:
                if self.is_leader:
                    complain("error", message if rank == 0 else f"On rank {rank}: {message}")
                self.gather(None)  # torchrun ends the leader as soon as another rank exits
                raise typer.Exit(1)
        return result

    def leader(self, work: Callable[[], T]) -> T:
        """Do the work on rank 0 alone, and give every rank its result."""
        result: Any = self.gather(self.each(lambda: work() if self.is_leader else None))[0]
        return result  # type: ignore[no-any-return]


@contextlib.contextmanager
def assemble() -> Iterator[Group]:
    with side_group() as members:
        group = Group(*members)
        if not group.is_leader:  # every rank reads the same data, and would give the same warnings about it
            logging.getLogger("offload_core._cli").setLevel(logging.ERROR)
        yield group
