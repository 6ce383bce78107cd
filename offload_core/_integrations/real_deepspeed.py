"""Names `offload run` to a program that uses this library without it, and reaches for DeepSpeed itself.

Each hook raises only where the program would fail anyway, or hand paged weights to DeepSpeed.
"""

import contextlib
import functools
import importlib.util
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

from offload_core._construction import is_building
from offload_core._errors import ConfigError
from offload_core._integrations._patching import Function, ModulePatch, wrapped
from offload_core._integrations.deepspeed import hooks_into, runs
from offload_core._tensor.paged import PagedTensor

_FIX = (
    "Start the program as `offload run SCRIPT ARGS`, where `import deepspeed` gives offload_core.deepspeed."
)


def _refusing(problem: str, applies: Callable[..., object]) -> Callable[[Function], Function]:
    def wrap(function: Function) -> Function:
        @functools.wraps(function)
        def hook(*args: Any, **kwargs: Any) -> Any:
            if not runs and applies(*args, **kwargs):
                raise ConfigError(f"{problem}. {_FIX}")
            return function(*args, **kwargs)

        return hook

    return wrap


def _needing_deepspeed(what: str, asks: Callable[[Any], object] = bool) -> Callable[[Function], Function]:
    return _refusing(
        f"{what} imports DeepSpeed itself, which is not installed",
        lambda self, *_, **__: (
            asks(self) and not getattr(importlib.util.find_spec("deepspeed"), "origin", None)
        ),
    )


def _has_paged_model(args: object = None, model: Any = None, *_: object, **__: object) -> bool:
    return hasattr(model, "parameters") and any(isinstance(each, PagedTensor) for each in model.parameters())


@contextlib.contextmanager
def _hooks(module: ModuleType) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        if not runs and hasattr(module, "initialize") and hasattr(module, "zero"):
            refusal = _refusing(
                "DeepSpeed itself cannot take a model that offload_core pages", _has_paged_model
            )
            stack.enter_context(wrapped(module, "initialize", refusal))
            refusal = _refusing(
                "DeepSpeed itself cannot build a model for an Engine", lambda *_, **__: is_building()
            )
            stack.enter_context(wrapped(module.zero.Init, "__init__", refusal))
        yield


patches = (
    ModulePatch("deepspeed", _hooks),
    hooks_into(
        "transformers.training_args",
        {
            "TrainingArguments.__post_init__": _needing_deepspeed(
                "TrainingArguments(deepspeed=...)", lambda self: self.deepspeed
            )
        },
    ),
    hooks_into(
        "transformers.integrations.deepspeed",
        {"HfDeepSpeedConfig.__init__": _needing_deepspeed("HfDeepSpeedConfig")},
    ),
    hooks_into(
        "accelerate.utils.dataclasses",
        {"DeepSpeedPlugin.__post_init__": _needing_deepspeed("DeepSpeedPlugin")},
    ),
)


def watch_for_good() -> None:
    for patch in () if runs else patches:
        patch.__enter__()
