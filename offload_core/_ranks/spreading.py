"""Starts every rank from rank 0's values, whole or partitioned."""

import itertools
from collections.abc import Iterator, Sequence

import torch

from offload_core._paging.block import Kind, Origin
from offload_core._ranks.partition import Partition, Site, partition_of
from offload_core._tensor.layout import CPU, flattened, is_dense
from offload_core._tensor.paged import PagedTensor, is_whole_block, paged_copy


class Spreader:
    def __init__(self, site: Site) -> None:
        self._site = site
        self._serials = itertools.count()

    def can_split(self, tensor: torch.Tensor) -> bool:
        """With fewer elements, the last rank's share could be empty."""
        return (
            tensor.numel() >= self._site.courier.wire.size**2
            and (is_whole_block(tensor) if isinstance(tensor, PagedTensor) else is_dense(tensor))
            and not (tensor.is_conj() or tensor.is_neg())
        )

    def page(self, plain: torch.Tensor) -> PagedTensor:
        """A partitioned copy, which is never whole in the swap space."""
        pager = self._site.pager
        if not self.can_split(plain):
            return paged_copy(pager, plain, pager.device, kind=Kind.PARAMETERS)
        return self._partitioned(plain, "a weight").new_tensor(plain, pager.device, Kind.PARAMETERS)

    def partition(self, weight: PagedTensor, title: str) -> None:
        """In place, for its views too."""
        if partition_of(weight) is None and self.can_split(weight):
            partition = self._partitioned(weight, title)
            self._site.pager.give_away(weight._handle, partition)
            partition.live_with(weight._handle)

    def copy_from_rank_0(self, named: Sequence[tuple[str, torch.Tensor]]) -> None:
        small: list[torch.Tensor] = []
        small_bytes = 0
        for title, tensor in named:
            if tensor.nbytes <= self._site.chunk_bytes and not isinstance(tensor, PagedTensor):
                small.append(tensor)
                small_bytes += tensor.nbytes
                if small_bytes >= self._site.chunk_bytes:
                    self._copy_together(small)
                    small, small_bytes = [], 0
            elif not is_dense(tensor):
                self._copy_together([tensor])
            elif self._common_origin(tensor, title) is None:
                own_bytes = flattened(tensor).view(torch.uint8)
                for start, memory in self._chunks_of_rank_0(tensor, title):
                    if self._site.courier.wire.rank != 0:
                        own_bytes[start : start + len(memory)].copy_(memory)
        self._copy_together(small)

    def _partitioned(self, tensor: torch.Tensor, title: str) -> Partition:
        partition = Partition(self._site, f"weight {next(self._serials)}", tensor, title)
        if (origin := self._common_origin(tensor, title)) is not None:
            offset = origin.offset + partition.shard.share.start * tensor.itemsize
            partition.new_values(Kind.PARAMETERS, origin=Origin(origin.source, offset))
            return partition
        partition.new_values(Kind.PARAMETERS)
        for start, memory in self._chunks_of_rank_0(tensor, title):
            partition.keep_own_bytes(start, memory)
        return partition

    def _common_origin(self, tensor: torch.Tensor, title: str) -> Origin | None:
        """Where the tensor is in a pretrained model's file, if that is the very same file for all ranks."""
        origin = None
        if isinstance(tensor, PagedTensor) and is_whole_block(tensor):
            origin = tensor._handle.pager.untouched_origin(tensor._handle)
        own = origin and (origin.source.identity, origin.offset)
        label = ("spread", tuple(tensor.shape), tensor.stride(), tensor.dtype)
        activity = f"offload {title}, {tensor.dtype} of shape {tuple(tensor.shape)}"
        return origin if all(note == own for note in self._site.lockstep.meet(label, activity, own)) else None

    def _chunks_of_rank_0(self, tensor: torch.Tensor, title: str) -> Iterator[tuple[int, torch.Tensor]]:
        site, own_bytes = self._site, flattened(tensor).view(torch.uint8)
        for start in range(0, len(own_bytes), site.chunk_bytes):
            chunk = own_bytes[start : start + site.chunk_bytes]
            memory = site.courier.wire.empty(len(chunk))
            if site.courier.wire.rank == 0:
                memory.copy_(chunk)
            yield start, site.lockstep.broadcast("spread", f"offload {title}", memory)
            site.pager.heap.note_turnover(len(chunk))

    def _copy_together(self, tensors: Sequence[torch.Tensor]) -> None:
        if not tensors:
            return
        copies = [torch.empty(t.shape, dtype=t.dtype, device=CPU).copy_(t.detach()) for t in tensors]
        own = [copy.view(-1).view(torch.uint8) for copy in copies]
        memory = self._site.lockstep.broadcast("spread", "offload small tensors", torch.cat(own)).cpu()
        theirs = memory.split([len(part) for part in own])
        for tensor, copy, own_bytes, new_bytes in zip(tensors, copies, own, theirs, strict=True):
            if not torch.equal(own_bytes, new_bytes):  # a constant may be expanded, and cannot be written
                own_bytes.copy_(new_bytes)
                with torch.inference_mode(tensor.is_inference()):
                    tensor.detach().copy_(copy)
