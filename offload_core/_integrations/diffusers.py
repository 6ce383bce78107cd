"""Hands diffusers paged tensors at the point where it would read its weight files."""

import contextlib
import functools
import inspect
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from offload_core._construction import loading_weights
from offload_core._integrations._loads import Request, refusing_version, request, requesting, when_requested
from offload_core._integrations._patching import Function, ModulePatch, wrapped
from offload_core._loading import QuantizedError, names_device
from offload_core._loading.weights import open_weights


@contextlib.contextmanager
def _hooks(module: ModuleType) -> Iterator[None]:
    base = module.ModelMixin
    with contextlib.ExitStack() as stack:
        if _is_understood(module):
            stack.enter_context(wrapped(base, "from_pretrained", when_requested(_load)))
            stack.enter_context(wrapped(base, "_load_pretrained_model", _opening_shards))
            stack.enter_context(wrapped(module, "load_state_dict", _reading_into_pages))
            stack.enter_context(wrapped(module.DiffusersAutoQuantizer, "from_config", _refusing_quantized))
        else:
            stack.enter_context(wrapped(base, "from_pretrained", refusing_version("diffusers", "~=0.43.0")))
        yield


patch = ModulePatch("diffusers.models.modeling_utils", _hooks)


def _is_understood(module: ModuleType) -> bool:
    reader = getattr(module.ModelMixin, "_load_pretrained_model", None)
    return (
        reader is not None
        and inspect.signature(reader).parameters.keys() >= {"state_dict", "resolved_model_file"}
        and hasattr(module, "load_state_dict")
        and hasattr(module, "DiffusersAutoQuantizer")
    )


def _load(wish: Request, from_pretrained: Function, kwargs: dict[str, Any]) -> Any:
    # With a device map, diffusers would reserve the whole model's size on the device.
    no_map = {"device_map": None} if names_device(kwargs.get("device_map"), wish.pager.device) else {}
    # accelerate replaces each new parameter with a meta one of the same class, which a paged one cannot be.
    with loading_weights(pages_at_birth=False):
        try:
            return from_pretrained(**kwargs | no_map)
        except QuantizedError:
            if wish.refuses_quantized:
                raise
        with requesting(None):
            return from_pretrained(**kwargs)


def _reading_into_pages(read: Function) -> Function:
    @functools.wraps(read)
    def hook(file: Any, *args: Any, **kwargs: Any) -> Any:
        wish = request.get()
        return read(file, *args, **kwargs) if wish is None else open_weights(wish.pager, Path(file))

    return hook


def _opening_shards(read: Function) -> Function:
    """Here, because diffusers may read them in other threads. It takes a dictionary for a file."""
    signature = inspect.signature(read)

    @functools.wraps(read)
    def hook(*args: Any, **kwargs: Any) -> Any:
        call = signature.bind(*args, **kwargs)
        given, wish = call.arguments, request.get()
        if wish is not None and given["state_dict"] is None and not given.get("tp_shard_specs"):
            given["resolved_model_file"] = [
                open_weights(wish.pager, Path(f)) for f in given["resolved_model_file"]
            ]
        return read(*call.args, **call.kwargs)

    return hook


def _refusing_quantized(get_quantizer: Function) -> Function:
    @functools.wraps(get_quantizer)
    def hook(*args: Any, **kwargs: Any) -> Any:
        if request.get() is not None:
            raise QuantizedError("A quantized model cannot be streamed.")
        return get_quantizer(*args, **kwargs)

    return hook
