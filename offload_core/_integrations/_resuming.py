"""While a library restores a checkpoint, hands it paged tensors where it would read whole files."""

import contextlib
import functools
import os
from collections.abc import Iterable, Iterator
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from offload_core._integrations._owners import owner_of
from offload_core._integrations._patching import Function, ModulePatch, wrapped_if_there
from offload_core._loading.optimizer import restoring
from offload_core._loading.pickled import open_pickled
from offload_core._loading.weights import open_weights
from offload_core._paging.pager import Pager
from offload_core._tensor.paged import PagedTensor, handle_of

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


def _finding_ties_without_addresses(load_model: Function) -> Function:
    """safetensors asks each weight for its address, which would put the whole model on the device."""

    @functools.wraps(load_model)
    def hook(model: nn.Module, filename: Any, strict: bool = True, **kwargs: Any) -> Any:
        if (pager := _pager.get()) is None:
            return load_model(model, filename, strict, **kwargs)
        weights = open_weights(pager, Path(filename))
        absent, unexpected = model.load_state_dict(weights, strict=False)
        memories = {name: _memory_of(tensor) for name, tensor in model.state_dict().items()}
        loaded = {memories.get(name) for name in weights}
        missing = [name for name in absent if memories[name] not in loaded]
        if strict and (missing or unexpected):
            raise RuntimeError(
                f"{filename} does not suit the model: it lacks {missing}, and has {unexpected} too."
            )
        return missing, unexpected

    return hook


def _memory_of(tensor: torch.Tensor) -> object:
    return handle_of(tensor) if isinstance(tensor, PagedTensor) else tensor.untyped_storage().data_ptr()


def _patch(module_name: str, name: str, wrap: Any) -> ModulePatch:
    return ModulePatch(module_name, lambda module: wrapped_if_there(module, name, wrap))


_patches = (
    _patch("torch", "load", _opening_pickled),
    _patch("safetensors.torch", "load_file", _opening_safetensors),
    _patch("accelerate.checkpointing", "load_model", _finding_ties_without_addresses),
    _patch("peft.utils.save_and_load", "safe_load_file", _opening_safetensors),
)
