"""Moves optimizer state out of the file that it was opened in, and into this rank's pages."""

import contextlib
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import torch
from torch.optim import Optimizer

from offload_core._checkpoint.optimizer import innermost
from offload_core._loading.pickled import replace_tensors
from offload_core._tensor.paged import PagedTensor, block_of, handle_of, pager_of, plain_copy, wrap
from offload_core._tensor.sharing import split_of


@contextlib.contextmanager
def restoring(optimizers: Iterable[Optimizer]) -> Iterator[None]:
    """Inside the block, these optimizers can load the state dicts that `open_pickled` gives."""
    with contextlib.ExitStack() as hooks:
        for optimizer in map(innermost, optimizers):
            hooks.enter_context(optimizer.register_load_state_dict_pre_hook(_place_state))
            hooks.enter_context(optimizer.register_load_state_dict_post_hook(_copy_state, prepend=True))
        yield


def _place_state(optimizer: Optimizer, saved: dict[str, Any]) -> None:
    """Otherwise torch would copy all of it to the device, of which this rank needs only a share."""
    weights = (weight for group in optimizer.param_groups for weight in group["params"])
    indices = (index for group in saved["param_groups"] for index in group["params"])
    for index, weight in zip(indices, weights, strict=False):  # torch says what does not match
        replace_tensors(saved["state"].get(index), partial(_beside, weight))


def _beside(weight: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
    if not isinstance(value, PagedTensor):
        return value
    if isinstance(weight, PagedTensor) and pager_of(weight) is pager_of(value):
        return wrap(handle_of(value), value, weight.device)
    return plain_copy(value, weight.device)


@torch.no_grad()
def _copy_state(optimizer: Optimizer) -> None:
    for group in optimizer.param_groups:
        for weight in group["params"]:
            if isinstance(state := optimizer.state.get(weight), dict):
                if (split := split_of(weight)) is not None:
                    split.split_state(state)
                replace_tensors(state, _apart_from_file)


def _apart_from_file(value: torch.Tensor) -> torch.Tensor:
    """The next save may overwrite the file."""
    if isinstance(value, PagedTensor) and block_of(value).origin is not None:
        return value.clone()
    return value
