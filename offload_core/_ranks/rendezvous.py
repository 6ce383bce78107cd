"""The ranks agree, on the host, before each collective on the device. So those have one order, and cannot hang.

A thread on each rank shares a few integers in rounds, and answers for a program that is busy elsewhere. It also
serves the reads of ranks that are alone, and spreads the news of a failure.
"""

import contextlib
import dataclasses
import logging
import math
import sys
import threading
import time
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import torch
import xxhash

from offload_core._errors import DistributedError
from offload_core._paging.pager import Pager
from offload_core._ranks import schedule
from offload_core._ranks.collectives import Collectives
from offload_core._ranks.schedule import Op, Request, Status
from offload_core._ranks.shard import Piece, Shards
from offload_core._torch_private import collectives_entered

logger = logging.getLogger(__name__)

# How long a rank waits for the others before it does without them, where it can.
PATIENCE_SECONDS = 2.0
_IDLE_SECONDS, _SERVING_SECONDS, _SERVING_LASTS_SECONDS, _WARNING_SECONDS = 0.05, 0.001, 0.5, 60.0
_waiting: set["Rendezvous"] = set()


@dataclasses.dataclass
class _Waiter:
    request: Request
    patience: float
    starts_writing: bool = False
    since: float = dataclasses.field(default_factory=time.perf_counter)
    has_warned: bool = False
    outcome: Any = None


class Rendezvous:
    def __init__(self, collectives: Collectives, pager: Pager) -> None:
        self.collectives, self._pager = collectives, pager
        self.shards = Shards(collectives.size)
        self.lock = threading.RLock()  # held from an agreement until its collective is launched
        self.joiners: dict[str, Callable[[Request], object]] = {}  # by the first item of a request's key
        self.spare_bytes = 0  # of the fullest cache, when the ranks last met
        self.stall_seconds = 0.0
        self.is_writing = self.has_closed_together = False
        self._changed = threading.Condition()
        self._waiter: _Waiter | None = None
        self._own_failure: str | None = None
        self._absent: set[int] = set()  # ranks that were waited for in vain, and have not been seen since
        self._at_barrier, self._least_collectives = collectives_entered(), 0
        self._program: tuple[object, float] = None, 0.0  # what it was last seen doing, and since when
        self._served_at = -math.inf
        self._thread = threading.Thread(target=self._run, name="offload-rendezvous", daemon=True)
        self._thread.start()

    def agree(self, request: Request, patience: float = math.inf, **options: bool) -> list[Any] | None:
        """Every rank's note, or None if this rank must do without them. Meanwhile it joins earlier collectives."""
        with self.lock:
            self.catch_up()
            while isinstance(outcome := self._wait(_Waiter(request, patience, **options)), Request):
                with self.failing(outcome.activity), torch.no_grad():
                    self.joiners[outcome.key[0]](outcome)
            notes: list[Any] | None = outcome
            return notes

    def barrier(self, key: Hashable, activity: str, note: Any = None, **options: bool) -> list[Any]:
        return self.agree(Request(Op.BARRIER, activity, key, note, sys.maxsize), math.inf, **options) or []

    def read(self, pieces: list[Piece], activity: str) -> Sequence[torch.Tensor]:
        """Each rank's part of the pieces, which are of one tensor, on the host."""
        with self.lock:
            parts: Sequence[torch.Tensor] = self._wait(_Waiter(Request(Op.READ, activity, pieces), math.inf))
            return parts

    def catch_up(self) -> None:
        """Device work would queue behind a collective that a rank has yet to launch, which may be reading from us."""
        if (
            not self.collectives.is_gloo
            and collectives_entered() - self._at_barrier > self._least_collectives
        ):
            with self.lock:
                self._wait(
                    _Waiter(Request(Op.CATCH_UP, "have its torch.distributed call answered"), math.inf)
                )

    @contextlib.contextmanager
    def writing(self, key: Hashable, activity: str) -> Iterator[None]:
        """Around a change to shards. No rank is still reading the old values, and none is served until all are new."""
        if self.is_writing:
            yield
            return
        self.barrier(key, activity, starts_writing=True)
        try:
            yield
        finally:
            self.is_writing = False

    @contextlib.contextmanager
    def failing(self, activity: str) -> Iterator[None]:
        """Around work that the other ranks count on."""
        try:
            yield
        except BaseException as error:
            self.fail(f"It could not {activity} ({error!r}).")
            raise

    def fail(self, reason: str) -> None:
        """End the other ranks' waits with an error."""
        with self._changed:
            self._own_failure = self._own_failure or f"Rank {self.collectives.rank} cannot go on: {reason}"
            self._changed.notify_all()

    def close(self) -> None:
        """Serve the other ranks until they are closing too, or cannot get there without this one."""
        self.is_writing = False
        with self.lock, contextlib.suppress(DistributedError):
            self._wait(_Waiter(Request(Op.CLOSE, "close its engine"), math.inf))
        self._thread.join()

    def _wait(self, waiter: _Waiter) -> Any:
        began, activity = waiter.since, waiter.request.activity
        with self.failing(activity), self._changed:
            self._waiter, self._program = waiter, (None, 0.0)
            _waiting.add(self)
            self._changed.notify_all()
            try:
                self._changed.wait_for(lambda: self._waiter is None or self.collectives.failure)
            finally:
                _waiting.discard(self)
            if self._waiter is not None:
                raise DistributedError(self.collectives.failure)
        self.stall_seconds += time.perf_counter() - began
        self._pager.timeline.span("stall", f"wait to {activity}", began)
        return waiter.outcome

    def _answer(self, waiter: _Waiter, outcome: Any) -> None:
        with self._changed:
            self._waiter, waiter.outcome = None, outcome
            self._changed.notify_all()

    def _run(self) -> None:
        try:
            while (failure := self._round()) is None:
                pass
        except Exception as error:
            failure = self.collectives.lost_contact(error)
        with self._changed:
            self.collectives.failure = failure
            self._changed.notify_all()
        self.collectives.close(on_device=False)

    def _round(self) -> str | None:
        """A rank that waits enters it at once, so that whoever comes last starts it. Returns why it was the last."""
        is_serving = time.perf_counter() - self._served_at < _SERVING_LASTS_SECONDS
        with self._changed:
            pause = _SERVING_SECONDS if is_serving else _IDLE_SECONDS
            self._changed.wait_for(lambda: self._waiter or self._own_failure, pause)
            waiter, failure = self._waiter or _Waiter(Request(Op.NONE), math.inf), self._own_failure
        dropped = list(self.shards.dropped)
        own = self._status(waiter, dropped, failure)
        statuses = [Status(*row) for row in self.collectives.host_all_gather(own)]
        self._least_collectives = min(status.collectives for status in statuses)
        self._absent -= {rank for rank, s in enumerate(statuses) if s.op in (Op.COLLECTIVE, Op.BARRIER)}
        have_met, serves = schedule.have_met(statuses), schedule.can_serve_reads(statuses)
        have_same_drops = len({status.dropped_digest for status in statuses}) == 1
        differ = have_met and not (have_same_drops and len({status.digest for status in statuses}) == 1)
        is_told = differ or serves or any(status.has_failed for status in statuses)
        message = waiter.request, dropped, failure
        messages = self.collectives.host_all_gather_object(message) if is_told else [message] * len(statuses)
        requests, drops, failures = zip(*messages, strict=True)
        if is_told or have_same_drops:
            self.shards.count_drops(len(dropped), (name for names in drops for name in names))
        if failure := next(filter(None, failures), None):
            return str(failure).replace("{ranks}", schedule.describe(statuses, requests))
        if all(status.op == Op.CLOSE for status in statuses):
            self.has_closed_together = True
            return "The engine is closed."
        if have_met:
            self._meet(waiter, requests, statuses)
        elif serves and (failure := self._serve(waiter, requests)):
            return failure
        elif own.op != Op.NONE and not (serves and own.op == Op.READ):
            self._wait_on(waiter, own, statuses, is_stuck=not serves)
        return None

    def _status(self, waiter: _Waiter, dropped: list[Hashable], failure: str | None) -> Status:
        frame = sys._current_frames().get(threading.main_thread().ident or 0)
        is_in_torch = (
            frame is not None and frame.f_code.co_filename == torch.distributed.distributed_c10d.__file__
        )
        doing, now = (
            (collectives_entered() - self._at_barrier, is_in_torch or bool(_waiting - {self})),
            time.time(),
        )
        seen, since = self._program
        self._program = doing, (since := since if doing == seen else now)
        request = waiter.request
        return Status(
            *(request.op, digest((request.op, request.key, request.note)), math.isfinite(waiter.patience)),
            *(
                self.is_writing,
                failure is not None,
                digest(sorted(map(repr, dropped))),
                self._pager.spare_bytes,
            ),
            *(*doing, int(1000 * (now - since))),
        )

    def _meet(self, waiter: _Waiter, requests: Sequence[Request], statuses: Sequence[Status]) -> None:
        first = min(requests, key=lambda request: request.position)
        if all((request.op, request.key) == (first.op, first.key) for request in requests):
            self.spare_bytes = min(status.spare_bytes for status in statuses)
            self.is_writing |= waiter.starts_writing
            if first.op == Op.BARRIER:  # counts start again, because sends and receives leave them unequal
                self._at_barrier, self._least_collectives = collectives_entered(), 0
            self._answer(waiter, [request.note for request in requests])
        elif first.op == Op.BARRIER:
            self._own_failure = f"The ranks have gone different ways: {{ranks}}. {schedule.ADVICE}"
        elif waiter.request.key != first.key:
            self._answer(waiter, first)

    def _wait_on(self, waiter: _Waiter, own: Status, statuses: Sequence[Status], *, is_stuck: bool) -> None:
        waited, timeout = time.perf_counter() - waiter.since, self.collectives.timeout_seconds
        if own.op == Op.CATCH_UP and schedule.have_caught_up(own, statuses):
            self._answer(waiter, None)
        elif own.is_optional:
            if waited >= waiter.patience:
                self._absent |= {
                    rank for rank, status in enumerate(statuses) if not schedule.have_met([status])
                }
            is_in_vain = schedule.cannot_meet(own, statuses, is_ordered=not self.collectives.is_gloo)
            if is_in_vain or waited >= waiter.patience - PATIENCE_SECONDS * bool(self._absent):
                self._answer(waiter, None)
        elif is_stuck and schedule.is_stuck(own, statuses, waited):
            self._own_failure = f"The ranks have gone different ways: {{ranks}}. {schedule.ADVICE}"
        elif min(waited, time.perf_counter() - self._served_at) > timeout:
            self._own_failure = f"The process group's timeout of {timeout:.0f} s has passed: {{ranks}}."
        elif waited > _WARNING_SECONDS and not (waiter.has_warned or own.op == Op.CLOSE):
            waiter.has_warned = True
            logger.warning(
                "Rank %d has waited a minute to %s.", self.collectives.rank, waiter.request.activity
            )

    def _serve(self, waiter: _Waiter, requests: Sequence[Request]) -> str | None:
        rank, ranks = self.collectives.rank, range(self.collectives.size)
        outgoing, sizes, failure = (
            [torch.empty(0, dtype=torch.uint8) for _ in ranks],
            [0 for _ in ranks],
            None,
        )
        for asker, request in enumerate(requests):
            try:
                if request.op == Op.READ:
                    shard = self.shards.of(request.key[0])
                    parts = [[shard.overlap(each, p.start, p.stop) for p in request.key] for each in ranks]
                    outgoing[asker] = shard.read_local(parts[rank])
                    sizes = [sum(map(len, each)) for each in parts] if asker == rank else sizes
            except Exception as error:
                failure = f"Rank {asker} cannot {request.activity}, because of rank {rank}: {error}"
        # Bytes move only once all ranks are known to have theirs.
        if failure := next(filter(None, self.collectives.host_all_gather_object(failure)), None):
            return failure
        incoming, self._served_at = self.collectives.host_all_to_all(outgoing, sizes), time.perf_counter()
        if waiter.request.op == Op.READ:
            self._answer(waiter, incoming)
        return None


def digest(value: object) -> int:
    return xxhash.xxh3_64_intdigest(repr(value).encode()) >> 1
