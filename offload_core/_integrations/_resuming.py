"""While a library restores a checkpoint, hands it paged tensors where it would read whole files."""

import contextlib
import os
from collections.abc import Iterable, Iterator
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from offload_core._integrations._owners import owner_of
from offload_core._integrations._patching import Function, hooks_into
from offload_core._loading.optimizer import restoring
from offload_core._loading.pickled import open_pickled
from offload_core._loading.weights import open_weights
from offload_core._paging.pager import Pager
from offload_core._tensor.paged import PagedTensor, handle_of

_pager: ContextVar[Pager | None] = ContextVar("pager", default=None)


@contextlib.contextmanager
def resuming(models: Iterable[object], optimizers: Iterable[object]) -> Iterator[None]:
    """Does nothing unless one of the models is from an engine."""
    with contextlib.ExitStack() as stack:
        if (engine := owner_of(*models)) is not None:
            stack.callback(_pager.reset, _pager.set(engine._pager))
            for patch in _patches:
                stack.enter_context(patch)
            stack.enter_context(restoring(each for each in optimizers if isinstance(each, Optimizer)))
        yield


def _open_pickled(load: Function, /, f: Any, *args: Any, **kwargs: Any) -> Any:
    if (pager := _pager.get()) is None or args or not isinstance(f, str | os.PathLike):
        return load(f, *args, **kwargs)
    return open_pickled(pager, Path(f), load, **kwargs)


def _open_safetensors(load_file: Function, /, filename: Any, *args: Any, **kwargs: Any) -> Any:
    pager = _pager.get()
    return load_file(filename, *args, **kwargs) if pager is None else open_weights(pager, Path(filename))


def _load_tied_model(
    load: Function, /, model: nn.Module, filename: Any, strict: bool = True, **kwargs: Any
) -> Any:
    """To find ties, safetensors asks each weight for its address, which would put the whole model on the device."""
    if (pager := _pager.get()) is None:
        return load(model, filename, strict, **kwargs)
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


def _memory_of(tensor: torch.Tensor) -> object:
    return handle_of(tensor) if isinstance(tensor, PagedTensor) else tensor.untyped_storage().data_ptr()


_patches = (
    hooks_into("torch", {"load": _open_pickled}),
    hooks_into("safetensors.torch", {"load_file": _open_safetensors}),
    hooks_into("accelerate.checkpointing", {"load_model": _load_tied_model}),
    hooks_into("peft.utils.save_and_load", {"safe_load_file": _open_safetensors}),
)
