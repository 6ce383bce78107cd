"""Reads of tensors that are at rest in a host cache with room for everything.

Then there is nothing to fetch, to evict or to learn, so the op runs with no bookkeeping.
"""

from collections.abc import Sequence
from typing import Any

import torch

from offload_core._tensor.call import detach_from_cache
from offload_core._tensor.paged import PagedTensor, plain_over
from offload_core._torch_private import Op, schema

NOT_TAKEN = object()
_PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)


def suits(op: Op) -> bool:
    """Whether the op writes nothing, and takes its tensors one by one, by position."""
    return not any(
        argument.alias_info is not None
        or argument.name.startswith("running_")
        or ("Tensor" in str(argument.type) and (argument.kwarg_only or "List" in str(argument.type)))
        for argument in schema(op).arguments
    )


def read(op: Op, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    pager = next(value for value in args if isinstance(value, PagedTensor))._handle.pager
    if not pager.is_usable or pager.is_oversubscribed or pager.timeline.is_recording:
        return NOT_TAKEN
    with pager.guard.lock:
        if pager.guard.is_busy:
            return NOT_TAKEN
        try:
            pager.guard.is_busy = True
            plain_args, stand_ins, originals = list(args), [], []
            for position, value in enumerate(args):
                if isinstance(value, PagedTensor):
                    handle = value._handle
                    window = handle.block.window
                    if (
                        window is None
                        or handle.pending is not None
                        or handle.pager is not pager
                        or not value.is_cpu
                    ):
                        return NOT_TAKEN
                    plain_args[position] = stand_in = plain_over(window, value)
                    stand_ins.append(stand_in)
                    originals.append(value)
                elif isinstance(value, torch.Tensor) and type(value) not in _PLAIN_TYPES:
                    return NOT_TAKEN
            return detach_from_cache(op(*plain_args, **kwargs), stand_ins, originals)
        finally:
            pager.guard.is_busy = False
