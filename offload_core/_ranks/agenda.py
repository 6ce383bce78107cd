"""What the ranks do next, given what each has reported. No I/O: all ranks work out the same answer."""

import dataclasses
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch

from offload_core._sizes import MIB

# How long a read waits for the other ranks to want it too, which halves its cost or better.
PATIENCE_SECONDS = 2.0
# How long a rank may sit in one of the program's own collectives while another cannot go on without it.
STUCK_SECONDS = 5.0
_BATCH_BYTES = 16 * MIB
_RANKS_NAMED = 4
_LONE_READS_REMEMBERED = 256
_ADVICE = (
    "All ranks must offload the same models, and make the same backward passes, optimizer steps, checkpoints "
    "and changes to partitioned tensors, in the same order. With Engine(partition_weights=False) each rank has "
    "whole weights, and may change them alone."
)


class Gather(NamedTuple):
    """Bytes of a partitioned tensor, as it is after so many changes."""

    name: str
    version: int
    start: int
    stop: int


class Norm(NamedTuple):
    name: str
    version: int
    order: float


class Reduce(NamedTuple):
    """The elements `[start, stop)` of each rank's share of a weight's gradient."""

    member: int
    numel: int
    dtype: torch.dtype
    start: int
    stop: int


Errand = Gather | Norm | Reduce


class Meeting(NamedTuple):
    """A point that all ranks must reach, with equal labels, before any goes on."""

    label: Hashable
    note: Any


@dataclasses.dataclass(kw_only=True)
class Report:
    errands: list[Errand] = dataclasses.field(default_factory=list)
    awaited: list[Errand] = dataclasses.field(default_factory=list)  # those that a thread is waiting for
    meeting: Meeting | None = None
    activity: str = ""  # what it is waiting to do, for a message
    waited_seconds: float = 0.0
    is_impatient: bool = False
    is_writing: bool = False  # its shards may be ahead of the others', or behind
    is_in_backward: bool = False  # it can take a share of a gradient
    is_leaving: bool = False
    # About the program's own collectives: how many since the last meeting, and how long with no change.
    collectives: int = 0
    is_in_collective: bool = False
    still_seconds: float = 0.0
    dropped: list[str] = dataclasses.field(default_factory=list)
    failure: str | None = None

    @property
    def is_waiting(self) -> bool:
        return bool(self.awaited) or self.meeting is not None or self.is_leaving


@dataclasses.dataclass(kw_only=True)
class Plan:
    errands: dict[Errand, list[int]] = dataclasses.field(default_factory=dict)  # with the ranks that asked
    meets: bool = False
    ends: bool = False
    failure: str | None = None


class Agenda:
    def __init__(self) -> None:
        self.are_apart = False  # whether patience has run out since the ranks last did something together
        self._served_alone: dict[Errand, set[int]] = {}  # recent reads, with the ranks that have had them

    def decide(self, reports: Sequence[Report], timeout_seconds: float) -> Plan:
        for rank, report in enumerate(reports):
            if report.failure is not None:
                return Plan(failure=f"Rank {rank} cannot go on: {report.failure}")
        if all(report.is_leaving for report in reports):
            return Plan(ends=True)
        first = reports[0].meeting
        if first and all(report.meeting and report.meeting.label == first.label for report in reports):
            self.are_apart = False
            self._served_alone.clear()
            return Plan(meets=True)
        if joint := _joint_errands(reports):
            self.are_apart = False
            for errand in joint:
                self._served_alone.pop(errand, None)
            return Plan(errands={errand: list(range(len(reports))) for errand in joint})
        if errands := self._lone_reads(reports) or _lone_reductions(reports):
            return Plan(errands={errand: _askers(errand, reports) for errand in errands})
        if _are_stuck(reports):
            return Plan(failure=f"The ranks have gone different ways: {describe(reports)}. {_ADVICE}")
        if any(report.waited_seconds > timeout_seconds for report in reports):
            return Plan(
                failure=f"The process group's timeout of {timeout_seconds:.0f} s has passed: {describe(reports)}."
            )
        return Plan()

    def _lone_reads(self, reports: Sequence[Report]) -> list[Errand]:
        if any(report.is_writing for report in reports):
            return []
        is_hopeless = all(report.is_waiting for report in reports)
        reads: list[Errand] = []
        for report in reports:
            if own := [errand for errand in report.awaited if not isinstance(errand, Reduce)]:
                self.are_apart |= report.waited_seconds >= PATIENCE_SECONDS or report.is_impatient
                reads += own
        if not self.are_apart:
            # Serving the ranks in front too would keep them in front, and each pair of reads would cause the next.
            reads = (self._reads_of_ranks_behind(reports) or reads) if is_hopeless else []
        self._remember(reads, reports)
        return reads

    def _reads_of_ranks_behind(self, reports: Sequence[Report]) -> list[Errand]:
        return [
            errand
            for rank, report in enumerate(reports)
            for errand in report.awaited
            if errand in self._served_alone and rank not in self._served_alone[errand]
        ]

    def _remember(self, reads: Sequence[Errand], reports: Sequence[Report]) -> None:
        for read in dict.fromkeys(reads):
            served = self._served_alone.pop(read, set()).union(_askers(read, reports))
            if len(served) < len(reports):
                self._served_alone[read] = served
        while len(self._served_alone) > _LONE_READS_REMEMBERED:
            del self._served_alone[next(iter(self._served_alone))]


def describe(reports: Sequence[Report]) -> str:
    ranks_by_activity: dict[str, list[int]] = {}
    for rank, report in enumerate(reports):
        if report.is_leaving:
            activity = "is closing its engine"
        elif report.is_waiting:
            activity = f"is waiting to {report.activity}"
        elif _is_held(report, reports):
            activity = "is in a torch.distributed call of the program's own"
        else:
            activity = "is busy with something else"
        ranks_by_activity.setdefault(activity, []).append(rank)
    return "; ".join(
        f"rank {ranks[0]}{f' (like {len(ranks) - 1} more)' if len(ranks) > 1 else ''} {activity}"
        for activity, ranks in list(ranks_by_activity.items())[:_RANKS_NAMED]
    )


def _askers(errand: Errand, reports: Sequence[Report]) -> list[int]:
    return [rank for rank, report in enumerate(reports) if errand in report.errands]


def _joint_errands(reports: Sequence[Report]) -> list[Errand]:
    common = set(reports[0].errands).intersection(*(report.errands for report in reports[1:]))
    awaited = {errand for report in reports for errand in report.awaited}
    batch, nbytes = [], 0
    for errand in sorted(filter(common.__contains__, reports[0].errands), key=lambda e: e not in awaited):
        # Nothing in a batch is done until all of it has been read from the disk.
        if nbytes >= _BATCH_BYTES:
            break
        batch.append(errand)
        nbytes += errand.stop - errand.start if isinstance(errand, Gather) else 0
    return batch


def _lone_reductions(reports: Sequence[Report]) -> list[Errand]:
    """Sums can be taken in parts, so a rank that has no gradient yet counts as zeros, and may add its own later."""
    if not all(report.is_waiting and report.is_in_backward for report in reports):
        return []
    return [errand for report in reports for errand in report.awaited if isinstance(errand, Reduce)]


def _are_stuck(reports: Sequence[Report]) -> bool:
    waits = [report.waited_seconds for report in reports if report.is_waiting]
    if len(waits) == len(reports):
        return True
    return (
        bool(waits)
        and max(waits) >= STUCK_SECONDS
        and all(report.is_waiting or _is_held(report, reports) for report in reports)
    )


def _is_held(report: Report, reports: Sequence[Report]) -> bool:
    is_ahead = any(other.is_waiting and other.collectives < report.collectives for other in reports)
    return (report.is_in_collective or is_ahead) and report.still_seconds >= STUCK_SECONDS
