"""Quantized models: what they need, how they are loaded, and how large they are once packed."""

import math
import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from offload_core._cli.libraries import require
from offload_core._errors import ConfigError
from offload_core._integrations.quantizers import quantization_of
from offload_core._loading import _method_of
from offload_core._tensor.weights import is_wrapper, named_weights

_LIBRARIES = {
    "bitsandbytes": "bitsandbytes",
    "compressed-tensors": "compressed_tensors",
    "torchao": "torchao",
}
# bitsandbytes has an fp32 scale for every 64 weights, or an 8-bit one and an fp32 scale for every 256 of those.
_4_BITS, _NESTED_4_BITS = 4 + 32 / 64, 4 + (8 + 32 / 256) / 64
_NF4: dict[str, Any] = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}


def saved_method(config: Any) -> str | None:
    """How the model's files are quantized, if they are."""
    settings = quantization_of(config)
    return None if settings is None else _method_of(settings)


def check(name: str, config: Any, quantize: str | None) -> None:
    if quantize and (method := saved_method(config)):
        raise ConfigError(f"{name} is already quantized, with {method}. Leave out --quantize.")


def require_libraries(name: str, config: Any, quantize: str | None) -> None:
    if method := "bitsandbytes" if quantize else saved_method(config):
        purpose = f"--quantize {quantize}" if quantize else f"{name}, which is quantized,"
        for library in filter(None, [_LIBRARIES.get(method), "accelerate"]):
            require(library, purpose)


def loading_options(
    config: Any, dtype: torch.dtype | None, quantize: str | None, *, is_trained: bool
) -> dict[str, Any]:
    """For `from_pretrained`."""
    from transformers.utils.quantization_config import BitsAndBytesConfig, Mxfp4Config

    if quantize:
        return {
            "quantization_config": BitsAndBytesConfig(**_NF4, bnb_4bit_compute_dtype=dtype or config.dtype)
        }
    if is_trained and saved_method(config) == "mxfp4":  # whose kernels have no gradient
        return {"quantization_config": Mxfp4Config(dequantize=True)}
    return {}


def refuse_merging(name: str, config: Any) -> None:
    """Rounding the sum to so few bits would lose most of what the adapter has learned."""
    if method := saved_method(config):
        raise ConfigError(
            f"{name} is quantized with {method}, so an adapter cannot be merged into it. Use the adapter as it is, "
            "or put the unquantized model in base_model_name_or_path, in its adapter_config.json, and merge that."
        )


def set_compute_dtype(model: Any, dtype: torch.dtype) -> None:
    """transformers loads a checkpoint of bitsandbytes as it was saved, whatever dtype it is asked for."""
    saved = model.get_input_embeddings().weight.dtype
    for weight in model.parameters():
        if type(weight).__name__ != "Params4bit" and weight.dtype == saved != dtype:
            weight.data = weight.data.to(dtype)
    for layer in _4_bit_layers(model):
        layer.compute_dtype = dtype


def keep_differentiable(model: Any) -> None:
    """Each of these would silently cut the gradient off."""
    if (quantizer := getattr(model, "hf_quantizer", None)) and not quantizer.is_trainable:
        raise ConfigError(
            f"The quantized layers of {model.name_or_path} have no gradient. "
            "Train the model that it was made from, with --quantize nf4."
        )
    for layer in _4_bit_layers(model):
        layer.support_avx512bf16_for_cpu = False  # or an evaluation repacks the weight for such a kernel
    for layer in model.modules():
        if hasattr(layer, "quantization_scheme"):
            layer.quantization_enabled = False  # or compressed-tensors rounds the inputs, without autograd


@torch.no_grad()
def expose_weights(model: Any) -> None:
    """peft needs each layer's `weight`, which compressed-tensors makes in the first forward pass."""
    if hasattr(model, "ct_decompress_hook"):
        model(torch.zeros(1, 1, dtype=torch.long, device=model.device), use_cache=False)


def stored_bytes(model: Any) -> int:
    """Of a loaded model, with the scales. An 8-bit weight of bitsandbytes holds its own bytes again, as CB."""
    parts = named_weights(model).items()
    return sum(part.nbytes for name, part in parts if not (is_wrapper(part) or name.endswith(".CB")))


def _4_bit_layers(model: Any) -> Iterator[Any]:
    return (layer for layer in model.modules() if hasattr(layer, "quant_storage"))


def packed_sizes(model: Any, quantize: str | None) -> dict[torch.Tensor, int]:
    """For a model that was built from its config alone: the bytes of each weight that stays packed in training."""
    settings = _NF4 if quantize else quantization_of(model.config)
    if settings is None or _is_unpacked_here(settings):
        return {}
    head, sizes = model.get_output_embeddings(), {}
    for name, layer in model.named_modules():
        for weight in layer.parameters(recurse=False):
            if layer is not head and weight.dim() > 1 and (bits := _bits(settings, name, layer, weight)):
                sizes[weight] = math.ceil(weight.numel() * bits / 8)
    return sizes


def _is_unpacked_here(settings: dict[str, Any]) -> bool:
    """transformers dequantizes FP8 while it loads it, if this machine lacks the kernels."""
    from transformers.quantizers.auto import AutoHfQuantizer

    if _method_of(settings) != "fp8":
        return False
    require("accelerate", "This quantized model")
    quantizer = AutoHfQuantizer.from_config(dict(settings), pre_quantized=True)
    quantizer.validate_environment(device_map={"": 0})
    return bool(quantizer.quantization_config.dequantize)


def _bits(settings: dict[str, Any], name: str, layer: nn.Module, weight: torch.Tensor) -> float | None:
    """For each element, with its share of the scales."""
    method, row = _method_of(settings), weight.size(-1)
    is_linear, is_experts = type(layer) is nn.Linear, weight.dim() == 3 and "experts" in name
    skipped = (
        settings.get(key) or () for key in ("llm_int8_skip_modules", "modules_to_not_convert", "ignore")
    )
    if any(_matches(pattern, name) for patterns in skipped for pattern in patterns):
        return None
    if method == "bitsandbytes" and (is_linear or type(layer).__name__ == "Conv1D"):
        if not settings.get("load_in_4bit"):
            return 8 + 32 / row
        return _NESTED_4_BITS if settings.get("bnb_4bit_use_double_quant") else _4_BITS
    if method == "fp8" and (is_linear or is_experts):
        return 8 + 32 / math.prod(settings.get("weight_block_size") or weight.shape)
    if method == "torchao" and is_linear:
        scheme = str(settings.get("quant_type"))
        group = re.search(r"'group_size': (\d+)", scheme)
        return (4 if re.search("(?i)(int|fp)4", scheme) else 8) + 40 / (int(group[1]) if group else row)
    if method == "compressed-tensors" and is_linear:
        for group in (settings.get("config_groups") or {}).values():
            if (scheme := group.get("weights")) and any(
                _matches(t, name, "Linear") for t in group["targets"]
            ):
                return float(scheme["num_bits"] + 8 * weight.itemsize / (scheme.get("group_size") or row))
    return None


def _matches(pattern: str, name: str, kind: str | None = None) -> bool:
    """A pattern is a class, the start or the end of a layer's name, or a regular expression."""
    return (
        pattern == kind
        or name.endswith(pattern)
        or bool(re.match(rf"(?:{pattern.removeprefix('re:')})\b", name))
    )
