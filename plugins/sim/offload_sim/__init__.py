"""A simulated device that turns every missing wait into an error or a NaN. See docs/plugins.md."""

from accelerators import Accelerator, hookimpl
from offload_sim._accelerator import SimAccelerator

__all__ = ["SimAccelerator"]


@hookimpl
def offload_accelerators() -> list[type[Accelerator]]:
    return [SimAccelerator]
