"""Keeps a compressed-tensors model packed. That library would decompress all of it at the first forward pass."""

import contextlib
import functools
from types import ModuleType
from typing import Any

import torch

from offload_core._integrations._patching import Function, ModulePatch, wrapped
from offload_core._tensor.paged import PagedTensor
from offload_core._tensor.unpacked import unpacked


def _hooks(module: ModuleType) -> contextlib.AbstractContextManager[None]:
    return wrapped(module.BaseCompressor, "decompress_module", _for_each_read)


patch = ModulePatch("compressed_tensors.compressors.base", _hooks)


def _for_each_read(decompress_module: Function) -> Function:
    @functools.wraps(decompress_module)
    def hook(compressor: Any, module: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
        if any(isinstance(weight, PagedTensor) for weight in module.parameters(recurse=False)):
            compressor = _lazy(compressor)
        return decompress_module(compressor, module, *args, **kwargs)

    return hook


@functools.cache
def _lazy(compressor: Any) -> type:
    def decompress(state: dict[str, Any], scheme: object) -> dict[str, Any]:
        return unpacked(lambda plain: compressor.decompress(plain, scheme), state, "weight")

    return type(compressor.__name__, (compressor,), {"decompress": staticmethod(decompress)})
