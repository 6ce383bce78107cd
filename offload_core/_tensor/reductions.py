"""Reductions of tensors larger than the budget.

Adding up tiles would round differently from torch, and a gradient's norm steers the whole step.
So on the host torch's own kernel reads a mapping of the swap file, whose pages are unmapped behind it.
A device takes a whole copy for the length of the op, if it has the memory.
"""

import contextlib
from typing import Any

import torch

from offload_core._paging.block import Window
from offload_core._tensor.call import Call, budget_of, fits, run
from offload_core._tensor.elementwise import one_at_a_time
from offload_core._tensor.paged import PagedTensor, plain_copy, plain_over

NAMES = {
    "all", "amax", "amin", "aminmax", "any", "argmax", "argmin", "count_nonzero", "dot", "equal",
    "max", "mean", "min", "nansum", "norm", "prod", "std", "std_mean", "sum", "var",
    "var_mean",
}  # fmt: skip


def reduce(call: Call) -> Any:
    lead = call.paged[0]
    if call.written or fits(call.tensors, budget_of(lead)):
        return run(call)
    if not lead.is_cpu:
        with contextlib.suppress(torch.OutOfMemoryError):  # then plain PyTorch has no result to agree with
            return call.invoke([plain_copy(t) if isinstance(t, PagedTensor) else t for t in call.tensors])
    mapped = [_mapped(tensor) if isinstance(tensor, PagedTensor) else tensor for tensor in call.tensors]
    return _to_device(call.invoke([tensor.cpu() for tensor in mapped]), lead.device)


def reduce_each(call: Call) -> Any:
    return one_at_a_time(call, reduce)


def _mapped(tensor: PagedTensor) -> torch.Tensor:
    return plain_over(Window(tensor._handle.alias_on_host(only_reads=True), 0), tensor)


def _to_device(result: Any, device: torch.device) -> Any:
    if isinstance(result, list | tuple):
        return type(result)([_to_device(item, device) for item in result])
    return result.to(device) if isinstance(result, torch.Tensor) else result
