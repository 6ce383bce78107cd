"""The cpu backend: the host is the device, so the contract's defaults are all that it needs."""

from __future__ import annotations

import torch

from accelerators._contract import Accelerator
from accelerators._host_memory import MemoryInfo, host_memory_info


class CpuAccelerator(Accelerator):
    """Computes on the host. A subclass that sets `name` and `priority` is a whole backend."""

    name = "cpu"
    priority = 0

    @property
    def device(self) -> torch.device:
        return torch.device("cpu")

    def synchronize(self) -> None:
        pass

    def memory_info(self) -> MemoryInfo:
        return host_memory_info()
