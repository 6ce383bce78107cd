"""The backend. Its rules are in csrc/timeline.h."""

from __future__ import annotations

import weakref

import torch

import aio_kernels
from accelerators import Accelerator, AcceleratorError, Event, MemoryInfo, Stream
from offload_sim import _native, _process_group, _torch_backend


class _SimEvent(Event):
    def __init__(self, native: _native.Event) -> None:
        self.native = native

    def done(self) -> bool:
        return self.native.done()

    def synchronize(self) -> None:
        self.native.synchronize()


class _SimStream(Stream):
    def __init__(self, native: _native.Stream) -> None:
        self._native = native

    def _copy(self, destination: torch.Tensor, source: torch.Tensor) -> None:
        to_host = destination.is_cpu
        device, host = (source, destination) if to_host else (destination, source)
        if device.device.type != _torch_backend.DEVICE_TYPE or not host.data_ptr():
            raise ValueError(
                "a sim stream copies between plain tensors on the host and on sim, "
                f"not from {source.device} to {destination.device}"
            )
        self._native.copy(device.data_ptr(), host.data_ptr(), host.numel(), to_host)

    def record(self) -> Event:
        return _SimEvent(self._native.record())

    def wait(self, event: Event) -> None:
        if not isinstance(event, _SimEvent):
            raise TypeError(f"a sim stream can wait only for a sim event, not {event!r}")
        self._native.wait(event.native)

    def synchronize(self) -> None:
        self.record().synchronize()


_COMPUTE_STREAM = _SimStream(_native.compute_stream())


class SimAccelerator(Accelerator):
    """Constructing it adds the device type and the process group "sim" to torch, for the rest of the process."""

    name = "sim"
    priority = -100
    api_version = 1
    collective_backend = _torch_backend.DEVICE_TYPE
    _locks_memory = True

    @classmethod
    def unavailable_reason(cls) -> str | None:
        if torch.__version__ != _native.TORCH_VERSION:
            return (
                f"offload-sim was built for torch {_native.TORCH_VERSION}, not {torch.__version__}; "
                "install it again with `pip install --no-build-isolation`"
            )
        return _torch_backend.conflict()

    def __init__(self) -> None:
        if reason := self.unavailable_reason():
            raise AcceleratorError(reason)
        _torch_backend.register()
        _torch_backend.register_process_group(_process_group.create)

    @property
    def device(self) -> torch.device:
        return torch.device(_torch_backend.DEVICE_TYPE, 0)

    def _allocate_pinned(self, nbytes: int, align_bytes: int, *, scratch: bool) -> torch.Tensor:
        memory = aio_kernels.locked_empty(
            nbytes,
            align_bytes=max(align_bytes, aio_kernels.ALIGNMENT),
            inherit=not scratch,
            lock=self._locks_memory,
        )
        _native.add_pinned(memory.data_ptr(), memory.data_ptr() + nbytes)
        # Every view keeps this array alive, and the finalizer keeps the mapping until it has run.
        owner = memory.numpy()
        weakref.finalize(owner, _unpin, memory).atexit = False
        return torch.frombuffer(owner, dtype=torch.uint8)

    def _is_pinned(self, tensor: torch.Tensor) -> bool:
        return _native.is_pinned(tensor.data_ptr(), tensor.data_ptr() + 1)

    def synchronize(self) -> None:
        _native.synchronize()

    def new_stream(self) -> Stream:
        return _SimStream(_native.new_stream())

    def current_stream(self) -> Stream:
        return _COMPUTE_STREAM

    def memory_info(self) -> MemoryInfo:
        capacity = _native.capacity_bytes()
        return MemoryInfo(max(capacity - _native.allocated_bytes(), 0), capacity)

    def set_capacity(self, nbytes: int) -> None:
        """Resize the device, for the whole process. Allocations beyond it raise `torch.OutOfMemoryError`."""
        _native.set_capacity(nbytes)

    def host_waits(self) -> int:
        """How often the process would have blocked on a real device so far.

        That is each `synchronize`, except of an event that is `done`; each blocking or unpinned copy; and
        each op whose result the host needs, such as `item`, `equal` and `nonzero`.
        """
        return _native.host_waits()

    def collectives(self) -> list[_process_group.Collective]:
        """What this process has launched on all its sim groups so far, in order."""
        return list(_process_group.launched)

    def allocated_bytes(self) -> int:
        """The bytes under all sim tensors of the process."""
        return _native.allocated_bytes()

    def peak_bytes(self) -> int:
        """The most that `allocated_bytes` has been since `reset_peak`."""
        return _native.peak_bytes()

    def reset_peak(self) -> None:
        _native.reset_peak()


def _unpin(memory: torch.Tensor) -> None:
    _native.remove_pinned(memory.data_ptr(), memory.data_ptr() + memory.numel())
