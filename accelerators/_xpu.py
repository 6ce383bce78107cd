"""The xpu backend, for Intel GPUs, on native `torch.xpu`.

It cannot register our own memory, and the driver's has two faults: the disk may refuse it, and torch rounds
its size up to a power of two. In either case we hand out locked host memory and stage its copies.
"""

from __future__ import annotations

import ctypes
import functools
from typing import Any

import torch

import aio_kernels
from accelerators._contract import Event, Stream
from accelerators._device_count import count_devices, is_built
from accelerators._direct_io_probe import direct_io_failure
from accelerators._ipex import load_ipex
from accelerators._torch_device import TorchDeviceAccelerator, TorchEvent, TorchStream
from aio_kernels import StagingRing

_TOLERATED_WASTE_BYTES = 1 << 20
_SLOT_BYTES = 4 << 20


class _StagedEvent(TorchEvent):
    def __init__(self, native: Any, ring: StagingRing) -> None:
        super().__init__(native)
        self._ring = ring

    def done(self) -> bool:
        done = super().done()
        if done:
            _finish_downloads(self._ring)
        return done

    def synchronize(self) -> None:
        super().synchronize()
        _finish_downloads(self._ring)


class _StagedStream(TorchStream):
    def __init__(self, module: Any, native: Any, ring: StagingRing) -> None:
        super().__init__(module, native)
        self._ring = ring

    def _enqueue(self, destination: torch.Tensor, source: torch.Tensor) -> None:
        enqueue, upload = super()._enqueue, not destination.is_cpu
        host, device = (source, destination) if upload else (destination, source)
        if host.is_pinned():
            enqueue(destination, source)
            return

        def start(offset: int, buffer: torch.Tensor) -> Event:
            chunk = device[offset : offset + buffer.numel()]
            enqueue(*((chunk, buffer) if upload else (buffer, chunk)))
            return TorchEvent(self.native.record_event())

        # An earlier download into these bytes may still be in the ring.
        begin, end = host.data_ptr(), host.data_ptr() + host.numel()
        self._ring.finish_received(lambda chunk, _: begin - chunk.numel() < chunk.data_ptr() < end)
        self._ring.transfer(host, start, send=upload)

    def record(self) -> Event:
        return _StagedEvent(self.native.record_event(), self._ring)

    def synchronize(self) -> None:
        super().synchronize()
        _finish_downloads(self._ring)


def _finish_downloads(ring: StagingRing) -> None:
    """Call this whenever the host learns that device work is done, for only then may it read a download."""
    ring.finish_received(lambda _, event: event.done())


def _memmove(destination: torch.Tensor, source: torch.Tensor) -> None:
    """Unlike `copy_`, this works under whatever torch mode the thread that waits is in."""
    ctypes.memmove(destination.data_ptr(), source.data_ptr(), source.numel())


class XpuAccelerator(TorchDeviceAccelerator):
    name = "xpu"
    priority = 50
    device_type = "xpu"
    collective_backend = "xccl"

    def __init__(self) -> None:
        super().__init__()
        # One for all streams, since an event also covers the streams that it waited for.
        self._ring = StagingRing(slots=4, slot_bytes=_SLOT_BYTES, allocate=_driver_empty, copy=_memmove)

    @classmethod
    def unavailable_reason(cls) -> str | None:
        if count_devices("xpu"):
            return None
        ipex_failure = load_ipex()
        if ipex_failure is None and torch.xpu.device_count():
            return None
        if is_built("xpu"):
            reason = "no Intel GPU is visible; check the driver and ZE_AFFINITY_MASK"
        else:
            reason = f"torch {torch.__version__} was built without XPU"
        return f"{reason} ({ipex_failure or 'intel-extension-for-pytorch found none either'})"

    def _allocate_pinned(self, nbytes: int, align_bytes: int, *, scratch: bool) -> torch.Tensor:
        try:
            failure = self._direct_io_failure if align_bytes >= aio_kernels.ALIGNMENT else None
            memory = None if failure else _aligned_driver_memory(nbytes, align_bytes)
        except RuntimeError as error:
            failure, memory = f"the driver refused: {error}", None
        if memory is not None:
            return self._free_when_idle(memory, after_free=_empty_host_cache) if scratch else memory

        self._warn_once(
            "staging",
            "xpu copies pass through staging buffers, because the driver's pinned memory is unfit: "
            + (failure or f"torch would round {nbytes} aligned bytes up to a power of two"),
        )
        return super()._allocate_pinned(nbytes, align_bytes, scratch=scratch)

    @functools.cached_property
    def _direct_io_failure(self) -> str | None:
        page = aio_kernels.ALIGNMENT
        return direct_io_failure(_aligned_slice(_driver_empty(2 * page), page, page))

    def _is_pinned(self, tensor: torch.Tensor) -> bool:
        return aio_kernels.is_locked(tensor) or (bool(torch.xpu.is_initialized()) and tensor.is_pinned())

    def synchronize(self) -> None:
        super().synchronize()
        _finish_downloads(self._ring)

    def _wrap_stream(self, native: Any) -> Stream:
        return _StagedStream(self._module, native, self._ring)

    def _driver_memory_info(self, device: torch.device) -> tuple[int, int]:
        try:
            return super()._driver_memory_info(device)
        except RuntimeError as error:
            # Integrated GPUs and some drivers do not report free memory.
            self._warn_once("memory", f"free xpu memory counts only this process's use, because: {error}")
            total = torch.xpu.get_device_properties(device).total_memory
            return total - torch.xpu.memory_reserved(device), total


def _driver_empty(nbytes: int) -> torch.Tensor:
    # Until the driver has started, torch reports none of its memory as pinned.
    torch.xpu.init()
    return torch.empty(nbytes, dtype=torch.uint8, device="cpu", pin_memory=True)


def _aligned_slice(memory: torch.Tensor, nbytes: int, align_bytes: int) -> torch.Tensor:
    start = -memory.data_ptr() % align_bytes
    return memory[start : start + nbytes]


def _aligned_driver_memory(nbytes: int, align_bytes: int) -> torch.Tensor | None:
    """Return the driver's memory, or None if it would cost much more than its size plus alignment."""
    # Large blocks often come aligned, and padding one whose size is a power of two would double it.
    for requested in (nbytes, nbytes + align_bytes):
        rounded = 1 << (requested - 1).bit_length()
        if rounded > nbytes + align_bytes + _TOLERATED_WASTE_BYTES:
            break
        memory = _aligned_slice(_driver_empty(requested), nbytes, align_bytes)
        if memory.numel() == nbytes:
            return memory
        del memory
        if nbytes > _TOLERATED_WASTE_BYTES:
            _empty_host_cache()
    return None


def _empty_host_cache() -> None:
    """Give freed pinned blocks back to the system. An older torch cannot, and keeps them for reuse."""
    if empty_host_cache := getattr(torch.accelerator, "empty_host_cache", None):
        empty_host_cache()
