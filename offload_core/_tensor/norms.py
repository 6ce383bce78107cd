"""Once a norm has been asked of a gradient, later gradients have theirs taken on their way into the cache."""

from typing import cast

import torch

from offload_core._paging.handle import Handle

# Whether it is `_foreach_norm`, and its `dtype` argument. Each form adds up in its own order.
Form = tuple[bool, torch.dtype | None]


def remember(handle: Handle, values: torch.Tensor) -> None:
    """In the form that was last asked for. It lasts until the block is written."""
    if handle.pager.norm_form is None:
        return
    is_foreach, dtype = cast(Form, handle.pager.norm_form)
    if dtype is not None and torch.promote_types(values.dtype, dtype) != dtype:
        dtype = None
    if is_foreach:
        handle.norm = (True, dtype), torch.ops.aten._foreach_norm.Scalar([values], 2, dtype)[0]
    else:
        handle.norm = (False, dtype), torch.linalg.vector_norm(values, dtype=dtype)


def recall(handle: Handle, form: Form, dtype: torch.dtype) -> torch.Tensor | None:
    """`dtype` is that of the tensor whose norm is asked for."""
    handle.pager.norm_form = form
    if handle.norm is None or handle.norm[0] != form or handle.norm[1].dtype != (form[1] or dtype):
        return None
    return handle.norm[1].clone()
