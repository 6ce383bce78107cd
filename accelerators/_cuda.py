"""The cuda backend, for NVIDIA and for ROCm.

torch's pinned allocator rounds sizes up to a power of two and does not align to pages, so we map memory
ourselves and register it with the driver.
"""

from __future__ import annotations

import contextlib
import logging

import torch

import aio_kernels
from accelerators._device_count import count_devices, is_built
from accelerators._torch_device import TorchDeviceAccelerator

_REGISTER_PORTABLE = 1  # Pinned for every device of the process, not only the current one.
_logger = logging.getLogger("accelerators")


class CudaAccelerator(TorchDeviceAccelerator):
    name = "cuda"
    priority = 100
    device_type = "cuda"
    collective_backend = "nccl"

    @classmethod
    def unavailable_reason(cls) -> str | None:
        if count_devices("cuda"):
            return None
        if not is_built("cuda"):
            return f"torch {torch.__version__} was built without CUDA or ROCm"
        return "no CUDA or ROCm device is visible; check the driver and CUDA_VISIBLE_DEVICES"

    def _allocate_pinned(self, nbytes: int, align_bytes: int, *, scratch: bool) -> torch.Tensor:
        # One mapping is one registration, so no two share a page and no copy spans two.
        # The driver pins it whatever the lock limit is, so a warning about that limit would be false.
        memory = aio_kernels.locked_empty(nbytes, align_bytes=align_bytes, inherit=not scratch, lock=False)
        address = memory.data_ptr()
        runtime = torch.cuda.cudart()
        status = runtime.cudaHostRegister(address, nbytes, _REGISTER_PORTABLE)
        # The status is an enum that is true even for success.
        if int(status) == 0:
            return self._free_when_idle(memory, before_free=lambda: self._unregister(address))

        self._clear_pending_error()
        self._warn_once(
            "pinning",
            f"the CUDA driver refused to pin {nbytes} bytes ({runtime.cudaGetErrorString(status)}), "
            "so copies of them will not overlap compute; a smaller host_memory may fit",
        )
        return memory

    def _unregister(self, address: int) -> None:
        runtime = torch.cuda.cudart()
        status = runtime.cudaHostUnregister(address)
        if int(status) != 0:
            _logger.warning("the CUDA driver refused to unpin memory: %s", runtime.cudaGetErrorString(status))
            self._clear_pending_error()

    def _clear_pending_error(self) -> None:
        """Keep a failed runtime call from being blamed on this thread's next kernel.

        torch has no binding for cudaGetLastError, but calls it after each launch. An error that survives
        the first launch means a broken context, and the second one raises it.
        """
        with contextlib.suppress(RuntimeError):
            torch.ones(1, device=self.device)
        torch.ones(1, device=self.device)

    def _is_pinned(self, tensor: torch.Tensor) -> bool:
        # Nothing is pinned before the driver starts, and asking must not start it.
        return bool(torch.cuda.is_initialized()) and tensor.is_pinned()
