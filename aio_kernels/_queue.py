"""The queue that runs reads and writes."""

from __future__ import annotations

import atexit
import os
import weakref

import torch

from aio_kernels import _native
from aio_kernels._checks import check_int, report_dropped_failure, warn_once
from aio_kernels._file import File
from aio_kernels._memory import ALIGNMENT
from aio_kernels._request import Priority, Request, Transfer
from aio_kernels._staged_io import StagingWorker
from aio_kernels._tensors import check_dense, check_no_overlap, extent_bytes, in_host_memory, is_lazy

ENGINES = ("io_uring", "linux_aio", "threads")
DEFAULT_THREADS = 8
MAX_BLOCK_SIZE = 1 << 30
MAX_QUEUE_DEPTH = 4096
MAX_THREADS = 256

live_queues: weakref.WeakSet[IoQueue] = weakref.WeakSet()


class IoQueue:
    """Moves tensors to and from files in the background. Any thread may use it.

    Requests are not ordered: wait for a write before using the same bytes of the file in another request.

    Args:
        engine: ``io_uring``, ``linux_aio``, ``threads`` or ``auto``, which takes the first of those that
            works. The default is ``OFFLOAD_AIO_ENGINE``, or else ``auto``.
        block_size: The most bytes in one system call, rounded up to `ALIGNMENT`.
        queue_depth: The most blocks in flight.
        threads: The most worker threads, started as needed. They copy and make the blocking calls.
    """

    def __init__(
        self,
        *,
        engine: str | None = None,
        block_size: int = 1 << 20,
        queue_depth: int = 128,
        threads: int = DEFAULT_THREADS,
    ) -> None:
        block_size = check_int("block_size", block_size, 1, MAX_BLOCK_SIZE)
        self.engine, self._native = _start_engine(
            engine,
            block_size + -block_size % ALIGNMENT,
            check_int("queue_depth", queue_depth, 1, MAX_QUEUE_DEPTH),
            check_int("threads", threads, 1, MAX_THREADS),
        )
        self._staging_worker = StagingWorker(self._native)
        self._closed = False
        live_queues.add(self)

    def read(
        self,
        file: File,
        offset: int,
        tensor: torch.Tensor,
        priority: Priority = Priority.DEMAND,
        *,
        checksums: bool = False,
    ) -> Request:
        """Start to fill ``tensor``, in row-major order, from the bytes at ``offset``.

        Do not use or resize the tensor until the request is done. With ``checksums``, the I/O threads
        compute `Request.checksums`, which needs a contiguous host tensor and an aligned offset.
        """
        return self._submit(False, file, offset, tensor, priority, checksums)

    def write(
        self,
        file: File,
        offset: int,
        tensor: torch.Tensor,
        priority: Priority = Priority.DEMAND,
        *,
        checksums: bool = False,
    ) -> Request:
        """Start to write the bytes of ``tensor``, in row-major order, at ``offset``.

        Do not change or resize the tensor until the request is done. ``checksums`` is as for `read`.
        """
        return self._submit(True, file, offset, tensor, priority, checksums)

    def close(self) -> None:
        """Finish all pending requests, then return the threads, descriptors and bounce memory."""
        self._closed = True
        self._drain()
        self._native.close()

    def __enter__(self) -> IoQueue:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _drain(self) -> None:
        self._staging_worker.drain()
        self._native.drain()

    def _submit(
        self, write: bool, file: File, offset: int, tensor: torch.Tensor, priority: Priority, checksums: bool
    ) -> Request:
        if self._closed:
            raise ValueError("this I/O queue is closed; make a new one")
        if not isinstance(file, File):
            raise TypeError(f"expected an aio_kernels.File, not {type(file).__name__}; use File.open(path)")
        descriptors = file._open_descriptors(write)
        offset = check_int("offset", offset)
        background = priority is not Priority.DEMAND and Priority(priority) is Priority.BACKGROUND
        check_dense(tensor)
        nbytes = tensor.nbytes
        contiguous = tensor.is_contiguous()
        if not contiguous and not write:
            check_no_overlap(tensor)

        on_host = in_host_memory(tensor)
        storage, address = _memory_of(tensor) if on_host and nbytes else (None, 0)
        needs_torch = nbytes > 0 and (not on_host or not contiguous or is_lazy(tensor))
        if checksums and (needs_torch or offset % ALIGNMENT):
            raise ValueError(
                "checksums need a plain, contiguous tensor in host memory and an offset that is a multiple of "
                f"{ALIGNMENT}"
            )

        transfer: Transfer
        if needs_torch:
            transfer = self._staging_worker.submit(write, descriptors, file.path, offset, background, tensor)
        else:
            transfer = self._native.submit(
                write, descriptors, file.path, offset, background, storage, address, nbytes, bool(checksums)
            )
        return Request(transfer, write, file.path, offset, nbytes)


def _memory_of(tensor: torch.Tensor) -> tuple[torch.UntypedStorage, int]:
    # The storage, not the tensor: `tensor.data = other` must not free the bytes in flight.
    storage = tensor.untyped_storage()
    address, start = tensor.data_ptr(), storage.data_ptr()
    if not start or address + extent_bytes(tensor) > start + storage.nbytes():
        raise ValueError("the tensor's storage was freed or shrunk; give it memory again first")
    return storage, address


def _start_engine(
    engine: str | None, block_bytes: int, depth: int, threads: int
) -> tuple[str, _native.Queue]:
    setting = "engine"
    if engine is None:
        setting = "OFFLOAD_AIO_ENGINE"
        engine = os.environ.get(setting, "").strip().lower() or "auto"
    if engine != "auto" and engine not in ENGINES:
        raise ValueError(f"{setting} must be one of auto, {', '.join(ENGINES)}; not {engine!r}")

    failures = []
    for name in ENGINES if engine == "auto" else [engine]:
        try:
            queue = _native.Queue(name, block_bytes, depth, threads, report_dropped_failure)
        except OSError as error:
            failures.append(f"{name} is unavailable ({error.strerror})")
            last_errno = error.errno
        else:
            if failures:
                warn_once(f"engine {name}", "%s. Using the %s engine.", "; ".join(failures), name)
            return name, queue
    advice = "" if engine == "auto" else f"; set {setting} to auto to use one that works"
    raise OSError(last_errno, f"The I/O engine {'; '.join(failures)}{advice}")


@atexit.register
def _finish_pending_requests() -> None:
    # Queues stay open, because exit handlers that run after this one may still use them.
    for queue in list(live_queues):
        queue._drain()
