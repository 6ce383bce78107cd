"""Keeps a model or an optimizer out of use after a load has stopped half-way through it."""

import contextlib
import weakref
from collections.abc import Iterator, Sequence
from typing import NoReturn

from torch import nn
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from offload_core._errors import CheckpointError
from offload_core._paging.handle import Refusal
from offload_core._tensor.paged import PagedTensor, handle_of

_REASON = "Loading a checkpoint stopped half-way, so the {} is neither old nor new. Load one again{}."
_FOR_MODEL, _FOR_OPTIMIZER = _REASON.format("model", ""), _REASON.format("optimizer", ", with optimizer=")

_hooks: weakref.WeakKeyDictionary[nn.Module | Optimizer, RemovableHandle] = weakref.WeakKeyDictionary()


@contextlib.contextmanager
def all_or_refused(
    model: nn.Module, optimizer: Optimizer | None, weights: Sequence[PagedTensor]
) -> Iterator[None]:
    """Paged weights can refuse by themselves. Hooks stand in for plain ones, such as most LoRA adapters."""
    try:
        yield
    except BaseException as error:
        for weight in weights:
            handle_of(weight).pending = Refusal(_FOR_MODEL, until_overwritten=True)
        if model not in _hooks:
            _hooks[model] = model.register_forward_pre_hook(_refuse)
        if optimizer is not None and optimizer not in _hooks:
            _hooks[optimizer] = optimizer.register_step_pre_hook(_refuse)
        if isinstance(error, OSError | CheckpointError):
            raise CheckpointError(f"{_FOR_MODEL} The cause: {error}") from error
        raise
    for owner in (*model.modules(), optimizer):
        if owner is not None and (hook := _hooks.pop(owner, None)) is not None:
            hook.remove()


def check_whole(model: nn.Module, optimizer: Optimizer | None) -> None:
    for owner in (*model.modules(), optimizer):
        if owner is not None and owner in _hooks:
            _refuse(owner)


def _refuse(owner: nn.Module | Optimizer, *_: object) -> NoReturn:
    raise CheckpointError(_FOR_MODEL if isinstance(owner, nn.Module) else _FOR_OPTIMIZER)
