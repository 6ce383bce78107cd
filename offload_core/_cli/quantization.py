"""Quantized models: what they need, and how they are loaded and trained."""

from collections.abc import Iterator
from typing import Any

import torch
from transformers.utils.quantization_config import BitsAndBytesConfig, Mxfp4Config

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
NF4: dict[str, Any] = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}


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
    if quantize:
        return {
            "quantization_config": BitsAndBytesConfig(**NF4, bnb_4bit_compute_dtype=dtype or config.dtype)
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
