"""Starts the default process group, on the device that belongs to this rank."""

import atexit
import contextlib
import logging
import os
import sys
import threading
from collections.abc import Iterator

import torch
import torch.distributed as dist

from accelerators import Accelerator
from offload_core._errors import ConfigError
from offload_core._ranks.launcher import is_one_of_several, local_rank

logger = logging.getLogger(__name__)

_REMINDER_SECONDS = 20
_REMINDER = (
    "Rank %s is waiting for the other ranks to make their Engine. For an engine that only this rank has, pass "
    "distributed=False."
)


def has_other_ranks() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


def rank_and_size() -> tuple[int, int]:
    return dist.get_rank(), dist.get_world_size()


def start_if_launched(accelerator: Accelerator) -> None:
    if not is_one_of_several() or dist.is_initialized():
        return
    select_local_device(accelerator)
    try:
        with reminding_of_other_ranks(os.environ.get("RANK")):
            dist.init_process_group(accelerator.collective_backend)
    except (ValueError, RuntimeError) as error:
        raise ConfigError(
            f"WORLD_SIZE is set, but the ranks cannot meet ({error}). Start them with torchrun, or unset it. "
            "An engine that works alone takes distributed=False."
        ) from error
    atexit.register(_destroy_at_exit, os.getpid())


def refuse_late_process_group() -> None:
    """For an engine that was made with no process group, and was not told to work alone."""
    if has_other_ranks():
        raise ConfigError(
            "This engine was made before torch.distributed.init_process_group(), so it has not averaged gradients "
            "over the ranks. Make it afterwards, or pass Engine(distributed=False) if each rank trains alone."
        )


def select_local_device(accelerator: Accelerator) -> None:
    """Select device LOCAL_RANK, unless the program has chosen another or the launcher shows it only one."""
    device, index = accelerator.device, local_rank()
    if device.index == 0 and index is not None and torch.get_device_module(device).device_count() > 1:
        select_device(accelerator, index)


def select_device(accelerator: Accelerator, index: int) -> None:
    device = accelerator.device
    if device.index is None or index < 0 or index == device.index:
        return
    module = torch.get_device_module(device)
    if index >= (count := module.device_count()):
        raise ConfigError(
            f"There is no device {device.type}:{index}: this process sees {count} device(s). "
            f"Choose one of those, and pass torchrun at most --nproc-per-node {count}."
        )
    module.set_device(index)


@contextlib.contextmanager
def reminding_of_other_ranks(rank: object) -> Iterator[None]:
    reminder = threading.Timer(_REMINDER_SECONDS, logger.warning, [_REMINDER, rank])
    reminder.start()
    try:
        yield
    finally:
        reminder.cancel()


def _destroy_at_exit(process: int) -> None:
    """The group outlives its engine, since the program and later engines may use it too."""
    # After an exception, nccl could wait here for ranks that never come.
    if process == os.getpid() and dist.is_initialized() and not hasattr(sys, "last_value"):
        dist.destroy_process_group()
