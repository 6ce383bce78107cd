"""Locked, aligned memory and asynchronous direct file I/O for tensors. See docs/aio.md."""

from aio_kernels._file import File
from aio_kernels._handle import aio_handle
from aio_kernels._memory import ALIGNMENT, is_io_memory, is_locked, locked_empty
from aio_kernels._native import checksums
from aio_kernels._queue import ENGINES, IoQueue
from aio_kernels._request import CHECKSUM_BYTES, Priority, Request
from aio_kernels._staging import StagingRing

__all__ = [
    "ALIGNMENT",
    "CHECKSUM_BYTES",
    "ENGINES",
    "File",
    "IoQueue",
    "Priority",
    "Request",
    "StagingRing",
    "aio_handle",
    "checksums",
    "is_io_memory",
    "is_locked",
    "locked_empty",
]
