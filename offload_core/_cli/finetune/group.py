"""The processes that torchrun started for one command, or the only one, and how they agree."""

import contextlib
import datetime
import logging
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import typer
from torch import distributed

from accelerators import get_accelerator
from offload_core._cli.display import complain
from offload_core._cli.options import refuse
from offload_core._errors import OffloadError
from offload_core._ranks.process_group import is_one_of_several, start_if_launched

T = TypeVar("T")

# The others wait while the leader saves a model. A rank that dies is noticed at once, by its socket.
_PATIENCE = datetime.timedelta(days=1)


class Group:
    def __init__(self, process_group: Any = None) -> None:
        self._process_group = process_group
        self.rank = 0 if process_group is None else distributed.get_rank()
        self.size = 1 if process_group is None else distributed.get_world_size()
        self.is_leader = self.rank == 0

    def gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        values = [value] * self.size
        if self._process_group is not None:
            try:
                distributed.all_gather_object(values, value, self._process_group)
            except RuntimeError as error:
                raise OffloadError("Another rank has stopped. Its own message says why.") from error
        return values

    def agree(self, value: object, complaint: str) -> None:
        """Stop unless all ranks have the same value."""
        differs = any(other != value for other in self.gather(value))
        self.each(lambda: refuse((differs, complaint)))

    def each(self, work: Callable[[], T]) -> T:
        """Do work that involves no other rank. If it fails on any, all stop, with one message."""
        if self._process_group is None:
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
    if not is_one_of_several():
        yield Group()
        return
    start_if_launched(get_accelerator())
    # On the host, and apart from the engine's collectives, whose order it must not disturb.
    group = Group(distributed.new_group(backend="gloo", timeout=_PATIENCE))
    # Every rank reads the same data, and would give the same warnings about it.
    logger = logging.getLogger("offload_core._cli")
    logger.setLevel(logging.NOTSET if group.is_leader else logging.ERROR)
    yield group
    distributed.destroy_process_group()
