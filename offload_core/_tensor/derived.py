"""Functions of frozen weights, such as casts. Those that do not fit are computed for each read, and never stored.

Autograd keeps them until the backward pass. In pages they would be written out, though their sources are there already.
"""

import contextlib
import itertools
import math
from collections.abc import Sequence

import torch

from offload_core import _torch_private
from offload_core._paging.block import Access, Kind, Window
from offload_core._paging.handle import Handle, Recomputed, new_absent_block
from offload_core._paging.pager import Pager
from offload_core._tensor.call import Call, budget_of, op_name, resident
from offload_core._tensor.layout import broadcasts_to, distinct_elements, is_dense, outermost_dim
from offload_core._tensor.paged import (
    PagedTensor,
    is_ordinary,
    is_whole_block,
    is_worth_paging,
    meta_like,
    view_of,
    wrap,
)
from offload_core._tensor.snapshot import snapshot
from offload_core._tensor.tiles import slice_of, tile_bytes_in

_MAX_DEPTH = 16


class Derivation(Recomputed):
    """An op on snapshots of its operands, which it runs on any run of slices of the outermost dimension."""

    def __init__(self, call: Call, operands: Sequence[torch.Tensor], layout: torch.Tensor) -> None:
        lead = max(call.paged, key=torch.Tensor.numel)
        self.layout, self.depth = layout, _depth(call) + 1
        self._call, self._device = call.without_tensors(), lead.device
        self._operands = [snapshot(operand) for operand in operands]
        self._dim = outermost_dim(layout)
        self._slice_bytes = layout.nbytes // layout.size(self._dim)
        source_bytes = sum(t.nbytes for t in call.paged) // layout.size(self._dim)
        tile_bytes = tile_bytes_in(budget_of(lead), on_device=not lead.is_cpu)
        # Whole pages, because a device cannot prefetch a tile that shares one with the tile before it.
        per_page = max(lead._handle.block.page_bytes * layout.size(self._dim) // lead.nbytes, 1)
        pages = 2 * tile_bytes // (per_page * max(source_bytes, self._slice_bytes))
        self._slices_per_tile = per_page * max(pages, 1)

    def window(self, start: int, stop: int) -> Window:
        first, end = start // self._slice_bytes, math.ceil(stop / self._slice_bytes)
        part = self.layout.narrow(self._dim, first, end - first)
        result = torch.empty_strided(part.shape, part.stride(), dtype=part.dtype, device=self._device)
        for index, count in self._tiles(first, end):
            self._compute(index, count, result.narrow(self._dim, index - first, count))
        return Window(result.untyped_storage(), -first * self._slice_bytes)

    def resolve(self, handle: Handle) -> None:
        guard = handle.pager.guard  # a `Remote` source cannot be read under its lock
        with guard.lock if guard.peers is None else contextlib.nullcontext():
            if handle.pending is not self:
                return
            handle.pager.admit(handle.block)
            for index, count in self._tiles(0, self.layout.size(self._dim)):
                place = wrap(handle, self.layout.narrow(self._dim, index, count), self._device)
                tile = torch.empty_like(meta_like(place), device=self._device)
                self._compute(index, count, tile)
                with resident("derive", [place], [Access.OVERWRITE], as_they_are=True) as (memory,):
                    memory.copy_(tile)
            handle.pending = None

    def _tiles(self, first: int, end: int) -> list[tuple[int, int]]:
        step = self._slices_per_tile
        bounds = [first, *range(first - first % step + step, end, step), end]
        return [(start, stop - start) for start, stop in itertools.pairwise(bounds)]

    def _compute(self, index: int, count: int, result: torch.Tensor) -> None:
        # Snapshots need no gradient. The mode stays, since it tells the trace a recomputation from backward.
        with _torch_private.without_autocast(), _torch_private.without_torch_function():
            tiles = [slice_of(self._dim, index, count, operand.tensor) for operand in self._operands]
            with resident(self._call.op, tiles, [Access.READ] * len(tiles)) as plain:
                if op_name(self._call.op) == "_to_copy":
                    result.copy_(plain[0])
                elif self._call.written:
                    self._call.invoke([result.copy_(plain[0]), *plain[1:]])
                else:
                    result.copy_(self._call.invoke(plain))


def of_elements(call: Call) -> PagedTensor | None:
    """A cast or an elementwise op, whose other operands are frozen too, or small. None if it is not."""
    lead = max(call.paged, key=torch.Tensor.numel)
    if not _is_frozen(lead) or not _are_usual(call, lead) or not is_dense(lead):
        return None
    for tensor in call.tensors:
        is_small = distinct_elements(tensor) < lead.numel()
        is_alike = not is_small and _is_frozen(tensor) and outermost_dim(tensor) == outermost_dim(lead)
        if not broadcasts_to(tensor, lead.shape) or not (is_small or is_alike):
            return None
    if call.written:
        return _extend(call, lead)
    options = call.kwargs
    is_here = options.get("device") in (None, lead.device) and options.get("layout") in (None, torch.strided)
    keeps_layout = options.get("memory_format") in (None, torch.preserve_format)
    if not (is_here and keeps_layout) or options.get("pin_memory"):
        return None
    nbytes = 4 * lead.numel()  # the result is taken to be no wider than fp32
    if lead._handle.pager.admission.has_room(nbytes):
        return None
    dtype = _sample(call).dtype
    if op_name(call.op) in ("clone", "_to_copy") and dtype == lead.dtype:
        return None  # a mere copy is made to be written to, or because its source will be
    has_type = op_name(call.op) == "_to_copy" or any(t.is_floating_point() for t in call.tensors)
    if dtype.is_floating_point and not has_type:
        return None  # it has torch's default type, which may be another by the time of a read
    return _derive(call, torch.empty_like(meta_like(lead), dtype=dtype))


def of_stacks(call: Call) -> PagedTensor | None:
    """A low-rank delta for each of a stack of experts, alone or added to the stack."""
    *addend, left, right = call.tensors
    if not (left.dim() == right.dim() == 3 and len(left) == len(right) > 1 and left.size(2) == right.size(1)):
        return None
    shape = torch.Size((len(left), left.size(1), right.size(2)))
    is_of_weights = (_is_frozen(addend[0]) and addend[0].shape == shape) if addend else len(call.paged) == 2
    if not is_of_weights or left.numel() + right.numel() >= shape.numel():
        return None
    lead = call.paged[0]
    is_alike = all((t.dtype, t.device) == (lead.dtype, lead.device) for t in call.tensors)
    nbytes = shape.numel() * lead.itemsize
    if not (is_alike and _are_usual(call, lead)) or lead._handle.pager.admission.has_room(nbytes):
        return None
    return _derive(call, torch.empty(shape, dtype=lead.dtype, device="meta"))


def _is_frozen(tensor: torch.Tensor) -> bool:
    """Or derived. Being wrong costs a copy before the next write, and nothing else."""
    if not isinstance(tensor, PagedTensor):
        return False
    handle = tensor._handle
    is_trained = tensor.requires_grad or handle.has_had_gradient
    if handle.block.remote is not None:  # a stored function of it would be whole here
        is_trained = handle.block.remote.is_changing
    return isinstance(handle.pending, Derivation) or (handle.block.kind is Kind.PARAMETERS and not is_trained)


def _are_usual(call: Call, lead: PagedTensor) -> bool:
    pager = lead._handle.pager
    return (
        all(isinstance(t, PagedTensor) or is_ordinary(t) for t in call.tensors)
        and all(t.device == lead.device or (t.is_cpu and t.dim() == 0) for t in call.tensors)
        and all(t._handle.pager is pager and not t._handle.block.is_aliased for t in call.paged)
        and not any(t.is_conj() or t.is_neg() for t in call.tensors)
        and lead.numel() > 1
        and _depth(call) < _MAX_DEPTH
    )


def _depth(call: Call) -> int:
    return max(work.depth if isinstance(work := t._handle.pending, Derivation) else 0 for t in call.paged)


def _sample(call: Call) -> torch.Tensor:
    """The result for no elements. It has the right type, and raises what the op would raise for its types."""
    sample: torch.Tensor = call.invoke(
        [torch.ones((0,) if t.dim() else (), dtype=t.dtype, device=t.device) for t in call.tensors]
    )
    return sample


def _derive(call: Call, layout: torch.Tensor) -> PagedTensor | None:
    lead = max(call.paged, key=torch.Tensor.numel)
    pager = lead._handle.pager
    slice_bytes = layout.nbytes // layout.size(outermost_dim(layout))
    if not is_worth_paging(pager, layout) or slice_bytes > budget_of(lead):
        return None
    handle = _new_handle(pager, Derivation(call, call.tensors, layout))
    return wrap(handle, layout, lead.device, lead._view_class)


def _extend(call: Call, target: PagedTensor) -> PagedTensor | None:
    """An op in place on a derived tensor, as when a matrix is dequantised."""
    handle = target._handle
    earlier = handle.pending
    if not isinstance(earlier, Derivation) or call.tensors[0] is not target or len(call.written) > 1:
        return None
    is_all_of_it = is_whole_block(target) and target.dtype == earlier.layout.dtype
    if not is_all_of_it or call.accesses[0] is not Access.UPDATE or handle.dependents:
        return None
    if any(isinstance(t, PagedTensor) and t._handle is handle for t in call.tensors[1:]):
        return None
    _sample(call)
    before = view_of(target, target, _new_handle(handle.pager, earlier))
    later = Derivation(call, [before, *call.tensors[1:]], meta_like(target))
    handle.note_write()
    handle.pending = later
    return target


def _new_handle(pager: Pager, derivation: Derivation) -> Handle:
    layout = derivation.layout
    handle = new_absent_block(pager, layout.nbytes, layout.shape, layout.itemsize, derivation)
    handle.block.kind = Kind.OTHER
    return handle
