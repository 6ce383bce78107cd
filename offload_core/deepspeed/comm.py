"""Starts `torch.distributed`. Any other name here is that module's."""

import datetime
import os
from typing import Any

import torch.distributed as dist

from accelerators import get_accelerator
from offload_core._errors import ConfigError
from offload_core._ranks.launcher import is_one_of_several, local_rank
from offload_core._ranks.process_group import select_local_device

__all__ = ["get_local_rank", "get_rank", "get_world_size", "init_distributed"]

_MPI_SIZES = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "MV2_COMM_WORLD_SIZE")
_GLOO_INTERFACE = "GLOO_SOCKET_IFNAME"


def init_distributed(
    dist_backend: str | None = None,
    auto_mpi_discovery: bool = True,
    distributed_port: int | None = None,
    verbose: bool = True,
    timeout: datetime.timedelta | None = None,
    init_method: str | None = None,
    dist_init_required: bool | None = None,
    config: object = None,
    rank: int = -1,
    world_size: int = -1,
) -> None:
    """Join the ranks that `torchrun` started. A lone process needs no variables, and gets a group of one.

    Device LOCAL_RANK is selected first, unless the program has chosen another.
    """
    select_local_device(get_accelerator())
    if dist.is_initialized():
        return
    if dist_init_required is False:
        if is_one_of_several():  # which would each train a model of their own
            raise ConfigError(
                "dist_init_required is False, and the ranks have no process group. Leave it out, or call "
                "torch.distributed.init_process_group() first."
            )
        return
    backend = dist_backend or get_accelerator().collective_backend
    if not dist.is_backend_available(backend):  # scripts name nccl whatever they run on
        backend = get_accelerator().collective_backend
    size = world_size if world_size > 0 else int(os.environ.get("WORLD_SIZE", "0"))
    if not size and any(os.environ.get(name, "1") != "1" for name in _MPI_SIZES):
        raise ConfigError("MPI's ranks are not discovered. Set RANK and WORLD_SIZE, or start with torchrun.")
    if size <= 1:
        _start_alone(backend)
        return
    if distributed_port is not None:
        os.environ.setdefault("MASTER_PORT", str(distributed_port))
    timeout = timeout or _timeout_from_environment()
    try:
        rank = rank if rank >= 0 else int(os.environ.get("RANK", "-1"))
        dist.init_process_group(backend, init_method, timeout, size, rank)
    except ValueError as error:
        raise ConfigError(f"Cannot join {size} ranks: {error}. Start the script with torchrun.") from error


def get_rank(group: dist.ProcessGroup | None = None) -> int:
    return dist.get_rank(group) if dist.is_initialized() else 0


def get_world_size(group: dist.ProcessGroup | None = None) -> int:
    return dist.get_world_size(group) if dist.is_initialized() else 1


def get_local_rank() -> int:
    return local_rank() or 0


def __getattr__(name: str) -> Any:
    if name.startswith("_"):
        raise AttributeError(name)
    return getattr(dist, name)


def _timeout_from_environment() -> datetime.timedelta | None:
    if not (minutes := os.environ.get("DEEPSPEED_TIMEOUT", "").strip()):
        return None
    if not (minutes.isdecimal() and 0 < int(minutes) < 10**8):
        raise ConfigError(f"DEEPSPEED_TIMEOUT is {minutes!r}, and must be a number of minutes, such as 30.")
    return datetime.timedelta(minutes=int(minutes))


def _start_alone(backend: str) -> None:
    """Scripts call `torch.distributed.get_rank()` and `barrier()` however many they are."""
    is_chosen = _GLOO_INTERFACE in os.environ
    os.environ.setdefault(_GLOO_INTERFACE, "lo")  # a group of one has no reason to listen to the network
    try:
        store = dist.HashStore()  # type: ignore[attr-defined]
        dist.init_process_group(backend, store=store, rank=0, world_size=1)
    finally:
        if not is_chosen:
            del os.environ[_GLOO_INTERFACE]
