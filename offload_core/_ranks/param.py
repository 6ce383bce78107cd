"""A parameter that the ranks train together."""

import weakref
from collections import Counter
from typing import Any

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from offload_core._errors import UnsupportedError
from offload_core._paging.block import Access, Kind
from offload_core._ranks.shard import Bucket
from offload_core._ranks.storage import Context, ShardedStorage, storage_of
from offload_core._tensor.layout import have_same_layout, is_dense
from offload_core._tensor.paged import (
    PagedTensor,
    block_of,
    handle_of,
    is_whole_block,
    meta_like,
    set_handle,
    view_of,
    wrap,
)
from offload_core._tensor.sharing import Sharing
from offload_core._tensor.weights import is_wrapper
from offload_core._torch_private import foreach_copy

params = WeakIdKeyDictionary()  # by weight, of all open engines


def is_data_parallel(weight: torch.Tensor) -> bool:
    return weight in params


def set_requires_gradient_sync(module: nn.Module, requires: bool) -> None:
    """Without it, backward passes leave each rank its own whole gradients, if those fit half of its cache."""
    own: list[Param] = [params[weight] for weight in module.parameters() if weight in params]
    nbytes = sum(param.weight.nbytes for param in own if param.weight.requires_grad and param.is_split)
    for param in own:
        pager = param.context.pager
        cache_bytes = pager.settings.host_bytes if pager.device.type == "cpu" else pager.settings.device_bytes
        param.requires_sync = requires or 2 * nbytes > cache_bytes


def can_shard(context: Context, tensor: torch.Tensor) -> bool:
    """With fewer elements, the last rank's share could be empty."""
    return (
        tensor.numel() >= context.collectives.size**2
        and (is_whole_block(tensor) if isinstance(tensor, PagedTensor) else is_dense(tensor))
        and not (tensor.is_conj() or tensor.is_neg())
    )


class Param(Sharing):
    def __init__(
        self, context: Context, number: int, weight: torch.Tensor, title: str, bucket: Bucket
    ) -> None:
        self.context, self.number, self.title, self.bucket = context, number, title, bucket
        self.requires_sync = True
        self.averaged: weakref.ref[torch.Tensor] | None = None  # its plain gradient, as of the last averaging
        self.is_accumulating = False  # between autograd's hooks before and after it adds to the gradient
        self._weight = weakref.ref(weight)
        self._made: Counter[str] = Counter()  # by role, because gradients come in any order
        self._update: tuple[PagedTensor, ShardedStorage, PagedTensor] | None = None

    @property
    def weight(self) -> torch.Tensor:
        weight = self._weight()
        assert weight is not None
        return weight

    @property
    def is_split(self) -> bool:
        weight = self.weight
        if not (isinstance(weight, PagedTensor) and can_shard(self.context, weight)):
            return False
        return (storage := storage_of(weight)) is None or storage.dtype == weight.dtype

    @property
    def own_numel(self) -> int:
        return -(-self.weight.numel() // self.context.collectives.size)

    def new_storage(self, role: str, like: torch.Tensor) -> ShardedStorage:
        self._made[role] += 1
        name = role, self._made[role], self.number
        return ShardedStorage(self.context, name, f"the {role} of {self.title}", like)

    def join_bucket(self) -> None:
        if (storage := storage_of(self.weight)) is not None:
            storage.title, storage.bucket, self.bucket.shards[self.number] = self.title, self.bucket, storage

    def new_state(self, name: str, dtype: torch.dtype) -> PagedTensor:
        weight = self.weight
        assert isinstance(weight, PagedTensor)
        layout = torch.empty_like(meta_like(weight), dtype=dtype)
        storage = self.new_storage(name, layout)
        storage.new_local(Kind.OPTIMIZER, stable_key=(name, "shard", self.number))
        return storage.new_tensor(layout, Kind.OPTIMIZER)

    def split_state(self, state: dict[str, Any]) -> None:
        for name, value in state.items():
            if not isinstance(value, torch.Tensor) or value.shape != self.weight.shape or value.is_sparse:
                continue
            if is_wrapper(value):  # such as 8-bit state, whose blocks do not follow the shares
                continue
            if (storage := storage_of(value)) is None or not have_same_layout(value, self.weight):
                state[name] = self.new_state(name, value.dtype)
                self.own_part(state[name], changes=True).copy_(self.own_part(self.laid_like_weight(value)))
            elif isinstance(storage.local, PagedTensor) and block_of(storage.local).kind is Kind.OTHER:
                block_of(storage.local).kind, storage.title = (
                    Kind.OPTIMIZER,
                    f"the {name} of {self.title}",
                )

    def laid_like_weight(self, tensor: torch.Tensor) -> torch.Tensor:
        weight = self.weight
        if tensor.layout is torch.strided and have_same_layout(tensor, weight):
            return tensor
        copy = torch.empty_strided(weight.shape, weight.stride(), dtype=tensor.dtype, device=tensor.device)
        return copy.copy_(tensor.to_dense())

    def own_part(self, tensor: torch.Tensor, *, changes: bool = False) -> torch.Tensor:
        if (storage := storage_of(tensor)) is None:
            return self.context.own_slice(tensor)
        if tensor.nbytes != storage.nbytes or tensor.dtype != storage.dtype:
            raise UnsupportedError(
                f"The gradient or state of {self.title} is a view of part of a partitioned tensor. Clone it."
            )
        return storage.values_of(tensor, Access.UPDATE if changes else Access.READ)

    def begin_update(self) -> None:
        """A weight that every rank has whole passes for a sharded one, so that each updates only its share."""
        weight = self.weight
        assert isinstance(weight, PagedTensor)
        if self._update is None or handle_of(self._update[0]) is not handle_of(weight):
            whole, storage = (
                wrap(handle_of(weight), weight, weight.device),
                self.new_storage("update", weight),
            )
            storage.local = self.context.own_slice(whole)
            self._update = whole, storage, storage.new_tensor(weight, Kind.PARAMETERS)
        set_handle(weight, handle_of(self._update[2]))
        self._update[1].is_in_use = True
        self._update[1].note_change()
        self.join_bucket()

    def end_update(self) -> None:
        """Gather the other ranks' shares of the update, unless the optimizer has given the weight other data."""
        weight = self.weight
        assert isinstance(weight, PagedTensor) and self._update is not None
        whole, storage, sharded = self._update
        if handle_of(weight) is handle_of(sharded):
            set_handle(weight, handle_of(whole))
            # Not `copy_`, by which the same pages are read to be sent: prefetching could not tell the two apart.
            foreach_copy([weight.data], [view_of(weight, weight, handle_of(sharded))])
        storage.is_in_use, storage.gathered = False, None
