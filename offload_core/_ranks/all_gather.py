"""Gathers sharded tensors a bucket at a time, one bucket ahead of their use, and keeps them while there is room."""

import functools
import sys
import weakref
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from typing import NamedTuple

import torch

from offload_core._paging.block import Window
from offload_core._paging.pager import Pager
from offload_core._ranks.budget import BUCKETS_IN_TRANSIT
from offload_core._ranks.collectives import Collectives, Wait
from offload_core._ranks.rendezvous import Rendezvous
from offload_core._ranks.schedule import Op, Patience, Request
from offload_core._ranks.shard import Piece, Shard
from offload_core._tensor.layout import CPU
from offload_core._torch_private import in_backward

BACKWARD = 1 << 40  # the position at which a backward pass ends; those of a forward pass count up from 0
# Ops may go back and forth between two buckets, as between a layer and its adapters.
_USES_AHEAD, _BUCKETS_AHEAD, _MAX_REMEMBERED = 64, 4, 1 << 16


class _Use(NamedTuple):
    """The op that moved on to another bucket, or to another part of a tensor that is larger than one."""

    label: Hashable
    name: Hashable
    start: int
    stop: int


class AllGather:
    def __init__(self, collectives: Collectives, rendezvous: Rendezvous, pager: Pager, nbytes: int) -> None:
        self.transit_bytes, self.bucket_bytes = nbytes, nbytes // BUCKETS_IN_TRANSIT
        self.largest_bucket_bytes = self._spare_bytes = 0
        self.in_flight: tuple[list[Piece], list[Wait], Sequence[torch.Tensor]] | None = None
        self._collectives, self._rendezvous, self._pager = collectives, rendezvous, pager
        self._kept: weakref.WeakKeyDictionary[Shard, None] = weakref.WeakKeyDictionary()  # oldest use first
        self._successors: dict[_Use | None, _Use | None] = {}
        self._use: _Use | None = None
        self._unit: object = None
        rendezvous.joiners["gather"] = self._join

    @property
    def kept_bytes(self) -> int:
        return sum(len(shard.gathered[0]) for shard in list(self._kept) if shard.gathered)

    def window(self, label: Hashable, shard: Shard, start: int, stop: int, patience: Patience) -> Window:
        """Memory that holds at least these bytes. It must not be written."""
        if shard.nbytes <= 2 * self.bucket_bytes + self._rendezvous.spare_bytes:
            start, stop = 0, shard.nbytes
        use = _Use(label, shard.name, start, stop)
        with self._rendezvous.lock:
            if not shard.has_gathered(start, stop):
                self.finish()
                self._collectives.stats.prefetch_hits += shard.has_gathered(start, stop)
            if not shard.has_gathered(start, stop):
                self._collectives.stats.prefetch_misses += 1
                self._demand(shard, self._missing(use, shard, wanted=shard), use, patience)
            window = self._use_kept(shard)
            if (unit := self._unit_of(use, shard)) != self._unit:
                if len(self._successors) > _MAX_REMEMBERED:
                    self._successors.clear()
                self._successors[self._use], self._use, self._unit = use, use, unit
                self._prefetch(use, shard)
            return window

    def window_in_step(self, shard: Shard, start: int, stop: int) -> Window:
        """In a step the ranks change their shards with no barrier, so all must gather, whatever they have kept."""
        with self._rendezvous.lock:
            self._demand(shard, [shard.piece(start, stop)], _Use(None, None, start, stop), Patience.ENDLESS)
            window, shard.gathered = self._use_kept(shard), None
            return window

    def read(self, shard: Shard, targets: Iterable[tuple[int, torch.Tensor]]) -> None:
        """Fill host byte tensors, each from the given byte on, wherever the other ranks' programs are."""
        targets = list(targets)
        pieces = [shard.piece(start, start + len(target)) for start, target in targets]
        received = self._rendezvous.wait(Request(Op.READ, f"read {shard.title}", pieces))
        for rank, incoming in enumerate(received):
            parts = [shard.overlap(rank, piece.start, piece.stop) for piece in pieces]
            sources = incoming.split(list(map(len, parts)))
            for (start, target), part, source in zip(targets, parts, sources, strict=True):
                target[part.start - start :][: len(part)] = source

    def finish(self) -> None:
        if self.in_flight is not None:
            (pieces, waits, places), self.in_flight = self.in_flight, None
            for wait in waits:
                wait()
            for piece, place in zip(pieces, places, strict=True):
                self._keep(piece, place.contiguous().view(-1))

    def settle(self, *, release: bool = False) -> None:
        """Where a pass begins or ends. The weights may change next, so nothing is fetched across that."""
        with self._rendezvous.lock:
            self._successors[self._use], self._use, self._unit = None, None, None
            self.finish()
            self._make_room(sys.maxsize * release, ())

    def _use_kept(self, shard: Shard) -> Window:
        assert shard.gathered is not None
        self._kept[shard] = self._kept.pop(shard, None)
        self._collectives.use(shard.gathered[1])
        return Window(shard.gathered[1].untyped_storage(), -shard.gathered[0].start)

    def _demand(self, shard: Shard, pieces: list[Piece], use: _Use, patience: Patience) -> None:
        self._make_room(sum(piece.stop - piece.start for piece in pieces), self._neighbours(shard))
        if self._launch(self._request(shard, pieces, patience)):
            self.finish()
        else:
            memory = torch.empty(use.stop - use.start, dtype=torch.uint8, device=CPU)
            self.read(shard, [(use.start, memory)])
            self._keep(shard.piece(use.start, use.stop), memory)

    def _prefetch(self, use: _Use, shard: Shard) -> None:
        needed, units = set(self._neighbours(shard)), {self._unit}
        for _ in range(_USES_AHEAD if self.in_flight is None else 0):
            later = self._successors.get(use)
            if not later or len(units) > _BUCKETS_AHEAD or later.name not in self._rendezvous.shards:
                break
            use, shard = later, self._rendezvous.shards[later.name]
            if (unit := self._unit_of(use, shard)) not in units:
                units.add(unit)
                needed.update(self._neighbours(shard))
                if pieces := self._missing(use, shard):
                    if self._make_room(sum(piece.stop - piece.start for piece in pieces), needed):
                        self._launch(self._request(shard, pieces, Patience.SHORT))
                    return
        if self._pager.admission.spare_bytes < self._spare_bytes:
            self._make_room(0, needed)

    def _unit_of(self, use: _Use, shard: Shard) -> object:
        return shard.bucket if shard.bucket and shard.nbytes <= self.bucket_bytes else use[1:]

    def _neighbours(self, shard: Shard) -> list[Shard]:
        others = shard.bucket.shards.values() if shard.bucket and shard.nbytes <= self.bucket_bytes else ()
        return list(dict.fromkeys([*others, shard]))

    def _missing(self, use: _Use, shard: Shard, wanted: Shard | None = None) -> list[Piece]:
        spans = {each: use[2:] if each is shard else (0, each.nbytes) for each in self._neighbours(shard)}
        absent = [each for each, span in spans.items() if not each.has_gathered(*span)]
        return [each.piece(*spans[each]) for each in absent if each is wanted or each.is_worth_sending]

    def _make_room(self, nbytes: int, needed: Collection[Shard]) -> bool:
        """Gives up what is needed last. Only a forward pass in training is followed by its own reverse."""
        self._spare_bytes = min(self._rendezvous.spare_bytes, self._pager.admission.spare_bytes)
        others_bytes = (BUCKETS_IN_TRANSIT - 2) * min(self.largest_bucket_bytes, self.bucket_bytes)
        excess = self.kept_bytes + nbytes + others_bytes - self.transit_bytes - self._spare_bytes
        shards = list(self._kept) if excess > 0 else []
        for shard in shards if torch.is_grad_enabled() and not in_backward() else reversed(shards):
            if excess > 0 and shard.gathered and shard not in needed:
                excess, shard.gathered = excess - len(shard.gathered[0]), None
        return excess <= 0

    def _request(self, shard: Shard, pieces: list[Piece], patience: Patience) -> Request:
        number = shard.bucket.numbers[0] if shard.bucket else 0
        position = BACKWARD - 2 * number - 1 if in_backward() else number
        return Request(Op.COLLECTIVE, f"read {shard.title}", ("gather", pieces), None, position, patience)

    def _join(self, request: Request) -> None:
        self._launch(request)
        self.finish()
        self._make_room(0, ())

    def _launch(self, request: Request) -> bool:
        """All that can fail comes before the agreement, since a collective cannot be taken back."""
        if not (self._collectives.is_gloo or torch.distributed.is_initialized()):
            return False
        self._rendezvous.catch_up()
        with torch.inference_mode(False), torch.no_grad():
            launches, places = self._pack(request.key[1])
            if self._rendezvous.agree(request) is None:
                return False
            waits = [launch() for launch in launches]
            self.finish()
            self.in_flight = request.key[1], waits, places
        return True

    def _pack(self, pieces: list[Piece]) -> tuple[list[Callable[[], Wait]], Sequence[torch.Tensor]]:
        """The collectives to launch, and where each piece will then be."""
        collectives, shards = self._collectives, [self._rendezvous.shards.of(piece) for piece in pieces]
        (_, _, start, stop), first, rank = pieces[0], shards[0], collectives.rank
        if stop - start < first.nbytes:  # one or two ranks have all of a tile, so they broadcast it
            memory = collectives.empty(stop - start)
            parts = [first.overlap(each, start, stop) for each in range(collectives.size)]
            places = memory.split(list(map(len, parts)))
            if parts[rank]:
                places[rank].copy_(first.bytes(parts[rank]))
            sources = [(place, source) for source, place in enumerate(places) if len(place)]
            return [functools.partial(collectives.broadcast, *source) for source in sources], [memory]
        sizes = [shard.length * shard.dtype.itemsize for shard in shards]
        rows = collectives.empty(collectives.size * sum(sizes)).view(collectives.size, -1)
        for shard, place in zip(shards, rows[rank].split(sizes), strict=True):
            place[: shard.values().nbytes].copy_(shard.values().view(torch.uint8))
        return [functools.partial(collectives.all_gather, rows)], rows.split(sizes, dim=1)

    def _keep(self, piece: Piece, memory: torch.Tensor) -> None:
        if (shard := self._rendezvous.shards.get(piece.name)) is not None and shard.version == piece.version:
            memory = memory if memory.device == self._pager.device else self._pager.upload(memory)
            shard.gathered, self._kept[shard] = (range(piece.start, piece.stop), memory), None
            self._pager.heap.note_turnover(memory.nbytes * memory.is_cpu)
