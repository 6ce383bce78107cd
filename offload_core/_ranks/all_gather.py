"""Gathers sharded tensors a bucket at a time, one bucket ahead of their use, and keeps them while there is room."""

import math
import weakref
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import NamedTuple

import torch

from offload_core._paging.block import Window
from offload_core._paging.pager import Pager
from offload_core._paging.stats import Stats
from offload_core._ranks import rendezvous
from offload_core._ranks.budget import BUCKETS_IN_TRANSIT
from offload_core._ranks.collectives import Wait
from offload_core._ranks.schedule import Op, Request
from offload_core._ranks.shard import Bucket, Piece, Shard
from offload_core._tensor.layout import CPU
from offload_core._tensor.paged import PagedTensor
from offload_core._torch_private import in_backward

BACKWARD = 1 << 40  # the position at which a backward pass ends; those of a forward pass count up from 0
_LOOK_AHEAD, _MAX_REMEMBERED = 32, 1 << 16


class _Use(NamedTuple):
    """The op that moved on to another bucket, or to another part of a tensor that is larger than one."""

    label: Hashable
    name: Hashable
    start: int
    stop: int


class AllGather:
    def __init__(self, meeting: rendezvous.Rendezvous, pager: Pager, transit_bytes: int) -> None:
        self.bucket_bytes = transit_bytes // BUCKETS_IN_TRANSIT
        self.largest_bucket_bytes = 0
        self.stats = Stats()
        self.in_flight: tuple[list[Piece], Callable[[], Sequence[torch.Tensor]]] | None = None
        self._meeting, self._collectives, self._shards = meeting, meeting.collectives, meeting.shards
        self._pager, self.transit_bytes = pager, transit_bytes
        self._kept: weakref.WeakKeyDictionary[Shard, None] = weakref.WeakKeyDictionary()  # oldest use first
        self._successors: dict[_Use | None, _Use | None] = {}
        self._use: _Use | None = None
        self._unit: object = None
        self._spare_bytes = 0
        meeting.joiners["gather"] = self._join

    @property
    def kept_bytes(self) -> int:
        return sum(len(shard.gathered[0]) for shard in list(self._kept) if shard.gathered)

    def window(self, label: Hashable, shard: Shard, start: int, stop: int, *, may_be_alone: bool) -> Window:
        """Memory that holds at least these bytes. It must not be written."""
        if shard.nbytes <= 2 * self.bucket_bytes + self._meeting.spare_bytes:
            start, stop = 0, shard.nbytes
        use = _Use(label, shard.name, start, stop)
        with self._meeting.lock:
            if not _has(shard, start, stop):
                self.finish()
                self.stats.prefetch_hits += _has(shard, start, stop)
            if not _has(shard, start, stop):
                self.stats.prefetch_misses += 1
                self._demand(use, shard, rendezvous.PATIENCE_SECONDS if may_be_alone else math.inf)
            assert shard.gathered is not None
            window = shard.gathered[1]
            self._kept[shard] = self._kept.pop(shard, None)
            if (unit := self._bucket_of(shard) or use[1:]) != self._unit:
                if len(self._successors) > _MAX_REMEMBERED:
                    self._successors.clear()
                self._successors[self._use], self._use, self._unit = use, use, unit
                self._prefetch(shard)
            return window

    def read(self, shard: Shard, targets: Iterable[tuple[int, torch.Tensor]]) -> None:
        """Fill host byte tensors, each from the given byte on, wherever the other ranks' programs are."""
        targets = list(targets)
        pieces = [shard.piece(start, start + len(target)) for start, target in targets]
        for rank, incoming in enumerate(self._meeting.read(pieces, f"read {shard.title}")):
            parts = [shard.overlap(rank, piece.start, piece.stop) for piece in pieces]
            for (start, target), part, got in zip(
                targets, parts, incoming.split([*map(len, parts)]), strict=True
            ):
                target[part.start - start :][: len(part)] = got

    def finish(self) -> None:
        if self.in_flight is not None:
            (pieces, wait), self.in_flight = self.in_flight, None
            for piece, memory in zip(pieces, wait(), strict=True):
                self._keep(piece, memory)

    def settle(self, *, release: bool = False) -> None:
        """Where a pass begins or ends. The weights may change next, so nothing is fetched across that."""
        with self._meeting.lock:
            self._successors[self._use], self._use, self._unit = None, None, None
            self._successors.pop(None, None)
            self.finish()
            self._make_room(self.transit_bytes + self._spare_bytes if release else 0, ())

    def _demand(self, use: _Use, shard: Shard, patience: float) -> None:
        pieces = self._missing(use, shard)
        pieces += [shard.piece(use.start, use.stop)] * all(piece.name != shard.name for piece in pieces)
        self._make_room(sum(piece.stop - piece.start for piece in pieces), self._neighbours(shard))
        if self._launch(self._request(pieces, shard), patience):
            self.finish()
            return
        memory = torch.empty(use.stop - use.start, dtype=torch.uint8, device=CPU)
        self.read(shard, [(use.start, memory)])
        self._keep(shard.piece(use.start, use.stop), memory)

    def _prefetch(self, current: Shard) -> None:
        use, needed = self._use, self._neighbours(current)
        for _ in range(_LOOK_AHEAD * (self.in_flight is None)):
            if (use := self._successors.get(use)) is None or (shard := self._shards.get(use.name)) is None:
                break
            needed += self._neighbours(shard)
            if pieces := self._missing(use, shard):
                if self._make_room(sum(piece.stop - piece.start for piece in pieces), needed):
                    self._launch(self._request(pieces, shard), rendezvous.PATIENCE_SECONDS)
                return
        if self._pager.spare_bytes < self._spare_bytes:
            self._make_room(0, needed)

    def _bucket_of(self, shard: Shard) -> Bucket | None:
        return shard.bucket if shard.nbytes <= self.bucket_bytes else None

    def _neighbours(self, shard: Shard) -> list[Shard]:
        return list(bucket.shards.values()) if (bucket := self._bucket_of(shard)) else [shard]

    def _missing(self, use: _Use, shard: Shard) -> list[Piece]:
        shards = [each for each in self._neighbours(shard) if each.is_in_use and _is_readable(each)]
        pieces = [each.piece(*use[2:]) if each is shard else each.piece() for each in shards]
        return [piece for each, piece in zip(shards, pieces, strict=True) if not _has(each, *piece[2:])]

    def _make_room(self, nbytes: int, needed: Sequence[Shard]) -> bool:
        """Gives up what is needed last. Only a forward pass in training is followed by its own reverse."""
        self._spare_bytes = min(self._meeting.spare_bytes, self._pager.spare_bytes)
        others_bytes = (BUCKETS_IN_TRANSIT - 2) * min(self.largest_bucket_bytes, self.bucket_bytes)
        excess = self.kept_bytes + nbytes + others_bytes - self.transit_bytes - self._spare_bytes
        shards, spared = list(self._kept) if excess > 0 else [], set(needed)
        for shard in shards if torch.is_grad_enabled() and not in_backward() else reversed(shards):
            if excess > 0 and shard.gathered and shard not in spared:
                excess, shard.gathered = excess - len(shard.gathered[0]), None
        return excess <= 0

    def _request(self, pieces: list[Piece], shard: Shard) -> Request:
        number = shard.bucket.numbers[0] if shard.bucket else 0
        position = BACKWARD - 2 * number - 1 if in_backward() else number
        return Request(Op.COLLECTIVE, f"read {shard.title}", ("gather", pieces), position=position)

    def _join(self, request: Request) -> None:
        self._launch(request, rendezvous.PATIENCE_SECONDS)
        self.finish()
        self._make_room(0, ())

    def _launch(self, request: Request, patience: float) -> bool:
        """All that can fail comes before the agreement, since a collective cannot be taken back."""
        if not (self._collectives.is_gloo or torch.distributed.is_initialized()):
            return False
        self._meeting.catch_up()
        pieces: list[Piece] = request.key[1]
        shards = [self._shards.of(piece) for piece in pieces if self._shards[piece.name].values() is not None]
        is_part = pieces[0].stop - pieces[0].start < shards[0].nbytes
        with torch.inference_mode(False), torch.no_grad():
            launch = self._pack_part(shards[0], pieces[0]) if is_part else self._pack(shards)
            if self._meeting.agree(request, patience) is None:
                return False
            self.finish()
            self.in_flight = pieces, launch()
        return True

    def _pack(self, shards: list[Shard]) -> Callable[[], Callable[[], Sequence[torch.Tensor]]]:
        collectives, sizes = self._collectives, [shard.length * shard.dtype.itemsize for shard in shards]
        rows = collectives.empty(collectives.size * sum(sizes)).view(collectives.size, -1)
        for shard, place in zip(shards, rows[collectives.rank].split(sizes), strict=True):
            own = shard.values().view(torch.uint8)
            place[: len(own)].copy_(own)

        def unpack(wait: Wait) -> Callable[[], Sequence[torch.Tensor]]:
            return lambda: [columns.contiguous() for columns in wait().split(sizes, dim=1)]

        return lambda: unpack(collectives.all_gather(rows))

    def _pack_part(self, shard: Shard, piece: Piece) -> Callable[[], Callable[[], Sequence[torch.Tensor]]]:
        """One or two ranks have all of a tile, so they broadcast it."""
        collectives = self._collectives
        memory = collectives.empty(piece.stop - piece.start)
        parts = [shard.overlap(rank, piece.start, piece.stop) for rank in range(collectives.size)]
        places = memory.split(list(map(len, parts)))
        if parts[collectives.rank]:
            places[collectives.rank].copy_(shard.bytes(parts[collectives.rank]))

        def launch() -> Callable[[], Sequence[torch.Tensor]]:
            waits = [collectives.broadcast(place, rank) for rank, place in enumerate(places) if len(place)]
            return lambda: [*(wait() for wait in waits), memory][-1:]

        return launch

    def _keep(self, piece: Piece, memory: torch.Tensor) -> None:
        if (shard := self._shards.get(piece.name)) is not None and shard.version == piece.version:
            memory = memory if memory.device == self._pager.device else self._pager.upload(memory.view(-1))
            window = Window(memory.untyped_storage(), -piece.start)
            shard.gathered, self._kept[shard] = (range(piece.start, piece.stop), window), None
            self._pager.heap.note_turnover(memory.nbytes * memory.is_cpu)


def _has(shard: Shard, start: int, stop: int) -> bool:
    return shard.gathered is not None and shard.gathered[0].start <= start and stop <= shard.gathered[0].stop


def _is_readable(shard: Shard) -> bool:
    work = shard.local._handle.pending if isinstance(shard.local, PagedTensor) else None
    return shard.local is not None and (work is None or work.can_resolve())
