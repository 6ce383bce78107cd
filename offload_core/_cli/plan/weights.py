"""The sizes of a model's weights, from its config alone."""

import math
import re
from typing import Any

import torch
from torch import nn

from offload_core._cli import models, quantization
from offload_core._cli.footprint import Footprint
from offload_core._cli.jobs import Recipe
from offload_core._cli.libraries import require
from offload_core._integrations.quantizers import quantization_of
from offload_core._settings import MIN_PAGED_BYTES

_SCALE_BITS = 32 / 64  # for each weight. Few formats have more than an fp32 scale for every 64.
_SKIPPING = ("llm_int8_skip_modules", "modules_to_not_convert", "ignore")


class Weights:
    """A model without bytes, and its weights as they would be stored."""

    def __init__(self, recipe: Recipe, config: Any) -> None:
        with torch.device("meta"):
            base = models.build_without_weights(config, recipe.dtype)
            packed = _packed(base, recipe.quantize)
            self.model = models.prepare(base, recipe)
        stored = {weight: packed.get(weight, weight) for weight in self.model.parameters()}
        paged = {weight: kept for weight, kept in stored.items() if kept.nbytes >= MIN_PAGED_BYTES}
        self.all, self.paged = Footprint.of(stored.values()), Footprint.of(paged.values())
        self.table = self.model.get_input_embeddings().weight
        self.is_tied = self.table is getattr(self.model.get_output_embeddings(), "weight", None)
        # A trained weight is largest in its fp32 state.
        self.largest_trained_bytes = max((4 * w.numel() for w in paged if w.requires_grad), default=0)
        self.largest_bytes = max([self.largest_trained_bytes, *(kept.nbytes for kept in paged.values())])
        # A layer's weight is unpacked for each use, by way of a copy.
        self.unpacked_bytes = 2 * max((weight.nbytes for weight in packed), default=0)
        saved_dtype, is_saved_packed = config.dtype or torch.float32, quantization.saved_method(config)
        is_as_saved = base.dtype == saved_dtype and not is_saved_packed
        # transformers makes a stack of experts out of many saved tensors.
        converted = [weight for weight in paged if not is_as_saved or weight in packed or weight.dim() > 2]
        self.converted = Footprint.of(paged[weight] for weight in converted)
        # What they are converted from passes through the cache.
        self.source_bytes = 0 if is_saved_packed else saved_dtype.itemsize * sum(w.numel() for w in converted)


def _packed(model: Any, quantize: str | None) -> dict[torch.Tensor, torch.Tensor]:
    """For each weight that stays packed in training, a tensor of that many bytes."""
    method = "bitsandbytes" if quantize else quantization.saved_method(model.config)
    settings = quantization.NF4 if quantize else quantization_of(model.config)
    if settings is None or method == "mxfp4" or (method == "fp8" and _unpacks_fp8(settings)):
        return {}
    skipped = [pattern for key in _SKIPPING for pattern in settings.get(key) or ()]
    packed = {}
    for name, layer in model.named_modules():
        if layer is model.get_output_embeddings() or any(_matches(pattern, name) for pattern in skipped):
            continue
        is_linear = type(layer) is nn.Linear or (
            method == "bitsandbytes" and type(layer).__name__ == "Conv1D"
        )
        if (is_linear or (method == "fp8" and "experts" in name)) and (bits := _bits(method, settings, name)):
            for weight in layer.parameters(recurse=False):
                if weight.dim() > 1:
                    packed[weight] = torch.empty(math.ceil(weight.numel() * bits / 8), dtype=torch.uint8)
    return packed


def _unpacks_fp8(settings: dict[str, Any]) -> bool:
    """transformers does so while it loads the model, if this machine lacks the kernels."""
    from transformers.quantizers.auto import AutoHfQuantizer

    require("accelerate", "This quantized model")
    quantizer = AutoHfQuantizer.from_config(dict(settings), pre_quantized=True)
    quantizer.validate_environment(device_map={"": 0})
    return bool(quantizer.quantization_config.dequantize)


def _bits(method: str | None, settings: dict[str, Any], name: str) -> float | None:
    if method != "compressed-tensors":
        return (4 if settings.get("load_in_4bit") else 8) + _SCALE_BITS
    for group in (settings.get("config_groups") or {}).values():
        if group.get("weights") and any(t == "Linear" or _matches(t, name) for t in group["targets"]):
            return float(group["weights"]["num_bits"] + _SCALE_BITS)
    return None


def _matches(pattern: str, name: str) -> bool:
    """A pattern is the start or the end of a layer's name, or a regular expression."""
    return name.endswith(pattern) or bool(re.match(rf"(?:{pattern.removeprefix('re:')})\b", name))
