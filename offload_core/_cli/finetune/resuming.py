"""What lets `offload finetune` go on where it stopped: its checkpoints, and the settings that must not change."""

import dataclasses
import json
import logging
from pathlib import Path
from typing import Any

import xxhash
from torch import nn

from offload_core import AdamW, CheckpointError, ConfigError, Engine
from offload_core._atomic.files import replacing_file
from offload_core._cli import lora
from offload_core._cli.destination import CHECKPOINT
from offload_core._cli.finetune.group import Group
from offload_core._cli.jobs import Finetune
from offload_core._cli.options import option_name
from offload_core._folders import advice_for
from offload_core._tensor.weights import is_wrapper, with_parts

logger = logging.getLogger(__name__)

_SETTINGS = "settings.json"
# What a setting is where an older file lacks it.
_DEFAULTS = {"warmup_steps": 0, "lr_scheduler_type": "constant", "weight_decay": 0.01, "max_grad_norm": 1.0}
_UNSET = dict.fromkeys(("lora_dropout", "quantize", "adapter", "steps", "epochs"))
_LORA_OPTIONS = ("lora_rank", "lora_alpha", "lora_targets", "lora_dropout")
_FIXED_OPTIONS = (*_LORA_OPTIONS, "dtype", "quantize", "sequence_length", "seed", *_DEFAULTS)
_LENGTH_OPTIONS = ("steps", "epochs")
_BATCH_OPTIONS = ("batch_size", "accumulate")
_SAMPLED_ELEMENTS = 64

Settings = dict[str, Any]


@dataclasses.dataclass(kw_only=True)
class Position:
    step: int
    loss_before: float
    # By the checksum of the held-out data, which a resumed run is free to change.
    eval_loss_before: dict[str, float]


def settings_of(job: Finetune, ranks: int, *, data: str, tokenizer: str) -> Settings:
    chosen = {name: getattr(job, name) for name in (*_FIXED_OPTIONS, *_BATCH_OPTIONS, *_LENGTH_OPTIONS)}
    adapter = job.adapter and lora.adapter_settings(job.adapter)
    return {**chosen, "adapter": adapter, "ranks": ranks, "data": data, "tokenizer": tokenizer}


def check_settings(output: Path, settings: Settings) -> None:
    """They are in a file of their own, so that a wrong one is refused before the model is loaded."""
    path = output / CHECKPOINT / _SETTINGS
    try:
        content = _DEFAULTS | _UNSET | json.loads(path.read_bytes())
        saved = {name: content[name] for name in settings}
        sequences = _sequences_per_step(saved)
        depends_on_length = saved["lr_scheduler_type"] != "constant" or 0 < saved["warmup_steps"] < 1
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise ConfigError(
            f"{path} is missing or damaged, so this is no checkpoint of `offload finetune`. Check --output."
        ) from error
    if saved["data"] != settings["data"]:
        raise ConfigError(f"The run in {output} was trained on other text. Give the same --data.")
    if saved["tokenizer"] != settings["tokenizer"]:
        raise ConfigError(f"The run in {output} had another tokenizer or chat template. Give the same MODEL.")
    if saved["adapter"] != settings["adapter"]:
        fix = "leave out --adapter" if saved["adapter"] is None else "give the --adapter that it started from"
        raise ConfigError(f"To resume {output}, {fix}.")
    has_same_ranks = saved["ranks"] == settings["ranks"]
    names = (*_FIXED_OPTIONS, *(_BATCH_OPTIONS if has_same_ranks else ()))
    # A run may be made longer, if that changes none of the steps that it has taken.
    if depends_on_length or (saved["epochs"] is None) != (settings["epochs"] is None):
        names += ("steps",) if saved["epochs"] is None and saved["steps"] else ("epochs",)
    if changed := [name for name in names if saved[name] != settings[name]]:
        fixes = (
            f"leave out {option_name(name)}"
            if saved[name] is None
            else f"pass {option_name(name)} {saved[name]}"
            for name in changed
        )
        raise ConfigError(f"To resume {output}, {' and '.join(fixes)}.")
    if sequences != _sequences_per_step(settings):
        raise ConfigError(
            f"The run in {output} took {sequences} sequences a step, on {saved['ranks']} rank(s). "
            "Make ranks x --batch-size x --accumulate come to that."
        )
    if not has_same_ranks:
        logger.warning(
            "The run had %s rank(s). The data goes on exactly; rounding and dropout differ.", saved["ranks"]
        )


class Checkpoints:
    def __init__(
        self,
        engine: Engine,
        model: nn.Module,
        optimizer: AdamW,
        group: Group,
        output: Path,
        settings: Settings,
    ) -> None:
        self._engine, self._optimizer, self._group = engine, optimizer, group
        self._output, self._folder, self._settings = output, output / CHECKPOINT, settings
        self._saved_step: int | None = None
        self.ranks_changed = False  # since the checkpoint that was loaded
        self._module, self._frozen_checksum = model, None
        if settings["lora_rank"] is not None or settings["adapter"] is not None:
            # The frozen weights are nearly all of the bytes, and come from MODEL again.
            named = dict(model.named_parameters())
            self._module = nn.ParameterDict(
                {name.replace(".", "/"): weight for name, weight in named.items() if weight.requires_grad}
            )
            beginnings = [
                weight.flatten()[:_SAMPLED_ELEMENTS].tolist()
                for _, weight in with_parts(named.items())
                if not (weight.requires_grad or is_wrapper(weight))
            ]
            self._frozen_checksum = xxhash.xxh3_64_hexdigest(json.dumps(beginnings).encode())

    def save(self, position: Position) -> None:
        if position.step == self._saved_step:
            return
        if failure := self._group.leader(self._write_settings):
            raise CheckpointError(failure)
        extra = {"position": vars(position), "frozen": self._frozen_checksum, "ranks": self._group.size}
        self._engine.save_checkpoint(self._folder, self._module, self._optimizer, extra)
        self._saved_step = position.step

    def load(self, total_steps: int) -> Position:
        extra = self._engine.load_checkpoint(self._folder, self._module, self._optimizer)
        return self._group.each(lambda: self._position_in(extra, total_steps))

    def _position_in(self, extra: Any, total_steps: int) -> Position:
        if not isinstance(extra, dict) or extra.keys() != {"position", "frozen", "ranks"}:
            raise ConfigError(f"{self._folder} was not saved by `offload finetune`. Check --output.")
        if extra["frozen"] != self._frozen_checksum:
            raise ConfigError(
                f"The adapter in {self._output} was trained on other weights. Give the same MODEL."
            )
        self.ranks_changed = extra["ranks"] != self._group.size
        position = Position(**extra["position"])
        if position.step > total_steps:
            raise ConfigError(
                f"The run in {self._output} has done {position.step} steps, and --steps or --epochs is the "
                "total. Pass at least that."
            )
        return position

    def _write_settings(self) -> str | None:
        """Says what went wrong, if anything."""
        try:
            with replacing_file(self._folder / _SETTINGS) as file:
                file.write(f"{json.dumps(self._settings, indent=1)}\n".encode())
        except OSError as error:
            return (
                f"Cannot save a checkpoint to {self._folder}: {error.strerror}. {advice_for(error)}".strip()
            )
        return None


def _sequences_per_step(settings: Settings) -> int:
    return int(settings["ranks"] * settings["batch_size"] * settings["accumulate"])
