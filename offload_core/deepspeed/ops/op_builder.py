"""The way that DeepNVMe's scripts reach `aio_handle`."""

from types import ModuleType

import aio_kernels

__all__ = ["AsyncIOBuilder"]


class AsyncIOBuilder:
    NAME = "async_io"

    def is_compatible(self, verbose: bool = False) -> bool:
        return True

    def load(self, verbose: bool = False) -> ModuleType:
        return aio_kernels
