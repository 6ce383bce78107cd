"""What a rank that waits does next, given the status of all. No I/O."""

import enum
from collections.abc import Sequence
from typing import Any, NamedTuple

PATIENCE_SECONDS = 2.0
# How long a rank may sit in one of the program's own collectives while another cannot go on without it.
STUCK_SECONDS = 5.0
_ACTIVITIES_NAMED = 4
DIVERGED = (
    "The ranks have gone different ways: {ranks}. All ranks must offload the same models, and make the same "
    "backward passes, optimizer steps, checkpoints and changes to partitioned tensors, in the same order. With "
    "Engine(partition_weights=False) each rank has whole weights, and may change them alone."
)


class Op(enum.IntEnum):
    NONE = enum.auto()
    COLLECTIVE = enum.auto()  # one that a rank can take part in without needing it
    BARRIER = enum.auto()
    READ = enum.auto()  # of bytes that no other rank need want
    CATCH_UP = enum.auto()  # wait until the others have launched the program's collectives too
    CLOSE = enum.auto()


class Patience(enum.Enum):
    """When a rank does without the others."""

    SHORT = enum.auto()  # if one is late, or cannot come
    LONG = enum.auto()  # only if one cannot come
    ENDLESS = enum.auto()


class Request(NamedTuple):
    op: Op
    activity: str = ""  # for messages
    key: Any = None  # plain data, which must be equal for the ranks to go on together
    note: Any = None  # plain data for the other ranks
    position: int = 0  # the earliest goes first, so a rank that has skipped something is caught up with
    patience: Patience = Patience.ENDLESS
    starts_writing: bool = False


class Status(NamedTuple):
    """What the ranks share in each round. The requests themselves follow only if their digests differ."""

    op: int
    digest: int
    dropped_digest: int
    is_optional: int
    is_writing: int  # its shards may be ahead of the others', or behind
    has_failed: int
    spare_bytes: int
    # The program's own collectives: how many since the last barrier, whether it is in one, and for how long.
    collectives: int
    is_in_collective: int
    still_ms: int

    @property
    def is_present(self) -> bool:
        return self.op in (Op.COLLECTIVE, Op.BARRIER)

    @property
    def is_blocked(self) -> bool:
        return self.op not in (Op.NONE, Op.CATCH_UP) and not self.is_optional

    def is_held(self, own: "Status") -> bool:
        """In a collective of the program's, which may be waiting for the rank with the status `own`."""
        is_inside = self.is_in_collective or self.collectives > own.collectives
        return self.op == Op.NONE and bool(is_inside) and self.still_ms >= 1000 * STUCK_SECONDS


def can_serve_reads(statuses: Sequence[Status]) -> bool:
    reads = [status.op == Op.READ for status in statuses]
    return all(reads) or (any(reads) and not any(status.is_writing for status in statuses))


def may_go_alone(own: Status, statuses: Sequence[Status], *, is_ordered: bool) -> bool:
    """`is_ordered`: a collective that another rank has launched must come before any of the engine's."""
    if own.op == Op.CATCH_UP:
        behind = [s for s in statuses if s.collectives < own.collectives]
        return all((s.is_blocked and s.op != Op.READ) or s.is_held(own) for s in behind)
    ahead = [s for s in statuses if s.collectives > own.collectives and (is_ordered or s.is_in_collective)]
    return bool(own.is_optional and (ahead or any(s.op == Op.CLOSE or s.is_held(own) for s in statuses)))


def is_stuck(own: Status, statuses: Sequence[Status], waited_seconds: float) -> bool:
    return all(s.is_blocked or (s.is_held(own) and waited_seconds >= STUCK_SECONDS) for s in statuses)


def describe(statuses: Sequence[Status], requests: Sequence[Request]) -> str:
    ranks_by_activity: dict[str, list[int]] = {}
    least = min(statuses, key=lambda status: status.collectives)
    for rank, (status, request) in enumerate(zip(statuses, requests, strict=True)):
        otherwise = "in a torch.distributed call of the program's own" if status.is_held(least) else "busy"
        activity = f"waiting to {request.activity}" if request.activity else otherwise
        ranks_by_activity.setdefault(activity, []).append(rank)
    return "; ".join(
        f"rank {ranks[0]}{f' (like {len(ranks) - 1} more)' if len(ranks) > 1 else ''} is {activity}"
        for activity, ranks in list(ranks_by_activity.items())[:_ACTIVITIES_NAMED]
    )
