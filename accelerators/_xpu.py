"""The xpu backend, for Intel GPUs, on native `torch.xpu`.

It cannot register our own memory, and the driver's has two faults: the disk may refuse it, and torch rounds
its size up to a power of two. Where either bites, we hand out locked host memory and stage its copies.
"""

from __future__ import annotations

import functools
import logging
from typing import Any

import torch

import aio_kernels
from accelerators._contract import Stream
from accelerators._device_count import count_devices, is_built
from accelerators._direct_io_probe import direct_io_refusal
from accelerators._ipex import load_ipex
from accelerators._staging import StagedStream, StagingBuffers
from accelerators._torch_device import TorchDeviceAccelerator

_TOLERATED_WASTE_BYTES = 1 << 20
_logger = logging.getLogger("accelerators")


class XpuAccelerator(TorchDeviceAccelerator):
    name = "xpu"
    priority = 50
    device_type = "xpu"
    collective_backend = "xccl"

    def __init__(self) -> None:
        self._staging = StagingBuffers(_driver_empty)
        self._reported: set[str] = set()

    @classmethod
    def unavailable_reason(cls) -> str | None:
        if count_devices("xpu"):
            return None
        ipex_refusal = load_ipex()
        if ipex_refusal is None and torch.xpu.device_count():
            return None
        if is_built("xpu"):
            reason = "no Intel GPU is visible; check the driver and ZE_AFFINITY_MASK"
        else:
            reason = f"torch {torch.__version__} was built without XPU"
        return f"{reason} ({ipex_refusal or 'intel-extension-for-pytorch found none either'})"

    def _allocate_pinned(self, nbytes: int, align_bytes: int, *, scratch: bool) -> torch.Tensor:
        try:
            refusal = self._direct_io_refusal if align_bytes >= aio_kernels.ALIGNMENT else None
            memory = None if refusal else _aligned_driver_memory(nbytes, align_bytes)
        except RuntimeError as error:
            refusal, memory = f"the driver refused: {error}", None
        if memory is not None:
            return self._lend(memory, after_free=_empty_host_cache) if scratch else memory

        self._report_once(
            "staging",
            "xpu copies pass through staging buffers, because the driver's pinned memory is unfit: "
            + (refusal or f"torch would round {nbytes} aligned bytes up to a power of two"),
        )
        return aio_kernels.locked_empty(
            nbytes, align_bytes=max(align_bytes, aio_kernels.ALIGNMENT), inherit=not scratch
        )

    @functools.cached_property
    def _direct_io_refusal(self) -> str | None:
        page = aio_kernels.ALIGNMENT
        return direct_io_refusal(_aligned_slice(_driver_empty(2 * page), page, page))

    def _is_pinned(self, tensor: torch.Tensor) -> bool:
        return aio_kernels.is_locked(tensor) or (bool(torch.xpu.is_initialized()) and tensor.is_pinned())

    def synchronize(self) -> None:
        super().synchronize()
        self._staging.deliver()

    def _wrap_stream(self, native: Any) -> Stream:
        return StagedStream(self._module, native, self._staging)

    def _driver_memory_info(self, device: torch.device) -> tuple[int, int]:
        try:
            return super()._driver_memory_info(device)
        except RuntimeError as error:
            # Integrated GPUs and some drivers do not report free memory.
            self._report_once("memory", f"free xpu memory counts only this process's use, because: {error}")
            total = torch.xpu.get_device_properties(device).total_memory
            return total - torch.xpu.memory_reserved(device), total

    def _report_once(self, topic: str, message: str) -> None:
        if topic not in self._reported:
            self._reported.add(topic)
            _logger.warning("%s", message)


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
