"""The values that a paged tensor has now, for one who reads them later. They are copied only before a write."""

import torch

from offload_core._paging.handle import Dependent, Recomputed
from offload_core._tensor.layout import distinct_elements
from offload_core._tensor.paged import PagedTensor, plain_copy, view_of


class Snapshot(Dependent):
    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor = tensor
        self.outlives_engine = False

    def before_write(self) -> None:
        self._follow(_paged_copy(self.tensor))

    def before_close(self) -> None:
        if self.outlives_engine and isinstance(self.tensor, PagedTensor):
            self.tensor = plain_copy(self.tensor)

    def is_of(self, tensor: torch.Tensor) -> bool:
        """Whether that tensor is the one that this was taken of, and has not been written since."""
        own = self.tensor
        return (
            isinstance(own, PagedTensor)
            and isinstance(tensor, PagedTensor)
            and own._handle is tensor._handle
            and _layout(own) == _layout(tensor)
        )

    def _follow(self, tensor: torch.Tensor) -> None:
        self.tensor = tensor
        if isinstance(tensor, PagedTensor):
            tensor._handle.add_dependent(_layout(tensor), self)


def snapshot(tensor: torch.Tensor) -> Snapshot:
    if not isinstance(tensor, PagedTensor):
        return Snapshot(compact_copy(tensor))
    handle = tensor._handle
    if not isinstance(handle.pending, Recomputed):
        handle.bring_up_to_date()
    if handle.dependents and isinstance(shared := handle.dependents.get(_layout(tensor)), Snapshot):
        return shared
    # A view, because the caller's tensor may be given other data. Aliased memory can be written unnoticed.
    view = view_of(tensor, tensor)
    taken = Snapshot(view)
    taken._follow(_paged_copy(view) if handle.pager.is_aliased(handle.block) else view)
    return taken


def compact_copy(tensor: torch.Tensor) -> torch.Tensor:
    """A plain copy, which does not spell out the repeats of an expanded tensor."""
    distinct = tensor.detach()
    if distinct_elements(tensor) < tensor.numel():
        distinct = distinct[tuple(slice(None if stride else 1) for stride in tensor.stride())]
    copy = plain_copy(distinct) if isinstance(distinct, PagedTensor) else distinct.clone()
    return copy.expand(tensor.shape)


def _paged_copy(tensor: torch.Tensor) -> torch.Tensor:
    with torch.no_grad():
        return torch.empty_like(tensor).copy_(tensor)


def _layout(tensor: torch.Tensor) -> tuple[object, ...]:
    flags = tensor.is_conj(), tensor.is_neg()
    return tensor.device, tensor.dtype, tensor.shape, tensor.stride(), tensor.storage_offset(), flags
