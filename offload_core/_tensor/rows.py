"""Lookups that read only the rows they name: `embedding`, `embedding_bag`, `index_select`, `table[ids]`."""

from typing import Any

import numpy as np
import torch

from offload_core._tensor.call import Call, budget_of, fits, op_name, run
from offload_core._tensor.layout import CPU, Rows, first_byte, runs
from offload_core._tensor.paged import PagedTensor

_MAX_MODE = 2
_FEW_ROWS = 256


def look_up(call: Call) -> Any:
    table, name = call.args[0], op_name(call.op)
    if (
        not isinstance(table, PagedTensor)
        or not _names_rows(call)
        or _is_better_held_whole(table, call.tensors[1])
    ):
        return run(call)
    indices = call.tensors[1]
    if name == "index":
        indices = torch.where(indices < 0, indices + len(table), indices)
    rows, positions = indices.cpu().unique(return_inverse=True)
    if rows[0] < 0 or rows[-1] >= len(table):
        raise IndexError(f"index out of range in self: it has {len(table)} rows")
    if 2 * len(rows) > len(table) and fits([table], budget_of(table)):
        return run(call)
    table._handle.block.rows_were_read = True
    # The same op on a table of just those rows gives the same numbers.
    return run(call, [_read_rows(table, np.array(rows.tolist())), positions.to(indices), *call.tensors[2:]])


def _names_rows(call: Call) -> bool:
    table, name = call.args[0], op_name(call.op)
    if table.dim() < 2 or not table.is_contiguous() or not table.numel() or table.is_conj() or table.is_neg():
        return False
    if name == "index" and len(call.args[1]) != 1:
        return False
    if name == "index_select" and call.args[1] not in (0, -table.dim()):
        return False
    # Padding names a row, and so does one result of mode "max".
    if name.startswith("_embedding_bag") and (
        call.argument("padding_idx") != -1 or call.argument("mode") == _MAX_MODE
    ):
        return False
    return call.tensors[1].dtype in (torch.int32, torch.int64) and call.tensors[1].numel() > 0


def _is_better_held_whole(table: PagedTensor, indices: torch.Tensor) -> bool:
    handle, on_device = table._handle, not table.is_cpu
    # Generation waits for the device at each token anyway.
    is_generating = not torch.is_grad_enabled() and indices.numel() <= _FEW_ROWS
    return fits([table], budget_of(table)) and (
        (on_device and handle.pending is not None)
        or handle.pager.admission.takes_whole(handle.block, on_device=on_device, may_wait=is_generating)
    )


def _read_rows(table: PagedTensor, rows: Rows) -> torch.Tensor:
    gathered = torch.empty(len(rows), *table.shape[1:], dtype=table.dtype, device=CPU)
    memory = gathered.view(len(rows), -1).view(torch.uint8)
    offset, row_bytes = first_byte(table), memory.size(1)
    pieces = [(offset + own.start * row_bytes, memory[place].view(-1)) for place, own in runs(rows)]
    table._handle.bring_up_to_date()
    table._handle.pager.read(table._handle.block, pieces)
    if table.is_cpu:
        return gathered
    return table._handle.pager.upload(memory.view(-1)).view(table.dtype).view(gathered.shape)
