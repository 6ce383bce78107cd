"""Carries out the errands that the ranks have agreed on. It runs on the courier's thread."""

import itertools
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import torch

from offload_core._errors import DistributedError, OffloadError
from offload_core._paging.order import in_side_lane
from offload_core._ranks.agenda import Gather, Norm, Reduce
from offload_core._ranks.shard import Division, Shard, Shards, join_norms
from offload_core._ranks.wire import Wire

Read = Gather | Norm


def read(
    wire: Wire, shards: Shards, errands: Mapping[Read, Sequence[int]], purposes: Mapping[Read, Hashable]
) -> dict[Read, Any]:
    """The result, or the error, of each errand that this rank asked for."""
    staged: dict[Read, tuple[Shard, torch.Tensor]] = {}
    notes: list[float | str | None] = []
    for errand, askers in errands.items():
        try:
            shard = shards.check(errand.name, errand.version)
            with in_side_lane(purposes.get(errand)):
                if isinstance(errand, Gather):
                    staged[errand] = shard, _stage(wire, shard, errand, is_joint=len(askers) == wire.size)
                note = shard.norm(errand.order) if isinstance(errand, Norm) else None
            shards.check(errand.name, errand.version)  # it may have changed meanwhile
            notes.append(note)
        except OffloadError as error:
            notes.append(str(error))
    # Bytes move only once all ranks are known to have theirs.
    results: dict[Read, Any] = {}
    lone: dict[Gather, tuple[Shard, torch.Tensor, Sequence[int]]] = {}
    for (errand, askers), *answers in zip(errands.items(), *wire.share(notes), strict=True):
        if faults := [f"rank {rank}: {text}" for rank, text in enumerate(answers) if isinstance(text, str)]:
            results[errand] = DistributedError(faults[0])
        elif isinstance(errand, Norm):
            results[errand] = join_norms(answers, errand.order)
        elif len(askers) == wire.size:
            results[errand] = _gather_for_all(wire, errand, *staged[errand])
        else:
            lone[errand] = *staged[errand], askers
    if lone:
        results.update(_gather_for_some(wire, lone))
    return results


def reduce(wire: Wire, errand: Reduce, givers: Sequence[int], gradient: torch.Tensor | None) -> torch.Tensor:
    """A reduce-scatter, as an exchange and a sum: in rank order, in fp32 at least, and with no zeros sent."""
    division, itemsize = Division(errand.numel, wire.size), errand.dtype.itemsize
    lengths = [
        len(range(errand.numel)[division.share(rank)][errand.start : errand.stop])
        for rank in range(wire.size)
    ]
    incoming = wire.all_to_all(
        wire.empty(0) if gradient is None else gradient.view(torch.uint8),
        [0 if gradient is None else length * itemsize for length in lengths],
        [lengths[wire.rank] * itemsize if rank in givers else 0 for rank in range(wire.size)],
    )
    if not lengths[wire.rank]:
        return wire.empty(0, errand.dtype)
    first, *others = incoming.view(errand.dtype).view(len(givers), -1)
    total: torch.Tensor = first.to(torch.promote_types(errand.dtype, torch.float32), copy=True)
    for other in others:
        total += other
    return total.div_(wire.size).to(errand.dtype)


def _part(shard: Shard, errand: Gather, rank: int) -> range:
    return shard.division.overlap(rank, errand.start, errand.stop, shard.dtype.itemsize)


def _within(memory: torch.Tensor, errand: Gather, part: range) -> torch.Tensor:
    return memory[part.start - errand.start : part.stop - errand.start]


def _is_whole(shard: Shard, errand: Gather) -> bool:
    return errand.stop - errand.start == shard.nbytes


def _stage(wire: Wire, shard: Shard, errand: Gather, *, is_joint: bool) -> torch.Tensor:
    """This rank's bytes: for a joint errand, in their place in memory for all of them."""
    part = _part(shard, errand, wire.rank)
    if not is_joint:
        memory = own = wire.empty(len(part))
    else:
        padded_bytes = shard.division.length * wire.size * shard.dtype.itemsize
        memory = wire.empty(padded_bytes if _is_whole(shard, errand) else errand.stop - errand.start)
        own = _within(memory, errand, part)
    if part:
        own.copy_(shard.bytes(part))
    return memory


def _gather_for_all(wire: Wire, errand: Gather, shard: Shard, memory: torch.Tensor) -> torch.Tensor:
    if _is_whole(shard, errand):
        wire.all_gather(memory)
        return memory[: shard.nbytes]
    for rank in range(wire.size):
        if part := _part(shard, errand, rank):
            wire.broadcast(_within(memory, errand, part), rank)
    return memory


def _gather_for_some(
    wire: Wire, errands: Mapping[Gather, tuple[Shard, torch.Tensor, Sequence[int]]]
) -> dict[Read, torch.Tensor]:
    ranks = range(wire.size)
    outgoing = [[own for _, own, askers in errands.values() if rank in askers] for rank in ranks]
    wanted = {errand: shard for errand, (shard, _, askers) in errands.items() if wire.rank in askers}
    parts = [[(errand, _part(shard, errand, rank)) for errand, shard in wanted.items()] for rank in ranks]
    incoming = wire.all_to_all(
        torch.cat(list(itertools.chain(*outgoing))),
        [sum(map(len, pieces)) for pieces in outgoing],
        [sum(len(part) for _, part in pieces) for pieces in parts],
    )
    if len(wanted) == 1:
        return dict.fromkeys(wanted, incoming)
    results: dict[Read, torch.Tensor] = {errand: wire.empty(errand.stop - errand.start) for errand in wanted}
    for errand, part in itertools.chain(*parts):
        if part:
            _within(results[errand], errand, part).copy_(incoming[: len(part)])
            incoming = incoming[len(part) :]
    return results
