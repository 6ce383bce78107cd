"""The cpu backend: the host is the device, so every copy is done when its call returns."""

from __future__ import annotations

import torch

import aio_kernels
from accelerators._contract import Accelerator, Event, MemoryInfo, Stream
from accelerators._host_memory import host_memory_info


class _CpuEvent(Event):
    def done(self) -> bool:
        return True

    def synchronize(self) -> None:
        pass


class _CpuStream(Stream):
    def _copy(self, destination: torch.Tensor, source: torch.Tensor) -> None:
        destination.copy_(source)

    def record(self) -> Event:
        return _CpuEvent()

    def wait(self, event: Event) -> None:
        pass

    def synchronize(self) -> None:
        pass


class CpuAccelerator(Accelerator):
    """Computes on the host. A subclass that sets `name` and `priority` is a whole backend."""

    name = "cpu"
    priority = 0

    @classmethod
    def unavailable_reason(cls) -> str | None:
        return None

    @property
    def device(self) -> torch.device:
        return torch.device("cpu")

    def _allocate_pinned(self, nbytes: int, align_bytes: int, *, scratch: bool) -> torch.Tensor:
        return aio_kernels.locked_empty(
            nbytes, align_bytes=max(align_bytes, aio_kernels.ALIGNMENT), inherit=not scratch
        )

    def _is_pinned(self, tensor: torch.Tensor) -> bool:
        return aio_kernels.is_locked(tensor)

    def synchronize(self) -> None:
        pass

    def new_stream(self) -> Stream:
        return _CpuStream()

    def current_stream(self) -> Stream:
        return _CpuStream()

    def memory_info(self) -> MemoryInfo:
        return host_memory_info()
