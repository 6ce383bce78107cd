"""Runs the updates of bitsandbytes' and torchao's low-bit optimizers on paged state, with their own kernels."""

import contextlib
import functools
import inspect
import math
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import torch

from offload_core._integrations._patching import Function, ModulePatch, hooks_into, wrapped
from offload_core._paging.block import Kind
from offload_core._sizes import MIB
from offload_core._tensor.call import budget_of
from offload_core._tensor.paged import PagedTensor, pager_of, plain_copy
from offload_core._tensor.subclasses import page_in_place
from offload_core._tensor.weights import inner_tensors, is_wrapper, rewrap

_BITSANDBYTES_BLOCK = 256
# Each new shape costs torchao a compilation, so only large weights are cut.
_MIN_TILE_ELEMENTS = MIB // 4
_BYTES_PER_ELEMENT = 32  # of the operands, and of a kernel's temporaries in fp32

_signature = functools.cache(inspect.signature)


def _tiles(weight: PagedTensor, length: int, block: int) -> Iterator[slice]:
    """Of `length` equal parts of the weight, in whole blocks, since each block has a scale."""
    width = weight.numel() // length
    unit = block // math.gcd(block, width)
    elements = max(budget_of(weight) // _BYTES_PER_ELEMENT, _MIN_TILE_ELEMENTS)
    step = max(elements // (unit * width), 1) * unit
    return (slice(start, min(start + step, length)) for start in range(0, length, step))


def _page_state(weight: PagedTensor, *state: torch.Tensor | None) -> None:
    for tensor in state:
        if tensor is not None:
            page_in_place(pager_of(weight), tensor, Kind.OPTIMIZER)


def _paged_like_the_weight(
    new_state: Function, optimizer: object, /, p: torch.Tensor, dtype: torch.dtype = torch.float32
) -> Any:
    """`PagedAdamW` would take unified memory, which is outside the budgets."""
    return torch.zeros_like(p, dtype=dtype) if isinstance(p, PagedTensor) else new_state(optimizer, p, dtype)


def _update_in_blocks(update: Function, /, *args: Any, **kwargs: Any) -> None:
    given = _signature(update).bind(*args, **kwargs).arguments
    weight, state = given["p"], given["state1"]
    if not (isinstance(weight, PagedTensor) and state.shape == weight.shape and state.is_contiguous()):
        update(*args, **kwargs)
        return
    _page_state(weight, given["absmax1"], given["absmax2"])
    for tile in _tiles(weight, weight.numel(), _BITSANDBYTES_BLOCK):
        blocks = slice(tile.start // _BITSANDBYTES_BLOCK, math.ceil(tile.stop / _BITSANDBYTES_BLOCK))
        cuts = dict.fromkeys(("g", "p", "state1", "state2"), tile) | {"absmax1": blocks, "absmax2": blocks}
        parts = {name: given[name].view(-1)[cut] for name, cut in cuts.items() if given[name] is not None}
        # The kernel declares the gradient written, which would send it to disk once more.
        update(**given | parts | {"g": _plain(parts["g"])})


@contextlib.contextmanager
def _torchao_hooks(module: ModuleType) -> Iterator[None]:
    """Its step compiles the update as one graph, which cannot hold a paged op. So it gets a torch of its own."""

    def compile(function: Function, **options: Any) -> Function:
        return functools.partial(_on_plain_copies, torch.compile(function, **options))

    own_torch = ModuleType(torch.__name__)
    vars(own_torch).update(vars(torch), compile=compile)
    with wrapped(module, "torch", lambda _: own_torch):  # type: ignore[arg-type, return-value]
        yield


def _on_plain_copies(update: Function, weight: torch.Tensor, *rest: Any) -> None:
    if not isinstance(weight, PagedTensor) or weight.dim() == 0:
        update(weight, *rest)
        return
    gradient, step, *moments = rest[:5]
    _page_state(weight, *moments)
    operands = [weight, gradient, *moments]
    tiles = list(_tiles(weight, len(weight), getattr(moments[0], "block_size", 1)))
    for tile in tiles:
        parts = [t if t is None or len(tiles) == 1 else t[tile] for t in operands]
        copies = [part if part is None else _plain(part) for part in parts]
        update(*copies[:2], step, *copies[2:], *rest[5:])
        for part, copy in zip(parts, copies, strict=True):
            if part is not None and copy is not None and part is not parts[1]:
                _copy_back(part, copy)


def _plain(tensor: torch.Tensor) -> torch.Tensor:
    if is_wrapper(tensor):
        return rewrap(tensor, {name: _plain(inner) for name, inner in inner_tensors(tensor).items()})
    return plain_copy(tensor) if isinstance(tensor, PagedTensor) else tensor


def _copy_back(tensor: torch.Tensor, copy: torch.Tensor) -> None:
    if is_wrapper(tensor):
        for name, inner in inner_tensors(tensor).items():
            _copy_back(inner, getattr(copy, name))
    elif copy is not tensor:
        tensor.copy_(copy)


patches = [
    hooks_into(
        "bitsandbytes.optim.optimizer",
        {
            "F.optimizer_update_8bit_blockwise": _update_in_blocks,
            "Optimizer8bit.get_state_buffer": _paged_like_the_weight,
        },
    ),
    ModulePatch("torchao.optim.adam", _torchao_hooks),
]
