"""The builders that scripts call to compile DeepSpeed's extensions."""

from types import ModuleType

import aio_kernels

__all__ = ["AsyncIOBuilder", "CPUAdamBuilder", "FusedAdamBuilder"]


class _Builder:
    def is_compatible(self, verbose: bool = False) -> bool:
        return True

    def load(self, verbose: bool = False) -> ModuleType | None:
        """Scripts call it to compile ahead of time, and there is nothing to compile."""
        return None


class CPUAdamBuilder(_Builder):
    NAME = "cpu_adam"


class FusedAdamBuilder(_Builder):
    NAME = "fused_adam"


class AsyncIOBuilder(_Builder):
    """The way that DeepNVMe's scripts reach `aio_handle`."""

    NAME = "async_io"

    def load(self, verbose: bool = False) -> ModuleType:
        return aio_kernels
