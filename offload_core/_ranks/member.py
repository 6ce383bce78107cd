"""A parameter that the ranks train together."""

import itertools
import weakref
from collections import defaultdict
from typing import Any

import torch

from offload_core._errors import UnsupportedError
from offload_core._paging.block import Kind
from offload_core._paging.handle import Handle
from offload_core._ranks.partition import Partition, Site, partition_of
from offload_core._ranks.spreading import Spreader
from offload_core._tensor.layout import have_same_layout
from offload_core._tensor.paged import PagedTensor, meta_like
from offload_core._tensor.sharing import Sharing


class Member(Sharing):
    def __init__(self, site: Site, spreader: Spreader, number: int, weight: torch.Tensor, title: str) -> None:
        self.number, self.title = number, title
        self.reference = weakref.ref(weight)
        self.averaged: weakref.ref[torch.Tensor] | None = None  # its plain gradient, as of the last averaging
        self.is_accumulating = False  # between autograd's hooks before and after it adds to the gradient
        self._site, self._spreader = site, spreader
        self._made: dict[str, itertools.count[int]] = defaultdict(itertools.count)
        self._as_partition: tuple[Handle, PagedTensor] | None = None

    @property
    def weight(self) -> torch.Tensor:
        weight = self.reference()
        assert weight is not None
        return weight

    @property
    def is_split(self) -> bool:
        weight = self.weight
        if not (isinstance(weight, PagedTensor) and self._spreader.can_split(weight)):
            return False
        partition = partition_of(weight)
        return partition is None or partition.shard.dtype == weight.dtype

    @property
    def own_numel(self) -> int:
        return self._site.divide(self.weight.numel()).length

    def new_partition(self, role: str, like: torch.Tensor) -> Partition:
        """Ranks count apart for each role, because gradients come in any order."""
        name = f"{role} {next(self._made[role])} of member {self.number}"
        return Partition(self._site, name, like, f"the {role} of {self.title}")

    def new_state(self, name: str, dtype: torch.dtype) -> PagedTensor:
        weight = self.weight
        assert isinstance(weight, PagedTensor)
        layout = torch.empty_like(meta_like(weight), dtype=dtype)
        partition = self.new_partition(name, layout)
        partition.new_values(Kind.OPTIMIZER, lineage=(name, "member", self.number))
        return partition.new_tensor(layout, weight.device, Kind.OPTIMIZER)

    def split_state(self, state: dict[str, Any]) -> None:
        for name, value in state.items():
            if not isinstance(value, torch.Tensor) or value.shape != self.weight.shape or value.is_sparse:
                continue
            if (partition := partition_of(value)) is not None and have_same_layout(value, self.weight):
                values = partition.shard.values
                if isinstance(values, PagedTensor) and values._handle.block.kind is Kind.OTHER:
                    values._handle.block.kind, partition.title = (
                        Kind.OPTIMIZER,
                        f"the {name} of {self.title}",
                    )
                continue
            state[name] = self.new_state(name, value.dtype)
            self.own_part(state[name], changes=True).copy_(self.own_part(self.laid_like_weight(value)))

    def laid_like_weight(self, tensor: torch.Tensor) -> torch.Tensor:
        weight = self.weight
        if tensor.layout is torch.strided and have_same_layout(tensor, weight):
            return tensor
        copy = torch.empty_strided(weight.shape, weight.stride(), dtype=tensor.dtype, device=tensor.device)
        return copy.copy_(tensor.to_dense())

    def own_part(self, tensor: torch.Tensor, *, changes: bool = False) -> torch.Tensor:
        if (partition := partition_of(tensor)) is None:
            return self._site.own_slice(tensor)
        assert isinstance(tensor, PagedTensor)
        if tensor.nbytes != partition.shard.nbytes or tensor.dtype != partition.shard.dtype:
            raise UnsupportedError(
                f"The gradient or state of {self.title} is a view of part of a partitioned tensor. Clone it."
            )
        tensor._handle.bring_up_to_date()
        values = partition.values()
        if changes:
            partition.note_change()
        return values

    def begin_step(self) -> None:
        """A weight that every rank has whole passes for a partitioned one, so that each updates only its share."""
        weight = self.weight
        assert isinstance(weight, PagedTensor)
        if self._as_partition is None or self._as_partition[0] is not weight._handle:
            partition = self.new_partition("update", weight)
            partition.shard.values, partition.title = self._site.own_slice(weight), self.title
            self._as_partition = weight._handle, partition.new_tensor(weight, weight.device, Kind.PARAMETERS)
        weight._handle = self._as_partition[1]._handle

    def end_step(self) -> None:
        """Fetch the other ranks' shares of the update."""
        weight = self.weight
        assert isinstance(weight, PagedTensor) and self._as_partition is not None
        whole, partitioned = self._as_partition
        if weight._handle is partitioned._handle:
            weight._handle = whole
            weight.data.copy_(partitioned)
