"""Hands transformers paged tensors at the point where it would read its weight files.

Its own `from_pretrained` chooses the class, code, revision, files and adapter. It then renames, casts, merges
and ties the weights with ordinary ops, whose results stay paged.
"""

import contextlib
import functools
import inspect
import os
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from offload_core._construction import loading_weights
from offload_core._errors import LoadError
from offload_core._integrations import quantizers
from offload_core._integrations._loads import Request, current_request, refusing_version, when_requested
from offload_core._integrations._patching import Function, ModulePatch, wrapped
from offload_core._loading import is_streamed, names_device
from offload_core._loading.weights import open_weights
from offload_core._tensor.paged import PagedTensor, handle_of, wrap

_READER_PARAMETERS = {"state_dict", "checkpoint_files", "load_config"}
# On any other, the `kernels` library raises when the model is put in training mode.
_HUB_KERNEL_DEVICES = {"cpu", "cuda", "mps", "neuron", "npu", "tpu", "xpu"}


@contextlib.contextmanager
def _hooks(module: ModuleType) -> Iterator[None]:
    base = module.PreTrainedModel
    with contextlib.ExitStack() as stack:
        if _is_understood(module):
            stack.enter_context(wrapped(base, "from_pretrained", when_requested(_load)))
            stack.enter_context(wrapped(base, "_load_pretrained_model", _reading_into_pages))
            stack.enter_context(quantizers.hooks(module))
        else:
            stack.enter_context(
                wrapped(base, "from_pretrained", refusing_version("transformers", ">=5,<5.28"))
            )
        yield


patch = ModulePatch("transformers.modeling_utils", _hooks)


def _is_understood(module: ModuleType) -> bool:
    reader = getattr(module.PreTrainedModel, "_load_pretrained_model", None)
    return (
        reader is not None
        and inspect.signature(reader).parameters.keys() >= _READER_PARAMETERS
        and hasattr(getattr(module, "LoadStateDictConfig", None), "hf_quantizer")
        and hasattr(module, "get_hf_quantizer")
    )


def _load(request: Request, from_pretrained: Function, kwargs: dict[str, Any]) -> Any:
    # With a device map, transformers would reserve the whole model's size on the device.
    if names_device(kwargs.get("device_map"), request.pager.device):
        del kwargs["device_map"]
    if (request.may_move_to or request.pager.device).type not in _HUB_KERNEL_DEVICES and kwargs.get(
        "use_kernels"
    ) is None:
        kwargs["use_kernels"] = False
    with loading_weights():
        return from_pretrained(**kwargs)


def _reading_into_pages(read: Function) -> Function:
    signature = inspect.signature(read)

    @functools.wraps(read)
    def hook(*args: Any, **kwargs: Any) -> Any:
        call = signature.bind(*args, **kwargs)
        given, request = call.arguments, current_request.get()
        config, quantizer = given["load_config"], given["load_config"].hf_quantizer
        is_known = quantizer is None or is_streamed(quantizer.quantization_config)
        if request is not None and given["state_dict"] is None and is_known:
            _refuse_shards_outside_the_folder(config)
            # Moving them to the device would copy them, where they can stay in their files.
            device = request.pager.device if config.device_map == {"": request.pager.device} else None
            given["state_dict"] = {
                name: wrap(handle_of(tensor), tensor, device)
                if device and isinstance(tensor, PagedTensor)
                else tensor
                for file in given["checkpoint_files"]
                for name, tensor in open_weights(request.pager, Path(file)).items()
            }
        return read(*call.args, **call.kwargs)

    return hook


def _refuse_shards_outside_the_folder(load_config: Any) -> None:
    """transformers 5.27 does this itself, and 5.17 does not."""
    for shard in set((load_config.sharded_metadata or {}).get("weight_map", {}).values()):
        if Path(os.path.normpath(shard)).parts[0] in ("/", "//", ".."):
            raise LoadError(
                f"The index of the shards of {load_config.pretrained_model_name_or_path} cannot be used: it "
                f"names {shard}, outside the model's folder. Download or copy the model again."
            )
