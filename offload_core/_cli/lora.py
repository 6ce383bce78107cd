"""LoRA adapters, through peft: adding one to a model, saving it, and loading it again."""

import contextlib
import json
import logging
import os
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from offload_core._cli import quantization
from offload_core._cli.jobs import Recipe
from offload_core._cli.libraries import require
from offload_core._errors import ConfigError, LoadError, OffloadError

logger = logging.getLogger(__name__)

ADAPTER_CONFIG = "adapter_config.json"
# Those that change the numbers, and do not show in the names and shapes of the weights.
_HIDDEN_SETTINGS = ("r", "lora_alpha", "alpha_pattern", "use_rslora", "lora_dropout")


def adapter_base(name: str) -> str | None:
    """If `name` is an adapter's folder, the model that it was trained on."""
    if not has_adapter(name):
        return None
    path = Path(name, ADAPTER_CONFIG)
    try:
        base = json.loads(path.read_bytes())["base_model_name_or_path"]
    except (OSError, ValueError, KeyError, TypeError):
        base = None
    if not base or not isinstance(base, str):
        raise LoadError(f"{path} does not name a model in base_model_name_or_path. Save the adapter again.")
    return os.path.expanduser(base)


def adapter_settings(folder: str) -> dict[str, Any]:
    require_peft()
    path = Path(folder, ADAPTER_CONFIG)
    try:
        config = json.loads(path.read_bytes())
        return {name: config.get(name) for name in _HIDDEN_SETTINGS}
    except (OSError, ValueError, AttributeError) as error:
        raise LoadError(f"{path} is missing or damaged. Give --adapter the folder of an adapter.") from error


@contextlib.contextmanager
def model_under(name: str) -> Iterator[str]:
    """What to load for MODEL before its adapter, if it has one. As in transformers, one beside it comes first."""
    folder = Path(name).absolute()
    if not (has_adapter(name) and os.path.isfile(folder / "config.json")):
        if (base := adapter_base(name)) and base.startswith(("/", ".")) and not os.path.exists(base):
            raise LoadError(
                f"{name} is an adapter for {base}, which is not there. Put the model's folder or name in "
                f"base_model_name_or_path, in its {ADAPTER_CONFIG}."
            )
        yield base or name
        return
    # Given both, transformers would report only on the adapter's weights, and not on those that the model lacks.
    with tempfile.TemporaryDirectory(suffix=f"-{folder.name}") as view:
        for path in folder.iterdir():
            if path.name != ADAPTER_CONFIG:
                Path(view, path.name).symlink_to(path)
        yield view


def tokenizer_source(model: str, adapter: str | None) -> str:
    """An adapter may have been trained with a chat template of its own."""
    if adapter is not None and os.path.isfile(Path(adapter, "tokenizer_config.json")):
        return adapter
    return model


def has_adapter(name: str) -> bool:
    return os.path.isfile(Path(name, ADAPTER_CONFIG))


def load_adapter(model: Any, folder: str, *, is_trainable: bool = False) -> Any:
    import peft

    path = Path(folder)
    # Without them, peft would take the folder's name for one on the Hub.
    if not any(path.glob("adapter_model.*")):
        raise LoadError(f"{folder} has no adapter_model.safetensors. Save the adapter again.")
    quantization.expose_weights(model)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "Found missing adapter keys")
            adapted = peft.PeftModel.from_pretrained(
                model, path, is_trainable=is_trainable, torch_device="cpu"
            )
            _refuse_left_overs(adapted, path, is_trainable)
    except OffloadError:
        raise
    except (OSError, ValueError, RuntimeError, SafetensorError, UserWarning) as error:
        raise LoadError(f"Cannot put the adapter {folder} on its model: {str(error)[:300]}") from error
    config, name = adapted.active_peft_config, _portable_name(model.name_or_path)
    # It may have moved. But on a model that it was merged into, it would count twice.
    if is_trainable and (base := config.base_model_name_or_path) and _portable_name(base) != name:
        logger.warning("%s was trained on %s. Make sure that %s is the same model.", folder, base, name)
    config.base_model_name_or_path = name
    return adapted


def _refuse_left_overs(adapted: Any, path: Path, is_trainable: bool) -> None:
    """peft passes over weights that it has no place for, and tells of them only when it loads a second time."""
    if not adapted.active_peft_config.is_prompt_learning:
        report = adapted.load_adapter(path, adapted.active_adapter, is_trainable, torch_device="cpu")
        if report.unexpected_keys:
            raise ValueError(f"it is for another one. This has no place for {report.unexpected_keys[0]}.")


def has_embeddings(adapted: Any, folder: str) -> bool:
    """Whether the adapter came with embeddings in place of the model's, which must then be saved with it again."""
    import peft

    more, fewer = (
        peft.get_peft_model_state_dict(adapted, save_embedding_layers=flag) for flag in (True, False)
    )
    return not (more.keys() - fewer.keys()).isdisjoint(peft.load_peft_weights(folder, "cpu"))


def _portable_name(name: str) -> str:
    """An adapter records it, and may be used from another folder."""
    return os.path.abspath(name) if os.path.isdir(name) else name


def require_peft() -> None:
    require("peft", "LoRA")


def add_adapter(model: Any, recipe: Recipe) -> Any:
    import peft

    assert recipe.lora_rank and recipe.lora_alpha and recipe.lora_targets
    quantization.expose_weights(model)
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
    model.name_or_path = _portable_name(model.name_or_path)
    config = peft.LoraConfig(
        task_type="CAUSAL_LM",
        r=recipe.lora_rank,
        lora_alpha=recipe.lora_alpha,
        lora_dropout=recipe.lora_dropout or 0.0,
        target_modules=targets,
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
