"""The processes that torchrun started for one command, or the only one, and how they agree."""

import contextlib
import datetime
import logging
import os
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
import typer
from torch import distributed

from accelerators import get_accelerator
from offload_core._cli.display import complain
from offload_core._errors import ConfigError, OffloadError

T = TypeVar("T")

# The others wait while the leader saves a model. A rank that dies is noticed at once, by its socket.
_PATIENCE = datetime.timedelta(days=1)


class Team:
    def __init__(self, group: Any = None) -> None:
        self._group = group
        self.rank = 0 if group is None else distributed.get_rank()
        self.size = 1 if group is None else distributed.get_world_size()
        self.is_leader = self.rank == 0

    def gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        values = [value] * self.size
        if self._group is not None:
            try:
                distributed.all_gather_object(values, value, self._group)
            except RuntimeError as error:
                raise OffloadError("Another rank has stopped. Its own message says why.") from error
        return values

    def agree(self, value: object, complaint: str) -> None:
        """Stop unless all ranks have the same value."""
        values = self.gather(value)

        def check() -> None:
            if any(other != value for other in values):
                raise ConfigError(complaint)

        self.each(check)

    def each(self, work: Callable[[], T]) -> T:
        """Do work that involves no other rank. If it fails on any, all stop, with one message."""
        if self._group is None:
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
def assemble() -> Iterator[Team]:
    if os.environ.get("WORLD_SIZE", "1").strip() in ("", "1"):
        yield Team()
        return
    backend = get_accelerator()
    try:
        if backend.device.type != "cpu" and torch.accelerator.is_available():
            _select_device(int(os.environ.get("LOCAL_RANK", "0")))
        distributed.init_process_group(backend.collective_backend)
        # On the host, and apart from the engine's collectives, whose order it must not disturb.
        team = Team(distributed.new_group(backend="gloo", timeout=_PATIENCE))
    except ConfigError:
        raise
    except (ValueError, RuntimeError) as error:
        raise ConfigError(
            f"WORLD_SIZE is set, but the ranks cannot meet ({error}). Start them with torchrun, or unset it."
        ) from error
    # Every rank reads the same data, and would give the same warnings about it.
    logger = logging.getLogger(__package__)
    logger.setLevel(logging.NOTSET if team.is_leader else logging.ERROR)
    yield team
    distributed.destroy_process_group()


def _select_device(local_rank: int) -> None:
    if local_rank >= (count := torch.accelerator.device_count()):
        raise ConfigError(f"This machine has {count} device(s). Pass torchrun --nproc-per-node {count}.")
    torch.accelerator.set_device_index(local_rank)
