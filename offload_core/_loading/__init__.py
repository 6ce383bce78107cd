"""Reads pretrained models into paged tensors."""

import importlib.util
from typing import Any

import torch

from offload_core._errors import LoadError, OffloadError


class QuantizedError(LoadError):
    """A quantized model cannot be streamed."""


def require_transformers() -> None:
    if importlib.util.find_spec("transformers") is None:
        raise OffloadError("Loading a pretrained model needs transformers: pip install 'transformers>=5'.")


def refuse_quantized(name: str, config: Any) -> None:
    parts = config, config.get_text_config(decoder=True)
    if any(getattr(part, "quantization_config", None) for part in parts):
        raise QuantizedError(
            f"{name} is quantized, which is not supported. Use the model that it was made from."
        )


def names_device(device_map: object, device: torch.device) -> bool:
    """Whether a `device_map` asks only for what an engine on this device does anyway."""
    places = device_map.values() if isinstance(device_map, dict) else [device_map]
    return device_map is not None and all(
        place in ("auto", device.type, str(device), device, torch.device(device.type))
        or (isinstance(place, int) and place == device.index)
        for place in places
    )
