"""A group for a program's own small messages: on the host, and apart from the order of an engine's collectives."""

import contextlib
import datetime
from collections.abc import Callable, Iterator
from typing import Any

import torch.distributed as dist

from accelerators import get_accelerator
from offload_core._errors import OffloadError
from offload_core._ranks.launcher import is_one_of_several
from offload_core._ranks.process_group import start_if_launched

# The others wait while one saves a model. A rank that dies is noticed at once, by its socket.
_PATIENCE = datetime.timedelta(days=1)


@contextlib.contextmanager
def side_group() -> Iterator[tuple[int, int, Callable[[Any], list[Any]]]]:
    """This rank, the number of ranks, and a function that gives each of them every rank's value."""
    if not is_one_of_several():
        yield 0, 1, lambda value: [value]
        return
    start_if_launched(get_accelerator())
    group = dist.new_group(backend="gloo", timeout=_PATIENCE)

    def gather(value: Any) -> list[Any]:
        values = [value] * dist.get_world_size()
        try:
            dist.all_gather_object(values, value, group)
        except RuntimeError as error:
            raise OffloadError("Another rank has stopped. Its own message says why.") from error
        return values

    yield dist.get_rank(), dist.get_world_size(), gather
    dist.destroy_process_group()
