"""Transfers of tensors that only torch can copy: strided, on a device, wrapper subclasses, lazy conjugates.

A thread moves them through a staging ring, so that torch's copies overlap the disk's work.
"""

from __future__ import annotations

import errno
import functools
import threading

import torch

from aio_kernels import _native
from aio_kernels._checks import report_dropped_failure
from aio_kernels._memory import locked_empty
from aio_kernels._staging import StagingRing
from aio_kernels._tensors import in_host_memory, is_lazy


class _DiskError(Exception):
    """Holds an errno. Unlike an OSError, it cannot have come from a subclass's own copy."""


class _DiskEvent:
    def __init__(self, request: _native.Request, transfer: StagedTransfer) -> None:
        self._request = request
        self._transfer = transfer

    def done(self) -> bool:
        return self._request.done()

    def synchronize(self) -> None:
        error = self._request.wait()
        self._transfer._lost_direct |= self._request.lost_direct()
        if error:
            raise _DiskError(error)


class StagedTransfer:
    def __init__(
        self,
        worker: StagingWorker,
        write: bool,
        file: _native.File,
        path: str,
        offset: int,
        background: bool,
        tensor: torch.Tensor,
    ) -> None:
        self.background = background
        self._worker = worker
        self._write = write
        self._path = path
        self._offset = offset
        self._operands: tuple[_native.File, torch.Tensor] | None = file, tensor
        self._finished = threading.Event()
        self._outcome: int | Exception = 0
        self._outcome_seen = False
        self._lost_direct = False

    def done(self) -> bool:
        if not self._finished.is_set():
            self._worker.queue.refuse_if_inherited()
        return self._finished.is_set()

    def wait(self) -> int:
        while not self.done():
            # A signal that the kernel gives to another thread would not end an unbounded wait.
            self._finished.wait(0.05)
        self._outcome_seen = True
        if isinstance(self._outcome, Exception):
            raise self._outcome
        return self._outcome

    def cancel(self) -> bool:
        if not self.done() and self._worker.cancel(self):
            self._finish(errno.ECANCELED)
        return self._outcome == errno.ECANCELED

    def expedite(self) -> None:
        self.background = False

    def lost_direct(self) -> bool:
        return self._lost_direct

    def checksums(self) -> bytes:
        raise ValueError("this request has no checksums; they need a contiguous tensor in host memory")

    def __del__(self) -> None:
        if self._write and not self._outcome_seen and self._outcome not in (0, errno.ECANCELED):
            report_dropped_failure(self._path, self._outcome)

    def run(self, ring: StagingRing) -> None:
        assert self._operands is not None
        file, tensor = self._operands
        outcome: int | Exception = 0
        try:
            with torch.inference_mode(tensor.is_inference()), torch.no_grad():
                ring.transfer(tensor, functools.partial(self._submit_chunk, file), send=self._write)
                ring.finish()
        except Exception as error:
            outcome = error.args[0] if isinstance(error, _DiskError) else error
            ring.discard()
        del file, tensor  # Before a waiter wakes, which may count on the file being closed.
        self._finish(outcome)

    def _submit_chunk(self, file: _native.File, start: int, buffer: torch.Tensor) -> _DiskEvent:
        offset, address = self._offset + start, buffer.data_ptr()
        request = self._worker.queue.submit(
            self._write, file, self._path, offset, self.background, buffer, address, buffer.nbytes, False
        )
        return _DiskEvent(request, self)

    def _finish(self, outcome: int | Exception) -> None:
        self._operands = None
        self._outcome = outcome
        self._finished.set()


class StagingWorker:
    """Runs staged transfers one at a time. Its thread and buffers exist only while there are some."""

    def __init__(self, queue: _native.Queue) -> None:
        self.queue = queue
        self._lock = threading.Lock()
        self._waiting: list[StagedTransfer] = []
        self._thread: threading.Thread | None = None
        self._running = False

    def submit(
        self, write: bool, file: _native.File, path: str, offset: int, background: bool, tensor: torch.Tensor
    ) -> StagedTransfer:
        self.queue.refuse_if_inherited()
        if not tensor.is_cpu:
            # A blocking copy waits for the caller's stream, which our thread knows nothing about.
            torch.empty(1, device=tensor.device).cpu()
        # Unlike detach(), `data` has a version counter of its own, so a read does not bump the caller's.
        tensor = tensor.data
        if tensor.itemsize == 1 and in_host_memory(tensor) and not is_lazy(tensor):
            tensor = tensor.view(torch.uint8)  # torch cannot copy packed dtypes, such as float4.
        transfer = StagedTransfer(self, write, file, path, offset, background, tensor)
        with self._lock:
            if not self._running:
                # Not a daemon: the interpreter waits for it, so writes finish before exit.
                thread = threading.Thread(target=self._work, name="aio-staging", daemon=False)
                try:
                    thread.start()
                except RuntimeError:  # at the thread limit, or in an exit handler of Python 3.12
                    transfer.run(_new_ring())
                    return transfer
                self._thread, self._running = thread, True
            self._waiting.append(transfer)
        return transfer

    def cancel(self, transfer: StagedTransfer) -> bool:
        with self._lock:
            if transfer not in self._waiting:
                return False
            self._waiting.remove(transfer)
            return True

    def drain(self) -> None:
        if self._thread is not None and not self.queue.inherited():
            self._thread.join()

    def _work(self) -> None:
        ring = _new_ring()
        while transfer := self._take_next():
            transfer.run(ring)

    def _take_next(self) -> StagedTransfer | None:
        with self._lock:
            if not self._waiting:
                self._running = False
                return None
            transfer = min(self._waiting, key=lambda waiting: waiting.background)
            self._waiting.remove(transfer)
            return transfer


def _new_ring() -> StagingRing:
    allocate = functools.partial(locked_empty, inherit=False, lock=False)
    # Without non_blocking, torch waits for the device, so no buffer is reused under its copy.
    return StagingRing(
        slots=3, slot_bytes=2 << 20, allocate=allocate, copy=lambda to, source: to.copy_(source)
    )
