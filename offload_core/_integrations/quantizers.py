"""What transformers' quantizers need in order to load a model within the budgets."""

import contextlib
import functools
import importlib
import inspect
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import torch

from offload_core._integrations._loads import PlacedElsewhere, current_request
from offload_core._integrations._patching import Function, ModulePatch, wrapped, wrapped_if_there
from offload_core._loading import check_quantization, is_streamed, names_device
from offload_core._tensor.paged import PagedTensor, meta_like, new_paged, pager_of, plain_copy
from offload_core._tensor.subclasses import page_in_place
from offload_core._tensor.weights import layer_state


@contextlib.contextmanager
def hooks(modeling_utils: ModuleType) -> Iterator[None]:
    loading = importlib.import_module("transformers.core_model_loading")
    mxfp4 = importlib.import_module("transformers.integrations.mxfp4")
    with (
        wrapped(modeling_utils, "get_hf_quantizer", _on_the_engines_device),
        wrapped_if_there(modeling_utils, "caching_allocator_warmup", _reserving_nothing),
        wrapped(loading.WeightConverter, "convert", _paging_the_layer),
        wrapped(loading.WeightRenaming, "convert", _paging_the_layer),
        wrapped_if_there(mxfp4, "convert_moe_packed_tensors", _expert_by_expert),
        wrapped_if_there(mxfp4, "swizzle_mxfp4", _in_plain_memory),
    ):
        yield


def _on_the_engines_device(get_quantizer: Function) -> Function:
    """There its kernels give the bits that they give without an engine. This comes before any download."""
    signature = inspect.signature(get_quantizer)

    @functools.wraps(get_quantizer)
    def hook(*args: Any, **kwargs: Any) -> Any:
        given, request = signature.bind(*args, **kwargs).arguments, current_request.get()
        if request is None:
            return get_quantizer(*args, **kwargs)
        config = given["config"]
        settings = quantization_of(config) or given["quantization_config"]
        if settings is not None and request.refuses_quantized:
            check_quantization(config.name_or_path or "This model", settings)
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

    return hook


def quantization_of(config: Any) -> Any:
    parts = config, config.get_text_config(decoder=True)
    return next(filter(None, (getattr(part, "quantization_config", None) for part in parts)), None)


def _reserving_nothing(warm_up: Function) -> Function:
    """It would reserve the whole model's size on the device."""

    @functools.wraps(warm_up)
    def hook(*args: Any, **kwargs: Any) -> None:
        if current_request.get() is None:
            warm_up(*args, **kwargs)

    return hook


def _paging_the_layer(convert: Function) -> Function:
    """Some quantizers put a weight into its layer themselves, in an object that is no parameter."""

    @functools.wraps(convert)
    def hook(self: Any, name: str, *args: Any, **kwargs: Any) -> Any:
        results = convert(self, name, *args, **kwargs)
        if (
            not results
            and (request := current_request.get()) is not None
            and kwargs.get("hf_quantizer") is not None
        ):
            layer = kwargs["model"].get_submodule(name.rpartition(".")[0])
            for _, tensor in (*layer.named_parameters(recurse=False), *layer_state(layer)):
                page_in_place(request.pager, tensor)
        return results

    return hook


def _expert_by_expert(dequantize: Function) -> Function:
    """It makes its result in plain memory, and one layer's experts take gigabytes."""

    @functools.wraps(dequantize)
    def hook(blocks: torch.Tensor, scales: torch.Tensor, **options: Any) -> Any:
        if not isinstance(blocks, PagedTensor):
            return dequantize(blocks, scales, **options)
        stack = None
        for index, pair in enumerate(zip(blocks.split(1), scales.split(1), strict=True)):
            (expert,) = dequantize(
                *(plain_copy(t) if isinstance(t, PagedTensor) else t for t in pair), **options
            )
            if stack is None:
                layout = torch.empty(len(blocks), *expert.shape, dtype=expert.dtype, device="meta")
                stack = new_paged(pager_of(blocks), layout, blocks.device)
            stack[index] = expert
        return stack

    return hook


def _in_plain_memory(rearrange: Function) -> Function:
    """It takes many steps, and each of their results would be paged."""

    @functools.wraps(rearrange)
    def hook(blocks: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        plain = plain_copy(blocks) if isinstance(blocks, PagedTensor) else blocks
        weight, scales = rearrange(plain, *args, **kwargs)
        if weight.storage.data is plain:  # this GPU takes them as they are in the file
            weight.storage.data = blocks
        return weight, scales

    return hook


def _saving_paged_tensors(flatten: Function) -> Function:
    """torchao names the classes that it can save."""

    @functools.wraps(flatten)
    def hook(state: dict[str, torch.Tensor]) -> Any:
        paged = {name: value for name, value in state.items() if isinstance(value, PagedTensor)}
        flat, metadata = flatten(state | {name: meta_like(value) for name, value in paged.items()})
        return flat | paged, metadata

    return hook


saving_patch = ModulePatch(
    "transformers.quantizers.quantizer_torchao",
    lambda module: wrapped_if_there(module, "flatten_tensor_state_dict", _saving_paged_tensors),
)
