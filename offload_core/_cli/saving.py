"""Saves a trained model or adapter, with its tokenizer, in place of the one that a folder holds."""

import contextlib
import json
import os
import re
import tempfile
from pathlib import Path
from typing import Any

from huggingface_hub.errors import StrictDataclassError

from offload_core._atomic.folder import replacing_files
from offload_core._cli.lora import ADAPTER_CONFIG
from offload_core._errors import ConfigError, StorageError
from offload_core._folders import advice_for

MODEL_CONFIG = "config.json"
_GENERATION_CONFIG = "generation_config.json"

# What transformers would read instead of the result's files, or along with them.
_TOKENIZER_FILES = (
    "added_tokens.json",
    "additional_chat_templates/*.jinja",
    "chat_template.jinja",
    "special_tokens_map.json",
    "tokenizer.json",
)
_SHARD = "[0-9]" * 5 + "-of-" + "[0-9]" * 5
_MODEL_FILES = (
    _GENERATION_CONFIG,
    "model.safetensors",
    "model.safetensors.index.json",
    f"model-{_SHARD}.safetensors",
    f"shard-*-model-{_SHARD}.safetensors",
)
_PICKLED_MODEL_FILES = ("pytorch_model.bin", "pytorch_model.bin.index.json")


def check_saveable(name: str, model: Any) -> None:
    """transformers loads some configs that it refuses to save, which would show only after training."""
    for file, config in {MODEL_CONFIG: model.config, _GENERATION_CONFIG: model.generation_config}.items():
        try:
            with contextlib.suppress(OSError), tempfile.TemporaryDirectory() as scratch:
                config.save_pretrained(scratch)
        except (StrictDataclassError, ValueError) as error:
            raise ConfigError(
                f"The result could not be saved. Correct the {file} of {name}, in a local copy: {error}"
            ) from error


def save_result(
    model: Any, tokenizer: Any, output: Path, *, is_adapter: bool, with_embeddings: bool = False
) -> None:
    key = ADAPTER_CONFIG if is_adapter else MODEL_CONFIG
    try:
        with replacing_files(output, lambda: _stale_files(output, is_adapter), key=key) as draft:
            if is_adapter:
                model.save_pretrained(draft, save_embedding_layers=with_embeddings)
                (draft / "README.md").unlink(missing_ok=True)  # peft's blank card must not replace the user's
            else:
                model.save_pretrained(draft)
            tokenizer.save_pretrained(draft)
    except Exception as error:
        if (cause := _system_error(error)) is None:
            raise
        advice = advice_for(cause, "Free some space, or give --output another folder.")
        raise StorageError(f"Cannot save to {output}: {cause}. {advice}") from error


def _system_error(error: Exception) -> OSError | None:
    """safetensors and tokenizers are written in Rust, and give the number only in their message."""
    if isinstance(error, OSError):
        return error
    found = re.search(r"\(os error (\d+)\)", str(error))
    return OSError(int(found[1]), os.strerror(int(found[1]))) if found else None


def _stale_files(output: Path, is_adapter: bool) -> set[Path]:
    patterns = [*_TOKENIZER_FILES, *(["adapter_model.bin"] if is_adapter else _MODEL_FILES)]
    if not is_adapter and (output / MODEL_CONFIG).exists():  # otherwise they are not the weights of a model
        patterns += _PICKLED_MODEL_FILES
    found = {path for pattern in patterns for path in output.glob(pattern)}
    shards = {name for index in found if index.name.endswith(".index.json") for name in _shard_names(index)}
    # Only weights, and only in this folder, whatever an index says.
    found |= {
        path for path in output.iterdir() if path.name in shards and path.suffix in (".safetensors", ".bin")
    }
    return {path.relative_to(output) for path in found if path.is_file()}


def _shard_names(index: Path) -> set[str]:
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError, AttributeError):
        return set(json.loads(index.read_bytes())["weight_map"].values())
    return set()
