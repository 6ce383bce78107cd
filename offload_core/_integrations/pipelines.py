"""Pages the parts of diffusers' pipelines, and stands in for diffusers' own offloading on an engine's models."""

import inspect
import sys
from typing import Any

import torch
from torch import nn

from accelerators import get_accelerator
from offload_core._errors import ConfigError
from offload_core._integrations._owners import Owner, owner_of
from offload_core._integrations._patching import Function, hooks_into
from offload_core._loading import names_device
from offload_core._paging.pager import Pager
from offload_core._tensor.convert import provisional
from offload_core._tensor.saving import watch_saving


def is_pipeline(value: object) -> bool:
    return _is_of_diffusers(value) and hasattr(type(value), "components")


def models_to_page(pipeline: object) -> list[nn.Module]:
    models = _models_of(pipeline)
    groups = sys.modules.get("diffusers.hooks.group_offloading")
    if (vars(pipeline).get("_offload_device") and any(hasattr(model, "_hf_hook") for model in models)) or (
        groups and any(map(groups._is_group_offload_enabled, models))
    ):  # its hooks would copy the paged weights from device to device at every call
        raise ConfigError("diffusers already offloads this pipeline. Leave that out: the engine does it.")
    return models


def _models_of(pipeline: object) -> list[nn.Module]:
    """In the same order on every rank."""
    return [part for _, part in sorted(vars(pipeline).items()) if isinstance(part, nn.Module)]


def watch_autoencoders(pager: Pager, module: nn.Module) -> None:
    """An autoencoder's `encode` and `decode` bypass its `forward`, so the calls of its children are passes too."""
    for model in module.modules():
        if _is_of_diffusers(model) and (hasattr(model, "encode") or hasattr(model, "decode")):
            for child in model.children():
                watch_saving(pager, child)


def _is_of_diffusers(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("diffusers.configuration_utils"), "ConfigMixin", ()))


def _page_the_pipeline(enable: Function, pipeline: Any, /, *args: Any, **kwargs: Any) -> Any:
    if (engine := owner_of(*_models_of(pipeline))) is None:
        return enable(pipeline, *args, **kwargs)
    given = inspect.signature(enable).bind(pipeline, *args, **kwargs).arguments
    index = given.get("gpu_id")
    return _page(engine, pipeline, given.get("device") if index is None else index)


def _page_the_model(apply: Function, /, module: nn.Module, config: Any) -> Any:
    engine = owner_of(module)
    return apply(module, config) if engine is None else _page(engine, module, config.onload_device)


def _page(engine: Owner, model: Any, place: torch.device | str | int | None) -> None:
    """The program wants the model to compute there without filling that device's memory, which paging does."""
    if engine._pager in provisional:  # `offload run` pages it wherever it is moved to
        default = get_accelerator().device
        model.to(torch.device(default.type, place) if isinstance(place, int) else place or default)
    elif place is None or names_device(place, engine._pager.device):
        engine.offload(model)
    else:
        raise ConfigError(
            f"This {type(model).__name__} is paged by an engine that computes on {engine._pager.device}, not on "
            f"device {place}. Leave this call out: the engine does the offloading."
        )


patches = (
    hooks_into(
        "diffusers.pipelines.pipeline_utils",
        {
            f"DiffusionPipeline.enable_{kind}_cpu_offload": _page_the_pipeline
            for kind in ("model", "sequential")
        },
    ),
    # Programs import the public function by name, perhaps before there is an engine.
    hooks_into("diffusers.hooks.group_offloading", {"_apply_group_offloading": _page_the_model}),
)
