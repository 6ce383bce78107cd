"""Loads configs, tokenizers and adapters, and readies a model for training."""

import importlib.util
import json
import logging
import os
import warnings
from pathlib import Path
from typing import Any

import torch

from offload_core import Engine
from offload_core._cli.jobs import Recipe
from offload_core._errors import ConfigError, LoadError, OffloadError
from offload_core._loading import require_transformers

logger = logging.getLogger(__name__)

ADAPTER_CONFIG = "adapter_config.json"


def load_config(name: str) -> Any:
    require_transformers()
    import transformers

    from offload_core._loading import pretrained

    transformers.logging.disable_progress_bar()
    if base := adapter_base(name):
        raise LoadError(f"{name} is an adapter, which only `offload generate` takes. Name its model, {base}.")
    # Left unset, transformers would stop to ask.
    options = {"trust_remote_code": False}
    config, _ = pretrained.load_config(
        os.path.expanduser(name), transformers.AutoModelForCausalLM, {}, options
    )
    # BERT and its kin can be built as one, but would see the very token that they are to predict.
    is_encoder = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING and not (
        getattr(config, "is_decoder", False) or getattr(config, "causal", False)
    )
    if (
        type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        or is_encoder
        or config.is_encoder_decoder
    ):
        raise LoadError(
            f"{name} is a {config.model_type!r} model, and this command takes only causal language models. "
            "Load it from Python, with Engine.from_pretrained."
        )
    if getattr(config, "quantization_config", None):
        raise LoadError(f"{name} is quantized, which is not supported. Use the model that it was made from.")
    return config


def load_model(engine: Engine, name: str, dtype: str) -> Any:
    import transformers

    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()  # or it prints a table of what is reported below
    try:
        model, report = engine.from_pretrained(
            name,
            dtype=dtype if dtype == "auto" else getattr(torch, dtype),
            output_loading_info=True,
            ignore_mismatched_sizes=True,  # transformers' own error only points at that table
        )
    finally:
        transformers.logging.set_verbosity(verbosity)
    if missing := sorted(report["missing_keys"]):
        raise LoadError(
            f"{name} lacks {len(missing)} of its weights, such as {missing[0]}, which would be random. "
            "Download or copy the model again, with the config that it was saved with."
        )
    if mismatched := sorted(report["mismatched_keys"]):
        weight, saved, wanted = mismatched[0]
        raise LoadError(
            f"{name} has {weight} with the shape {tuple(saved)}, and its config.json asks for {tuple(wanted)}. "
            "Download or copy the model again, with the config that it was saved with."
        )
    if unused := sorted(report["unexpected_keys"]):
        logger.warning("%s has %d weights that are not used, such as %s.", name, len(unused), unused[0])
    return model


def load_tokenizer(name: str, config: Any) -> Any:
    import transformers

    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(
            os.path.expanduser(name), trust_remote_code=False
        )
    except (OSError, ValueError, TypeError) as error:
        raise LoadError(f"Cannot load the tokenizer of {name}. Save one beside the model.") from error
    # Given a folder without one, transformers can build a tokenizer that knows no words.
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise LoadError(f"{name} has no tokenizer. Save one beside the model.")
    # Not len(): many models leave out a padding token that was added later.
    if tokenizer.vocab_size > (
        known := getattr(config.get_text_config(), "vocab_size", tokenizer.vocab_size)
    ):
        raise LoadError(
            f"The tokenizer of {name} has {tokenizer.vocab_size} tokens, and the model knows only {known}. "
            "Save the model's own tokenizer beside it."
        )
    return tokenizer


def context_length(config: Any) -> int | None:
    limit = getattr(config.get_text_config(), "max_position_embeddings", None)
    return limit if isinstance(limit, int) and limit > 0 else None


def check_recipe(config: Any, recipe: Recipe) -> None:
    """What can be refused before the weights are downloaded."""
    if (limit := context_length(config)) is not None and limit < recipe.sequence_length:
        raise ConfigError(
            f"This model takes at most {limit} tokens. Pass --sequence-length {limit}, or less."
        )
    if recipe.lora_rank is not None:
        require_peft()


def prepare(model: Any, recipe: Recipe) -> Any:
    """The model to train, which with LoRA is a wrapper around this one."""
    if recipe.activation_checkpointing:
        if not model.supports_gradient_checkpointing:
            raise ConfigError(f"{type(model).__name__} cannot do --activation-checkpointing. Leave it out.")
        # The older name warns in the versions that have the newer. Neither is reentrant in transformers 5.
        getattr(model, "activation_checkpointing_enable", model.gradient_checkpointing_enable)()
    return model if recipe.lora_rank is None else _add_lora(model, recipe)


def build_without_weights(config: Any, recipe: Recipe) -> Any:
    import transformers

    with torch.device("meta"):
        dtype = getattr(torch, recipe.dtype)
        return prepare(transformers.AutoModelForCausalLM.from_config(config, dtype=dtype), recipe)


def adapter_base(name: str) -> str | None:
    """If `name` is an adapter's folder, the model that it was trained on."""
    path = Path(os.path.expanduser(name), ADAPTER_CONFIG)
    if not os.path.isfile(path):
        return None
    try:
        base = json.loads(path.read_bytes())["base_model_name_or_path"]
    except (OSError, ValueError, KeyError, TypeError):
        base = None
    if not base or not isinstance(base, str):
        raise LoadError(f"{path} does not name a model in base_model_name_or_path. Save the adapter again.")
    return base


def load_adapter(model: Any, folder: str) -> Any:
    import peft
    from safetensors import SafetensorError

    path = Path(folder).expanduser()
    # Without them, peft would take the folder's name for one on the Hub.
    if not any(path.glob("adapter_model.*")):
        raise LoadError(f"{folder} has no adapter_model.safetensors. Save the adapter again.")
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "Found missing adapter keys")
            return peft.PeftModel.from_pretrained(model, path, torch_device="cpu")
    except OffloadError:
        raise
    except (OSError, ValueError, RuntimeError, SafetensorError, UserWarning) as error:
        raise LoadError(f"Cannot put the adapter {folder} on its model: {str(error)[:300]}") from error


def require_peft() -> None:
    if importlib.util.find_spec("peft") is None:
        raise OffloadError("LoRA needs peft: pip install peft.")


def _add_lora(model: Any, recipe: Recipe) -> Any:
    import peft

    assert recipe.lora_rank and recipe.lora_alpha and recipe.lora_targets
    targets: str | list[str] = recipe.lora_targets
    if targets != "all-linear":
        targets = recipe.lora_targets.split(",")
        # peft passes over a misspelt name if another one matches.
        layers = [f".{name}" for name, _ in model.named_modules()]
        if unknown := [name for name in targets if not any(layer.endswith(f".{name}") for layer in layers)]:
            matrices = {name.split(".")[-2] for name, weight in model.named_parameters() if weight.dim() == 2}
            raise ConfigError(
                f"--lora-targets: this model has no layer {unknown[0]!r}. It has {', '.join(sorted(matrices))}."
            )
    if os.path.isdir(model.name_or_path):  # the adapter records it, and may be used from another folder
        model.name_or_path = os.path.abspath(model.name_or_path)
    config = peft.LoraConfig(
        task_type="CAUSAL_LM", r=recipe.lora_rank, lora_alpha=recipe.lora_alpha, target_modules=targets
    )
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "fan_in_fan_out")  # peft corrects it for GPT-2's layers
            return peft.get_peft_model(model, config)
    except OffloadError:
        raise
    except ValueError as error:
        raise ConfigError(
            f"LoRA cannot adapt {recipe.lora_targets}: {error} Change --lora-targets."
        ) from error
