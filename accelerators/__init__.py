"""Backends for the devices that compute, and the registry that picks one. See docs/plugins.md."""

import importlib
from typing import TYPE_CHECKING

from accelerators._errors import AcceleratorError, OffloadError

__all__ = [
    "API_VERSION",
    "Accelerator",
    "AcceleratorError",
    "BackendStatus",
    "CpuAccelerator",
    "Event",
    "MemoryInfo",
    "OffloadError",
    "Stream",
    "backend_statuses",
    "get_accelerator",
    "hookimpl",
    "resolve_accelerator",
    "set_accelerator",
]

if TYPE_CHECKING:
    from accelerators._contract import API_VERSION, Accelerator, Event, Stream
    from accelerators._cpu import CpuAccelerator
    from accelerators._discovery import hookimpl
    from accelerators._host_memory import MemoryInfo
    from accelerators._registry import (
        BackendStatus,
        backend_statuses,
        get_accelerator,
        resolve_accelerator,
        set_accelerator,
    )
else:
    # These import torch. `offload --help` needs only the exceptions, and should not wait for it.
    _LAZY_MODULES = ("_host_memory", "_contract", "_cpu", "_discovery", "_registry")

    def __getattr__(name: str) -> object:
        if name in __all__:
            for module_name in _LAZY_MODULES:
                module = importlib.import_module(f"{__name__}.{module_name}")
                if hasattr(module, name):
                    return getattr(module, name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__
