"""Keeps a compressed-tensors model packed. That library would decompress all of it at the first forward pass."""

import functools
from typing import Any

import torch

from offload_core._integrations._loads import current_request
from offload_core._integrations._patching import Function, hooks_into
from offload_core._tensor.paged import PagedTensor
from offload_core._tensor.unpacked import unpacked


def _is_paged(module: torch.nn.Module, recurse: bool = True) -> bool:
    return any(isinstance(weight, PagedTensor) for weight in module.parameters(recurse))


def _offload_unless_paged(offload: Function, /, model: torch.nn.Module) -> Any:
    """It would put every layer under the library's own offloading."""
    return ({}, None) if _is_paged(model) else offload(model)


def _convert_on_every_rank(
    share_out: Function, /, modules: list[torch.nn.Module], convert: Function, *args: Any, **kwargs: Any
) -> None:
    """Each rank would convert some of the layers, and send them to the others in plain memory."""
    if current_request.get() is None and not any(map(_is_paged, modules)):
        share_out(modules, convert, *args, **kwargs)
        return
    for module in modules:
        convert(module)


def _decompress_for_each_read(
    decompress: Function, compressor: Any, /, module: torch.nn.Module, *args: Any, **kwargs: Any
) -> Any:
    if _is_paged(module, recurse=False):  # an attention block has scales too, for its KV cache
        compressor = _lazy(compressor)
    return decompress(compressor, module, *args, **kwargs)


@functools.cache
def _lazy(compressor: Any) -> type:
    def decompress(state: dict[str, Any], scheme: object) -> dict[str, Any]:
        return unpacked(lambda plain: compressor.decompress(plain, scheme), state, "weight")

    return type(compressor.__name__, (compressor,), {"decompress": staticmethod(decompress)})


patches = (
    hooks_into(
        "compressed_tensors.compressors.base", {"BaseCompressor.decompress_module": _decompress_for_each_read}
    ),
    hooks_into(
        "compressed_tensors.compressors.model_compressors.model_compressor",
        {"from_accelerate": _offload_unless_paged, "replace_module_parallel": _convert_on_every_rank},
    ),
)
