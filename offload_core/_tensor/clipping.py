"""Gradient clipping at no cost in I/O.

Once a norm has been asked of a gradient, later gradients have theirs taken on their way into the
cache. Multiplying a gradient by a number is put off, and AdamW folds it into its own pass.
"""

import functools
from typing import Any

import torch

from offload_core._paging.block import Kind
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
    assert isinstance(tensor, PagedTensor)
    handle, is_foreach, dtype = (
        tensor._handle,
        op_name(call.op).startswith("_foreach"),
        call.argument("dtype"),
    )
    handle.pager.norm_form = form = is_foreach, dtype
    if handle.norm is None or handle.norm[0] != form or handle.norm[1].dtype != (dtype or tensor.dtype):
        return reduce(call)
    return [handle.norm[1].clone()] if is_foreach else handle.norm[1].clone()


def multiply(call: Call, copies: dict[int, torch.Tensor] | None = None) -> Any:
    """`mul_`, or one entry of `_foreach_mul_`. The factor stays on its device, so that the host need not wait."""
    tensor, factor = call.tensors[0], call.args[1]
    is_scalar = type(factor) is torch.Tensor and factor.dim() == 0 and factor.is_floating_point()
    is_usable = type(factor) is float or (is_scalar and (factor.is_cpu or not tensor.is_cpu))
    if not (is_usable and _is_whole_gradient(tensor)) or tensor.is_neg():
        return elementwise(call)
    assert isinstance(tensor, PagedTensor)
    tensor._handle.bring_up_to_date()
    if is_scalar:  # the program may change its own before the work is done
        copies = {} if copies is None else copies
        factor = copies[id(factor)] if id(factor) in copies else copies.setdefault(id(factor), factor.clone())
    if (is_scalar and not factor.is_cpu) or factor != 1:
        Scaling(tensor, factor)
        if tensor._handle.pager.is_aliased(tensor._handle.block):
            tensor._handle.bring_up_to_date()
    return tensor


def norm_each(call: Call) -> Any:
    return one_at_a_time(call, norm)


def multiply_each(call: Call) -> None:
    one_at_a_time(call, functools.partial(multiply, copies={}))


def _is_whole_gradient(tensor: torch.Tensor) -> bool:
    return (
        isinstance(tensor, PagedTensor)
        and tensor._handle.block.kind is Kind.GRADIENTS
        and tensor._handle.block.remote is None
        and tensor.is_floating_point()
        and is_whole_block(tensor)
    )
