"""Follows the steps of any torch optimizer that has paged parameters."""

import functools
import inspect
import traceback
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from offload_core._errors import OffloadError
from offload_core._paging.block import Kind
from offload_core._paging.pager import Pager
from offload_core._paging.trace import Pass
from offload_core._tensor.paged import PagedTensor, adopt, block_of, is_ordinary, pager_of
from offload_core._tensor.passes import untraced
from offload_core._torch_private import write_count

_Arguments = tuple[tuple[Any, ...], dict[str, Any]]


def watch_optimizers(pager: Pager, check: Callable[[], None] | None) -> Callable[[], None]:
    """Watch until the result is called, or the pager is collected. `check` may refuse a step."""
    reference = weakref.ref(pager)

    def before_step(
        optimizer: torch.optim.Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> _Arguments | None:
        if (pager := reference()) is not None and any(True for _ in _paged_parameters(pager, optimizer)):
            if check is not None:
                check()
            _open_step(pager, optimizer)
            _claim_state(pager, optimizer)
            pager.passes.begin(Pass("step", id(optimizer)))
            return _watch_closure(optimizer, args, kwargs, on_error=lambda: after_step(optimizer))
        return None

    def after_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
        if (pager := reference()) is not None and any(True for _ in _paged_parameters(pager, optimizer)):
            pager.passes.open_steps.pop(optimizer, None)
            _claim_state(pager, optimizer)
            pager.passes.end(Pass("step", id(optimizer)))

    handles = [
        register_optimizer_step_pre_hook(untraced(before_step)),
        register_optimizer_step_post_hook(untraced(after_step)),
    ]

    def stop() -> None:
        for handle in handles:
            handle.remove()

    return weakref.finalize(pager, stop)


def _paged_parameters(pager: Pager, optimizer: torch.optim.Optimizer) -> Iterator[PagedTensor]:
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            if isinstance(parameter, PagedTensor) and pager_of(parameter) is pager:
                yield parameter


def _watch_closure(
    optimizer: torch.optim.Optimizer,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    on_error: Callable[[], None],
) -> _Arguments | None:
    """A closure evaluates the model, so no update is half done when it raises, and the step simply ends."""

    def watched(closure: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(closure)
        def call(*args: Any, **kwargs: Any) -> Any:
            try:
                return closure(*args, **kwargs)
            except BaseException:
                on_error()
                raise

        return call

    if callable(kwargs.get("closure")):
        return args, {**kwargs, "closure": watched(kwargs["closure"])}
    if len(args) > 1 and callable(args[1]):  # the first is the optimizer
        names = list(inspect.signature(type(optimizer).step).parameters)
        if names[1:2] == ["closure"]:
            return (args[0], watched(args[1]), *args[2:]), kwargs
    return None


def _open_step(pager: Pager, optimizer: torch.optim.Optimizer) -> None:
    """A step that raises never reaches `after_step`, and is found here, at the next one."""
    has_changed_anything = pager.passes.open_steps.pop(optimizer, None)
    if has_changed_anything is not None and has_changed_anything() and not _is_inside_own_step(optimizer):
        raise OffloadError(
            "This optimizer's last step was interrupted after it had updated some weights and not others. "
            "Load a checkpoint, or call step() again to train on from there."
        )
    reference, state, before = weakref.ref(optimizer), optimizer.state, _versions(optimizer)
    # Loading a state dict replaces `state`, and is a recovery.
    pager.passes.open_steps[optimizer] = lambda: (
        (alive := reference()) is not None and alive.state is state and _versions(alive) != before
    )


def _versions(optimizer: torch.optim.Optimizer) -> int:
    tensors = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    tensors += [
        value for state in optimizer.state.values() if isinstance(state, dict) for value in state.values()
    ]
    return sum(write_count(tensor) for tensor in tensors if isinstance(tensor, torch.Tensor))


def _is_inside_own_step(optimizer: torch.optim.Optimizer) -> bool:
    """A subclass that calls `super().step()` runs the hooks a second time."""
    frames = (frame for frame, _ in traceback.walk_stack(None))
    return any(frame.f_code.co_name == "step" and frame.f_locals.get("self") is optimizer for frame in frames)


def _claim_state(pager: Pager, optimizer: torch.optim.Optimizer) -> None:
    """Mark the state as optimizer state, and page what arrived plain, as `load_state_dict` leaves it."""
    for parameter in _paged_parameters(pager, optimizer):
        state = optimizer.state.get(parameter, {})
        for name in list(state):
            value = state[name]
            if isinstance(value, PagedTensor):
                if block_of(value).kind is Kind.OTHER:
                    block_of(value).kind = Kind.OPTIMIZER
            elif _is_weight_sized(value, parameter):
                state[name] = adopt(pager, value, Kind.OPTIMIZER)


def _is_weight_sized(value: object, parameter: torch.Tensor) -> bool:
    return (
        isinstance(value, torch.Tensor)
        and value.shape == parameter.shape
        and value.numel() > 1
        and is_ordinary(value)
        and not value.requires_grad
    )
