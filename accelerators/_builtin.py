"""The backends that ship with the library, offered through the same hook as any plugin's."""

from accelerators._contract import Accelerator
from accelerators._cpu import CpuAccelerator
from accelerators._cuda import CudaAccelerator
from accelerators._discovery import hookimpl
from accelerators._xpu import XpuAccelerator


@hookimpl
def offload_accelerators() -> list[type[Accelerator]]:
    return [CpuAccelerator, CudaAccelerator, XpuAccelerator]
