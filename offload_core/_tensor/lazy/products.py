"""Products with a lazy factor: the two that a head's backward pass takes of the logits' gradient."""

import weakref
from typing import Any

import torch

from offload_core import _torch_private
from offload_core._sizes import MIB
from offload_core._tensor.call import Call
from offload_core._tensor.layout import slices
from offload_core._tensor.lazy.recipes import Recipe, Sweep
from offload_core._tensor.lazy.tensor import as_matrix, computing, is_lazy
from offload_core._tensor.matmul import row_tiles
from offload_core._tensor.paged import PagedTensor
from offload_core._tensor.snapshot import Snapshot

_MAX_HOST_PART_BYTES, _MAX_DEVICE_PART_BYTES = 16 * MIB, 256 * MIB

# A gradient's product with the head's weight, taken in the same sweep as the weight's own gradient.
_foreseen: weakref.WeakKeyDictionary[Recipe, tuple[Snapshot, torch.Tensor]] = weakref.WeakKeyDictionary()


def product(call: Call) -> Any:
    left, right = call.tensors
    is_conformable = left.dim() == right.dim() == 2 and left.size(1) == right.size(0)
    is_alike = (left.dtype, left.device) == (right.dtype, right.device) and left.is_floating_point()
    if (
        not (is_conformable and is_alike)
        or is_lazy(left) == is_lazy(right)
        or not left.numel() * right.numel()
    ):
        return NotImplemented
    if is_lazy(left):
        return _multiply(left, right)
    result = _multiply(right.t(), left.t())
    return result if result is NotImplemented else result.t().contiguous()


def _multiply(left: torch.Tensor, right: torch.Tensor) -> Any:
    if (matrix := as_matrix(left)) is None:
        if as_matrix(left.t()) is None:
            return NotImplemented
        return add_product(right.new_zeros(len(left), right.size(1)), left, right)
    weight, result = _foreseen.pop(matrix, (None, None))
    if weight is not None and weight.is_of(right):
        return result
    sweep, result = Sweep(matrix), right.new_empty(matrix.height, right.size(1))
    for run in sweep.batches():
        result[run] = sweep.evaluate(run).mm(right)
    sweep.forget_batches()
    return result


def add_product(zeros: torch.Tensor, left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    """Fill `zeros`, which may be paged, with `left @ right`, where `left` is a transposed lazy matrix."""
    matrix = as_matrix(left.t())
    assert matrix is not None
    sweep, dtype = Sweep(matrix), torch.promote_types(zeros.dtype, torch.float32)
    weights = [
        p.weight for p in sweep.products if p.weight.tensor.shape == zeros.shape and p.dtype == left.dtype
    ]
    weight = weights[0] if len(weights) == 1 and _torch_private.in_backward() else None
    with computing():
        total = zeros if zeros.dtype == dtype else torch.zeros_like(zeros, dtype=dtype)
        for_inputs = None if weight is None else right.new_empty(right.shape)
        for run in sweep.batches():
            batch = sweep.evaluate(run)
            sweep.forget_batches()
            if weight is not None and for_inputs is not None:
                for_inputs[run] = batch.mm(weight.tensor)
            for part in _parts(total, len(batch)):
                _accumulate(total[part], batch[:, part].t(), right[run])
            del batch
        if total is not zeros:
            zeros.copy_(total)
    if weight is not None and for_inputs is not None:
        _foreseen[matrix] = weight, for_inputs
    return zeros


def _parts(total: torch.Tensor, batch_rows: int) -> list[slice]:
    if isinstance(total, PagedTensor):
        return row_tiles(total)
    if total.is_cpu:
        rows = _MAX_HOST_PART_BYTES // (total.itemsize * max(total.size(1), batch_rows))
    else:
        rows = _MAX_DEVICE_PART_BYTES // (total.itemsize * total.size(1))
    return slices(0, len(total), max(rows, 1))


def _accumulate(total: torch.Tensor, left: torch.Tensor, right: torch.Tensor) -> None:
    if left.dtype == total.dtype or total.is_cpu:
        total.addmm_(left.to(total.dtype), right.to(total.dtype))
    else:  # a device's products in fp32 take many times as long
        total.add_(left.mm(right))
