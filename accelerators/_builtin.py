"""The backends that ship with the library, offered through the same hook as any plugin's."""

from accelerators._contract import Accelerator
from accelerators._cpu import CpuAccelerator
from accelerators._discovery import hookimpl


@hookimpl
def offload_accelerators() -> list[type[Accelerator]]:
    return [CpuAccelerator]
