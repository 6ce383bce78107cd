"""Reads pretrained models into paged tensors."""

import importlib.util
from typing import Any

import torch

from offload_core._errors import LoadError, OffloadError

_QUANTIZATION_METHODS = ("bitsandbytes", "compressed-tensors", "fp8", "mxfp4", "torchao")


class QuantizedError(LoadError):
    """A model in this format cannot be streamed."""


def require_transformers() -> None:
    if importlib.util.find_spec("transformers") is None:
        raise OffloadError("Loading a pretrained model needs transformers: pip install 'transformers>=5'.")


def is_streamed(quantization: Any) -> bool:
    """Other methods have native kernels that take a tensor's address behind Python's back."""
    return _method_of(quantization) in _QUANTIZATION_METHODS


def has_native_kernels(model: torch.nn.Module) -> bool:
    quantizer = vars(model).get("hf_quantizer")
    return quantizer is not None and not is_streamed(quantizer.quantization_config)


def check_quantization(name: str, quantization: Any) -> None:
    if not is_streamed(quantization):
        raise QuantizedError(
            f"{name} is quantized with {_method_of(quantization)}, which is not supported. Use the model that "
            f"it was made from, or one in any of these formats: {', '.join(_QUANTIZATION_METHODS)}."
        )


def _method_of(quantization: Any) -> str:
    settings = quantization if isinstance(quantization, dict) else vars(quantization)
    if settings.get("load_in_4bit") or settings.get("load_in_8bit"):  # older checkpoints name no method
        return "bitsandbytes"
    method = settings.get("quant_method")
    return str(getattr(method, "value", method))


def names_device(device_map: object, device: torch.device) -> bool:
    """Whether a `device_map` asks only for what an engine on this device does anyway."""
    places = device_map.values() if isinstance(device_map, dict) else [device_map]
    return device_map is not None and all(
        place in ("auto", device.type, str(device), device, torch.device(device.type))
        or (isinstance(place, int) and place == device.index)
        for place in places
    )
