"""A layer of transformers' KV cache whose keys and values are paged between its calls.

Its own methods still do the work, on plain copies, so attention gets the very tensors that it would otherwise.
"""

import copyreg
import functools
from abc import ABC
from collections.abc import Hashable
from typing import Any

import torch
from torch.autograd import forward_ad

from offload_core._integrations._token_buffer import TokenBuffer
from offload_core._interrupts import interrupts_held
from offload_core._paging.block import Kind
from offload_core._paging.pager import Pager
from offload_core._tensor.paged import PagedTensor, is_ordinary, paged_copy
from offload_core._tensor.passes import untraced

NAMES = ("keys", "values")


def page_layer(layer: Any, pager: Pager, stable_key: Hashable, *, grows: bool) -> None:
    """In place. One that does not grow is read by attention as it is, so it keeps its layout."""
    with interrupts_held:
        layer._paging = _Paging(pager, stable_key, grows)
        layer.__class__ = _paged_class(layer.__class__)
    for name in NAMES:
        layer._paging.store(layer, name)


class _Paging:
    """Whatever fails, the layer's attributes have the right values, plain or paged."""

    def __init__(self, pager: Pager, stable_key: Hashable, grows: bool) -> None:
        self.pager, self.grows = pager, grows
        self.buffers: dict[str, TokenBuffer] = {}
        self._stable_key = stable_key

    def load(self, layer: Any, name: str) -> TokenBuffer | None:
        """Make the attribute plain. Returns the buffer that has the same tokens, if that may be changed."""
        buffer = self.buffers.get(name)
        tokens = None if buffer is None else buffer.tokens_of(getattr(layer, name))
        if buffer is None or tokens is None:
            setattr(layer, name, _plain(getattr(layer, name)))
            self.buffers.pop(name, None)
            return None
        setattr(layer, name, buffer.read(tokens))
        del self.buffers[name]
        if not buffer.is_unshared:
            return None
        buffer.keep(tokens)
        return buffer

    def store(self, layer: Any, name: str) -> None:
        states, stable_key = getattr(layer, name), (self._stable_key, name)
        if states is None or not is_ordinary(states):
            return
        if states.dim() != 4 or not states.numel() or states.device != self.pager.device:
            return
        if forward_ad.unpack_dual(states).tangent is not None:
            return
        if states.requires_grad:
            if torch.is_grad_enabled():
                setattr(layer, name, _PagedCopy.apply(states, self.pager))  # type: ignore[no-untyped-call]
        elif self.grows:
            self.show(layer, name, TokenBuffer(self.pager, states, stable_key))
        else:
            setattr(layer, name, paged_copy(self.pager, states, states.device, stable_key=stable_key))

    def show(self, layer: Any, name: str, buffer: TokenBuffer) -> None:
        self.buffers[name] = buffer
        setattr(layer, name, buffer.view())

    def append(self, layer: Any, name: str, buffer: TokenBuffer | None, states: torch.Tensor) -> bool:
        if buffer is None or not buffer.append(states, getattr(layer, name).size(2)):
            return False
        self.show(layer, name, buffer)
        return True

    def reorder(self, layer: Any, name: str, rows: torch.Tensor) -> None:
        if self._reorder_lazily(layer, name, rows):
            return
        old = getattr(layer, name)
        plain = _plain(old)
        new = plain.index_select(0, rows.to(plain.device))
        # The beams of one input share what the encoder made of it.
        if self.grows or not torch.equal(new, plain):
            setattr(layer, name, new)
            del old, plain
            self.buffers.pop(name, None)
            self.store(layer, name)

    def _reorder_lazily(self, layer: Any, name: str, rows: torch.Tensor) -> bool:
        buffer, shown = self.buffers.get(name), getattr(layer, name)
        if buffer is None or rows.shape != shown.shape[:1] or (tokens := buffer.tokens_of(shown)) is None:
            return False
        with interrupts_held:
            del shown
            setattr(layer, name, None)
            try:
                if is_unshared := buffer.is_unshared:
                    buffer.keep(tokens)
                    buffer.reorder(rows)
            finally:
                setattr(layer, name, buffer.view(tokens))
        return is_unshared


class _PagedCopy(torch.autograd.Function):
    """A later pass may go on from the cache, and its gradient must reach this one."""

    @staticmethod
    def forward(ctx: Any, states: torch.Tensor, pager: Pager) -> torch.Tensor:
        return paged_copy(pager, states, states.device, kind=Kind.ACTIVATIONS)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor, None]:
        return gradients[0], None


def _plain(states: Any) -> Any:
    if not isinstance(states, PagedTensor):
        return states
    return torch.empty(states.shape, dtype=states.dtype, device=states.device).copy_(states)


class PagedLayer(ABC):
    """Comes before the layer's own class. It shares that one's root, or Python would refuse to exchange them."""

    _paging: _Paging
    _plain_class: Any

    @untraced
    def update(self, key_states: torch.Tensor, value_states: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        paging = self._paging
        buffers = {name: paging.load(self, name) for name in NAMES}
        result = self._plain_class.update(self, key_states, value_states, *args, **kwargs)
        if torch.is_grad_enabled() or not paging.pager.is_usable:
            return result
        for name, states in zip(NAMES, (key_states, value_states), strict=True):
            # The old block goes first, so that the new one takes its place in the recorded order.
            if not paging.append(self, name, buffers.pop(name), _plain(states)):
                paging.store(self, name)
        return result

    def reorder_cache(self, beam_idx: torch.Tensor) -> None:
        if self._plain_class.get_seq_length(self) > 0:
            for name in NAMES:
                self._paging.reorder(self, name, beam_idx)

    def batch_repeat_interleave(self, *args: Any, **kwargs: Any) -> None:
        self._rewrite(self._plain_class.batch_repeat_interleave, *args, **kwargs)

    def batch_select_indices(self, *args: Any, **kwargs: Any) -> None:
        self._rewrite(self._plain_class.batch_select_indices, *args, **kwargs)

    def reset(self) -> None:
        """What comes next may fit."""
        with interrupts_held:
            self._plain_class.reset(self)
            self.__class__ = self._plain_class
            del self._paging

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Copies and pickles are of the layer's own class, which loads without this library."""
        state = {name: value for name, value in vars(self).items() if name != "_paging"}
        return copyreg._reconstructor, (self._plain_class, object, None), state  # type: ignore[attr-defined]

    def _rewrite(self, method: Any, *args: Any, **kwargs: Any) -> None:
        for name in NAMES:
            self._paging.load(self, name)
        method(self, *args, **kwargs)
        for name in NAMES:
            self._paging.store(self, name)


@functools.cache
def _paged_class(plain_class: type) -> type:
    return type(f"Paged{plain_class.__name__}", (PagedLayer, plain_class), {"_plain_class": plain_class})
