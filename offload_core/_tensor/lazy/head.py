"""Decides which products are lazy: those with a head, when their result is too large to be worth keeping."""

import math
import weakref
from collections.abc import Sequence
from typing import Any

import torch

from offload_core import _torch_private
from offload_core._paging.pager import Pager
from offload_core._sizes import GIB, MIB
from offload_core._tensor.call import budget_of
from offload_core._tensor.lazy.recipes import Product, Tiling
from offload_core._tensor.lazy.tensor import LazyTensor, new_lazy
from offload_core._tensor.paged import PagedTensor, is_ordinary
from offload_core._torch_private import Op

MIN_WIDENING = 4
# Sizes are those in fp32, which is what a loss works in.
_MIN_BYTES, MIN_LAZY_BYTES = 64 * MIB, 16 * MIB
# A batch passes over the whole weight, which may come from disk.
_MIN_BATCH_ROWS, MAX_BATCH_BYTES = 128, 2 * GIB
_MAX_HOST_TILE_BYTES, _MAX_DEVICE_TILE_BYTES = 8 * MIB, 256 * MIB
_PRODUCTS = (torch.ops.aten.mm.default, torch.ops.aten.addmm.default)

_widest_inputs: weakref.WeakKeyDictionary[Pager, int] = weakref.WeakKeyDictionary()


def note_widths(pager: Pager, module: torch.nn.Module) -> None:
    """What an MLP widens, another of its weights takes in, or half of it if it is gated. Nothing takes in logits."""
    matrices = (weight for weight in module.parameters() if not torch.nn.parameter.is_lazy(weight))
    widths = [weight.size(-1) for weight in matrices if weight.dim() > 1]
    _widest_inputs[pager] = max([_widest_inputs.get(pager, 0), *widths])


def is_head(outputs: int, inputs: int, widest_inputs: int) -> bool:
    return outputs > max(MIN_WIDENING * inputs, 2 * widest_inputs)


def room_for_logits(budget_bytes: int, reserve_bytes: int, activation_bytes: int | None) -> int:
    """Logits up to this size are whole, and a batch of larger ones is no larger."""
    room_bytes = max(budget_bytes // 2, min(_MIN_BYTES, reserve_bytes))
    return room_bytes if activation_bytes is None else min(room_bytes, activation_bytes)


def lazy_product(op: Op, args: Sequence[Any], kwargs: dict[str, Any]) -> LazyTensor | None:
    *addend, inputs, right = args
    if not isinstance(right, PagedTensor) or inputs.dim() != 2 or right.dim() != 2:
        return None
    height, width, pager = inputs.shape[0], right.shape[1], right._handle.pager
    if 4 * height * width <= MIN_LAZY_BYTES or (tiling := _tiling(right, height, width)) is None:
        return None
    is_of_linear = right.stride() == (1, len(right))
    is_of_head = is_of_linear and is_head(width, len(right), _widest_inputs.get(pager, width))
    is_usual = (
        op in _PRODUCTS
        and not kwargs
        and is_ordinary(inputs)
        and inputs.size(1) == len(right) > 0
        and right.is_floating_point()
        and all((tensor.dtype, tensor.device) == (right.dtype, right.device) for tensor in args)
        and all(t.shape == (width,) and (is_ordinary(t) or isinstance(t, PagedTensor)) for t in addend)
    )
    if not (is_of_head and is_usual) or _torch_private.is_transform_active():
        return None
    pager.check_usable()
    if pager.is_capturing():
        return None
    weight = right.t()
    assert isinstance(weight, PagedTensor)
    return new_lazy(Product(inputs, weight, addend[0] if addend else None, tiling), (height, width))


def _tiling(weight: PagedTensor, height: int, width: int) -> Tiling | None:
    """None if the result is small enough to be whole, which a batch always is."""
    row_bytes, pager = 4 * width, weight._handle.pager
    reserve_bytes = pager.activation_budget.reserve_bytes
    room_bytes = room_for_logits(budget_of(weight), reserve_bytes, pager.settings.activation_bytes)
    batch_rows = max(min(room_bytes, MAX_BATCH_BYTES) // row_bytes, _MIN_BATCH_ROWS)
    if height * row_bytes <= room_bytes:
        return None
    batch_rows = math.ceil(height / max(math.ceil(height / batch_rows), 2))
    tile_bytes = (
        _MAX_HOST_TILE_BYTES if weight.is_cpu else min(max(room_bytes // 8, MIB // 4), _MAX_DEVICE_TILE_BYTES)
    )
    tiles = math.ceil(batch_rows / max(tile_bytes // row_bytes, 1))
    tile_rows = math.ceil(batch_rows / tiles)
    return Tiling(weight.device, tile_rows * tiles, tile_rows)
