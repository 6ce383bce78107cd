"""Keeps `Accelerator.load_state` within the budgets."""

import contextlib
import functools
from types import ModuleType
from typing import Any

from offload_core._integrations._owners import refusing_version
from offload_core._integrations._patching import Function, ModulePatch, wrapped
from offload_core._integrations._resuming import resuming


def _hooks(module: ModuleType) -> contextlib.AbstractContextManager[None]:
    # Not around all of `load_state`: hooks and registered objects may keep the tensors that they read.
    if hasattr(module, "load_accelerator_state"):
        return wrapped(module, "load_accelerator_state", _within_budget)
    return wrapped(
        module.Accelerator, "load_state", refusing_version("accelerate", lambda self: self._models)
    )


patch = ModulePatch("accelerate.accelerator", _hooks)


def _within_budget(load: Function) -> Function:
    @functools.wraps(load)
    def hook(input_dir: Any, models: Any, optimizers: Any, *args: Any, **kwargs: Any) -> Any:
        with resuming(models, optimizers):
            return load(input_dir, models, optimizers, *args, **kwargs)

    return hook
