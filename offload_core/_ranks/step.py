"""Keeps the ranks together through the step of any torch optimizer."""

import functools
import itertools
import logging
import traceback
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from offload_core._errors import ConfigError
from offload_core._ranks.broadcast import broadcast_together
from offload_core._ranks.param import Param, params
from offload_core._ranks.reduce import Reducer
from offload_core._ranks.registry import Registry
from offload_core._ranks.storage import Context, storage_of
from offload_core._tensor.paged import PagedTensor, handle_of
from offload_core._tensor.passes import untraced

logger = logging.getLogger(__name__)

_ADVICE = "Pass its module through engine.offload() on every rank, before the forward pass."
_STEP_WRAPPER = Optimizer.profile_hook_step(lambda: None).__code__
_Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class Steps:
    def __init__(self, context: Context, registry: Registry, reducer: Reducer) -> None:
        self._context, self._registry, self._reducer = context, registry, reducer
        self._rendezvous = context.rendezvous
        self._frame: FrameType | None = None  # of the step that is under way
        self._count = 0
        self._optimizer: Optimizer | None = None
        self._updating: list[Param] = []
        self._has_warned_of_drift = False
        self.hooks = [
            register_optimizer_step_pre_hook(untraced(self._before_step)),
            register_optimizer_step_post_hook(untraced(self._after_step)),
        ]

    def end_abandoned_step(self) -> None:
        """A step that raised never reached `_after_step`."""
        if self._context.step and self._frame not in _step_frames():
            self._end()

    def _before_step(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Arguments:
        self.end_abandoned_step()
        # Inside a step, this is a subclass's `super().step()`, or a wrapped optimizer's.
        if not self._context.step and self._params_of(optimizer):
            self._begin(optimizer, _step_frames()[0])
            if len(args) > 1 and callable(args[1]):
                args = (args[0], functools.partial(self._outside_step, optimizer, args[1]), *args[2:])
            elif callable(closure := kwargs.get("closure")):
                kwargs = {**kwargs, "closure": functools.partial(self._outside_step, optimizer, closure)}
        return args, kwargs

    def _after_step(self, *_: Any) -> None:
        if self._context.step and _step_frames()[0] is self._frame:
            self._end()

    def _outside_step(self, optimizer: Optimizer, closure: Callable[[], Any]) -> Any:
        frame = self._frame
        self._end()
        result = closure()
        if isinstance(optimizer, torch.optim.LBFGS):  # the loss decides how far it goes, and when it stops
            losses = self._rendezvous.barrier("loss", "evaluate a closure", torch.as_tensor(result).item())
            result = torch.full_like(torch.as_tensor(result), sum(losses) / len(losses))
        self._begin(optimizer, frame)
        return result

    def _params_of(self, optimizer: Optimizer) -> list[Param]:
        weights = [weight for group in optimizer.param_groups for weight in group["params"]]
        own = [param for param in map(params.get, weights) if param and param.context is self._context]
        if unknown := [weight for weight in weights if weight.grad is not None and weight not in params]:
            if own:
                raise ConfigError(
                    f"The optimizer has a parameter of shape {tuple(unknown[0].shape)} that no engine knows, so "
                    f"its gradient has not been averaged over the ranks. {_ADVICE}"
                )
            _warn_of_unknown_parameters()
        return own

    @torch.no_grad()
    def _begin(self, optimizer: Optimizer, frame: FrameType | None) -> None:
        own, rendezvous = self._params_of(optimizer), self._rendezvous
        self._reducer.flush()
        local = [param.number for param in own if self._reducer.is_local(param)]
        if any(rendezvous.barrier("before step", "take an optimizer step", local)):
            self._reducer.average(local, "average the gradients that were assigned")
        self._undo_drift([p for p in own if p.weight.requires_grad and not isinstance(p.weight, PagedTensor)])
        trained = [param for param in own if param.weight.grad is not None]
        for param in trained:
            if isinstance(weight := param.weight, PagedTensor) and param.is_split:
                handle_of(weight).release_dependents()
                self._registry.shard(weight, param.title)  # its `.data` may have been replaced
                param.join_bucket()
                if (storage := storage_of(weight)) is not None:  # its room may be needed for new state
                    storage.gathered = None
        settings = _settings(optimizer)
        gradients = [(p.number, (storage := storage_of(p.weight.grad)) and storage.piece()) for p in trained]
        activity = (
            f"take an optimizer step on {len(trained)} gradients, with {settings[:300]} "
            "(and all of its gradients must have been kept or zeroed as on the other ranks)"
        )
        rendezvous.barrier((settings, gradients), activity, writes=True)
        self._count += 1
        self._context.step = zip(itertools.repeat(self._count), itertools.count())
        self._optimizer, self._frame = optimizer, frame
        self._updating = [param for param in trained if param.is_split and storage_of(param.weight) is None]
        for param in self._updating:
            param.begin_update()
        self._split_state()

    def _undo_drift(self, plain: list[Param]) -> None:
        """Writes to plain weights go unseen, and equal updates would keep them apart for good."""
        compares = not self._count or self._context.pager.device.type == "cpu"
        drifted = broadcast_together(self._context, [(p.title, p.weight) for p in plain], compares=compares)
        if drifted and not self._has_warned_of_drift:
            self._has_warned_of_drift = True
            logger.warning(
                "%d small parameters, such as %s, differed from rank 0's, and get its values before each step. "
                "Change them alike on all ranks, or before engine.offload().",
                len(drifted),
                drifted[0],
            )

    @torch.no_grad()
    def _end(self) -> None:
        try:
            with self._rendezvous.failing("finish an optimizer step"):
                self._split_state()
                self._context.step = None  # all changes are made
                for param in self._updating:
                    param.end_update()
        finally:
            self._updating, self._frame, self._optimizer = [], None, None
            self._context.step, self._rendezvous.is_writing = None, False

    def _split_state(self) -> None:
        assert self._optimizer is not None
        for param in self._params_of(self._optimizer):
            if isinstance(state := self._optimizer.state.get(param.weight), dict) and param.is_split:
                param.split_state(state)


def _step_frames() -> list[FrameType]:
    """The calls, innermost first, of the wrapper in which torch runs a step and its hooks."""
    return [frame for frame, _ in traceback.walk_stack(None) if frame.f_code is _STEP_WRAPPER]


def _settings(optimizer: Optimizer) -> str:
    def plain(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return value.item() if value.numel() == 1 and value.is_cpu else None
        if isinstance(value, list | tuple):
            return [plain(item) for item in value]
        return value if isinstance(value, int | float) else None

    settings = ((name, value) for group in optimizer.param_groups for name, value in group.items())
    wanted = ((name, plain(value)) for name, value in settings if name not in ("params", "param_names"))
    return ", ".join(f"{name}={value}" for name, value in wanted if value)


@functools.cache
def _warn_of_unknown_parameters() -> None:
    logger.warning(
        "An optimizer is training parameters that no engine knows. Unless something else averages their gradients "
        "over the ranks, they will drift apart. If one should be averaged: %s",
        _ADVICE,
    )
