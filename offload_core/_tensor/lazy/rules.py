"""Chooses the rule for each op on a lazy tensor. A rule may decline, and then the tensor is made whole."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from offload_core import _torch_private
from offload_core._tensor.call import Call, op_name
from offload_core._tensor.elementwise import is_elementwise
from offload_core._tensor.lazy import products, reductions, rowwise
from offload_core._tensor.lazy.functions import Seed
from offload_core._tensor.lazy.tensor import (
    LazyTensor,
    as_matrix,
    computing,
    evaluate,
    is_lazy,
    meta_like,
    over_plain,
    wrap,
)
from offload_core._tensor.paged import PagedTensor, is_ordinary
from offload_core._torch_private import Op

Rule = Callable[[Call], Any]

# Not `amax`: its gradient compares values, which must then never be computed in another way.
_NAMED_RULES: dict[Rule, str] = {
    rowwise.elementwise: "_to_copy clone copy_ fill_ masked_fill masked_fill_ zero_",
    rowwise.within_rows: "_log_softmax _log_softmax_backward_data _softmax _softmax_backward_data "
    "scatter scatter_ scatter_add scatter_add_",
    rowwise.new_zeros: "new_empty new_empty_strided new_zeros",
    rowwise.from_layout: "new_full new_ones",
    rowwise.view_backward: "select_backward slice_backward",
    rowwise.join: "cat stack",
    rowwise.pad: "constant_pad_nd",
    rowwise.masked_rows: "index",
    reductions.of_each_row: "all any argmax argmin gather logsumexp max min topk",
    reductions.total: "mean sum",
    reductions.nll_loss: "nll_loss_forward",
    reductions.nll_loss_backward: "nll_loss_backward",
}
_RULE_BY_NAME = {name: rule for rule, names in _NAMED_RULES.items() for name in names.split()}
_UNDECLARED_VIEWS = ("_unsafe_view", "unsafe_split", "unsafe_split_with_sizes")
# A few rows, like those that generation samples from, are computed alone. A loop over all of them is not.
_PARTIAL_SHARE, _MAX_PARTIAL_READS = 8, 8


def dispatch(op: Op, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if _is_view(op) and isinstance(base := args[0], LazyTensor):
        layouts = op(meta_like(base), *args[1:], **kwargs)
        if isinstance(layouts, torch.Tensor):
            return wrap(base._storage, layouts, base.device)
        return [wrap(base._storage, layout, base.device) for layout in layouts]
    call = Call(op, args, kwargs)
    if any(isinstance(tensor, Seed) for tensor in call.tensors):
        return NotImplemented  # it unwraps itself, and the op comes back here
    is_usual = all(isinstance(t, LazyTensor | PagedTensor) or is_ordinary(t) for t in call.tensors)
    if is_usual and any(map(is_lazy, call.tensors)) and (rule := _rule_for(op)) is not None:
        with computing():
            if (result := rule(call)) is not NotImplemented:
                return result
    return _on_whole(call)


@functools.cache
def _is_view(op: Op) -> bool:
    is_view = (op.is_view and not op_name(op).startswith("_nested")) or op_name(op) in _UNDECLARED_VIEWS
    return is_view and op.namespace == "aten" and _torch_private.composite_kernel(op) is None


@functools.cache
def _rule_for(op: Op) -> Rule | None:
    if op.namespace != "aten" or any(argument.is_out for argument in _torch_private.schema(op).arguments):
        return None
    # Without autograd, as in inference mode, these arrive whole.
    if (composite := _torch_private.composite_kernel(op)) is not None:
        return lambda call: composite(*call.args, **call.kwargs)
    if op is torch.ops.aten.mm.default:
        return products.product
    return _RULE_BY_NAME.get(op_name(op)) or (rowwise.elementwise if is_elementwise(op) else None)


def _on_whole(call: Call) -> Any:
    """The rule of last resort."""
    schema = _torch_private.schema(call.op)
    only_reads = call.op.namespace == "aten" and not call.written
    only_reads = only_reads and not any(result.alias_info for result in schema.returns)
    plain = [_plain(tensor, only_reads) for tensor in call.tensors]
    result = call.invoke(plain)
    originals = {id(own): tensor for own, tensor in zip(plain, call.tensors, strict=True)}
    for own, tensor in zip(plain, call.tensors, strict=True):
        if isinstance(tensor, LazyTensor) and not only_reads and not own.is_set_to(tensor._plain_alias()):
            moved = over_plain(own)  # by `t_`, `resize_` or `set_`
            _torch_private.set_layout(tensor, moved)
            tensor._storage = moved._storage
    if isinstance(result, list | tuple):
        return type(result)([originals.get(id(item), item) for item in result])
    return originals.get(id(result), result)


def _plain(tensor: torch.Tensor, only_reads: bool) -> torch.Tensor:
    if not isinstance(tensor, LazyTensor):
        return tensor
    storage = tensor._storage
    is_small = tensor.nbytes * _PARTIAL_SHARE <= storage.nbytes and storage.partial_reads < _MAX_PARTIAL_READS
    if only_reads and is_small and (matrix := as_matrix(tensor)) is not None:
        storage.partial_reads += 1
        return torch.empty_like(meta_like(tensor), device=tensor.device).copy_(
            evaluate(matrix).view(tensor.shape)
        )
    return tensor._plain_alias()
