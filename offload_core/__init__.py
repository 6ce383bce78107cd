"""Train and run PyTorch models far larger than memory, with an ordinary training loop."""

import importlib
from typing import TYPE_CHECKING

from offload_core._errors import (
    CheckpointError,
    ConfigError,
    DistributedError,
    LoadError,
    OffloadError,
    StorageError,
    UnsupportedError,
)

__all__ = [
    "AdamW",
    "CheckpointError",
    "ConfigError",
    "DistributedError",
    "Engine",
    "LoadError",
    "OffloadError",
    "StorageError",
    "UnsupportedError",
]

if TYPE_CHECKING:
    from offload_core._engine import Engine
    from offload_core._optim.adamw import AdamW
else:
    # These import torch, which `offload --help` should not wait for.
    _LAZY_MODULES = {"AdamW": "_optim.adamw", "Engine": "_engine"}

    def __getattr__(name: str) -> object:
        if name not in _LAZY_MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.{_LAZY_MODULES[name]}"), name)

    def __dir__() -> list[str]:
        return __all__
