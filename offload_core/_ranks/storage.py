"""The bytes of a paged tensor that is sharded over the ranks. To the tensor layer it is a block like any other."""

from __future__ import annotations

import contextlib
import dataclasses
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any

import torch

from offload_core._paging.block import Access, Kind, Origin, Remote, Span, Window
from offload_core._paging.handle import Handle, new_absent_block
from offload_core._paging.pager import Pager
from offload_core._ranks.all_gather import AllGather
from offload_core._ranks.collectives import Collectives
from offload_core._ranks.rendezvous import Rendezvous
from offload_core._ranks.schedule import Patience
from offload_core._ranks.shard import Shard, share_of
from offload_core._sizes import KIB, MIB
from offload_core._tensor.layout import CPU, flattened
from offload_core._tensor.paged import PagedTensor, block_of, handle_of, new_paged, wrap
from offload_core._torch_private import in_backward


@dataclasses.dataclass(eq=False)
class Context:
    """What all of an engine's sharded tensors work with."""

    pager: Pager
    collectives: Collectives
    rendezvous: Rendezvous
    all_gather: AllGather
    dispatch: Callable[[Context, Any, Any], Any]
    step: Iterator[Hashable] | None = None  # during an optimizer's step: names for the tensors that it makes
    whole_copies: dict[Hashable, Handle] = dataclasses.field(default_factory=dict)

    @property
    def chunk_bytes(self) -> int:
        """How much of a large tensor travels at once, outside a training pass."""
        return min(max(1 << self.all_gather.bucket_bytes.bit_length() - 1, 256 * KIB), 64 * MIB)

    def own_slice(self, tensor: torch.Tensor) -> torch.Tensor:
        """A view of this rank's share of a dense tensor that it has whole."""
        return flattened(tensor)[share_of(tensor.numel(), self.collectives.rank, self.collectives.size)]

    def from_rank_0(self, key: Hashable, activity: str, memory: torch.Tensor) -> torch.Tensor:
        """Rank 0's bytes. The others' may be overwritten."""
        with self.rendezvous.lock:
            memory = memory.to(self.collectives.device)
            self.rendezvous.barrier((key, len(memory)), activity)
            return self.collectives.broadcast(memory)()


class ShardedStorage(Shard, Remote):
    def __init__(self, context: Context, name: Hashable, title: str, like: torch.Tensor) -> None:
        super().__init__(name, title, like, context.collectives.rank, context.collectives.size)
        self.context = context
        self.norm: tuple[Hashable, torch.Tensor] | None = None  # of the whole, with its version and order
        # For a gradient: the number of its parameter, what completes it, and what is offered autograd's addend.
        self.owner: int | None = None
        self.complete: Callable[[], None] = lambda: None
        self.take_addend: Callable[[torch.Tensor], bool] = lambda addend: False

    def new_tensor(self, like: torch.Tensor, kind: Kind) -> PagedTensor:
        """The tensor that this is the bytes of, with the strides of a dense one."""
        pager = self.context.pager
        layout = torch.empty_strided(like.shape, like.stride(), dtype=self.dtype, device="meta")
        handle = new_absent_block(pager, layout.nbytes, layout.shape, layout.itemsize, None)
        handle.block.kind, handle.block.remote = kind, self
        self.live_with(handle)
        return wrap(handle, layout, pager.device)

    def live_with(self, handle: Handle) -> None:
        self.context.rendezvous.shards[self.name] = self
        weakref.finalize(handle, self._drop, self.context.step).atexit = False

    def new_local(
        self, kind: Kind, stable_key: Hashable = None, origin: Origin | None = None
    ) -> torch.Tensor:
        """Give the shard zeros, or the bytes at `origin`."""
        pager = self.context.pager
        like = torch.empty(self.share.stop - self.share.start, dtype=self.dtype, device="meta")
        self.local = new_paged(pager, like, pager.device, kind=kind, stable_key=stable_key, origin=origin)
        handle = handle_of(self.local)
        handle.has_had_gradient = True  # so that no function of it is left to be computed later
        return self.local

    @property
    def is_changing(self) -> bool:
        return self.context.rendezvous.is_writing

    def values(self) -> torch.Tensor:
        self.complete()
        return super().values()

    def values_of(self, tensor: torch.Tensor, access: Access) -> torch.Tensor:
        """This rank's share of a tensor that spans these bytes."""
        assert isinstance(tensor, PagedTensor)
        if access is Access.OVERWRITE:
            handle_of(tensor).prepare_to_overwrite()
        handle_of(tensor).bring_up_to_date()
        local = self.values()
        if access is not Access.READ:
            self.note_change()
        return local

    def keep_own_bytes(self, start: int, memory: torch.Tensor) -> None:
        """Of the whole tensor's bytes from `start` on."""
        if part := self.overlap(self.context.collectives.rank, start, start + len(memory)):
            self.bytes(part).copy_(memory[part.start - start : part.stop - start])

    def dispatch(self, call: Any, rule: Callable[[Any], Any]) -> Any:
        self.context.rendezvous.catch_up()
        return self.context.dispatch(self.context, call, rule)

    @contextlib.contextmanager
    def pin(self, label: Hashable, span: Span) -> Iterator[Window]:
        context, device = self.context, self.context.pager.device if span.on_device else CPU
        self._check_readable()
        if span.access is Access.OVERWRITE:
            memory = torch.empty(span.stop - span.start, dtype=torch.uint8, device=device)
        else:
            if context.step:
                window = context.all_gather.window_in_step(self, span.start, span.stop)
            else:  # nobody is served alone during a change, and a gradient in a hook may be half stored
                is_joint = self.is_changing or (self.owner is not None and in_backward())
                patience = Patience.ENDLESS if is_joint else Patience.SHORT
                window = context.all_gather.window(label, self, span.start, span.stop, patience)
            if span.access is Access.READ and window.storage.device == device:
                yield window
                return
            memory = window.bytes(span.start, span.stop).to(device, copy=True)
        yield Window(memory.untyped_storage(), -span.start)
        if span.access is not Access.READ:
            key, activity = ("write", self.piece(span.start)), f"change {self.title}"
            with context.rendezvous.writing(key, activity):
                # An optimizer computes the same on every rank. Elsewhere, as with random numbers, rank 0 decides.
                memory = memory if context.step else context.from_rank_0(key, activity, memory)
                self.note_change()
                self.keep_own_bytes(span.start, memory)

    def read(self, pieces: Iterable[tuple[int, torch.Tensor]]) -> None:
        self._check_readable()
        self.context.all_gather.read(self, pieces)

    def whole_copy(self) -> Handle:
        context = self.context
        self._check_readable()
        if self.piece() not in context.whole_copies:
            copy = new_paged(context.pager, torch.empty(self.nbytes, dtype=torch.uint8, device="meta"), CPU)
            for index, chunk in enumerate(copy.split(context.chunk_bytes)):
                memory = torch.empty(len(chunk), dtype=torch.uint8, device=CPU)
                self.read([(index * context.chunk_bytes, memory)])
                chunk.copy_(memory)
            context.whole_copies[self.piece()] = handle_of(copy)
        return context.whole_copies[self.piece()]

    def _check_readable(self) -> None:
        """A refusal is this rank's own error, and need not end the others."""
        local = self.values()
        if isinstance(local, PagedTensor) and (work := handle_of(local).pending) and not work.can_resolve():
            work.resolve(handle_of(local))

    def _drop(self, born_in_step: object) -> None:
        self.is_in_use, self.gathered, shards = False, None, self.context.rendezvous.shards
        shards.dropped.append(self.name)
        if born_in_step is not None and born_in_step is self.context.step:  # or temporaries would pile up
            shards.pop(self.name, None)


def storage_of(tensor: object) -> ShardedStorage | None:
    remote = block_of(tensor).remote if isinstance(tensor, PagedTensor) else None
    return remote if isinstance(remote, ShardedStorage) else None
