"""A seeded simulator of a bad disk.

    with inject(Faults(seed=1, short=0.3, late=0.3, reorder=0.5)):
        ...  # Every queue misbehaves, even one that is made in here, and results must not change.

The seed fixes the random numbers. Which call draws which also depends on the real disk's timing.
"""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from errno import EIO
from typing import Literal
from unittest import mock

from aio_kernels import _native
from aio_kernels._queue import IoQueue, live_queues


@dataclass(frozen=True, kw_only=True)
class Faults:
    """Rates are probabilities for each system call. Only ``fail`` may change a result."""

    seed: int = 0
    # The call moves only part of its bytes.
    short: float = 0.0
    # The call is held back, so that its bytes really land late and out of order.
    late: float = 0.0
    max_delay_seconds: float = 0.002
    # Completions that arrive together are handled in shuffled order.
    reorder: float = 0.0
    # The call ends with EINTR or EAGAIN.
    interrupt: float = 0.0
    # The call moves nothing and ends with `errno`. EINVAL strikes only O_DIRECT calls and EFAULT only
    # those with no copy, as in the kernel; the queue recovers from both.
    fail: float = 0.0
    errno: int = EIO
    only: Literal["read", "write"] | None = None
    # This many calls on each queue are left alone first.
    after: int = 0

    def __post_init__(self) -> None:
        if not all(
            0 <= rate <= 1 for rate in (self.short, self.late, self.reorder, self.interrupt, self.fail)
        ):
            raise ValueError(f"rates must be between 0 and 1: {self}")
        if self.errno <= 0 or self.only not in ("read", "write", None):
            raise ValueError(f"errno must be positive, and only must be 'read', 'write' or None: {self}")


@contextmanager
def inject(faults: Faults, queue: IoQueue | None = None) -> Iterator[None]:
    """Apply ``faults`` to one queue, or else to all that exist or are made inside. It does not nest."""

    def apply(target: IoQueue) -> None:
        target._native.set_faults(_plan(faults))

    def construct(target: IoQueue, **settings: object) -> None:
        plain_construct(target, **settings)
        apply(target)

    plain_construct = IoQueue.__init__
    for target in _targets(queue):
        apply(target)
    try:
        with nullcontext() if queue else mock.patch.object(IoQueue, "__init__", construct):
            yield
    finally:
        for target in _targets(queue):
            target._native.set_faults(_plan(Faults()))


@contextmanager
def paused(queue: IoQueue | None = None) -> Iterator[None]:
    """Keep new requests waiting, on one queue or on all that exist. Waiting for one in here blocks."""
    targets = _targets(queue)
    for target in targets:
        target._native.set_paused(True)
    try:
        yield
    finally:
        for target in targets:
            target._native.set_paused(False)


def _plan(faults: Faults):
    return _native.FaultPlan(
        faults.only != "write",
        faults.only != "read",
        faults.seed,
        faults.short,
        faults.late,
        faults.reorder,
        faults.interrupt,
        faults.fail,
        faults.errno,
        round(faults.max_delay_seconds * 1e6),
        faults.after,
    )


def _targets(queue: IoQueue | None) -> list[IoQueue]:
    return [queue] if queue else [live for live in live_queues if not live._native.inherited()]
