"""The cpu backend: the host is the device, so the contract's defaults are all that it needs."""

import torch

from accelerators._contract import Accelerator


class CpuAccelerator(Accelerator):
    """Computes on the host. A subclass that sets `name` and `priority` is a whole backend."""

    name = "cpu"
    priority = 0

    @property
    def device(self) -> torch.device:
        return torch.device("cpu")

    def synchronize(self) -> None:
        pass
