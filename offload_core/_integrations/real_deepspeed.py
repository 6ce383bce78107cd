"""Names `offload run` to a program that uses this library without it, and reaches for DeepSpeed itself.

Each hook raises only where the program would fail anyway, or hand paged weights to DeepSpeed.
"""

import importlib.util
import sys
from collections.abc import Callable
from typing import Any

from offload_core._construction import is_building
from offload_core._errors import ConfigError
from offload_core._integrations._patching import Function, Hooks, ModulePatch, hooks_into
from offload_core._tensor.paged import PagedTensor


def _refusal(problem: str, applies: Callable[..., object]) -> Function:
    def hook(function: Function, /, *args: Any, **kwargs: Any) -> Any:
        if applies(*args, **kwargs):
            raise ConfigError(
                f"{problem}. Start the program as `offload run SCRIPT ARGS`, where `import deepspeed` gives "
                "offload_core.deepspeed."
            )
        return function(*args, **kwargs)

    return hook


def _needs_deepspeed(what: str, asks: Callable[[Any], object] = bool) -> Function:
    def applies(self: object, *_: object, **__: object) -> object:
        return asks(self) and not getattr(importlib.util.find_spec("deepspeed"), "origin", None)

    return _refusal(f"{what} imports DeepSpeed itself, which is not installed", applies)


def _has_paged_model(args: object = None, model: Any = None, *_: object, **__: object) -> bool:
    return hasattr(model, "parameters") and any(isinstance(each, PagedTensor) for each in model.parameters())


def _unless_ours(name: str, hooks: Hooks) -> ModulePatch:
    """Under `offload run`, the name gives a module of `offload_core.deepspeed`."""
    return hooks_into(name, hooks, if_unknown={}, is_known=lambda _: sys.modules[name].__name__ == name)


_initialize = _refusal("DeepSpeed itself cannot take a model that offload_core pages", _has_paged_model)
_init = _refusal("DeepSpeed itself cannot build a model for an Engine", lambda *_, **__: is_building())
_arguments = _needs_deepspeed("TrainingArguments(deepspeed=...)", lambda self: self.deepspeed)
_config, _plugin = _needs_deepspeed("HfDeepSpeedConfig"), _needs_deepspeed("DeepSpeedPlugin")

patches = (
    _unless_ours("deepspeed", {"initialize": _initialize}),
    _unless_ours("deepspeed.runtime.zero", {"Init.__init__": _init}),
    hooks_into("transformers.training_args", {"TrainingArguments.__post_init__": _arguments}),
    hooks_into("transformers.integrations.deepspeed", {"HfDeepSpeedConfig.__init__": _config}),
    hooks_into("accelerate.utils.dataclasses", {"DeepSpeedPlugin.__post_init__": _plugin}),
)
