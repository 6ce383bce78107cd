"""The current backend, under the names that DeepSpeed's scripts call."""

from typing import Any

import torch

import accelerators
from offload_core import _process
from offload_core._ranks.process_group import select_device

__all__ = ["get_accelerator"]


class _Accelerator:
    """Other names are looked up on the backend, and then on torch's module for its device."""

    def __init__(self, backend: accelerators.Accelerator) -> None:
        self._backend = backend

    @property
    def _device(self) -> torch.device:
        return self._backend.device

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        for owner in (self._backend, torch.get_device_module(self._device)):
            if hasattr(owner, name):
                return getattr(owner, name)
        raise AttributeError(f"offload_core's get_accelerator() has no {name!r} on {self._device.type}.")

    def device_name(self, device_index: int | None = None) -> str:
        is_bare = device_index is None or self._device.index is None
        return self._device.type if is_bare else f"{self._device.type}:{device_index}"

    def device(self, device_index: int | None = None) -> torch.device:
        return self._device if device_index is None else torch.device(self.device_name(device_index))

    def current_device_name(self) -> str:
        return str(self._device)

    def current_device(self) -> int | str:
        """Something to pass to `Tensor.to`."""
        return self._device.type if self._device.index is None else self._device.index

    def set_device(self, device_index: int | str | torch.device) -> None:
        index = device_index if isinstance(device_index, int) else torch.device(device_index).index
        if index is not None:
            select_device(self._backend, index)

    def synchronize(self, device_index: int | None = None) -> None:
        self._backend.synchronize()

    def communication_backend_name(self) -> str:
        return self._backend.collective_backend

    def is_available(self) -> bool:
        return True

    def is_bf16_supported(self) -> bool:
        return bool(self._from_torch("is_bf16_supported", True))

    def is_fp16_supported(self) -> bool:
        return True

    def supported_dtypes(self) -> list[torch.dtype]:
        return [torch.float32, torch.float16, *[torch.bfloat16] * self.is_bf16_supported()]

    def manual_seed(self, seed: int) -> None:
        torch.manual_seed(seed)

    manual_seed_all = manual_seed

    def memory_allocated(self, device_index: int | None = None) -> int:
        return int(self._from_torch("memory_allocated", sum(_process.resident())))

    def max_memory_allocated(self, device_index: int | None = None) -> int:
        return int(self._from_torch("max_memory_allocated", _process.peak_resident_bytes()))

    def total_memory(self, device_index: int | None = None) -> int:
        return self._backend.memory_info().total_bytes

    def available_memory(self, device_index: int | None = None) -> int:
        return self._backend.memory_info().free_bytes

    def _from_torch(self, function: str, on_host: int) -> Any:
        module = torch.get_device_module(self._device)
        return getattr(module, function)() if hasattr(module, function) else on_host


def get_accelerator() -> _Accelerator:
    return _Accelerator(accelerators.get_accelerator())
