"""Backends for the devices that compute, and the registry that picks one. See docs/plugins.md."""

from accelerators._contract import API_VERSION, Accelerator, AcceleratorError, Event, Stream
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

__all__ = [
    "API_VERSION",
    "Accelerator",
    "AcceleratorError",
    "BackendStatus",
    "CpuAccelerator",
    "Event",
    "MemoryInfo",
    "Stream",
    "backend_statuses",
    "get_accelerator",
    "hookimpl",
    "resolve_accelerator",
    "set_accelerator",
]
