"""Loads configs, models and tokenizers, and readies a model for training."""

import copy
import logging
import os
import re
import sys
from pathlib import Path
from typing import Any

import safetensors
import torch
import transformers

from offload_core import Engine
from offload_core._cli import lora, quantization
from offload_core._cli.downloads import DownloadLines
from offload_core._cli.jobs import Recipe
from offload_core._errors import ConfigError, LoadError
from offload_core._integrations.quantizers import quantization_of
from offload_core._loading import check_quantization
from offload_core._loading.pretrained import explaining_failure
from offload_core._ranks.launcher import is_main_process

logger = logging.getLogger(__name__)


def load_config(name: str) -> Any:
    if not _may_show_bars():
        transformers.logging.disable_progress_bar()
    if base := lora.adapter_base(name):
        raise LoadError(
            f"{name} is an adapter. Name its model, {base}; `finetune` takes the adapter as --adapter."
        )
    if not name.endswith(".json"):  # `plan` needs only a config
        _refuse_file(name)
    with explaining_failure(name, transformers.AutoConfig):
        # Left unset, transformers would stop to ask.
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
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
    if (settings := quantization_of(config)) is not None:
        check_quantization(name, settings)
    return config


def _may_show_bars() -> bool:
    """transformers' bars, for downloading, loading and saving, would garble a log or those of another rank."""
    return sys.stderr.isatty() and is_main_process()


def load_model(
    engine: Engine,
    name: str,
    config: Any,
    dtype: str,
    quantize: str | None = None,
    *,
    is_trained: bool = False,
    is_replaced: bool = False,
) -> Any:
    """`is_replaced` says that the model will be saved over its own files."""
    quantization.check(name, config, quantize)
    quantization.require_libraries(name, config, quantize)
    chosen = None if dtype == "auto" else getattr(torch, dtype)
    packing = quantization.loading_options(config, chosen, quantize, is_trained=is_trained)
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()  # or it prints a table of what is reported below
    try:
        model, report = engine.from_pretrained(
            name,
            dtype=chosen or "auto",
            trust_remote_code=False,
            output_loading_info=True,
            ignore_mismatched_sizes=True,  # transformers' own error only points at that table
            tqdm_class=None if _may_show_bars() else DownloadLines,  # any one rank may do the download
            **packing,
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
    if hasattr(model, "peft_config"):  # a folder with an adapter does not get this far
        raise LoadError(f"{name} has an adapter. Download it, and give `offload generate` the folder.")
    unused = sorted(report["unexpected_keys"])
    if is_replaced and (unused or _is_a_part(model, name)):
        raise ConfigError(
            f"{name} has weights that {type(model).__name__} does not load, and saving over it would lose "
            "them. Give --output another folder."
        )
    if unused:
        logger.warning("%s has %d weights that are not used, such as %s.", name, len(unused), unused[0])
    if chosen and quantization.saved_method(config) == "bitsandbytes":
        quantization.set_compute_dtype(model, chosen)
    return model


def _is_a_part(model: Any, folder: str) -> bool:
    """transformers leaves out a vision tower, or heads that predict further tokens, without reporting them."""
    if type(model.config) is not type(load_config(folder)):
        return True
    ignored = getattr(model, "_keys_to_ignore_on_load_unexpected", None) or ()
    for path in Path(folder).glob("model*.safetensors"):
        with safetensors.safe_open(path, "pt") as file:
            names = file.keys()
        # The rest of what it ignores is buffers of older versions.
        if any(re.search(pattern, name) for name in names if name.endswith(".weight") for pattern in ignored):
            return True
    return False


def load_tokenizer(name: str, config: Any) -> Any:
    _refuse_file(name)
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, config=config, trust_remote_code=False)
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


def _refuse_file(name: str) -> None:
    if os.path.isfile(name):
        raise LoadError(f"{name} is a file. MODEL is a Hugging Face name, or a folder with a config.json.")


def context_length(config: Any) -> int | None:
    limit = getattr(config.get_text_config(), "max_position_embeddings", None)
    return limit if isinstance(limit, int) and limit > 0 else None


def config_to_train(recipe: Recipe) -> Any:
    """Also settles the recipe's dtype, and refuses what can be refused before the weights are downloaded."""
    config = load_config(name := recipe.model)
    quantization.check(name, config, recipe.quantize)
    if (method := quantization.saved_method(config)) and not recipe.trains_adapter:
        raise ConfigError(
            f"{name} is quantized with {method}, so only an adapter can be trained. Add --lora-rank, or use "
            "the model that it was made from."
        )
    if (limit := context_length(config)) is not None and limit < recipe.sequence_length:
        raise ConfigError(
            f"This model takes at most {limit} tokens. Pass --sequence-length {limit}, or less."
        )
    if recipe.lora_rank is not None:
        lora.require_peft()
    if recipe.dtype == "auto":
        recipe.dtype = "bfloat16" if method or recipe.quantize else "float32"
    return config


def prepare(model: Any, recipe: Recipe, adapter: str | None = None) -> Any:
    """The model to train, which with LoRA is a wrapper around this one."""
    quantization.keep_differentiable(model)
    if recipe.activation_checkpointing:
        if not model.supports_gradient_checkpointing:
            raise ConfigError(f"{type(model).__name__} cannot do --activation-checkpointing. Leave it out.")
        # The older name warns in the versions that have the newer. Neither is reentrant in transformers 5.
        (getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable)()
    if adapter is not None:
        return lora.load_adapter(model, adapter, is_trainable=True)
    return model if recipe.lora_rank is None else lora.add_adapter(model, recipe)


def build_without_weights(config: Any, dtype: str) -> Any:
    with torch.device("meta"):
        return transformers.AutoModelForCausalLM.from_config(
            copy.deepcopy(config), dtype=getattr(torch, dtype)
        )
