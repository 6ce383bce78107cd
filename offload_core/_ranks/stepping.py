"""Keeps the ranks together through the step of any torch optimizer."""

import functools
import logging
import traceback
import weakref
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any

import torch
import xxhash
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from offload_core._errors import ConfigError
from offload_core._ranks.gradients import Averager
from offload_core._ranks.member import Member
from offload_core._ranks.partition import Site, partition_of
from offload_core._ranks.roster import Roster, is_member_anywhere
from offload_core._tensor.paged import PagedTensor
from offload_core._tensor.passes import untraced

logger = logging.getLogger(__name__)

_ADVICE = "Pass its module through engine.offload() on every rank, before the forward pass."
_STEP_WRAPPER = Optimizer.profile_hook_step(lambda: None).__code__
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class Stepper:
    def __init__(self, site: Site, roster: Roster, averager: Averager) -> None:
        self._site, self._roster, self._averager = site, roster, averager
        self._stepping: weakref.ref[Optimizer] | None = None
        self._step_frame: FrameType | None = None
        self._inner_steps = 0
        self._updating: list[Member] = []
        self._has_warned_of_drift = False
        self._hooks = [
            register_optimizer_step_pre_hook(untraced(self._before_step)),
            register_optimizer_step_post_hook(untraced(self._after_step)),
        ]

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()

    def end_abandoned_step(self) -> None:
        """A step that raised never reached `_after_step`."""
        if self._site.lockstep.is_in_step and self._step_frame not in _step_frames():
            self._end(self._stepping() if self._stepping else None)

    def _before_step(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        self.end_abandoned_step()
        if self._site.lockstep.is_in_step:  # a subclass's `super().step()`, or a wrapped optimizer
            self._inner_steps += 1
        elif self._members_of(optimizer):
            self._begin(optimizer)
            if len(args) > 1 and callable(args[1]):
                args = (args[0], functools.partial(self._outside_step, optimizer, args[1]), *args[2:])
            elif callable(closure := kwargs.get("closure")):
                kwargs = {**kwargs, "closure": functools.partial(self._outside_step, optimizer, closure)}
        return args, kwargs

    def _after_step(self, optimizer: Optimizer, *_: Any) -> None:
        if self._inner_steps:
            self._inner_steps -= 1
        elif self._site.lockstep.is_in_step:
            self._end(optimizer)

    def _outside_step(self, optimizer: Optimizer, closure: Callable[[], Any]) -> Any:
        inner_steps = self._inner_steps
        self._end(optimizer)
        result = closure()
        if isinstance(optimizer, torch.optim.LBFGS):  # the loss decides how far it goes, and when it stops
            losses = self._site.lockstep.meet("loss", "evaluate a closure", torch.as_tensor(result).item())
            result = torch.full_like(torch.as_tensor(result), sum(losses) / len(losses))
        self._begin(optimizer)
        self._inner_steps = inner_steps
        return result

    def _members_of(self, optimizer: Optimizer) -> list[Member]:
        weights = [weight for group in optimizer.param_groups for weight in group["params"]]
        members = [member for weight in weights if (member := self._roster.find(weight)) is not None]
        for weight in weights:
            if weight.grad is not None and not is_member_anywhere(weight):
                if members:
                    raise ConfigError(
                        f"The optimizer has a parameter of shape {tuple(weight.shape)} that no engine knows, so its "
                        f"gradient has not been averaged over the ranks. {_ADVICE}"
                    )
                _warn_of_unknown_parameters()
        return members

    @torch.no_grad()
    def _begin(self, optimizer: Optimizer) -> None:
        lockstep, members = self._site.lockstep, self._members_of(optimizer)
        own = [member.number for member in members if self._averager.is_assigned(member)]
        sums = {m.number: _checksum(m.weight) for m in members if not isinstance(m.weight, PagedTensor)}
        notes = lockstep.meet("before step", "take an optimizer step", (own, hash(tuple(sums.items()))))
        if assigned := set().union(*(numbers for numbers, _ in notes)):
            self._averager.average_assigned(sorted(assigned))
        if len({digest for _, digest in notes}) > 1:
            self._undo_drift(sums)
        split = [member for member in members if member.is_split]
        for member in split:
            self._roster.partition_if_wanted(member)  # its `.data` may have been replaced
        settings = _settings(optimizer)
        with_gradient = [member for member in members if member.weight.grad is not None]
        activity = (
            f"take an optimizer step on {len(with_gradient)} gradients, with {settings[:300]} "
            "(and all of its gradients must have been kept or zeroed as on the other ranks)"
        )
        lockstep.begin_step(("step", _digest(settings, with_gradient)), activity)
        self._stepping, self._inner_steps = weakref.ref(optimizer), 0
        self._step_frame = _step_frames()[-1]
        self._updating = [m for m in split if m.weight.grad is not None and partition_of(m.weight) is None]
        for member in self._updating:
            member.begin_step()
        self._split_state(optimizer)

    def _undo_drift(self, checksums: dict[int, int]) -> None:
        """Writes to plain weights go unseen, and equal updates would keep them apart for good."""
        first, *others = self._site.lockstep.meet("drift", "compare small parameters", checksums)
        drifted = [
            self._roster.by_number[number]
            for number in first
            if all(number in other for other in others) and any(o[number] != first[number] for o in others)
        ]
        self._roster.copy_from_rank_0(drifted)
        if drifted and not self._has_warned_of_drift:
            self._has_warned_of_drift = True
            logger.warning(
                "%d small parameters, such as %s, differed between the ranks, and get rank 0's values before each "
                "step that finds them so. Change them alike on all ranks, or before engine.offload().",
                *(len(drifted), drifted[0].title),
            )

    @torch.no_grad()
    def _end(self, optimizer: Optimizer | None) -> None:
        try:
            if optimizer is not None:
                self._split_state(optimizer)
            self._site.gatherer.begin_pass(("refresh", id(optimizer)))
            for member in self._updating:
                member.end_step()
        except BaseException as error:
            self._site.courier.fail(f"It could not finish an optimizer step ({error!r}).")
            raise
        finally:
            self._site.gatherer.settle()
            self._updating, self._stepping, self._step_frame, self._inner_steps = [], None, None, 0
            self._site.lockstep.end_step()

    def _split_state(self, optimizer: Optimizer) -> None:
        for member in self._members_of(optimizer):
            if member.is_split and isinstance(state := optimizer.state.get(member.weight), dict):
                member.split_state(state)


def _step_frames() -> list[FrameType]:
    """The calls, innermost first, of the wrapper in which torch runs a step and its hooks."""
    return [frame for frame, _ in traceback.walk_stack(None) if frame.f_code is _STEP_WRAPPER]


def _checksum(weight: torch.Tensor) -> int:
    """A sum of integers is the same on any hardware, and is taken where the weight is."""
    values = torch.view_as_real(weight) if weight.is_complex() else weight
    return int(values.view(_INTEGERS[values.itemsize]).sum())


def _settings(optimizer: Optimizer) -> str:
    def plain(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return value.item() if value.numel() == 1 else None
        if isinstance(value, list | tuple):
            return [plain(item) for item in value]
        return value if isinstance(value, int | float) else None

    return ", ".join(
        f"{name}={plain(value)}"
        for group in optimizer.param_groups
        for name, value in group.items()
        if name not in ("params", "param_names") and plain(value)
    )


def _digest(settings: str, members: Sequence[Member]) -> int:
    partitions = [partition_of(member.weight.grad) for member in members]
    gradients = [
        (m.number, p and (p.shard.name, p.shard.version)) for m, p in zip(members, partitions, strict=True)
    ]
    return xxhash.xxh3_64_intdigest(repr((settings, gradients)).encode())


@functools.cache
def _warn_of_unknown_parameters() -> None:
    logger.warning(
        "An optimizer is training parameters that no engine knows. Unless something else averages their gradients "
        "over the ranks, they will drift apart. If one should be averaged: %s",
        _ADVICE,
    )
