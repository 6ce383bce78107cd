"""Aligned, locked host tensors."""

import os
import resource

import torch

from aio_kernels import _native
from aio_kernels._checks import check_int, warn_once
from aio_kernels._tensors import extent_bytes, in_host_memory

ALIGNMENT = 4096


def locked_empty(
    nbytes: int, *, align_bytes: int = ALIGNMENT, inherit: bool = True, lock: bool = True
) -> torch.Tensor:
    """Return a flat uint8 tensor in a mapping of its own, aligned to a page or to ``align_bytes`` if larger.

    Pages cost nothing until first touched, and are locked from then on. Where the lock limit is too low,
    the memory is unlocked and one warning is logged. It is unmapped when the last view or request goes.
    With ``inherit=False`` a forked child does not get the memory, and crashes if it touches it.
    ``lock=False`` is for memory that a driver will pin.
    """
    nbytes = check_int("nbytes", nbytes)
    align_bytes = check_int("align_bytes", align_bytes, 1)
    if align_bytes & (align_bytes - 1):
        raise ValueError(f"align_bytes must be a power of two, not {align_bytes}")
    try:
        # torch.frombuffer refuses an empty buffer.
        memory = _native.IoMemory(max(nbytes, 1), align_bytes, inherit)
    except OSError as error:
        raise MemoryError(f"cannot map {nbytes:,} bytes of host memory ({error.strerror})") from error
    if lock and (error_code := memory.lock()):
        _warn_unlocked(nbytes, error_code)
    # A buffer outlives the mode that it was made in, and an inference tensor cannot be written outside it.
    with torch.inference_mode(False):
        tensor = torch.frombuffer(memory, dtype=torch.uint8)
        return tensor if nbytes else tensor[:0]


def is_locked(tensor: torch.Tensor) -> bool:
    """Whether the tensor lies in memory from `locked_empty` that the kernel holds locked right now."""
    span = _address_range(tensor)
    return span is not None and _native.is_locked(*span)


def is_io_memory(tensor: torch.Tensor) -> bool:
    """Whether the tensor lies in memory from `locked_empty`, even if the lock was refused."""
    span = _address_range(tensor)
    return span is not None and _native.is_io_memory(*span)


def _address_range(tensor: torch.Tensor) -> tuple[int, int] | None:
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"expected a torch.Tensor, not {type(tensor).__name__}")
    if not in_host_memory(tensor) or tensor.layout is not torch.strided or tensor.is_nested:
        return None
    # An empty tensor has no address of its own.
    return tensor.data_ptr() or tensor.untyped_storage().data_ptr(), extent_bytes(tensor)


def _warn_unlocked(nbytes: int, error_code: int) -> None:
    limit = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
    warn_once(
        "lock",
        "Could not lock %s bytes of memory (%s; the lock limit is %s). Using unlocked memory, which the "
        "system may swap out. To lock it, raise `ulimit -l` (Docker: --ulimit memlock=-1).",
        f"{nbytes:,}",
        os.strerror(error_code),
        "not the cause" if limit == resource.RLIM_INFINITY else f"{limit:,} bytes",
    )
