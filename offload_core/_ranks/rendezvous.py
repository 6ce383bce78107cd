"""The ranks agree, on the host, before each collective on the device. So those have one order, and cannot hang.

A thread on each rank shares a few integers in rounds, and answers for a program that is busy elsewhere. It also
serves the reads of ranks that are alone, and spreads the news of a failure.
"""

import contextlib
import dataclasses
import logging
import sys
import threading
import time
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import torch
import xxhash
from torch.distributed import distributed_c10d

from offload_core._errors import DistributedError
from offload_core._paging.pager import Pager
from offload_core._ranks import schedule
from offload_core._ranks.collectives import Collectives
from offload_core._ranks.schedule import DIVERGED, Op, Patience, Request, Status
from offload_core._ranks.shard import Shards
from offload_core._torch_private import collectives_entered

logger = logging.getLogger(__name__)

_IDLE_SECONDS, _SERVING_SECONDS, _SERVING_LASTS_SECONDS, _WARNING_SECONDS = 0.05, 0.001, 0.5, 60.0
_waiting: set["Rendezvous"] = set()


@dataclasses.dataclass
class _Waiter:
    request: Request
    since: float = dataclasses.field(default_factory=time.perf_counter)
    has_warned: bool = False
    outcome: Any = None


class Rendezvous:
    def __init__(self, collectives: Collectives, pager: Pager) -> None:
        self._collectives, self._pager = collectives, pager
        self.shards = Shards(collectives.size)
        self.lock = threading.RLock()  # held from an agreement until its collective is launched
        self.joiners: dict[str, Callable[[Request], object]] = {}  # by the first item of a request's key
        self.spare_bytes = 0  # of the fullest cache, as of the last rendezvous
        self._served_at = 0.0
        self.is_writing = self._has_closed_together = False
        self._changed = threading.Condition()
        self._waiter: _Waiter | None = None
        self._own_failure: str | None = None
        self._absent: set[int] = set()  # ranks that were waited for in vain, and have not been seen since
        self._at_barrier, self._least_collectives = collectives_entered(), 0
        self._program: tuple[object, float] = None, 0.0  # what it was last seen doing, and since when
        self._thread = threading.Thread(target=self._run, name="offload-rendezvous", daemon=True)
        self._thread.start()

    def agree(self, request: Request) -> Any:
        """Every rank's note, or None if this rank must do without them. Meanwhile it joins earlier collectives."""
        with self.lock:
            self.catch_up()
            while isinstance(outcome := self.wait(request), Request):
                with self.failing(outcome.activity), torch.no_grad():
                    self.joiners[outcome.key[0]](outcome)
            return outcome

    def barrier(self, key: object, activity: str, note: Any = None, *, writes: bool = False) -> list[Any]:
        return list(self.agree(Request(Op.BARRIER, activity, key, note, starts_writing=writes)))

    def catch_up(self) -> None:
        """Device work would queue behind a collective that a rank has yet to launch, which may be reading from us."""
        is_ahead = collectives_entered() - self._at_barrier > self._least_collectives
        if is_ahead and not self._collectives.is_gloo:
            self.wait(Request(Op.CATCH_UP, "have its torch.distributed call answered"))

    def wait(self, request: Request) -> Any:
        with self.lock, self.failing(request.activity), self._changed:
            self._waiter = waiter = _Waiter(request)
            self._program = None, 0.0
            _waiting.add(self)
            self._changed.notify_all()
            try:
                self._changed.wait_for(lambda: self._waiter is None or self._collectives.failure)
            finally:
                _waiting.discard(self)
            if self._waiter is not None:
                raise DistributedError(self._collectives.failure)
        self._collectives.stats.stall_seconds += time.perf_counter() - waiter.since
        self._pager.timeline.span("stall", f"wait to {request.activity}", waiter.since)
        return waiter.outcome

    @contextlib.contextmanager
    def writing(self, key: object, activity: str) -> Iterator[None]:
        """Around a change to shards. No rank is still reading the old values, and none is served until all are new."""
        if not (was_writing := self.is_writing):
            self.barrier(key, activity, writes=True)
        try:
            yield
        finally:
            self.is_writing = was_writing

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
            self._own_failure = self._own_failure or f"Rank {self._collectives.rank} cannot go on: {reason}"
            self._changed.notify_all()

    def close(self) -> None:
        """Serve the other ranks until they are closing too, or cannot get there without this one."""
        self.is_writing = False
        with contextlib.suppress(DistributedError):
            self.wait(Request(Op.CLOSE, "close its engine"))
        self._thread.join()
        self.shards.clear()
        # After a failure, the device's group could wait for a collective that a dead rank never finishes.
        self._collectives.close(on_device=self._has_closed_together)

    def _answer(self, waiter: _Waiter, outcome: Any) -> None:
        with self._changed:
            self._waiter, waiter.outcome = None, outcome
            self._changed.notify_all()

    def _run(self) -> None:
        try:
            while (failure := self._round()) is None:
                pass
        except Exception as error:
            failure = self._collectives.lost_contact(error)
        with self._changed:
            self._collectives.failure = failure
            self._changed.notify_all()
        self._collectives.close(on_device=False)

    def _round(self) -> str | None:
        """A rank that waits enters it at once, so that whoever comes last starts it. Returns why it was the last."""
        is_serving = time.perf_counter() - self._served_at < _SERVING_LASTS_SECONDS
        with self._changed:
            pause = _SERVING_SECONDS if is_serving else _IDLE_SECONDS
            self._changed.wait_for(lambda: self._waiter or self._own_failure, pause)
            waiter, failure = self._waiter or _Waiter(Request(Op.NONE)), self._own_failure
        dropped = list(self.shards.dropped)
        own = self._status(waiter.request, dropped, failure)
        statuses = [Status(*row) for row in self._collectives.host_all_gather(own)]
        self._least_collectives = min(status.collectives for status in statuses)
        self._absent -= {rank for rank, status in enumerate(statuses) if status.is_present}
        all_present = all(status.is_present for status in statuses)
        serves = schedule.can_serve_reads(statuses)
        have_same_drops = all(status.dropped_digest == own.dropped_digest for status in statuses)
        are_alike = have_same_drops and all(status.digest == own.digest for status in statuses)
        messages = [(waiter.request, dropped, failure)] * len(statuses)
        if is_told := serves or (all_present and not are_alike) or any(s.has_failed for s in statuses):
            messages = self._collectives.host_all_gather_object(messages[0])
        requests, drops, failures = zip(*messages, strict=True)
        if is_told or have_same_drops:
            self.shards.count_drops(len(dropped), (name for names in drops for name in names))
        if failure := next(filter(None, failures), None):
            return str(failure).replace("{ranks}", schedule.describe(statuses, requests))
        if all(status.op == Op.CLOSE for status in statuses):
            self._has_closed_together = True
            return "The engine is closed."
        if all_present:
            self._match(waiter, requests, statuses)
        elif serves:
            return self._serve(waiter, requests)
        elif own.op != Op.NONE:
            self._keep_waiting(waiter, own, statuses)
        return None

    def _status(self, request: Request, dropped: list[Hashable], failure: str | None) -> Status:
        frame = sys._current_frames().get(threading.main_thread().ident or 0)
        is_inside = frame is not None and frame.f_code.co_filename == distributed_c10d.__file__
        doing = collectives_entered() - self._at_barrier, is_inside or bool(_waiting - {self})
        (seen, since), now = self._program, time.perf_counter()
        self._program = doing, (since := since if doing == seen else now)
        digests = _digest((request.op, request.key, request.note)), _digest(sorted(map(repr, dropped)))
        flags = request.patience is not Patience.ENDLESS, self.is_writing, failure is not None
        return Status(
            request.op, *digests, *flags, self._pager.admission.spare_bytes, *doing, int(1e3 * (now - since))
        )

    def _match(self, waiter: _Waiter, requests: Sequence[Request], statuses: Sequence[Status]) -> None:
        first = min(requests, key=lambda request: (request.op, request.position))
        if all((request.op, request.key) == (first.op, first.key) for request in requests):
            self.spare_bytes = min(status.spare_bytes for status in statuses)
            self.is_writing |= first.starts_writing
            if first.op == Op.BARRIER:  # counts start again, because sends and receives leave them unequal
                self._at_barrier, self._least_collectives = collectives_entered(), 0
            self._answer(waiter, [request.note for request in requests])
        elif first.op == Op.BARRIER:
            self._own_failure = DIVERGED
        elif waiter.request.key != first.key:
            self._answer(waiter, first)

    def _keep_waiting(self, waiter: _Waiter, own: Status, statuses: Sequence[Status]) -> None:
        request, now, timeout = waiter.request, time.perf_counter(), self._collectives.timeout_seconds
        waited, is_ordered = now - waiter.since, not self._collectives.is_gloo
        if request.patience is Patience.SHORT and waited >= schedule.PATIENCE_SECONDS:
            self._absent |= {rank for rank, status in enumerate(statuses) if not status.is_present}
        is_late = request.patience is Patience.SHORT and self._absent
        if is_late or schedule.may_go_alone(own, statuses, is_ordered=is_ordered):
            self._answer(waiter, None)
        elif schedule.is_stuck(own, statuses, waited):
            self._own_failure = DIVERGED
        elif min(waited, now - self._served_at) > timeout:
            self._own_failure = f"The process group's timeout of {timeout:.0f} s has passed: {{ranks}}."
        elif waited > _WARNING_SECONDS and not (waiter.has_warned or own.op == Op.CLOSE):
            waiter.has_warned = True
            logger.warning("Rank %d has waited a minute to %s.", self._collectives.rank, request.activity)

    def _serve(self, waiter: _Waiter, requests: Sequence[Request]) -> str | None:
        """A rank that reads gets each rank's part of its pieces, which are of one tensor."""
        rank, failure = self._collectives.rank, None
        outgoing, sizes = [torch.empty(0, dtype=torch.uint8)] * len(requests), [0] * len(requests)
        for asker, request in enumerate(requests):
            try:
                if request.op == Op.READ:
                    shard = self.shards.of(request.key[0])
                    parts = [[shard.overlap(r, *p[2:]) for p in request.key] for r in range(len(requests))]
                    outgoing[asker] = shard.read_local(parts[rank])
                    sizes = [sum(map(len, each)) for each in parts] if asker == rank else sizes
            except Exception as error:
                failure = f"Rank {asker} cannot {request.activity}, because of rank {rank}: {error}"
        # Bytes move only once all ranks are known to have theirs.
        if failure := next(filter(None, self._collectives.host_all_gather_object(failure)), None):
            return failure
        incoming, self._served_at = self._collectives.host_all_to_all(outgoing, sizes), time.perf_counter()
        if waiter.request.op == Op.READ:
            self._answer(waiter, incoming)
        return None


def _digest(value: object) -> int:
    return xxhash.xxh3_64_intdigest(repr(value).encode()) >> 1
