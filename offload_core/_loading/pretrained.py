"""Calls a model class's own `from_pretrained`, and says in our words why it failed."""

import contextlib
import importlib.util
import json
import os
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import StrictDataclassError

from offload_core._errors import ConfigError, LoadError, OffloadError
from offload_core._loading import names_device
from offload_core._loading.weights import damaged

_PLACEMENT_OPTIONS = (
    "device_map",
    "device_mesh",
    "distributed_config",
    "gguf_file",
    "max_memory",
    "offload_folder",
    "parallel_config",
    "state_dict",
    "tp_plan",
    "tp_size",
)
_HUB_OPTIONS = ("cache_dir", "local_files_only", "revision", "token")


def load_pretrained(name: str, model_class: Any, device: torch.device, options: dict[str, Any]) -> Any:
    if names_device(options.get("device_map"), device):
        del options["device_map"]
    for option in _PLACEMENT_OPTIONS:
        if options.pop(option, None) is not None:
            raise ConfigError(
                f"{option} cannot be used here: the engine reads and places the weights. Leave it out."
            )
    if model_class is not None and not hasattr(model_class, "from_pretrained"):
        raise ConfigError(f"model_class takes a class that has from_pretrained, not {model_class!r}.")
    name = os.path.expanduser(name)
    if model_class is not None:
        return _load(name, model_class, options)
    try:  # first, so that a language model costs no further requests to the Hub
        return _load(name, transformers.AutoModelForCausalLM, options)
    except LoadError as error:
        failure = error  # the Hub's client would strip the tracebacks of an error that is being handled
    if (model_class := _other_class(name, options, failure)) is None:
        raise failure
    return _load(name, model_class, options)


def _load(name: str, model_class: Any, options: dict[str, Any]) -> Any:
    with explaining_failure(name, model_class):
        model = model_class.from_pretrained(name, **options)
    # diffusers leaves what it does not find on the meta device.
    if isinstance(model, torch.nn.Module) and (
        lacking := [n for n, w in model.named_parameters() if w.is_meta]
    ):
        raise LoadError(
            f"{name} lacks {len(lacking)} weights of {type(model).__name__}, such as {lacking[0]}. "
            "Check the class, or pass low_cpu_mem_usage=False to start them afresh."
        )
    return model


def _other_class(name: str, options: dict[str, Any], error: LoadError) -> Any:
    """The class that chooses by the files, for a model that is no causal language model."""
    refused = type(_variable(error.__cause__ or error, "from_pretrained", "config"))
    if refused in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        return None
    if refused in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return transformers.AutoModelForImageTextToText
    subfolder, index = options.get("subfolder") or "", _read_json(name, "model_index.json", options)
    is_pipeline, config = bool(index) and not subfolder, os.path.join(subfolder, "config.json")
    if not (is_pipeline or subfolder in index or "_class_name" in _read_json(name, config, options)):
        return None
    if importlib.util.find_spec("diffusers") is None:
        raise LoadError(f"{name} was saved by diffusers, which is not installed: pip install diffusers.")
    diffusers = importlib.import_module("diffusers")
    return diffusers.DiffusionPipeline if is_pipeline else diffusers.AutoModel


def _read_json(name: str, file: str, options: dict[str, Any]) -> dict[str, Any]:
    """Empty on any failure, which the first attempt to load has explained better."""
    with contextlib.suppress(Exception):
        hub_options = {key: options[key] for key in _HUB_OPTIONS if key in options}
        path = Path(name, file) if os.path.exists(name) else Path(hf_hub_download(name, file, **hub_options))
        return dict(json.loads(path.read_bytes()))
    return {}


@contextlib.contextmanager
def explaining_failure(name: str, model_class: Any) -> Iterator[None]:
    try:
        yield
    except (OffloadError, MemoryError):
        raise
    except Exception as error:
        if (explanation := _explain(name, model_class, error)) is None:
            raise
        raise explanation from error


def _explain(name: str, model_class: Any, error: Exception) -> OffloadError | None:
    """The libraries raise the same few types at every stage, so the functions that they were in tell them apart."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    stages = {frame.f_code.co_name for frame in frames}
    reason = (str(error).strip() or type(error).__name__).splitlines()[0].rstrip(".")
    if isinstance(error, StrictDataclassError):
        return ConfigError(f"The config of {name} cannot be used: {error}")
    if "adjust_generation_fn" in stages:
        return ConfigError(f"The generation config of {name} cannot be used: {error}")
    if file := _variable(error, "load_state_dict", "checkpoint_file"):
        return damaged(Path(file), error)  # found while it looked for the weights' dtype
    if "get_checkpoint_shard_files" in stages and "cached_files" not in stages:
        return LoadError(
            f"The index of the shards of {name} cannot be used ({reason}). Download or copy the model again."
        )
    if stages & {"_get_resolved_checkpoint_files", "_get_checkpoint_shard_files", "_get_model_file"}:
        return LoadError(_explain_missing_weights(name, error, reason))
    report = _variable(error, "log_state_dict_report", "loading_info")
    # transformers catches what an op raises, a full swap disk included, and keeps only its traceback's text.
    for weight, text in getattr(report, "conversion_errors", {}).items():
        cause = "".join(text.strip().splitlines()[-2:-1]) or text
        return LoadError(f"Cannot convert {weight} of {name}: {cause}")
    if isinstance(error, RuntimeError | ValueError) and "ignore_mismatched_sizes" in str(error):
        return LoadError(
            f"The weights of {name} do not have the shapes that the config asks for. Use the config that they "
            "were saved with, or pass ignore_mismatched_sizes=True to start those weights afresh."
        )
    if isinstance(error, ValueError) and "Unrecognized configuration class" in reason:
        kind = getattr(_variable(error, "from_pretrained", "config"), "model_type", "unknown")
        return LoadError(
            f"{name} is a {kind!r} model, which {model_class.__name__} cannot build. "
            "Pass a model_class that suits it, such as AutoModel or AutoModelForSeq2SeqLM."
        )
    if isinstance(error, ValueError) and "__init__" in stages:
        return ConfigError(f"The config of {name} cannot be used: {error}")
    is_early = not any(frame.f_code.co_filename.endswith("modeling_utils.py") for frame in frames)
    if isinstance(error, OSError) or (isinstance(error, ValueError) and is_early):
        return LoadError(_explain_missing_model(name, reason))
    return None


def _variable(error: BaseException, function: str, name: str) -> Any:
    """A local variable of a function that the error came through, or None."""
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    return next((frame.f_locals.get(name) for frame in frames if frame.f_code.co_name == function), None)


def _explain_missing_model(name: str, reason: str) -> str:
    is_pipeline = Path(name, "model_index.json").exists()
    if is_pipeline and "config.json" in reason:
        return f"{name} is a pipeline ({reason}). Leave model_class out, or name a part as subfolder=."
    if os.path.isdir(name) and not is_pipeline and not any(Path(name).glob("*config.json")):
        return f"The folder {name} has no config.json. Give a folder that save_pretrained() wrote."
    if os.path.exists(name):
        return f"Cannot load a model from {name}: {reason}."
    return (
        f"Cannot load the model {name!r}: it is not a folder here, and it could not be fetched from the "
        f"Hugging Face Hub. Check the name, your access to it and the network. ({reason})"
    )


def _explain_missing_weights(name: str, error: BaseException, reason: str) -> str:
    if os.path.isdir(name):
        return f"Found no weights for {name} ({reason}). Download or copy the model again."
    for cause in filter(None, (error, error.__cause__)):
        if files := _variable(cause, "cached_files", "filenames"):
            return (
                f"Cannot download {files[0] if len(files) == 1 else 'the shards'} of {name}: "
                f"{str(cause).strip().rstrip('.')}. Check the network, your access to the model and the free "
                "space under HF_HOME, then try again."
            )
    # transformers answers alike for a file that does not exist and for one that it cannot ask about.
    return (
        f"Found no weights for {name} ({reason}). The Hub may be out of reach: check the network and "
        "offline mode."
    )
