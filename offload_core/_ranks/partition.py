"""A paged tensor whose bytes are spread over the ranks. To the tensor layer it is a block like any other."""

from __future__ import annotations

import contextlib
import dataclasses
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any

import torch

from offload_core._paging.block import Access, Kind, Span, Window
from offload_core._paging.handle import Handle
from offload_core._paging.pager import Pager
from offload_core._paging.remote import Remote
from offload_core._ranks import budget
from offload_core._ranks.courier import Courier
from offload_core._ranks.gathering import Gatherer
from offload_core._ranks.lockstep import Lockstep
from offload_core._ranks.shard import Division, Shard
from offload_core._tensor.layout import CPU, flattened
from offload_core._tensor.paged import PagedTensor, new_paged, wrap


@dataclasses.dataclass(frozen=True, eq=False)
class Site:
    """What all of an engine's partitions work with."""

    pager: Pager
    courier: Courier
    lockstep: Lockstep
    gatherer: Gatherer
    dispatch: Callable[[Site, Any, Any], Any]
    budget_bytes: int
    with_copies: weakref.WeakSet[Partition] = dataclasses.field(default_factory=weakref.WeakSet)

    @property
    def chunk_bytes(self) -> int:
        return budget.chunk_bytes(self.budget_bytes)

    def divide(self, numel: int) -> Division:
        return Division(numel, self.courier.wire.size)

    def own_slice(self, tensor: torch.Tensor) -> torch.Tensor:
        """This rank's share of a dense tensor that it has whole: a view on the host, unless it is plain."""
        share = self.divide(tensor.numel()).share(self.courier.wire.rank)
        part = flattened(tensor)[share]
        return wrap(part._handle, part, CPU) if isinstance(part, PagedTensor) else part.cpu()


class Partition(Remote):
    def __init__(self, site: Site, name: str, like: torch.Tensor, title: str) -> None:
        self.site = site
        self.title = title  # for messages; unlike the name, it can change
        self.shard = Shard(name, site.divide(like.numel()), site.courier.wire.rank, like.dtype)
        self.before_use: Callable[[], None] | None = None
        self.takes_gradient: Callable[[torch.Tensor], bool] | None = None  # offered what autograd would add
        self._whole_copy: Handle | None = None
        self._born_in_step = site.lockstep.step_number

    def new_tensor(self, like: torch.Tensor, device: torch.device, kind: Kind) -> PagedTensor:
        """The tensor that this is the bytes of, with the strides of a dense one."""
        layout = torch.empty_strided(like.shape, like.stride(), dtype=self.shard.dtype, device="meta")
        handle = self.site.pager.new_remote_block(layout.nbytes, layout.shape, layout.itemsize, kind, self)
        self.live_with(handle)
        return wrap(handle, layout, device)

    def live_with(self, handle: Handle) -> None:
        self.site.courier.shards.add(self.shard)
        weakref.finalize(handle, _drop, self.site, self.shard.name, self._born_in_step).atexit = False

    def new_values(self, kind: Kind, lineage: Hashable = None, origin: Any = None) -> PagedTensor:
        """Give the shard zeros, or the bytes at `origin`."""
        share = self.shard.share
        like = torch.empty(share.stop - share.start, dtype=self.shard.dtype, device="meta")
        values = new_paged(self.site.pager, like, CPU, kind=kind, lineage=lineage, origin=origin)
        self.shard.values = values
        return values

    def values(self) -> torch.Tensor:
        if self.before_use is not None:
            self.before_use()
        assert self.shard.values is not None
        return self.shard.values

    def note_change(self) -> None:
        self.shard.version += 1
        self.shard.known_norm = self._whole_copy = None

    def forget_copy(self) -> None:
        self._whole_copy = None

    def keep_own_bytes(self, start: int, memory: torch.Tensor) -> None:
        """Of the whole tensor's bytes from `start` on."""
        shard = self.shard
        part = shard.division.overlap(
            self.site.courier.wire.rank, start, start + len(memory), shard.dtype.itemsize
        )
        if part:
            shard.bytes(part).copy_(memory[part.start - start : part.stop - start].cpu())

    def dispatch(self, call: Any, rule: Callable[[Any], Any]) -> Any:
        return self.site.dispatch(self.site, call, rule)

    @contextlib.contextmanager
    def pin(self, label: Hashable, span: Span) -> Iterator[Window]:
        self.values()
        site, nbytes = self.site, span.stop - span.start
        device = site.pager.device if span.on_device else CPU
        if span.access is Access.OVERWRITE:
            memory = torch.empty(nbytes, dtype=torch.uint8, device=device)
        else:
            memory = site.gatherer.fetch(label, self.shard, span.start, span.stop, self.title).to(device)
        yield Window(memory.untyped_storage(), int(memory.storage_offset()) - span.start)
        if span.access is not Access.READ:
            self._write(span.start, memory)
        site.pager.heap.note_turnover(nbytes)

    def read(self, pieces: Iterable[tuple[int, torch.Tensor]]) -> None:
        self.values()
        pieces, gatherer = list(pieces), self.site.gatherer
        if len(pieces) == 1:
            start, target = pieces[0]
            target.copy_(gatherer.fetch_alone(self.shard, start, start + len(target), self.title))
            return
        # By chunks on a fixed grid, which ranks that look up different rows can still share.
        step = self.site.chunk_bytes
        by_chunk: dict[int, list[tuple[int, torch.Tensor]]] = {}
        for start, target in pieces:
            for first in range(start - start % step, start + len(target), step):
                inside = target[max(first - start, 0) : first + step - start]
                by_chunk.setdefault(first, []).append((max(start - first, 0), inside))
        for first, targets in sorted(by_chunk.items()):
            stop = min(first + step, self.shard.nbytes)
            memory = gatherer.fetch("rows", self.shard, first, stop, self.title).cpu()
            for offset, target in targets:
                target.copy_(memory[offset : offset + len(target)])

    def whole_copy(self) -> Handle:
        if self._whole_copy is None:
            self.values()
            nbytes, site = self.shard.nbytes, self.site
            copy = new_paged(site.pager, torch.empty(nbytes, dtype=torch.uint8, device="meta"), CPU)
            for start in range(0, nbytes, site.chunk_bytes):
                stop = min(start + site.chunk_bytes, nbytes)
                copy[start:stop] = site.gatherer.fetch_alone(self.shard, start, stop, self.title).cpu()
            self._whole_copy = copy._handle
            site.with_copies.add(self)
        return self._whole_copy

    def _write(self, start: int, memory: torch.Tensor) -> None:
        lockstep, activity = self.site.lockstep, f"change {self.title}"
        label = ("write", self.shard.name, self.shard.version, start)
        with lockstep.changing(label, activity):
            # An optimizer computes the same on every rank. Elsewhere, as with random numbers, rank 0 decides.
            if not lockstep.is_in_step:
                memory = lockstep.broadcast(label, activity, memory)
            self.note_change()
            self.keep_own_bytes(start, memory)


def partition_of(tensor: object) -> Partition | None:
    remote = tensor._handle.block.remote if isinstance(tensor, PagedTensor) else None
    return remote if isinstance(remote, Partition) else None


def _drop(site: Site, name: str, born_in_step: int | None) -> None:
    # An optimizer's temporaries would pile up, and no rank can read them alone.
    is_temporary = born_in_step is not None and born_in_step == site.lockstep.step_number
    site.courier.shards.drop(name, at_once=is_temporary)
