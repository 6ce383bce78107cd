"""Paged keys or values that can grow by a token without being rewritten.

They are stored token after token, with room to spare, and shown as a view of the shape (batch, heads, tokens, width).
"""

import math
import sys
from collections.abc import Hashable

import torch

from offload_core._interrupts import interrupts_held
from offload_core._paging.block import Access, Kind, Span
from offload_core._paging.handle import Handle, Pending, new_block
from offload_core._paging.pager import Pager
from offload_core._sizes import KIB
from offload_core._tensor.layout import flat_bytes
from offload_core._tensor.paged import PagedTensor, handle_of, wrap
from offload_core._tensor.passes import note_use
from offload_core._tensor.tiles import tile_bytes_in

# A write moves whole pages, so new tokens wait in plain memory until there are this many.
_TOKENS_PER_WRITE = 16
# With pages of at most this share of a buffer, a write leaves most of it alone, and the spare room is not read.
_PARTS, _LEAST_PART_BYTES = 8, 128 * KIB
# A full buffer is replaced by a longer one. Growing by a share keeps the cost of that constant for each token.
_SPARE_SHARE, _LEAST_SPARE_TOKENS = 4, 64


class _Unwritten(Pending):
    """What the block still lacks. Any op on a view of it has that written first."""

    def __init__(self, tail: torch.Tensor) -> None:
        self.first = self.stored = 0  # the tokens in between are in the block
        self.tail = tail  # those that follow
        # For each stored token, the row that each sequence finds it in. Beam search changes that at every step.
        self.rows: torch.Tensor | None = None

    @property
    def token_bytes(self) -> int:
        return math.prod(self.tail.shape[1:]) * self.tail.itemsize

    def read(self, handle: Handle) -> torch.Tensor:
        count = self.stored - self.first
        tokens = self.tail.new_empty(count + len(self.tail), *self.tail.shape[1:])
        if count:
            _read(handle, self.first * self.token_bytes, flat_bytes(tokens[:count]))
        if self.rows is not None:
            positions = torch.arange(count, device=tokens.device)[:, None]
            tokens[:count] = tokens[positions, self.rows[self.first : self.stored]]
        tokens[count:] = self.tail
        return tokens

    def write_tail(self, handle: Handle) -> None:
        if not len(self.tail):
            return
        _write(handle, self.stored * self.token_bytes, flat_bytes(self.tail))
        if self.rows is not None:
            self.rows = torch.cat([self.rows[: self.stored], _own_rows(self.tail, len(self.tail))])
        self.stored, self.tail = self.stored + len(self.tail), self.tail[:0].clone()

    def resolve(self, handle: Handle) -> None:
        with handle.pager.guard.lock, interrupts_held, torch.no_grad():
            if self.rows is not None:  # by way of the tail, so that a write that fails can be repeated
                self.tail, self.stored, self.rows = self.read(handle), self.first, None
            self.write_tail(handle)
            handle.pending = None

    def can_resolve(self) -> bool:
        return True

    def is_moot_once_overwritten(self) -> bool:
        return False


class TokenBuffer:
    """Only a buffer that is `unshared` may be changed, since its views must keep their values."""

    def __init__(self, pager: Pager, states: torch.Tensor, stable_key: Hashable) -> None:
        tokens = _by_token(states)
        capacity = len(tokens) + max(len(tokens) // _SPARE_SHARE, _LEAST_SPARE_TOKENS)
        self._layout = torch.empty(capacity, *tokens.shape[1:], dtype=tokens.dtype, device="meta")
        self._device = states.device
        # As a stack of matrices, each of which gets pages of its own.
        parts = min(max(self._layout.nbytes // _LEAST_PART_BYTES, 1), _PARTS)
        shape = (parts, -(-capacity // parts), tokens[0].numel())
        self._handle = new_block(
            pager, self._layout.nbytes, shape, tokens.itemsize, kind=Kind.OTHER, stable_key=stable_key
        )
        self._unwritten = _Unwritten(tokens)
        self._unwritten.resolve(self._handle)
        self._own_references = sys.getrefcount(self._handle)

    @property
    def is_unshared(self) -> bool:
        """Each view holds the handle, however it was derived."""
        return sys.getrefcount(self._handle) == self._own_references and not self._handle.block.is_aliased

    def view(self, tokens: range | None = None) -> PagedTensor:
        if tokens is None:
            tokens = range(self._unwritten.first, self._unwritten.stored + len(self._unwritten.tail))
        return wrap(self._handle, self._layout[tokens.start : tokens.stop].movedim(0, 2), self._device)

    def tokens_of(self, states: torch.Tensor) -> range | None:
        """Which tokens `states` shows, if it is the view or a slice of its tokens."""
        if not isinstance(states, PagedTensor) or handle_of(states) is not self._handle:
            return None
        state, whole = self._unwritten, self._layout.movedim(0, 2)
        first, rest = divmod(int(states.storage_offset()), whole.stride(2))
        if rest or states.stride() != whole.stride() or not self._suits(states) or states.requires_grad:
            return None
        stop = first + states.size(2)
        is_held = state.first <= first <= stop <= state.stored + len(state.tail)
        return range(first, stop) if is_held and self._handle.pending in (None, state) else None

    def read(self, tokens: range) -> torch.Tensor:
        """A plain copy."""
        with self._handle.pager.guard.lock:
            self._handle.pager.check_usable()
            first, held = self._unwritten.first, self._unwritten.read(self._handle)
            return held[tokens.start - first : tokens.stop - first].movedim(0, 2)

    def keep(self, tokens: range) -> None:
        state = self._unwritten
        with self._handle.pager.guard.lock:
            state.tail = state.tail[max(tokens.start - state.stored, 0) : max(tokens.stop - state.stored, 0)]
            state.first, state.stored = tokens.start, min(max(state.stored, tokens.start), tokens.stop)
            if state.first == state.stored:
                state.rows = None

    def append(self, states: torch.Tensor, length: int) -> bool:
        """Add tokens, and keep the last `length`. False if they do not fit."""
        state, handle = self._unwritten, self._handle
        with handle.pager.guard.lock, interrupts_held:
            stop = state.stored + len(state.tail) + states.size(2)
            if not self._suits(states) or stop > len(self._layout) or stop - length < state.first:
                return False
            state.tail, handle.pending = torch.cat([state.tail, _by_token(states)]).contiguous(), state
            self.keep(range(stop - length, stop))
            if len(state.tail) >= _TOKENS_PER_WRITE:
                state.write_tail(handle)
        return True

    def reorder(self, rows: torch.Tensor) -> None:
        """`index_select` along the batch, which keeps its size."""
        state, rows = self._unwritten, rows.to(self._device)
        with self._handle.pager.guard.lock, interrupts_held:
            stored_rows = _own_rows(state.tail, state.stored) if state.rows is None else state.rows
            state.tail, state.rows = state.tail.index_select(1, rows), stored_rows.index_select(1, rows)
            self._handle.pending = state

    def _suits(self, states: torch.Tensor) -> bool:
        shape = (*states.shape[:2], *states.shape[3:])
        return (shape, states.dtype) == (self._layout.shape[1:], self._layout.dtype)


def _by_token(states: torch.Tensor) -> torch.Tensor:
    return states.movedim(2, 0).contiguous()


def _own_rows(tokens: torch.Tensor, count: int) -> torch.Tensor:
    return torch.arange(tokens.size(1), device=tokens.device).expand(count, -1)


def _tiles(handle: Handle, start: int, stop: int, access: Access) -> list[Span]:
    """Those that the bytes touch, whole: the recorded order knows a use by its range, which must not change."""
    settings, block, on_device = handle.pager.settings, handle.block, handle.pager.device_cache is not None
    tile_bytes = tile_bytes_in(
        settings.device_bytes if on_device else settings.host_bytes, on_device=on_device
    )
    tiles = Span(block, 0, block.nbytes, access, on_device).split(tile_bytes)
    return [tile for tile in tiles if tile.start < stop and start < tile.stop]


def _read(handle: Handle, start: int, memory: torch.Tensor) -> None:
    pager, stop = handle.pager, start + len(memory)
    for tile in _tiles(handle, start, stop, Access.READ):
        low, high = max(start, tile.start), min(stop, tile.stop)
        with pager.pin(note_use(pager, "read tokens"), [tile]) as (window,):
            memory[low - start : high - start].copy_(window.bytes(low, high))


def _write(handle: Handle, start: int, memory: torch.Tensor) -> None:
    pager, stop = handle.pager, start + len(memory)
    handle.note_write()
    for tile in _tiles(handle, start, stop, Access.OVERWRITE):
        low, high = max(start, tile.start), min(stop, tile.stop)
        span = Span(tile.block, low, high, tile.access, tile.on_device)
        with pager.pin(note_use(pager, "write tokens"), [span]) as (window,):
            window.bytes(low, high).copy_(memory[low - start : high - start])
