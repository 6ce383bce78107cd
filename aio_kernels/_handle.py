"""DeepNVMe's handle, on top of `IoQueue`."""

from __future__ import annotations

import errno
import fcntl
import os
import resource
import threading
from collections import deque

import torch

from aio_kernels import _native
from aio_kernels._checks import check_int, logger
from aio_kernels._file import File, StrPath
from aio_kernels._memory import ALIGNMENT, is_io_memory, locked_empty
from aio_kernels._queue import DEFAULT_THREADS, MAX_QUEUE_DEPTH, MAX_THREADS, IoQueue
from aio_kernels._request import Request
from aio_kernels._tensors import check_dense, chunks, extent_bytes, has_address, in_host_memory

# Reserving space first lets a write's blocks overlap, which a smaller write has too few of to gain from.
_ALLOCATE_FROM_BYTES = 4 << 20
_VALIDATION_CHUNK_BYTES = 8 << 20


class aio_handle:
    """The calls of DeepSpeed's ``aio_handle``. Where that returns -1 or aborts, this raises.

    Calls overlap, but take effect in the order made wherever they share bytes of a file or a tensor.
    ``single_submit`` and ``overlap_events`` are kept for their getters only: submission is always batched
    and overlapped. ``num_threads`` is the old name of ``intra_op_parallelism``.
    """

    def __init__(
        self,
        block_size: int = 1 << 20,
        queue_depth: int = 128,
        single_submit: bool = False,
        overlap_events: bool = False,
        intra_op_parallelism: int = 1,
        *,
        num_threads: int | None = None,
    ) -> None:
        if num_threads is not None:
            intra_op_parallelism = num_threads
        self._parallelism = check_int("intra_op_parallelism", intra_op_parallelism, 1, MAX_THREADS)
        self._queue_depth = check_int("queue_depth", queue_depth, 1)
        self._block_size = block_size
        self._single_submit = bool(single_submit)
        self._overlap_events = bool(overlap_events)
        # DeepSpeed gives each of its threads a queue of the full depth.
        self.queue = IoQueue(
            block_size=block_size,
            queue_depth=min(self._queue_depth * self._parallelism, MAX_QUEUE_DEPTH),
            threads=max(self._parallelism, DEFAULT_THREADS),
        )
        self._lock = threading.RLock()
        # Each request, and whether its file counts towards the open ones.
        self._pending: deque[tuple[Request, bool]] = deque()
        self._hazards = _native.Hazards()
        self._last_file: File | None = None
        self._open_files = 0
        # A file may take two descriptors. Leave three quarters of them to the program.
        self._max_open_files = min(max(resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 8, 1), 512)
        self._unreported_calls = 0
        self._first_failure: Exception | None = None

    def __del__(self) -> None:
        # The constructor may have raised before it set this.
        if failure := getattr(self, "_first_failure", None):
            logger.error("An asynchronous call failed (%s), and nobody waited for it.", failure)

    def get_block_size(self) -> int:
        return self._block_size

    def get_queue_depth(self) -> int:
        return self._queue_depth

    def get_single_submit(self) -> bool:
        return self._single_submit

    def get_overlap_events(self) -> bool:
        return self._overlap_events

    def get_intra_op_parallelism(self) -> int:
        return self._parallelism

    def get_alignment(self) -> int:
        """Addresses, lengths and offsets that are multiples of this move with no copy."""
        return ALIGNMENT

    def read(self, buffer: torch.Tensor, filename: StrPath, validate: bool, file_offset: int = 0) -> int:
        """Read now and return 0. `wait` does not count this call."""
        self._transfer_now(False, buffer, filename, validate, file_offset)
        return 0

    def write(self, buffer: torch.Tensor, filename: StrPath, validate: bool, file_offset: int = 0) -> int:
        """Write now and return 0. `wait` does not count this call."""
        self._transfer_now(True, buffer, filename, validate, file_offset)
        return 0

    def pread(
        self,
        buffer: torch.Tensor,
        filename: StrPath,
        validate: bool,
        async_: bool | None = None,
        file_offset: int = 0,
        **reserved: bool,
    ) -> int:
        """`async_pread` or `sync_pread`. With ``validate``, the read ends and is checked first."""
        return self._transfer(False, buffer, filename, validate, _is_async(async_, reserved), file_offset)

    def pwrite(
        self,
        buffer: torch.Tensor,
        filename: StrPath,
        validate: bool,
        async_: bool | None = None,
        file_offset: int = 0,
        **reserved: bool,
    ) -> int:
        """`async_pwrite` or `sync_pwrite`. With ``validate``, the write ends and is checked first."""
        return self._transfer(True, buffer, filename, validate, _is_async(async_, reserved), file_offset)

    def sync_pread(self, buffer: torch.Tensor, filename: StrPath, file_offset: int = 0) -> int:
        """Read, then `wait`: the result counts this call and the earlier asynchronous ones."""
        return self._transfer(False, buffer, filename, False, False, file_offset)

    def sync_pwrite(self, buffer: torch.Tensor, filename: StrPath, file_offset: int = 0) -> int:
        """Write, then `wait`: the result counts this call and the earlier asynchronous ones."""
        return self._transfer(True, buffer, filename, False, False, file_offset)

    def async_pread(self, buffer: torch.Tensor, filename: StrPath | int, file_offset: int = 0) -> int:
        """Start a read from a path or an open descriptor, and return 0."""
        return self._transfer(False, buffer, filename, False, True, file_offset)

    def async_pwrite(
        self,
        buffer: torch.Tensor,
        filename: StrPath | int | None = None,
        file_offset: int = 0,
        *,
        fd: int | None = None,
    ) -> int:
        """Start a write to a path or an open descriptor, and return 0."""
        target = filename if fd is None else fd
        if target is None or (fd is not None and filename is not None):
            raise TypeError("async_pwrite takes either a filename or an fd")
        return self._transfer(True, buffer, target, False, True, file_offset)

    def wait(self) -> int:
        """Finish all asynchronous calls and return their number, or raise the first one's error."""
        self.queue._native.refuse_if_inherited()
        with self._lock:
            self._wait_all()
            count, self._unreported_calls = self._unreported_calls, 0
            failure, self._first_failure = self._first_failure, None
        if failure is not None:
            try:
                raise failure
            finally:
                del failure  # Its traceback holds this frame.
        return count

    def new_cpu_locked_tensor(self, num_elem: int, example_tensor: torch.Tensor) -> torch.Tensor:
        """A flat tensor of the example's dtype, from `locked_empty`."""
        nbytes = check_int("num_elem", num_elem) * example_tensor.element_size()
        # The buffer outlives the caller's mode, and an inference tensor could not be written later.
        with torch.inference_mode(False):
            return locked_empty(nbytes).view(example_tensor.dtype)

    def free_cpu_locked_tensor(self, tensor: torch.Tensor) -> bool:
        """Empty a locked tensor, and return whether it was one. A view from its middle is not.

        The memory returns at once, or after the last view or request that still uses it.
        """
        if not is_io_memory(tensor) or tensor.storage_offset():
            return False
        tensor.data = torch.empty(0, dtype=tensor.dtype, device="cpu")
        return True

    def is_pinned(self, buffer: torch.Tensor) -> bool:
        """Whether the tensor is in memory from `new_cpu_locked_tensor` or from torch's pinned allocator."""
        return is_io_memory(buffer) or (in_host_memory(buffer) and buffer.is_pinned())

    def _transfer(
        self,
        write: bool,
        tensor: torch.Tensor,
        target: StrPath | int,
        validate: bool,
        async_: bool,
        offset: int,
    ) -> int:
        # Before taking the lock, which a fork may have copied while it was held.
        self.queue._native.refuse_if_inherited()
        with self._lock:
            if validate:
                self._transfer_now(write, tensor, target, validate, offset)
            else:
                self._start(write, tensor, target, offset)
            self._unreported_calls += 1
            return 0 if async_ else self.wait()

    def _transfer_now(
        self, write: bool, tensor: torch.Tensor, target: StrPath | int, validate: bool, offset: int
    ) -> None:
        self.queue._native.refuse_if_inherited()
        with self._lock:
            self._wait_all()
            request, file = self._start(write, tensor, target, offset)
            try:
                request.wait()
            finally:
                # After Ctrl-C it is still running, and later calls must keep their order with it.
                if request.done():
                    self._pending.clear()
                    self._wait_all()
            if validate:
                _validate(file, offset, tensor)

    def _start(
        self, write: bool, tensor: torch.Tensor, target: StrPath | int, offset: int
    ) -> tuple[Request, File]:
        # Before the file is opened, so that a bad call creates nothing.
        check_dense(tensor)
        offset = check_int("file_offset", offset)
        file = self._reusable_file(target, write)
        opened_file = file is None
        if file is None:
            file = self._open_within_limit(target, write)

        # Tensors with no address all count as overlapping.
        address = tensor.data_ptr() if has_address(tensor) else 0
        use = write, file._open_descriptors(), offset, tensor.nbytes, address, extent_bytes(tensor)
        if not self._hazards.try_add(*use):
            self._wait_all()
            self._hazards.try_add(*use)
            opened_file = True

        request = self._submit(write, file, offset, tensor)
        self._pending.append((request, opened_file))
        self._open_files += opened_file
        self._last_file = file
        return request, file

    def _submit(self, write: bool, file: File, offset: int, tensor: torch.Tensor) -> Request:
        if not write:
            return self.queue.read(file, offset, tensor)
        if tensor.nbytes >= _ALLOCATE_FROM_BYTES:
            descriptors = file._open_descriptors()
            if offset + tensor.nbytes > os.fstat(descriptors.main_fd()).st_size:
                # Only for speed: if it fails, the write finds the true error.
                descriptors.allocate(offset, tensor.nbytes)
        return self.queue.write(file, offset, tensor)

    def _reusable_file(self, target: StrPath | int, write: bool) -> File | None:
        """The file of the call before, if the target still names it."""
        file = self._last_file
        if (
            file is None
            or isinstance(target, int)
            or file._writable != write
            or file.path != os.fspath(target)
        ):
            return None
        return file if file._open_descriptors().is_at(os.fsencode(target)) else None

    def _open_within_limit(self, target: StrPath | int, write: bool) -> File:
        if self._open_files >= self._max_open_files:
            while self._pending and self._open_files > self._max_open_files // 2:
                self._wait_oldest()
        try:
            return _open(target, write)
        except OSError as error:
            if error.errno not in (errno.EMFILE, errno.ENFILE):
                raise
        self._wait_all()
        return _open(target, write)

    def _wait_oldest(self) -> None:
        request, opened_file = self._pending[0]
        # The request's own errors are kept for wait(). One from a signal handler must get out now.
        try:
            request.wait()
        except Exception as failure:
            if not request.done():
                raise
            self._first_failure = self._first_failure or failure.with_traceback(None)
        self._pending.popleft()
        self._open_files -= opened_file

    def _wait_all(self) -> None:
        self._last_file = None
        while self._pending:
            self._wait_oldest()
        self._open_files = 0
        self._hazards.clear()


def _is_async(async_: bool | None, reserved: dict[str, bool]) -> bool:
    """DeepSpeed names this argument ``async``, which Python code can pass only in a dict."""
    async_ = reserved.pop("async", async_)
    if reserved:
        raise TypeError(f"unexpected keyword argument {next(iter(reserved))!r}")
    if async_ is None:
        raise TypeError("missing the fourth argument, which says whether the call is asynchronous")
    return async_


def _open(target: StrPath | int, write: bool) -> File:
    if not isinstance(target, int):
        return File.open(target, writable=write)
    # Opening it anew leaves the caller's flags and position alone, and lets the caller close it at once.
    if fcntl.fcntl(target, fcntl.F_GETFL) & os.O_ACCMODE == (os.O_RDONLY if write else os.O_WRONLY):
        raise OSError(errno.EBADF, f"Descriptor {target} is not open for {'writing' if write else 'reading'}")
    link = f"/proc/self/fd/{target}"
    file = File.open(link, writable=write)
    file.path = os.readlink(link)
    return file


def _validate(file: File, offset: int, tensor: torch.Tensor) -> None:
    """Compare the tensor with what plain reads find in the file."""
    for chunk in chunks(tensor.detach(), _VALIDATION_CHUNK_BYTES):
        host = torch.empty(chunk.numel(), dtype=chunk.dtype, device="cpu")
        host.view(chunk.shape).copy_(chunk)
        if os.pread(file.fileno(), chunk.nbytes, offset) != host.view(torch.uint8).numpy().tobytes():
            raise OSError(errno.EIO, f"File and tensor differ after offset {offset:,}", file.path)
        os.posix_fadvise(file.fileno(), offset, chunk.nbytes, os.POSIX_FADV_DONTNEED)
        offset += chunk.nbytes
