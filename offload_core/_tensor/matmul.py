"""Matrix products that need only part of a paged operand at a time."""

import itertools
from typing import Any

import torch

from offload_core._tensor.call import Call, budget_of, fits, footprint, op_name, run
from offload_core._tensor.layout import outermost_dim, slices
from offload_core._tensor.paged import PagedTensor
from offload_core._tensor.tiles import tile_bytes_in


def product(call: Call) -> Any:
    """`mm`, `addmm`, `mv`, `addmv`, `bmm` and `baddbmm`, in tiles if they are larger than the budget."""
    *addend, left, right = call.tensors
    factors = [factor for factor in (left, right) if isinstance(factor, PagedTensor)]
    if not factors or fits(call.tensors, budget_of(factors[0])) or not _are_conformable(call, left, right):
        return run(call)
    largest = max(factors, key=lambda factor: footprint([factor]))
    if left.dim() == 3:
        result = torch.stack([torch.mm(left[index], right[index]) for index in range(len(left))])
    elif right.dim() == 1:
        result = torch.mm(left, right.unsqueeze(1)).squeeze(1)
    elif len(tiles := row_tiles(largest)) == 1:
        return run(call)
    elif outermost_dim(largest) == (-2 if largest is left else -1):
        return _side_by_side(call, tiles, of_left=largest is left)
    else:
        result = _sum_of_parts(left, right, tiles)
    if addend:
        result = result.mul_(call.argument("alpha"))
        if call.argument("beta") != 0:
            result = result.add_(addend[0], alpha=call.argument("beta"))
    return result.to(left.dtype)


def grouped_product(call: Call) -> Any:
    """`_grouped_mm` over a stack of experts: one that got no rows is not read."""
    rows, experts, offsets = call.args[0], call.args[1], call.argument("offs")
    is_routed = (
        rows.dim() == 2 and experts.dim() == 3 and offsets is not None and len(offsets) == len(experts)
    )
    has_options = call.argument("bias") is not None or call.argument("out_dtype") not in (None, rows.dtype)
    if not is_routed or has_options or not isinstance(experts, PagedTensor):
        return run(call)
    # To know the routes, the host must wait for a device. That pays only if it saves reading most experts.
    handle, is_sparse = experts._handle, len(rows) < len(experts)
    is_whole = not is_sparse or handle.pager.admission.takes_whole(
        handle.block, on_device=True, may_wait=True
    )
    if is_whole and not experts.is_cpu and fits([experts], budget_of(experts)):
        return run(call)
    result = torch.zeros(len(rows), experts.size(2), dtype=rows.dtype, device=rows.device)
    for index, (start, stop) in enumerate(itertools.pairwise([0, *offsets.tolist()])):
        if stop > start:
            result[start:stop] = torch.mm(rows[start:stop], experts[index])
    return result


def matrix_tile_bytes(budget_bytes: int) -> int:
    return 2 * tile_bytes_in(budget_bytes)


def row_tiles(matrix: PagedTensor) -> list[slice]:
    """Cuts the matrix along its rows in memory, at page boundaries if possible."""
    dim = outermost_dim(matrix)
    page_bytes = matrix._handle.block.page_bytes
    wanted_bytes = max(matrix_tile_bytes(budget_of(matrix)) // page_bytes, 1) * page_bytes
    rows = max(wanted_bytes // max(matrix.stride(dim) * matrix.itemsize, 1), 1)
    return slices(0, matrix.size(dim), rows)


def _are_conformable(call: Call, left: torch.Tensor, right: torch.Tensor) -> bool:
    """If not, torch is left to say what is wrong."""
    name = op_name(call.op)
    dims = (3, 3) if name.startswith("b") else (2, 1) if name.endswith("mv") else (2, 2)
    return (
        (left.dim(), right.dim()) == dims
        and left.dtype == right.dtype
        and left.shape[:-2] == right.shape[:-2]
        and left.size(-1) == right.size(-min(right.dim(), 2))
        and left.numel() * right.numel() > 0
    )


def _side_by_side(call: Call, tiles: list[slice], *, of_left: bool) -> torch.Tensor:
    """Each tile gives its own rows, or columns, of the result."""
    *addend, left, right = call.tensors
    result = torch.empty(left.size(0), right.size(1), dtype=left.dtype, device=left.device)
    for tile in tiles:
        rows, columns = (tile, slice(None)) if of_left else (slice(None), tile)
        addends = [tensor.expand_as(result)[rows, columns] for tensor in addend]
        result[rows, columns] = call.invoke([*addends, left[rows], right[:, columns]])
    return result


def _sum_of_parts(left: torch.Tensor, right: torch.Tensor, tiles: list[slice]) -> torch.Tensor:
    """The tiles divide the inner dimension. Half precision adds up in fp32, as torch's kernels do."""
    dtype = torch.promote_types(left.dtype, torch.float32) if left.is_floating_point() else left.dtype
    result = torch.zeros(left.size(0), right.size(1), dtype=dtype, device=left.device)
    for tile in tiles:
        factors = [left[:, tile], right[tile]]
        if dtype != left.dtype:
            factors = [torch.empty(f.shape, dtype=dtype, device=f.device).copy_(f) for f in factors]
        result += torch.mm(*factors)
    return result
