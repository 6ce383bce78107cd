"""What transformers' quantizers need in order to load a model within the budgets."""

import inspect
from typing import Any

import torch

from offload_core._integrations._loads import PlacedElsewhere, current_request
from offload_core._integrations._patching import Function, hooks_into
from offload_core._loading import check_quantization, is_streamed, names_device
from offload_core._tensor.paged import PagedTensor, meta_like, new_paged, pager_of, plain_copy
from offload_core._tensor.subclasses import page_in_place
from offload_core._tensor.weights import layer_state


def on_the_engines_device(get_quantizer: Function, /, *args: Any, **kwargs: Any) -> Any:
    """There its kernels give the bits that they give without an engine. This comes before any download."""
    if (request := current_request.get()) is None:
        return get_quantizer(*args, **kwargs)
    given = inspect.signature(get_quantizer).bind(*args, **kwargs).arguments
    settings = quantization_of(given["config"]) or given["quantization_config"]
    if settings is not None and request.refuses_quantized:
        check_quantization(given["config"].name_or_path or "This model", settings)
    quantizer, config, device_map = get_quantizer(*args, **kwargs)
    if settings is not None and is_streamed(settings) and given["device_map"] is None:
        if (
            request.is_unplaced
            and device_map is not None
            and not names_device(device_map, request.pager.device)
        ):
            raise PlacedElsewhere(device_map)
        device_map = {"": request.pager.device}
    return quantizer, config, device_map


def quantization_of(config: Any) -> Any:
    parts = config, config.get_text_config(decoder=True)
    return next(filter(None, (getattr(part, "quantization_config", None) for part in parts)), None)


def _reserve_nothing(warm_up: Function, /, *args: Any, **kwargs: Any) -> None:
    """It would reserve the whole model's size on the device."""
    if current_request.get() is None:
        warm_up(*args, **kwargs)


def _page_the_layer(convert: Function, self: Any, /, name: str, *args: Any, **kwargs: Any) -> Any:
    """Some quantizers put a weight into its layer themselves, in an object that is no parameter."""
    results, request = convert(self, name, *args, **kwargs), current_request.get()
    if not results and request is not None and kwargs.get("hf_quantizer") is not None:
        layer = kwargs["model"].get_submodule(name.rpartition(".")[0])
        for _, tensor in (*layer.named_parameters(recurse=False), *layer_state(layer)):
            page_in_place(request.pager, tensor)
    return results


def _expert_by_expert(
    dequantize: Function, /, blocks: torch.Tensor, scales: torch.Tensor, **options: Any
) -> Any:
    """It makes its result in plain memory, and one layer's experts take gigabytes."""
    if not isinstance(blocks, PagedTensor):
        return dequantize(blocks, scales, **options)
    stack = None
    for index, pair in enumerate(zip(blocks.split(1), scales.split(1), strict=True)):
        (expert,) = dequantize(*(plain_copy(t) if isinstance(t, PagedTensor) else t for t in pair), **options)
        if stack is None:
            layout = torch.empty(len(blocks), *expert.shape, dtype=expert.dtype, device="meta")
            stack = new_paged(pager_of(blocks), layout, blocks.device)
        stack[index] = expert
    return stack


def _in_plain_memory(rearrange: Function, /, blocks: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    """It takes many steps, and each of their results would be paged."""
    plain = plain_copy(blocks) if isinstance(blocks, PagedTensor) else blocks
    weight, scales = rearrange(plain, *args, **kwargs)
    if weight.storage.data is plain:  # this GPU takes them as they are in the file
        weight.storage.data = blocks
    return weight, scales


def _save_paged_tensors(flatten: Function, /, state: dict[str, torch.Tensor]) -> Any:
    """torchao names the classes that it can save."""
    paged = {name: value for name, value in state.items() if isinstance(value, PagedTensor)}
    flat, metadata = flatten(state | {name: meta_like(value) for name, value in paged.items()})
    return flat | paged, metadata


patches = (
    hooks_into("transformers.modeling_utils", {"caching_allocator_warmup": _reserve_nothing}),
    hooks_into(
        "transformers.core_model_loading",
        {"WeightConverter.convert": _page_the_layer, "WeightRenaming.convert": _page_the_layer},
    ),
    hooks_into(
        "transformers.integrations.mxfp4",
        {"convert_moe_packed_tensors": _expert_by_expert, "swizzle_mxfp4": _in_plain_memory},
    ),
    hooks_into(
        "transformers.quantizers.quantizer_torchao", {"flatten_tensor_state_dict": _save_paged_tensors}
    ),
)
