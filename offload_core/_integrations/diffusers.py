"""Hands diffusers paged tensors at the point where it would read its weight files."""

import inspect
import operator
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from offload_core._construction import loading_weights
from offload_core._integrations._loads import (
    Request,
    current_request,
    refusing_version,
    requesting,
    when_requested,
)
from offload_core._integrations._patching import Function, hooks_into
from offload_core._loading import QuantizedError, names_device
from offload_core._loading.weights import open_weights
from offload_core._paging.pager import Pager
from offload_core._tensor.layout import CPU
from offload_core._tensor.subclasses import page_in_place


def _load(request: Request, from_pretrained: Function, kwargs: dict[str, Any]) -> Any:
    # With a device map, diffusers would reserve the whole model's size on the device.
    no_map = {"device_map": None} if names_device(kwargs.get("device_map"), request.pager.device) else {}
    # accelerate replaces each new parameter with a meta one of the same class, which a paged one cannot be.
    with loading_weights(pages_at_birth=False):
        try:
            return from_pretrained(**kwargs | no_map)
        except QuantizedError:
            if request.refuses_quantized:
                raise
        with requesting(None):
            return from_pretrained(**kwargs)


def _read_into_pages(read: Function, /, file: Any, *args: Any, **kwargs: Any) -> Any:
    request = current_request.get()
    return read(file, *args, **kwargs) if request is None else open_weights(request.pager, Path(file))


def _open_shards(read: Function, /, *args: Any, **kwargs: Any) -> Any:
    """Here, because diffusers may read them in other threads. It takes a dictionary for a file."""
    call = inspect.signature(read).bind(*args, **kwargs)
    given, request = call.arguments, current_request.get()
    if request is None or given.get("tp_shard_specs"):
        return read(*args, **kwargs)
    if given["state_dict"] is None:
        given["resolved_model_file"] = [
            open_weights(request.pager, Path(f)) for f in given["resolved_model_file"]
        ]
    if (quantizer := given.get("hf_quantizer")) is not None:
        given["hf_quantizer"] = _PagingQuantizer(quantizer, request.pager)
    return read(*call.args, **call.kwargs)


class _PagingQuantizer:
    """A quantizer puts each weight into its layer past torch's registration hooks."""

    def __init__(self, quantizer: Any, pager: Pager) -> None:
        self._quantizer, self._pager = quantizer, pager

    def __getattr__(self, name: str) -> Any:
        return getattr(self._quantizer, name)

    def get_cuda_warm_up_factor(self) -> int:
        return sys.maxsize  # diffusers reserves the model's size on the device, divided by this

    def create_quantized_param(self, model: Any, value: Any, name: str, *args: Any, **kwargs: Any) -> None:
        self._quantizer.create_quantized_param(model, value, name, *args, **kwargs)
        page_in_place(self._pager, operator.attrgetter(name)(model))


def _check_the_format(get_quantizer: Function, /, *args: Any, **kwargs: Any) -> Any:
    quantizer, request = get_quantizer(*args, **kwargs), current_request.get()
    method = quantizer.quantization_config.quant_method.value
    # diffusers loads the weights of bitsandbytes onto a GPU, wherever the engine is.
    if request is None or method == "torchao" or (method == "bitsandbytes" and request.pager.device != CPU):
        return quantizer
    raise QuantizedError(
        f"A diffusers model that is quantized with {method} cannot be streamed to {request.pager.device}. "
        "Use the model that it was made from, torchao, or bitsandbytes on a GPU."
    )


def _is_known(module: ModuleType) -> bool:
    parameters = inspect.signature(module.ModelMixin._load_pretrained_model).parameters
    return parameters.keys() >= {"state_dict", "resolved_model_file"}


patch = hooks_into(
    "diffusers.models.modeling_utils",
    {
        "ModelMixin.from_pretrained": when_requested(_load),
        "ModelMixin._load_pretrained_model": _open_shards,
        "load_state_dict": _read_into_pages,
        "DiffusersAutoQuantizer.from_config": _check_the_format,
    },
    if_unknown={"ModelMixin.from_pretrained": refusing_version("diffusers", "~=0.43.0")},
    is_known=_is_known,
)
