"""Ops that change how bytes are seen, and move none."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from offload_core import _torch_private
from offload_core._errors import UnsupportedError
from offload_core._tensor.call import Call, op_name, run
from offload_core._tensor.layout import byte_range
from offload_core._tensor.paged import PagedTensor, adopt, meta_like, view_of, wrap
from offload_core._torch_private import Op

# By identity here and in `dispatch`, because an op hashes in Python.
_ALIASES = {id(getattr(torch.ops.aten, name).default) for name in ("detach", "alias", "lift_fresh")}
_CACHED_TYPES = frozenset({int, list})


def view(call: Call) -> Any:
    """For a view of a plain tensor that has a paged one among its other arguments. The rest go to `of`."""
    return run(call)


def of(op: Op, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    base, *rest = args
    handle = base._handle
    if handle.pager.guard.refusal is not None:
        handle.pager.check_usable()
    if id(op) in _ALIASES:
        layouts = base
    elif kwargs or base.is_complex() or base.is_neg() or not _CACHED_TYPES.issuperset(map(type, rest)):
        layouts = op(meta_like(base), *rest, **kwargs)
    else:
        geometry = base.dtype, handle.block.nbytes, base.shape, base.stride(), base.storage_offset()
        if rest:
            rest = [tuple(value) if type(value) is list else value for value in rest]
        layouts = _layouts(_torch_private.kernel_of(op), geometry, *rest)
    if isinstance(layouts, torch.Tensor):
        return wrap(handle, layouts, base.device, base._view_class)
    return [view_of(base, layout) for layout in layouts]


@functools.lru_cache(maxsize=4096)
def _layouts(kernel: Callable[..., Any], geometry: tuple[Any, ...], *args: Any) -> Any:
    dtype, nbytes, *layout = geometry
    return kernel(
        torch.empty(nbytes // dtype.itemsize, dtype=dtype, device="meta").as_strided(*layout), *args
    )


def view_in_place(call: Call) -> torch.Tensor:
    """`t_`, `squeeze_`, `resize_` and their like."""
    tensor: torch.Tensor = call.args[0]
    layouts = [meta_like(t) if isinstance(t, PagedTensor) else t for t in call.tensors]
    if not isinstance(tensor, PagedTensor):
        return tensor.resize_(layouts[1].shape, **call.kwargs)  # `resize_as_`
    call.invoke(layouts)
    layout = layouts[0]
    if layout.numel() and byte_range(layout)[1] > tensor._handle.block.nbytes:
        raise UnsupportedError(
            f"{op_name(call.op)} cannot grow a paged tensor in place. Assign a larger tensor to its .data instead."
        )
    _torch_private.set_layout(tensor, view_of(tensor, layout))
    return tensor


def set_(call: Call) -> torch.Tensor:
    """Point a tensor at other bytes; either side may be paged."""
    tensor, *rest = call.args
    if not isinstance(tensor, PagedTensor):
        result: torch.Tensor = call.invoke([tensor, rest[0]._plain_alias()])
        return result
    source = rest[0] if rest else None
    if not isinstance(source, PagedTensor):
        plain = call.op(torch.empty(0, dtype=tensor.dtype, device=tensor.device), *rest, **call.kwargs)
        source = adopt(tensor._handle.pager, plain, tensor._handle.block.kind)
    elif source.dtype != tensor.dtype or source.device != tensor.device:
        raise RuntimeError(
            f"Could not set a {tensor.dtype} tensor on {tensor.device} to a {source.dtype} one on {source.device}"
        )
    _torch_private.set_layout(tensor, source)
    tensor._handle = source._handle
    return tensor


def is_set_to(call: Call) -> bool:
    first, second = call.args
    if len(call.paged) == 1:
        return call.paged[0]._handle.block.is_aliased and run(call)
    layouts = {(tensor.storage_offset(), tensor.shape, tensor.stride()) for tensor in call.args}
    return first._handle is second._handle and len(layouts) == 1
