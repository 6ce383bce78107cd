"""Cuts the operands of an elementwise computation into matching pieces that suit the cache."""

import functools
import itertools
import statistics
from collections.abc import Callable, Iterator, Sequence

import torch

from offload_core._sizes import MIB
from offload_core._tensor import views
from offload_core._tensor.call import budget_of, fits
from offload_core._tensor.layout import have_same_layout, is_dense, outermost_dim
from offload_core._tensor.paged import PagedTensor

Cut = Callable[[torch.Tensor], torch.Tensor]

_TILES_PER_BUDGET = 16
# On a device, each tile costs the launching thread as much time as the link takes for some tens of MiB.
_MAX_TILE_BYTES, _MAX_DEVICE_TILE_BYTES = 32 * MIB, 256 * MIB
# `normal_` draws in groups of this many, and treats a shorter tensor differently.
_MIN_TILE_ELEMENTS = 16


def tile_bytes_in(budget_bytes: int, *, on_device: bool = False) -> int:
    return min(budget_bytes // _TILES_PER_BUDGET, _MAX_DEVICE_TILE_BYTES if on_device else _MAX_TILE_BYTES)


def suit_one_op(tensors: Sequence[torch.Tensor], lead: PagedTensor, *, on_host: bool = False) -> bool:
    """Whether there is no need for tiles. A device with no room to spare needs them to overlap with its copies."""
    budget_bytes, handle = budget_of(lead, on_host=on_host), lead._handle
    if on_host or lead.is_cpu:
        return fits(tensors, budget_bytes // 4)
    # A remote block is cut alike wherever it is used, however full the cache is there.
    spare_bytes = (
        min(handle.pager.admission.spare_bytes, budget_bytes // 4) if handle.block.remote is None else 0
    )
    return fits(tensors, max(tile_bytes_in(budget_bytes, on_device=True), spare_bytes))


def whole(tensor: torch.Tensor) -> torch.Tensor:
    return tensor


def cuts(lead: PagedTensor, tensors: Sequence[torch.Tensor], *, on_host: bool = False) -> Iterator[Cut]:
    """Each cut takes one tile out of `lead`, or out of any tensor that broadcasts to it."""
    paged = [tensor for tensor in tensors if isinstance(tensor, PagedTensor) and tensor.numel() > 1]
    if not paged:
        yield whole
        return
    limit_bytes = tile_bytes_in(budget_of(lead, on_host=on_host), on_device=not (on_host or lead.is_cpu))
    is_flat = is_dense(lead) and all(t.numel() == 1 or have_same_layout(t, lead) for t in tensors)
    # A page that two tiles share may be written twice, so tiles follow the pages that most operands have.
    voters = [lead, *paged] if is_flat else [lead]
    page_elements = statistics.mode(t._handle.block.page_bytes // t.itemsize for t in voters)
    elements = page_elements * max(limit_bytes // (page_elements * sum(t.itemsize for t in paged)), 1)
    if is_flat:
        bounds = [0, *range(elements, lead.numel() - _MIN_TILE_ELEMENTS, elements), lead.numel()]
        for start, stop in itertools.pairwise(bounds):
            yield whole if len(bounds) == 2 else functools.partial(_run_of, start, stop - start)
        return
    dim = outermost_dim(lead)
    rows = max(elements // max(lead.stride(dim), 1), 1)
    # An operand that is laid out the other way would be read in full for every tile.
    crosswise = [tensor for tensor in paged if outermost_dim(tensor) != dim]
    if rows >= lead.size(dim) or not fits(crosswise, budget_of(lead, on_host=on_host) // 2):
        yield whole
        return
    for start in range(0, lead.size(dim), rows):
        outer = functools.partial(slice_of, dim, start, min(rows, lead.size(dim) - start))
        if rows > 1:
            yield outer
            continue
        row = outer(lead)
        assert isinstance(row, PagedTensor)
        for inner in cuts(row, [outer(tensor) for tensor in tensors], on_host=on_host):
            yield functools.partial(_nested, outer, inner)


def _run_of(start: int, length: int, tensor: torch.Tensor) -> torch.Tensor:
    if tensor.numel() == 1:
        return tensor.view(1) if tensor.dim() > 1 else tensor  # 0 dimensions promote differently from 1
    if isinstance(tensor, PagedTensor):  # the same, without the trip through the dispatcher
        layout = ([length], [1], int(tensor.storage_offset()) + start)
        tile: torch.Tensor = views.of(torch.ops.aten.as_strided.default, (tensor, *layout), {})
        return tile
    return tensor.as_strided((length,), (1,), int(tensor.storage_offset()) + start)


def slice_of(dim: int, start: int, length: int, tensor: torch.Tensor) -> torch.Tensor:
    return tensor.narrow(dim, start, length) if -dim <= tensor.dim() and tensor.size(dim) > 1 else tensor


def _nested(outer: Cut, inner: Cut, tensor: torch.Tensor) -> torch.Tensor:
    return inner(outer(tensor))
