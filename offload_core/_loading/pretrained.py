"""`from_pretrained` for transformers models.

transformers does the loading itself, from a state dict of paged tensors. Whatever it renames,
casts, merges or ties therefore comes out as it would in memory, while every result stays paged.
"""

import contextlib
import copy
import json
import os
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub.errors import StrictDataclassError
from transformers.utils.hub import cached_file

from offload_core._errors import ConfigError, LoadError
from offload_core._loading.weights import open_weights
from offload_core._paging.pager import Pager

_HUB_OPTIONS = (
    "cache_dir",
    "force_download",
    "local_files_only",
    "proxies",
    "revision",
    "subfolder",
    "token",
)
_PLACEMENT_OPTIONS = (
    "device_map",
    "gguf_file",
    "max_memory",
    "offload_folder",
    "quantization_config",
    "state_dict",
)


def load_pretrained(pager: Pager, name: str, model_class: Any, options: dict[str, Any]) -> Any:
    if str(options.get("device_map")) in ("auto", pager.device.type, str(pager.device)):
        del options["device_map"]  # which is where the engine puts it
    for option in _PLACEMENT_OPTIONS:
        if options.pop(option, None) is not None:
            raise ConfigError(
                f"{option} cannot be used here: the engine reads and places the weights. Leave it out."
            )
    name = os.path.expanduser(name)
    hub = {option: options.pop(option) for option in _HUB_OPTIONS if option in options}
    download = {**hub, "tqdm_class": options.pop("tqdm_class", None)}
    model_class = model_class or transformers.AutoModelForCausalLM
    config, options = load_config(name, model_class, hub, options)
    refuse_quantized(name, config)
    if not issubclass(model_class, transformers.PreTrainedModel):
        model_class = _resolve_auto_class(name, model_class, config, options.get("trust_remote_code"))
    state_dict = {}
    paths, is_safetensors = _find_weights(
        name, download, options.pop("variant", None), options.pop("use_safetensors", None)
    )
    for path in paths:
        state_dict.update(open_weights(pager, path, is_safetensors=is_safetensors))
    if model_class.can_generate() and options.get("generation_config") is None:
        try:
            options["generation_config"] = _load_generation_config(name, hub)
        except (OSError, ValueError, TypeError) as error:
            raise _bad_config(name, error, "generation config") from error
    try:
        loaded = model_class.from_pretrained(None, config=config, state_dict=state_dict, **options)
    except RuntimeError as error:
        if "ignore_mismatched_sizes" not in str(error):
            raise
        raise LoadError(
            f"The weights of {name} do not have the shapes that the config asks for. Use the config that they "
            "were saved with, or pass ignore_mismatched_sizes=True to start those weights afresh."
        ) from error
    model = loaded[0] if isinstance(loaded, tuple) else loaded
    model.name_or_path = model.config.name_or_path = name
    return loaded


def load_config(
    name: str, model_class: Any, hub: dict[str, Any], options: dict[str, Any]
) -> tuple[Any, dict[str, Any]]:
    """The config with the options that override it applied, and the options that are left."""
    config = options.pop("config", None)
    if isinstance(config, transformers.PreTrainedConfig):
        return config, options
    # These mean something else, or nothing, to a config.
    held_back: dict[str, Any] = {
        key: options.pop(key) for key in ("dtype", "torch_dtype", "generation_config") if key in options
    }
    config_class = getattr(model_class, "config_class", None) or transformers.AutoConfig
    try:
        config, rest = config_class.from_pretrained(
            config or name, return_unused_kwargs=True, **hub, **options
        )
    except (OSError, ValueError) as error:
        raise LoadError(_explain_missing_model(name, error)) from error
    except StrictDataclassError as error:
        raise _bad_config(name, error) from error
    if "trust_remote_code" in options:
        held_back["trust_remote_code"] = options["trust_remote_code"]
    return config, {
        key: value for key, value in rest.items() if key not in (*hub, "name_or_path")
    } | held_back


def refuse_quantized(name: str, config: Any) -> None:
    if getattr(config, "quantization_config", None):
        raise LoadError(f"{name} is quantized, which is not supported. Use the model that it was made from.")


def _bad_config(name: str, error: Exception, kind: str = "config") -> ConfigError:
    return ConfigError(f"The {kind} of {name} cannot be used: {error}")


def _explain_missing_model(name: str, error: Exception) -> str:
    reason = str(error).strip().splitlines()[0]
    if os.path.isdir(name) and not os.path.exists(os.path.join(name, "config.json")):
        return f"The folder {name} has no config.json. Give a folder that save_pretrained() wrote."
    if os.path.exists(name):
        return f"Cannot load a model from {name}: {reason}"
    return (
        f"Cannot load the model {name!r}: it is not a folder here, and it could not be fetched from the "
        f"Hugging Face Hub. Check the name, your access to it and the network. ({reason})"
    )


def _resolve_auto_class(name: str, auto_class: Any, config: Any, trust_remote_code: bool | None) -> Any:
    # An Auto class cannot load without a name, and tells its choice only by building a model.
    try:
        with torch.device("meta"):
            return type(auto_class.from_config(copy.deepcopy(config), trust_remote_code=trust_remote_code))
    except ValueError as error:
        if "Unrecognized configuration" not in str(error):
            raise _bad_config(name, error) from error
        raise LoadError(
            f"{name} is a {config.model_type!r} model, which {auto_class.__name__} cannot build. "
            "Pass a model_class that suits it, such as AutoModel or AutoModelForSeq2SeqLM."
        ) from error


def _find_weights(
    name: str, hub: dict[str, Any], variant: str | None, use_safetensors: bool | None
) -> tuple[list[Path], bool]:
    """The model's weight files, downloaded if need be, and whether they are safetensors."""
    infix = f".{variant}" if variant else ""
    for stem, suffix in (("model", "safetensors"), ("pytorch_model", "bin")):
        is_safetensors = suffix == "safetensors"
        if use_safetensors not in (None, is_safetensors):
            continue
        if single := _fetch(name, f"{stem}{infix}.{suffix}", hub):
            return [single], is_safetensors
        if index := _fetch(name, f"{stem}.{suffix}.index{infix}.json", hub):
            return [_fetch_shard(name, shard, hub) for shard in _shard_names(index)], is_safetensors
    raise LoadError(
        f"Found no weights for {name}: no model{infix}.safetensors, no pytorch_model{infix}.bin and no index of "
        f"shards.{_unreachable(name)} For an adapter, load its base model here and the adapter with PEFT."
    )


def _unreachable(name: str) -> str:
    """transformers answers alike for a file that does not exist and for one that it cannot ask about."""
    return "" if os.path.isdir(name) else " The Hub may be out of reach: check the network and offline mode."


def _fetch(name: str, filename: str, hub: dict[str, Any]) -> Path | None:
    try:
        found = cached_file(name, filename, _raise_exceptions_for_missing_entries=False, **hub)
    except Exception as error:  # the network's errors are those of whichever client the Hub uses
        raise LoadError(
            f"Cannot download {filename} of {name}: {str(error).strip().rstrip('.')}. Check the network, your "
            "access to the model and the free space under HF_HOME, then try again."
        ) from error
    return Path(found) if found else None


def _fetch_shard(name: str, filename: str, hub: dict[str, Any]) -> Path:
    if (path := _fetch(name, filename, hub)) is None:
        raise LoadError(
            f"The shard {filename} of {name} is missing.{_unreachable(name)} Download or copy the model again."
        )
    return path


def _shard_names(index: Path) -> list[str]:
    try:
        return sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
    except OSError as error:
        raise LoadError(f"Cannot read {index}: {error.strerror}.") from error
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise LoadError(f"{index} is not an index of shards. Download or copy the model again.") from error


def _load_generation_config(name: str, hub: dict[str, Any]) -> Any:
    with contextlib.suppress(OSError):
        return transformers.GenerationConfig.from_pretrained(name, **hub)
    # Older models keep these settings in config.json, which the model's own config no longer reads.
    if (path := _fetch(name, "config.json", hub)) is None:
        return None
    return transformers.GenerationConfig.from_model_config(json.loads(path.read_bytes()))
