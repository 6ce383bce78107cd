"""Keeps a compressed-tensors model packed. That library would decompress all of it at the first forward pass."""

import contextlib
import functools
import sys
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import torch

from offload_core._integrations._loads import current_request
from offload_core._integrations._patching import Function, ModulePatch, wrapped_if_there
from offload_core._tensor.paged import PagedTensor
from offload_core._tensor.unpacked import unpacked

_BASE = "compressed_tensors.compressors.base"


@contextlib.contextmanager
def _hooks(module: ModuleType) -> Iterator[None]:
    with (
        wrapped_if_there(sys.modules[_BASE].BaseCompressor, "decompress_module", _for_each_read),
        wrapped_if_there(module, "from_accelerate", _unless_paged),
        wrapped_if_there(module, "replace_module_parallel", _on_every_rank),
    ):
        yield


patch = ModulePatch("compressed_tensors.compressors.model_compressors.model_compressor", _hooks)


def _is_paged(module: torch.nn.Module, recurse: bool = True) -> bool:
    return any(isinstance(weight, PagedTensor) for weight in module.parameters(recurse))


def _unless_paged(offload: Function) -> Function:
    """It would put every layer under the library's own offloading."""

    @functools.wraps(offload)
    def hook(model: torch.nn.Module) -> Any:
        return ({}, None) if _is_paged(model) else offload(model)

    return hook


def _on_every_rank(share_out: Function) -> Function:
    """Each rank would convert some of the layers, and send them to the others in plain memory."""

    @functools.wraps(share_out)
    def hook(modules: list[torch.nn.Module], convert: Function, *args: Any, **kwargs: Any) -> None:
        if current_request.get() is None and not any(map(_is_paged, modules)):
            share_out(modules, convert, *args, **kwargs)
            return
        for module in modules:
            convert(module)

    return hook


def _for_each_read(decompress_module: Function) -> Function:
    @functools.wraps(decompress_module)
    def hook(compressor: Any, module: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
        if _is_paged(module, recurse=False):  # an attention block has scales too, for its KV cache
            compressor = _lazy(compressor)
        return decompress_module(compressor, module, *args, **kwargs)

    return hook


@functools.cache
def _lazy(compressor: Any) -> type:
    def decompress(state: dict[str, Any], scheme: object) -> dict[str, Any]:
        return unpacked(lambda plain: compressor.decompress(plain, scheme), state, "weight")

    return type(compressor.__name__, (compressor,), {"decompress": staticmethod(decompress)})
