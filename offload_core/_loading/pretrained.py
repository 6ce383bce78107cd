"""Calls a model class's own `from_pretrained`, and says in our words why it failed."""

import contextlib
import os
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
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
    "state_dict",
    "tp_plan",
    "tp_size",
)


def load_pretrained(name: str, model_class: Any, device: torch.device, options: dict[str, Any]) -> Any:
    if names_device(options.get("device_map"), device):
        del options["device_map"]
    for option in _PLACEMENT_OPTIONS:
        if options.pop(option, None) is not None:
            raise ConfigError(
                f"{option} cannot be used here: the engine reads and places the weights. Leave it out."
            )
    name, model_class = os.path.expanduser(name), model_class or transformers.AutoModelForCausalLM
    with explaining_failure(name, model_class):
        return model_class.from_pretrained(name, **options)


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
    """transformers raises the same few types at every stage, so the functions that it was in tell them apart."""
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
    if "_get_resolved_checkpoint_files" in stages:
        return LoadError(_explain_missing_weights(name, error, reason))
    report = _variable(error, "log_state_dict_report", "loading_info")
    # transformers catches what an op raises, a full swap disk included, and keeps only its traceback's text.
    for weight, text in getattr(report, "conversion_errors", {}).items():
        cause = "".join(text.strip().splitlines()[-2:-1]) or text
        return LoadError(f"Cannot convert {weight} of {name}: {cause}")
    if isinstance(error, RuntimeError) and "ignore_mismatched_sizes" in str(error):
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
    if os.path.isdir(name) and not any(Path(name).glob("*config.json")):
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
