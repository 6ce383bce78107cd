"""Runs an op on plain tensors over the caches' memory: the rule that is right for any op."""

import contextlib
import functools
import itertools
import time
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import torch

from offload_core import _torch_private
from offload_core._errors import UnsupportedError
from offload_core._paging.block import Access, Block, Span, Window
from offload_core._paging.handle import Recomputed
from offload_core._paging.pager import Pager
from offload_core._tensor.layout import CPU, byte_range, is_dense
from offload_core._tensor.paged import PagedTensor, plain_over
from offload_core._tensor.passes import note_use
from offload_core._torch_private import Op

# In-place ops that write every element of their target and read none.
_OVERWRITING = {
    "copy_", "fill_", "zero_", "uniform_", "normal_", "random_", "bernoulli_", "_foreach_copy_", "_foreach_zero_"
}  # fmt: skip
# Batch norm writes these without saying so in its schema.
_SILENTLY_WRITTEN = {"running_mean", "running_var"}


@functools.cache
def _accesses(op: Op) -> dict[int | str, Access]:
    """How the op uses each argument, by position and by name."""
    accesses: dict[int | str, Access] = {}
    for position, argument in enumerate(_torch_private.schema(op).arguments):
        if argument.alias_info is not None and argument.alias_info.is_write:
            replaced = argument.is_out or op_name(op) in _OVERWRITING
            access = Access.OVERWRITE if replaced else Access.UPDATE
        else:
            access = Access.UPDATE if argument.name in _SILENTLY_WRITTEN else Access.READ
        accesses[position] = accesses[argument.name] = access
    return accesses


@functools.cache
def _non_blocking_position(op: Op) -> int | None:
    names = [argument.name for argument in _torch_private.schema(op).arguments]
    return names.index("non_blocking") if "non_blocking" in names else None


def op_name(op: Op) -> str:
    return str(op.overloadpacket.__name__)


class Call:
    """An op and its arguments, with the tensors among them listed so that others can stand in."""

    def __init__(self, op: Op, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        # A copy that outlived the op would go on using cache memory.
        if (position := _non_blocking_position(op)) is not None:
            args = [False if index == position else value for index, value in enumerate(args)]
            kwargs = {name: value for name, value in kwargs.items() if name != "non_blocking"}
        self.op, self.args, self.kwargs = op, args, kwargs
        self.tensors: list[torch.Tensor] = []
        self.accesses: list[Access] = []
        accesses = _accesses(op)
        given: list[tuple[int | str, Any]] = [*enumerate(args), *kwargs.items()]
        for key, value in given:
            for item in value if isinstance(value, list | tuple) else (value,):
                if isinstance(item, torch.Tensor):
                    self.tensors.append(item)
                    self.accesses.append(accesses[key])

    @property
    def paged(self) -> list[PagedTensor]:
        return [tensor for tensor in self.tensors if isinstance(tensor, PagedTensor)]

    @property
    def written(self) -> list[torch.Tensor]:
        return [t for t, access in zip(self.tensors, self.accesses, strict=True) if access is not Access.READ]

    def argument(self, name: str) -> Any:
        for position, argument in enumerate(_torch_private.schema(self.op).arguments):
            if argument.name == name:
                given = position < len(self.args)
                return self.args[position] if given else self.kwargs.get(name, argument.default_value)
        return None

    def without_tensors(self) -> "Call":
        """To be invoked later, without keeping them alive."""
        blanks = itertools.repeat(torch.empty(0))
        args = [_replaced(value, blanks) for value in self.args]
        return Call(self.op, args, {name: _replaced(value, blanks) for name, value in self.kwargs.items()})

    def invoke(self, tensors: Sequence[torch.Tensor]) -> Any:
        stand_ins = iter(tensors)
        args = [_replaced(value, stand_ins) for value in self.args]
        kwargs = {name: _replaced(value, stand_ins) for name, value in self.kwargs.items()}
        return self.op(*args, **kwargs)


def _replaced(value: Any, stand_ins: Iterator[torch.Tensor]) -> Any:
    if isinstance(value, list | tuple):
        return [next(stand_ins) if isinstance(item, torch.Tensor) else item for item in value]
    return next(stand_ins) if isinstance(value, torch.Tensor) else value


def run(call: Call, tensors: Sequence[torch.Tensor] | None = None, *, on_host: bool = False) -> Any:
    """Run the op with all of its operands, or of these stand-ins for them, in memory at once."""
    tensors = call.tensors if tensors is None else tensors
    with resident(call.op, tensors, call.accesses, on_host=on_host) as plain:
        return detach_from_cache(call.invoke(plain), plain, tensors)


@contextlib.contextmanager
def resident(
    op: Hashable,
    tensors: Sequence[torch.Tensor],
    accesses: Sequence[Access],
    *,
    on_host: bool = False,
    as_they_are: bool = False,
) -> Iterator[list[torch.Tensor]]:
    """Plain tensors that are valid only inside the block. With `on_host`, paged ones are in the host cache.

    `as_they_are` is for pending work itself, which must see the bytes that it has yet to bring up to date.
    """
    for position, (tensor, access) in enumerate(zip(tensors, accesses, strict=True)):
        if isinstance(tensor, PagedTensor) and not as_they_are:
            if tensor._handle.pending is not None and access is Access.READ:
                tensors = _with_recomputed(tensors, position, on_host)
                if tensors[position] is not tensor:
                    continue
            tensor._handle.bring_up_to_date()
            if access is not Access.READ:
                tensor._handle.note_write()
    with contextlib.ExitStack() as pins:
        windows: dict[Block, Window] = {}
        grouped = _spans_by_pager(tensors, accesses, on_host)
        for span, window in _pinned(op, grouped, pins):
            windows[span.block] = window if span.access is Access.READ else _fenced(window, span)
        plain = [_plain(tensor, windows, on_host) for tensor in tensors]
        began = time.perf_counter()
        yield plain
        for pager, _ in grouped:
            pager.timeline.span("compute", op, began)


def _with_recomputed(tensors: Sequence[torch.Tensor], position: int, on_host: bool) -> Sequence[torch.Tensor]:
    """With plain values in the place of a tensor that is computed for each read."""
    tensor = tensors[position]
    assert isinstance(tensor, PagedTensor)
    if not isinstance(work := tensor._handle.pending, Recomputed) or not tensor.numel():
        return tensors
    tensor._handle.pager.check_usable()
    values = plain_over(work.window(*byte_range(tensor)), tensor)
    values = values.cpu() if on_host else values
    return [*tensors[:position], values, *tensors[position + 1 :]]


def _pinned(
    op: Hashable, grouped: list[tuple[Pager, list[Span]]], pins: contextlib.ExitStack
) -> Iterator[tuple[Span, Window]]:
    for pager, spans in grouped:  # first, while no pager is locked
        for span in spans:
            if span.block.remote is not None:
                yield span, pins.enter_context(span.block.remote.pin(note_use(pager, op), span))
    for pager, spans in grouped:
        if local := [span for span in spans if span.block.remote is None]:
            yield from zip(local, pins.enter_context(pager.pin(note_use(pager, op), local)), strict=True)


def footprint(tensors: Sequence[torch.Tensor]) -> int:
    """The cache memory that the paged ones among the tensors take when all are held at once."""
    grouped = _spans_by_pager(tensors, [Access.READ] * len(tensors), on_host=True)
    return sum(span.frame_bytes for _, spans in grouped for span in spans)


def fits(tensors: Sequence[torch.Tensor], budget_bytes: int) -> bool:
    """Whole blocks are quicker to add up than spans, and usually settle it."""
    whole_bytes = sum(t._handle.block.frame_bytes for t in tensors if isinstance(t, PagedTensor))
    return whole_bytes <= budget_bytes or footprint(tensors) <= budget_bytes


def budget_of(tensor: PagedTensor, *, on_host: bool = False) -> int:
    """The size of the cache that an op on this tensor runs in."""
    settings = tensor._handle.pager.settings
    return settings.host_bytes if on_host or tensor.is_cpu else settings.device_bytes


def _spans_by_pager(
    tensors: Sequence[torch.Tensor], accesses: Sequence[Access], on_host: bool
) -> list[tuple[Pager, list[Span]]]:
    spans: dict[Pager, dict[Block, Span]] = {}
    for tensor, access in zip(tensors, accesses, strict=True):
        if not isinstance(tensor, PagedTensor):
            continue
        pager, block = tensor._handle.pager, tensor._handle.block
        pager.check_usable()
        if tensor.numel() == 0:
            continue
        start, stop = byte_range(tensor)
        if stop > block.nbytes:
            raise UnsupportedError(f"A view reaches byte {stop} of a paged tensor that has {block.nbytes}.")
        if access is Access.OVERWRITE and not is_dense(tensor):
            access = Access.UPDATE
        by_block = spans.setdefault(pager, {})
        if (other := by_block.get(block)) is not None:
            start, stop = min(start, other.start), max(stop, other.stop)
            access = Access.READ if access is other.access is Access.READ else Access.UPDATE
        by_block[block] = Span(block, start, stop, access, on_device=not (on_host or tensor.is_cpu))
    # In one order for all threads, because each pager is a lock.
    return [(pager, list(spans[pager].values())) for pager in sorted(spans, key=id)]


def _fenced(window: Window, span: Span) -> Window:
    """A storage that ends with the span, so that an op that resizes its output fails instead of spilling."""
    if window.storage.device.type != "cpu":
        return window
    first = max(span.pages[0].start, -window.shift)
    return Window(window.storage[window.shift + first : window.shift + span.stop], -first)


def _plain(tensor: torch.Tensor, windows: dict[Block, Window], on_host: bool) -> torch.Tensor:
    if not isinstance(tensor, PagedTensor):
        return tensor
    if tensor.numel() == 0:
        return torch.empty(tensor.shape, dtype=tensor.dtype, device=CPU if on_host else tensor.device)
    return plain_over(windows[tensor._handle.block], tensor)


def detach_from_cache(result: Any, plain: Sequence[torch.Tensor], tensors: Sequence[torch.Tensor]) -> Any:
    """Cache memory is reused as soon as the op ends, so no result may refer to it."""
    if isinstance(result, list | tuple):
        return type(result)([detach_from_cache(item, plain, tensors) for item in result])
    if not isinstance(result, torch.Tensor):
        return result
    pairs = list(zip(plain, tensors, strict=True))
    for stand_in, tensor in pairs:
        if result is stand_in:
            return tensor
    is_composite = result.layout is not torch.strided or result.is_nested  # may hold an operand as a part
    if is_composite or any(
        isinstance(tensor, PagedTensor) and _torch_private.is_alias(result, stand_in)
        for stand_in, tensor in pairs
    ):
        return result.clone()
    return result
