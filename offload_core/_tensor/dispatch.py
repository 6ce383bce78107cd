"""Chooses the rule for each op, from its schema and tags where they say enough."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from offload_core import _torch_private
from offload_core._errors import UnsupportedError
from offload_core._interrupts import interrupts_held
from offload_core._paging.block import Access, Kind
from offload_core._tensor import (
    clipping,
    creation,
    derived,
    elementwise,
    matmul,
    reductions,
    rows,
    shortcut,
    views,
)
from offload_core._tensor.call import Call, op_name, run
from offload_core._tensor.layout import broadcasts_to
from offload_core._tensor.lazy import head
from offload_core._tensor.paged import PagedTensor
from offload_core._torch_private import Op

Rule = Callable[[Call], Any]

_NAMED_RULES: dict[Rule, str] = {
    views.view: "_unsafe_view unsafe_split unsafe_split_with_sizes",  # views, though their schemas deny it
    views.view_in_place: "resize_ resize_as_",
    views.set_: "set_",
    views.is_set_to: "is_set_to",
    creation.copy: "_to_copy clone",
    creation.filled_like: "empty_like full_like ones_like zeros_like",
    creation.from_layout: "new_empty new_empty_strided new_full new_ones new_zeros",
    creation.random_like: "rand_like randint_like randn_like",
    creation.join: "cat stack",
    elementwise.elementwise: "copy_ fill_ masked_fill_",
    elementwise.index_put_: "index_put_",
    elementwise.zero_: "zero_",
    elementwise.random_fill: "normal_ uniform_",
    elementwise.for_each: "_amp_foreach_non_finite_check_and_unscale_ _foreach_copy_ "
    "_fused_adagrad_ _fused_adam_ _fused_adamw_ _fused_sgd_",
    reductions.reduce_each: "_foreach_max _foreach_powsum",
    elementwise.zero_each: "_foreach_zero_",
    clipping.norm: "linalg_vector_norm",
    clipping.norm_each: "_foreach_norm",
    clipping.multiply: "mul_",
    clipping.multiply_each: "_foreach_mul_",
    matmul.grouped_product: "_grouped_mm",
    rows.look_up: "_embedding_bag _embedding_bag_forward_only embedding index index_select",
    (lambda call: False): "is_pinned",
    (lambda call: None): "record_stream",
}
_RULE_BY_NAME = {name: rule for rule, names in _NAMED_RULES.items() for name in names.split()}
_DERIVING_RULES = (creation.copy, elementwise.elementwise, clipping.multiply)
_PRODUCTS = {"addmm", "addmv", "baddbmm", "bmm", "mm", "mv"}
_COLLECTIVE_NAMESPACES = {"c10d", "_c10d_functional", "c10d_functional"}
_plans: dict[int, tuple[Op, Rule, bool]] = {}  # holding the op keeps its identity from being reused


def dispatch(op: Op, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    _, rule, only_reads = _plans.get(id(op)) or _plan_for(op)
    if rule is views.view and isinstance(args[0], PagedTensor):
        return views.of(op, args, kwargs)
    if not only_reads:
        return _apply(rule, op, args, kwargs)
    if rule is matmul.product:  # inline, so that the usual product pays for no call
        shape = args[-1].shape
        if shape[2:] and (stack := derived.of_stacks(Call(op, args, kwargs))) is not None:
            return stack
        is_widening = shape[1:] and shape[1] > head.MIN_WIDENING * shape[0]
        if is_widening and (logits := head.lazy_product(op, args, kwargs)) is not None:
            return logits
    try:
        result = shortcut.read(op, args, kwargs, is_product=rule is matmul.product)
        return _apply(rule, op, args, kwargs) if result is shortcut.NOT_TAKEN else result
    except torch.OutOfMemoryError:
        pager = next(value for value in args if isinstance(value, PagedTensor))._handle.pager
        if not pager.give_back_device_memory():
            raise
    return _apply(rule, op, args, kwargs)


def _apply(rule: Rule, op: Op, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    call, remote = Call(op, args, kwargs), None
    for tensor in call.tensors:
        if isinstance(tensor, PagedTensor):
            tensor._handle.pager.check_usable()
            remote = remote or tensor._handle.block.remote
        elif type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
            return NotImplemented  # another subclass unwraps itself first, and the op comes back here
    with interrupts_held:
        if rule in _DERIVING_RULES and (result := derived.of_elements(call)) is not None:
            return result
        return rule(call) if remote is None else remote.dispatch(call, rule)


def _plan_for(op: Op) -> tuple[Op, Rule, bool]:
    rule = _rule_for(op)
    reading_rules = (run, creation.any_other, matmul.product, rows.look_up, reductions.reduce)
    plan = _plans[id(op)] = op, rule, rule in reading_rules and shortcut.suits(op)
    return plan


def _rule_for(op: Op) -> Rule:
    name, schema = op_name(op), _torch_private.schema(op)
    if op.namespace in _COLLECTIVE_NAMESPACES:
        return _collective
    # Without autograd, as in inference mode, these arrive whole, and may return views.
    if (composite := _torch_private.composite_kernel(op)) is not None:
        return functools.partial(_decompose, composite)
    if any(argument.is_out for argument in schema.arguments):
        return _into_outputs
    if any(isinstance(result.type, torch.ClassType) for result in schema.returns):
        return creation.keeps_operands
    if op.namespace != "aten":
        return run
    if name in _RULE_BY_NAME:
        return _RULE_BY_NAME[name]
    if torch.Tag.inplace_view in op.tags:
        return views.view_in_place
    if op.is_view:
        return views.view
    if name in _PRODUCTS and schema.overload_name == "":
        return matmul.product
    if elementwise.is_elementwise(op):
        return elementwise.elementwise
    if name.startswith("_foreach_") and _has_elementwise_form(name.removeprefix("_foreach_").rstrip("_")):
        return elementwise.for_each
    return reductions.reduce if name in reductions.NAMES else creation.any_other


def _decompose(composite: Callable[..., Any], call: Call) -> Any:
    if _torch_private.has_own_kernel(call.op, call.paged[0].device.type):
        return run(call)
    return composite(*call.args, **call.kwargs)


def _has_elementwise_form(name: str) -> bool:
    packet = getattr(torch.ops.aten, name, None)
    return packet is not None and any(
        elementwise.is_elementwise(getattr(packet, form)) for form in packet.overloads()
    )


def _into_outputs(call: Call) -> Any:
    """`out=` may resize its tensors, which cache memory cannot do, so the op writes to plain ones first."""
    outputs = call.written
    shape = outputs[0].shape if outputs else None
    inputs = call.tensors[: len(call.tensors) - len(outputs)]
    has_its_shape = any(t.shape == shape for t in inputs) and all(
        broadcasts_to(t, outputs[0].shape) for t in inputs
    )
    if has_its_shape and elementwise.is_elementwise(call.op):
        return elementwise.elementwise(call)
    stand_ins = [
        torch.empty(0, dtype=t.dtype, device=t.device)
        if isinstance(t, PagedTensor) and a is Access.OVERWRITE
        else t
        for t, a in zip(call.tensors, call.accesses, strict=True)
    ]
    run(call, stand_ins)
    for tensor, stand_in in zip(call.tensors, stand_ins, strict=True):
        if stand_in is not tensor:
            if tensor.shape != stand_in.shape:
                tensor.resize_(stand_in.shape)
            tensor.copy_(stand_in)
    if not _torch_private.schema(call.op).returns:
        return None
    return outputs[0] if len(outputs) == 1 else tuple(outputs)


def _collective(call: Call) -> Any:
    """It holds the memory that it is given until it is done. Weights and gradients would all stay so."""
    handles = [tensor._handle for tensor in call.paged]
    if all((h.is_buffer or h.block.kind is Kind.OTHER) and h.block.remote is None for h in handles):
        return call.invoke([t._plain_alias() if isinstance(t, PagedTensor) else t for t in call.tensors])
    raise UnsupportedError(
        f"{op_name(call.op)} cannot run on a paged weight or its gradient: a collective goes on using memory after "
        "it returns. To train on several ranks, make the Engine after init_process_group(), and it averages the "
        "gradients of an ordinary loop. For anything else, copy the tensor into a plain one."
    )
