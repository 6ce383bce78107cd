"""While a library restores a checkpoint, hands it paged tensors where it would read whole files."""

import contextlib
import functools
import os
from collections.abc import Iterable, Iterator
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from torch.optim import Optimizer

from offload_core._integrations._owners import owner_of
from offload_core._integrations._patching import Function, ModulePatch, wrapped
from offload_core._loading.optimizer import restoring
from offload_core._loading.pickled import open_pickled
from offload_core._loading.weights import open_weights
from offload_core._paging.pager import Pager

_pager: ContextVar[Pager | None] = ContextVar("pager", default=None)


@contextlib.contextmanager
def resuming(models: Iterable[object], optimizers: Iterable[object] = ()) -> Iterator[None]:
    """Does nothing unless one of the models is from an engine."""
    with contextlib.ExitStack() as stack:
        if (engine := owner_of(*models)) is not None:
            stack.callback(_pager.reset, _pager.set(engine._pager))
            for patch in _patches:
                stack.enter_context(patch)
            stack.enter_context(restoring(each for each in optimizers if isinstance(each, Optimizer)))
        yield


def _opening_pickled(load: Function) -> Function:
    @functools.wraps(load)
    def hook(f: Any, *args: Any, **kwargs: Any) -> Any:
        if (pager := _pager.get()) is None or args or not isinstance(f, str | os.PathLike):
            return load(f, *args, **kwargs)
        return open_pickled(pager, Path(f), load, **kwargs)

    return hook


def _opening_safetensors(load_file: Function) -> Function:
    @functools.wraps(load_file)
    def hook(filename: Any, *args: Any, **kwargs: Any) -> Any:
        if (pager := _pager.get()) is None:
            return load_file(filename, *args, **kwargs)
        return open_weights(pager, Path(filename))

    return hook


def _patch(module_name: str, name: str, wrap: Any) -> ModulePatch:
    return ModulePatch(
        module_name,
        lambda module: wrapped(module, name, wrap) if hasattr(module, name) else contextlib.nullcontext(),
    )


_patches = (
    _patch("torch", "load", _opening_pickled),
    _patch("safetensors.torch", "load_file", _opening_safetensors),
    _patch("peft.utils.save_and_load", "safe_load_file", _opening_safetensors),
)
