"""The thread that makes all of an engine's collectives.

In each round the ranks' couriers share what their programs want, and all work out the same plan from that. So
collectives never cross, and a rank can be served while the others' programs are anywhere at all.
"""

import contextlib
import dataclasses
import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch

from accelerators import Event
from offload_core._errors import DistributedError
from offload_core._paging.timeline import Timeline
from offload_core._ranks import transfers
from offload_core._ranks.agenda import Agenda, Errand, Meeting, Plan, Reduce, Report, describe
from offload_core._ranks.program import ProgramWatch
from offload_core._ranks.shard import Shards
from offload_core._ranks.wire import Wire
from offload_core._torch_private import process_group_timeout

logger = logging.getLogger(__name__)

# How long a courier with nothing new to say keeps the others waiting for a round.
_IDLE_SECONDS, _BUSY_SECONDS, _SERVING_SECONDS = 0.05, 0.01, 0.001
_SERVING_LASTS_SECONDS = 0.5
_WARNING_SECONDS = 60.0

_waits_of_main_thread: list["Courier"] = []


@dataclasses.dataclass(eq=False)
class Ticket:
    order: Errand | Meeting
    activity: str
    cargo: Any  # a gradient to give, or a collective to make once the ranks have met
    ready: Event | None
    purpose: Hashable = None  # of a read: tells the disk's prefetcher where the program is
    starts_writing: bool = False
    is_impatient: bool = False
    is_done: bool = False
    result: Any = None


class Arrival(NamedTuple):
    """This rank's share of an average, and whether every rank had a part in it."""

    errand: Reduce
    values: torch.Tensor
    is_joint: bool


class Courier:
    def __init__(self, wire: Wire, timeline: Timeline) -> None:
        self.wire, self._timeline = wire, timeline
        self.shards = Shards(wire.size)
        self.arrivals: deque[Arrival] = deque()
        self.is_in_backward = False
        self.stall_seconds = 0.0
        self._is_writing = self._is_leaving = False
        self._changed = threading.Condition()
        self._has_news = False
        self._tickets: list[Ticket] = []
        self._running: list[Ticket] = []
        self._awaited: dict[Ticket, float] = {}  # since when
        self._posted = 0
        self._own_failure: str | None = None
        self._failure: str | None = None
        self._leaving_since = self._served_at = 0.0
        self._has_warned = False
        self._timeout_seconds = process_group_timeout()
        self._agenda, self._program = Agenda(), ProgramWatch()
        self._thread = threading.Thread(target=self._run, name="offload-courier", daemon=True)
        self._thread.start()

    @property
    def in_flight(self) -> int:
        return len({*self._tickets, *self._running})

    def check(self) -> None:
        if (reason := self._failure or self._own_failure) is not None:
            raise DistributedError(reason)

    def post(self, order: Errand | Meeting, activity: str, cargo: Any = None, **options: Any) -> Ticket:
        self.check()
        ticket = Ticket(order, activity, cargo, None if cargo is None else self.wire.mark(), **options)
        with self._changed:
            self._tickets.append(ticket)
            self._posted += 1
            self._announce()
        return ticket

    def cancel(self, tickets: Sequence[Ticket], *, wait: bool = False) -> None:
        """For reads. One that has been announced may still run, in order with the rest, and is thrown away."""
        with self._changed:
            self._tickets = [ticket for ticket in self._tickets if ticket not in tickets]
            while wait and self._failure is None and any(ticket in self._running for ticket in tickets):
                self._changed.wait()

    def wait(self, ticket: Ticket, on_arrival: Callable[[], None] | None = None) -> Any:
        began, is_main = time.perf_counter(), threading.current_thread() is threading.main_thread()
        try:
            if is_main:
                _waits_of_main_thread.append(self)
            while not self._wait_once(ticket, began, wakes_on_arrival=on_arrival is not None):
                assert on_arrival is not None
                on_arrival()
        except BaseException as error:
            self.fail(f"It was interrupted while waiting to {ticket.activity} ({error!r}).")
            raise
        finally:
            if is_main:
                _waits_of_main_thread.pop()
            with self._changed:
                self._awaited.pop(ticket, None)
            self.stall_seconds += time.perf_counter() - began
            self._timeline.span("stall", f"wait to {ticket.activity}", began)
        return ticket.result

    def meet(
        self,
        label: Hashable,
        activity: str,
        note: Any = None,
        *,
        then: Callable[[], None] | None = None,
        starts_writing: bool = False,
        on_arrival: Callable[[], None] | None = None,
    ) -> list[Any]:
        """Wait for all ranks, and return their notes. `then` runs on the courier's thread before this returns."""
        ticket = self.post(Meeting(label, note), activity, then, starts_writing=starts_writing)
        notes: list[Any] = self.wait(ticket, on_arrival)
        return notes

    def stop_writing(self) -> None:
        with self._changed:
            self._is_writing = False

    def fail(self, reason: str) -> None:
        """End the other ranks' waits with an error. Never blocks for long."""
        with self._changed:
            self._own_failure = self._own_failure or reason
            self._announce()

    def close(self) -> None:
        """Serve the other ranks until they are closing too, or cannot get there without this one."""
        with self._changed:
            self._is_leaving, self._leaving_since = True, time.perf_counter()
            self._announce()
        try:
            self._thread.join()
        except BaseException:
            self.fail("It was interrupted while closing its engine.")
            raise

    def _announce(self) -> None:
        self._has_news = True
        self._changed.notify_all()

    def _wait_once(self, ticket: Ticket, since: float, *, wakes_on_arrival: bool) -> bool:
        with self._changed:
            if not ticket.is_done and ticket not in self._awaited:
                self._awaited[ticket] = since
                self._announce()
            while not (wakes_on_arrival and self.arrivals):
                if ticket.is_done:
                    return True
                self.check()
                self._changed.wait()
            return False

    def _run(self) -> None:
        failure = "The engine is closed."
        try:
            self.wire.attach_thread()
            with torch.no_grad():
                failure = self._make_rounds() or failure
        except Exception as error:
            # A text, because the traceback would keep the connections open.
            cause = str(error).strip().splitlines()[0] if str(error).strip() else repr(error)
            failure = (
                f"Rank {self.wire.rank} has lost contact with another rank, which may have died: {cause}"
            )
        finally:
            with contextlib.suppress(RuntimeError):
                self.wire.close()
            with self._changed:
                self._failure = failure
                self._tickets, self._running = [], []
                self._changed.notify_all()
            self.shards.clear()

    def _make_rounds(self) -> str | None:
        pause = 0.0
        while True:
            report, tickets = self._next_report(pause)
            reports = self.wire.share(report)
            for each in reports:
                self.shards.count_drops(each.dropped)
            plan = self._agenda.decide(reports, self._timeout_seconds)
            if plan.failure is not None or plan.ends:
                return plan.failure
            if plan.meets:
                self._hold_meeting(tickets[None], reports)
            elif plan.errands:
                self._run_errands(plan, tickets)
                self._leaving_since = time.perf_counter()  # a rank that is still needed is not timed out
            elif report.waited_seconds > _WARNING_SECONDS and not (self._has_warned or report.is_leaving):
                self._has_warned = True
                logger.warning("Rank %d has waited for a minute: %s.", self.wire.rank, describe(reports))
            pause = self._choose_pause(report, reports, plan)
            del tickets

    def _choose_pause(self, own: Report, reports: Sequence[Report], plan: Plan) -> float:
        """A rank that waits enters the next round at once, so that whoever comes last starts it."""
        if plan.errands and (own.errands or not self._agenda.are_apart):
            return 0.0 if self._tickets else _IDLE_SECONDS
        if plan.errands:
            self._served_at = time.perf_counter()
        if time.perf_counter() - self._served_at < _SERVING_LASTS_SECONDS:
            return _SERVING_SECONDS
        if own.errands:
            return _BUSY_SECONDS if all(report.errands for report in reports) else 0.0
        return _IDLE_SECONDS

    def _next_report(self, pause: float) -> tuple[Report, dict[Errand | None, Ticket]]:
        """Also the tickets that it speaks of, with the meeting's under None."""
        with self._changed:
            if not (self._has_news or self._is_leaving or any(not t.is_done for t in self._awaited)):
                self._changed.wait(pause)
            self._has_news = False
            tickets: dict[Errand | None, Ticket] = {}
            for ticket in self._tickets:
                tickets.setdefault(None if isinstance(ticket.order, Meeting) else ticket.order, ticket)
            awaited = {ticket: since for ticket, since in self._awaited.items() if not ticket.is_done}
            since = min(awaited.values(), default=self._leaving_since if self._is_leaving else None)
            meeting = tickets[None].order if None in tickets else None
            report = Report(
                errands=[errand for errand in tickets if errand is not None],
                awaited=[ticket.order for ticket in awaited if not isinstance(ticket.order, Meeting)],
                meeting=meeting if isinstance(meeting, Meeting) and tickets[None] in awaited else None,
                activity=next((ticket.activity for ticket in awaited), ""),
                waited_seconds=0.0 if since is None else time.perf_counter() - since,
                is_impatient=any(ticket.is_impatient for ticket in awaited),
                is_writing=self._is_writing,
                is_in_backward=self.is_in_backward,
                is_leaving=self._is_leaving,
                dropped=self.shards.take_unreported(),
                failure=self._own_failure,
            )
        is_in_other_engine = any(courier is not self for courier in _waits_of_main_thread)
        report.collectives, report.is_in_collective, report.still_seconds = self._program.look(
            self._posted, is_in_other_engine=is_in_other_engine
        )
        return report, tickets

    def _hold_meeting(self, ticket: Ticket, reports: Sequence[Report]) -> None:
        if ticket.cargo is not None:
            self.wire.wait(ticket.ready)
            ticket.cargo()
            self.wire.finish()
        self._program.note_meeting()
        self._is_writing |= ticket.starts_writing
        self._complete(ticket, [report.meeting and report.meeting.note for report in reports])

    def _run_errands(self, plan: Plan, tickets: dict[Errand | None, Ticket]) -> None:
        with self._changed:
            self._running = [tickets[errand] for errand in plan.errands if errand in tickets]
        reads = {errand: ranks for errand, ranks in plan.errands.items() if not isinstance(errand, Reduce)}
        if reads:
            purposes = {read: tickets[read].purpose for read in reads if read in tickets}
            results = transfers.read(self.wire, self.shards, reads, purposes)
            self.wire.finish()
            for read, result in results.items():
                if read in tickets:
                    self._complete(tickets[read], result)
        for errand, givers in plan.errands.items():
            if isinstance(errand, Reduce):
                ticket = tickets.get(errand)
                self.wire.wait(ticket.ready if ticket else None)
                values = transfers.reduce(self.wire, errand, givers, ticket.cargo if ticket else None)
                self.wire.finish()
                with self._changed:
                    self.arrivals.append(Arrival(errand, values, len(givers) == self.wire.size))
                    self._changed.notify_all()
                if ticket is not None:
                    self._complete(ticket, None)

    def _complete(self, ticket: Ticket, result: Any) -> None:
        with self._changed:
            ticket.is_done, ticket.result, ticket.cargo = True, result, None
            self._tickets = [other for other in self._tickets if other is not ticket]
            self._running = [other for other in self._running if other is not ticket]
            self._changed.notify_all()
