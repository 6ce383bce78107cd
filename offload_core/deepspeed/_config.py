"""A DeepSpeed config, checked against the table of keys."""

import difflib
import logging
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import pydantic
import torch

from offload_core._errors import ConfigError
from offload_core._ranks.launcher import is_main_process
from offload_core.deepspeed._config_file import is_comment, read_config_file, shown
from offload_core.deepspeed._keys import HONOURED, KEYS, NO_EFFECT, OLD_NAMES, OLD_SWITCHES, REFUSED, SECTIONS
from offload_core.deepspeed._values import AUTO, literal, word

logger = logging.getLogger(__name__)

ConfigSource = Mapping[str, Any] | str | os.PathLike[str]

_BATCH_KEYS = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")
_KNOWN = sorted(each for each in (*KEYS, *SECTIONS, *OLD_NAMES) if not each.endswith("*"))
_DTYPE_NAMES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}  # the others are torch's own
_STRICT_SECTIONS = ("zero_optimization.", "bf16.", "fp16.")
_NEAR = 0.75  # of difflib's ratio
_reported_keys: set[str] = set()


class Config:
    """Values by dotted key. An "auto" that matters raises when it is read, so an unused one does no harm."""

    def __init__(self, source: ConfigSource) -> None:
        if isinstance(source, str | os.PathLike):
            self.content: Mapping[str, Any] = read_config_file(os.fspath(source))
            self._name = f"the DeepSpeed config {os.fspath(source)!r}"
        elif isinstance(source, Mapping):
            self.content, self._name = source, "the DeepSpeed config"
        else:
            raise ConfigError(f"A DeepSpeed config is a dict or the path of a file, not {shown(source)}.")
        self.given: dict[str, Any] = {}
        self._spellings: dict[str, str] = {}
        self._strays: dict[str, str] = {}
        for key, spelling, value in self._entries(self.content, "", ""):
            self._take(key, spelling, value)
        without_effect = {key: self._spellings[key] for key in self.given if key in NO_EFFECT}
        self._report_once(without_effect, "have no effect here")
        self._report_once(self._strays, "are unknown, and ignored as by DeepSpeed")

    def __getitem__(self, key: str) -> Any:
        setting = HONOURED[_row(key)]
        if not self.is_auto(key):
            return self.given.get(key, setting.default)
        if setting.auto_is_default:
            return setting.default
        raise self._unresolved(key)

    def is_auto(self, key: str) -> bool:
        return isinstance(value := self.given.get(key), str) and value == AUTO

    def has(self, section: str) -> bool:
        return any(key.startswith(f"{section}.") for key in self.given)

    def arguments(self, section: str) -> dict[str, Any]:
        """What the section gives to a constructor."""
        keys = [key for key in self.given if key.startswith(f"{section}.")]
        values = {key: self[key] for key in keys if _row(key) in HONOURED}
        return {key.removeprefix(f"{section}."): value for key, value in values.items() if value is not None}

    def error(self, key: str, problem: str) -> ConfigError:
        return ConfigError(f"In {self._name}, {shown(self._spellings.get(key, key))} {problem}")

    @property
    def half_dtype(self) -> torch.dtype | None:
        """What the parameters are cast to, if anything."""
        if self["bf16.enabled"] and self["fp16.enabled"]:
            raise self.error("fp16.enabled", "and 'bf16.enabled' are both true. Keep one.")
        dtype = torch.bfloat16 if self["bf16.enabled"] else torch.float16 if self["fp16.enabled"] else None
        if self.dtype("data_types.param_dtype") not in (None, dtype or torch.float32):
            raise self.error("data_types.param_dtype", "disagrees with 'bf16' and 'fp16'. Remove it.")
        return dtype

    @property
    def known_half_dtype(self) -> torch.dtype | None:
        """For a model that is made before the "auto" values are filled."""
        return None if self.is_auto("bf16.enabled") or self.is_auto("fp16.enabled") else self.half_dtype

    def dtype(self, key: str) -> torch.dtype | None:
        return getattr(torch, _DTYPE_NAMES.get(name, name)) if (name := self[key]) else None

    def batch(self, world_size: int, *, is_training: bool) -> tuple[int, int]:
        """The size of a micro-batch, and the number of accumulation steps."""
        total_key, micro_key, steps_key = _BATCH_KEYS
        total, micro, steps = (None if self.is_auto(key) else self[key] for key in _BATCH_KEYS)
        if is_training and steps is None and not (total and micro):
            for key in (steps_key, micro_key) if total else (steps_key,):
                if self.is_auto(key):
                    raise self._unresolved(key)
        steps = steps or (total // (micro * world_size) if total and micro else 1)
        micro = micro or (total // (steps * world_size) if total else 1)
        if total not in (None, micro * steps * world_size):
            raise self.error(
                total_key,
                f"is {total}, but must be {micro_key} ({micro or 1}) times {steps_key} ({steps or 1}) times "
                f"the number of ranks ({world_size}). Change one of them, or leave it out.",
            )
        return micro, steps

    def require_batch_size(self) -> None:
        """For a data loader. A script that makes its own batches needs none, so `batch` then assumes 1."""
        total_key, micro_key, _ = _BATCH_KEYS
        if all(self.is_auto(key) or self[key] is None for key in (total_key, micro_key)):
            raise self.error(micro_key, "must be a number, because the data loader needs a batch size.")

    def _entries(self, section: Mapping[str, Any], prefix: str, typed: str) -> Iterator[tuple[str, str, Any]]:
        """Each value's key in the table, its key as the user spelt it, and the value."""
        for name, value in section.items():
            spelling, key = f"{typed}{name}", OLD_NAMES.get(f"{prefix}{name}", f"{prefix}{name}")
            # TRL adds keys such as "zero_optimization.reduce_bucket_size", which DeepSpeed never reads.
            if is_comment(str(name)) or (
                key in KEYS and "." in name and prefix + name.split(".")[0] in section
            ):
                continue
            if key in SECTIONS and isinstance(value, Mapping):
                yield from self._entries(value, f"{key}.", f"{spelling}.")
            elif key in OLD_SWITCHES and (switch := _as_switch(value)) is not None:
                new_key, meaning = OLD_SWITCHES[key]
                if switch:
                    yield new_key, spelling, meaning
            elif key in SECTIONS or key in OLD_SWITCHES:
                if literal(value) is not None:
                    wanted = "a section in braces" if key in SECTIONS else "true or false"
                    raise self.error(spelling, f"is {shown(value)}, but must be {wanted}.")
            elif _row(key) in KEYS:
                yield key, spelling, value
            elif (alike := _look_alikes(key)) or key.startswith(_STRICT_SECTIONS):
                raise self.error(
                    spelling,
                    f"is not a known key. The nearest is {nearest(key, alike or _KNOWN)!r}. Start a key of your "
                    "own with an underscore.",
                )
            else:  # DeepSpeed passes over it, and the user is unlikely to have meant something by it
                self._strays[key] = shown(spelling)

    def _take(self, key: str, spelling: str, value: Any) -> None:
        earlier_spelling, self._spellings[key] = self._spellings.get(key), spelling
        if literal(value) is None:  # no device, folder or optimizer, so as good as absent
            if key == "gradient_clipping":
                raise self.error(key, "has no value, and its default is not off. Write 0 for no clipping.")
            return
        if key in REFUSED and not _asks_for_nothing(value, REFUSED[key].unless):
            raise self.error(key, f"is not supported. {REFUSED[key].note} Remove the key.")
        if _row(key) in HONOURED:
            value = AUTO if word(value) == AUTO else self._validated(key, value)
            if self.given.get(key, value) != value:
                raise self.error(key, f"contradicts {shown(earlier_spelling)}. Keep one.")
        self.given[key] = value

    def _validated(self, key: str, value: Any) -> Any:
        try:
            return pydantic.TypeAdapter(HONOURED[_row(key)].kind).validate_python(value)
        except pydantic.ValidationError as error:
            reason = error.errors()[0]["msg"].removeprefix("Value error, ")
            raise self.error(key, f"cannot be {shown(value)}: {reason[0].lower()}{reason[1:]}.") from None

    def _unresolved(self, key: str) -> ConfigError:
        return self.error(
            key,
            'is "auto", and no default is safe. Write its value, or pass the config through '
            "offload_core.deepspeed.resolve_auto(config, training_arguments).",
        )

    def _report_once(self, spellings: dict[str, str], remark: str) -> None:
        new = [spelling for key, spelling in spellings.items() if key not in _reported_keys]
        if new and is_main_process():
            _reported_keys.update(spellings)
            logger.warning("In %s, these keys %s: %s.", self._name, remark, ", ".join(new))


def nearest(name: str, known: Iterable[str]) -> str:
    by_lower_case = {each.lower(): each for each in known}
    return by_lower_case[difflib.get_close_matches(name.lower()[:200], by_lower_case, n=1, cutoff=0)[0]]


def _look_alikes(key: str) -> list[str]:
    """The known keys that this one may be a misspelling of, or stand in the wrong section for."""
    name = key.rpartition(".")[2].lower()[:200]
    matches = difflib.get_close_matches(name, {each.rpartition(".")[2] for each in _KNOWN}, n=1, cutoff=_NEAR)
    return [each for each in _KNOWN if each.rpartition(".")[2] in matches]


def _row(key: str) -> str:
    return key if key in KEYS else f"{key.rpartition('.')[0]}.*"


def _as_switch(value: Any) -> bool | None:
    return bool(value) if isinstance(value := literal(value), int) and value in (0, 1) else None


def _asks_for_nothing(value: Any, harmless: Any) -> bool:
    if isinstance(value, Mapping) and "autotp_size" in value:  # tensor parallelism over one device
        return _as_switch(value["autotp_size"]) is not None
    if isinstance(value, Mapping):
        return _as_switch(value.get("enabled")) is False or word(value.get("enabled")) == AUTO
    return word(literal(value)) in (harmless, AUTO, [])
