"""A simulated device that turns every missing wait into an error or a NaN. See docs/plugins.md."""

from accelerators import Accelerator, hookimpl
from offload_sim._accelerator import SimAccelerator
from offload_sim._hollow import Command, HollowAccelerator
from offload_sim._process_group import Collective

__all__ = ["Collective", "Command", "HollowAccelerator", "SimAccelerator"]


@hookimpl
def offload_accelerators() -> list[type[Accelerator]]:
    return [SimAccelerator]
