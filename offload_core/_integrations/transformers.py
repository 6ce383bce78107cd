"""Hands transformers paged tensors at the point where it would read its weight files.

Its own `from_pretrained` chooses the class, code, revision, files and adapter. It then renames, casts, merges
and ties the weights with ordinary ops, whose results stay paged.
"""

import inspect
import os
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from offload_core._construction import loading_weights
from offload_core._errors import LoadError
from offload_core._integrations import quantizers
from offload_core._integrations._loads import Request, current_request, refusing_version, when_requested
from offload_core._integrations._patching import Function, hooks_into
from offload_core._loading import is_streamed, names_device
from offload_core._loading.weights import open_weights
from offload_core._tensor.layout import CPU

# On any other, the `kernels` library raises when the model is put in training mode.
_HUB_KERNEL_DEVICES = {"cpu", "cuda", "mps", "neuron", "npu", "tpu", "xpu"}


def _load(request: Request, from_pretrained: Function, kwargs: dict[str, Any]) -> Any:
    # With a device map, transformers would reserve the whole model's size on the device.
    if names_device(kwargs.get("device_map"), request.pager.device):
        del kwargs["device_map"]
    device = request.may_move_to or request.pager.device
    if device.type not in _HUB_KERNEL_DEVICES and kwargs.get("use_kernels") is None:
        kwargs["use_kernels"] = False
    with loading_weights():
        return from_pretrained(**kwargs)


def _read_into_pages(read: Function, /, *args: Any, **kwargs: Any) -> Any:
    call = inspect.signature(read).bind(*args, **kwargs)
    given, request = call.arguments, current_request.get()
    config, quantizer = given["load_config"], given["load_config"].hf_quantizer
    is_known = quantizer is None or is_streamed(quantizer.quantization_config)
    if request is not None and given["state_dict"] is None and is_known:
        _refuse_shards_outside_the_folder(config)
        # Moving them to the device would copy them, where they can stay in their files.
        device = request.pager.device if config.device_map == {"": request.pager.device} else CPU
        shards = (open_weights(request.pager, Path(file), device) for file in given["checkpoint_files"])
        given["state_dict"] = {name: tensor for shard in shards for name, tensor in shard.items()}
    return read(*call.args, **call.kwargs)


def _refuse_shards_outside_the_folder(load_config: Any) -> None:
    """transformers 5.27 does this itself, and 5.17 does not."""
    for shard in set((load_config.sharded_metadata or {}).get("weight_map", {}).values()):
        if Path(os.path.normpath(shard)).parts[0] in ("/", "//", ".."):
            raise LoadError(
                f"The index of the shards of {load_config.pretrained_model_name_or_path} cannot be used: it "
                f"names {shard}, outside the model's folder. Download or copy the model again."
            )


def _is_known(module: ModuleType) -> bool:
    parameters = inspect.signature(module.PreTrainedModel._load_pretrained_model).parameters
    has_quantizer = hasattr(getattr(module, "LoadStateDictConfig", None), "hf_quantizer")
    # Without the hooks of `quantizers` on these, some quantized weights would stay in plain memory.
    loading = sys.modules.get("transformers.core_model_loading")
    converters = (getattr(loading, name, None) for name in ("WeightConverter", "WeightRenaming"))
    converts = all(hasattr(each, "convert") for each in converters)
    return (
        has_quantizer and converts and parameters.keys() >= {"state_dict", "checkpoint_files", "load_config"}
    )


patch = hooks_into(
    "transformers.modeling_utils",
    {
        "PreTrainedModel.from_pretrained": when_requested(_load),
        "PreTrainedModel._load_pretrained_model": _read_into_pages,
        "get_hf_quantizer": quantizers.on_the_engines_device,
    },
    if_unknown={"PreTrainedModel.from_pretrained": refusing_version("transformers", ">=5,<5.28")},
    is_known=_is_known,
)
