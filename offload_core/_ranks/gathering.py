"""Fetches bytes of partitioned tensors, and asks ahead for those that came next the last time."""

import threading
from collections.abc import Hashable
from typing import Any

import torch

from offload_core._errors import DistributedError
from offload_core._paging.stats import Stats
from offload_core._ranks.agenda import Gather, Norm
from offload_core._ranks.budget import MAX_GATHERS_AHEAD
from offload_core._ranks.courier import Courier, Ticket
from offload_core._ranks.shard import Shard

_MAX_REMEMBERED = 1 << 16

# An op's label, and the name and bytes of its operand.
Fetch = tuple[Hashable, str, int, int]


class Gatherer:
    def __init__(self, courier: Courier, budget_bytes: int, stats: Stats) -> None:
        self._courier = courier
        self._budget_bytes = budget_bytes
        self._stats = stats
        self._lock = threading.RLock()
        self._successors: dict[Hashable, Fetch | None] = {}
        self._previous: Hashable = None
        self._ahead: dict[Gather, Ticket] = {}

    @property
    def held_bytes(self) -> int:
        return sum(errand.stop - errand.start for errand in list(self._ahead))

    def fetch(self, label: Hashable, shard: Shard, start: int, stop: int, title: str) -> torch.Tensor:
        errand = Gather(shard.name, shard.version, start, stop)
        with self._lock:
            ticket = self._ahead.pop(errand, None)
            if ticket is None or isinstance(ticket.result, Exception):
                self._stats.prefetch_misses += 1
                ticket = self._courier.post(errand, f"read {title}", purpose=label)
            else:
                self._stats.prefetch_hits += 1
                ticket.activity = f"read {title}"
            self._advance((label, shard.name, start, stop), stop - start)
        return self._courier.wire.receive(self._result(ticket))

    def fetch_alone(self, shard: Shard, start: int, stop: int, title: str) -> torch.Tensor:
        """For bytes that no other rank is expected to want."""
        errand = Gather(shard.name, shard.version, start, stop)
        ticket = self._courier.post(errand, f"read {title}", is_impatient=True)
        return self._courier.wire.receive(self._result(ticket))

    def norm(self, shard: Shard, order: float, title: str) -> float:
        errand = Norm(shard.name, shard.version, order)
        return float(self._result(self._courier.post(errand, f"take the norm of {title}")))

    def begin_pass(self, label: Hashable) -> None:
        with self._lock:
            self._successors[self._previous], self._previous = None, label
            self._look_ahead(0)

    def settle(self) -> None:
        """Cancel or finish all that was asked for ahead. Idempotent."""
        with self._lock:
            self._successors[self._previous], self._previous = None, None
            self._discard(list(self._ahead), wait=True)

    def _result(self, ticket: Ticket) -> Any:
        result = self._courier.wait(ticket)
        if isinstance(result, DistributedError):
            self._courier.check()
            raise DistributedError(f"Cannot {ticket.activity}, because of {result}")
        return result

    def _advance(self, fetch: Fetch, bytes_in_use: int) -> None:
        if len(self._successors) > _MAX_REMEMBERED:
            self._successors.clear()
        self._successors[self._previous], self._previous = fetch, fetch
        self._look_ahead(bytes_in_use)

    def _look_ahead(self, nbytes: int) -> None:
        wanted: dict[Gather, Hashable] = {}
        position = self._previous
        for _ in range(MAX_GATHERS_AHEAD):
            if (fetch := self._successors.get(position)) is None:
                break
            position, (label, name, start, stop) = fetch, fetch
            nbytes += stop - start
            if nbytes > self._budget_bytes or (shard := self._courier.shards.find(name)) is None:
                break
            wanted.setdefault(Gather(name, shard.version, start, stop), label)
        self._discard([errand for errand in self._ahead if errand not in wanted], wait=False)
        for errand, label in wanted.items():
            if errand not in self._ahead:
                self._ahead[errand] = self._courier.post(errand, "", purpose=label)

    def _discard(self, errands: list[Gather], *, wait: bool) -> None:
        if errands:
            self._stats.prefetch_discarded += len(errands)
            self._courier.cancel([self._ahead.pop(errand) for errand in errands], wait=wait)
