"""Gradient clipping at no cost in I/O.

A gradient's norm is known already. Multiplying it by a number is put off, and AdamW folds that into its own pass.
"""

import functools
from typing import Any, TypeGuard

import torch

from offload_core._paging.block import Kind
from offload_core._tensor import norms
from offload_core._tensor.call import Call, op_name
from offload_core._tensor.deferred import Scaling
from offload_core._tensor.elementwise import elementwise, one_at_a_time
from offload_core._tensor.paged import PagedTensor, is_whole_block
from offload_core._tensor.reductions import reduce


def norm(call: Call) -> Any:
    """`linalg_vector_norm`, or one entry of `_foreach_norm`."""
    tensor = call.tensors[0]
    is_plain_norm = call.argument("ord") == 2 and not any(map(call.argument, ("dim", "keepdim")))
    if not (is_plain_norm and _is_whole_gradient(tensor)):
        return reduce(call)
    is_foreach = op_name(call.op).startswith("_foreach")
    if (known := norms.recall(tensor._handle, (is_foreach, call.argument("dtype")), tensor.dtype)) is None:
        return reduce(call)
    return [known] if is_foreach else known


def multiply(call: Call, copies: dict[int, torch.Tensor] | None = None) -> Any:
    """`mul_`, or one entry of `_foreach_mul_`. The factor stays on its device, so that the host need not wait."""
    tensor, factor = call.tensors[0], call.args[1]
    is_scalar = type(factor) is torch.Tensor and factor.dim() == 0 and factor.is_floating_point()
    is_usable = type(factor) is float or (is_scalar and (factor.is_cpu or not tensor.is_cpu))
    if not (is_usable and _is_whole_gradient(tensor)) or tensor.is_neg():
        return elementwise(call)
    tensor._handle.bring_up_to_date()
    if is_scalar:  # the program may change its own before the work is done
        copies = {} if copies is None else copies
        if id(factor) not in copies:
            copies[id(factor)] = factor.clone()
        factor = copies[id(factor)]
    if (is_scalar and not factor.is_cpu) or factor != 1:
        Scaling(tensor, factor)
        if tensor._handle.pager.is_aliased(tensor._handle.block):
            tensor._handle.bring_up_to_date()
    return tensor


def norm_each(call: Call) -> Any:
    return one_at_a_time(call, norm)


def multiply_each(call: Call) -> None:
    one_at_a_time(call, functools.partial(multiply, copies={}))


def _is_whole_gradient(tensor: torch.Tensor) -> TypeGuard[PagedTensor]:
    return (
        isinstance(tensor, PagedTensor)
        and tensor._handle.block.kind is Kind.GRADIENTS
        and tensor._handle.block.remote is None
        and tensor.is_floating_point()
        and is_whole_block(tensor)
    )
