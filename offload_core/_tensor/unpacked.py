"""A weight that is kept packed, and that a library's own function unpacks on the device whenever an op reads it."""

import weakref
from collections.abc import Callable, Mapping
from typing import Any

import torch

from offload_core import _torch_private
from offload_core._paging.block import Access, Kind, Window
from offload_core._paging.handle import Handle, Recomputed, new_absent_block
from offload_core._tensor.call import resident
from offload_core._tensor.paged import PagedTensor, paged_copy, plain_copy, wrap
from offload_core._tensor.snapshot import snapshot

Tensors = dict[str, Any]
Unpack = Callable[[Tensors], Tensors]


class _Unpacking(Recomputed):
    is_lasting = True

    def __init__(self, unpack: Unpack, packed: Tensors, name: str, layout: torch.Tensor) -> None:
        self._unpack, self._name, self._layout = unpack, name, layout
        self._packed = {key: value if value is None else snapshot(value) for key, value in packed.items()}

    def window(self, start: int, stop: int) -> Window:
        return Window(self._values().untyped_storage(), 0)

    def resolve(self, handle: Handle) -> None:
        values = self._values()
        handle.pager.admit(handle.block)
        place = wrap(handle, self._layout, values.device)
        with resident("unpack", [place], [Access.OVERWRITE], as_they_are=True) as (memory,):
            memory.copy_(values)
        handle.pending = None

    def _values(self) -> torch.Tensor:
        if (values := _latest.get(self)) is None:
            _latest.clear()
            packed = {key: value and value.tensor for key, value in self._packed.items()}
            values = _latest[self] = _run(self._unpack, packed)[1][self._name]
        return values


# One weight, which an op in tiles reads many times.
_latest: weakref.WeakKeyDictionary[_Unpacking, torch.Tensor] = weakref.WeakKeyDictionary()


def unpacked(unpack: Unpack, packed: Tensors, name: str) -> Tensors:
    """What `unpack` gives, with the result of this name paged. It is stored only while the cache has room."""
    plain, results = _run(unpack, packed)
    lead = max((t for t in packed.values() if isinstance(t, PagedTensor)), key=lambda t: t.nbytes)
    pager, values = lead._handle.pager, results[name]
    results = {key: packed[key] if value is plain.get(key) else value for key, value in results.items()}
    if results[name] is not values:  # it was not packed
        return results
    if pager.admission.has_room(values.nbytes):
        return results | {name: paged_copy(pager, values, lead.device, kind=Kind.PARAMETERS)}
    layout = torch.empty_like(values, device="meta")
    work = _Unpacking(lambda plain: {name: _dense(unpack(plain)[name], layout)}, packed, name, layout)
    handle = new_absent_block(pager, layout.nbytes, layout.shape, layout.itemsize, work)
    handle.block.kind = Kind.PARAMETERS
    return results | {name: wrap(handle, layout, lead.device)}


def _run(unpack: Unpack, packed: Mapping[str, Any]) -> tuple[Tensors, Tensors]:
    with (
        _torch_private.without_autocast(),
        _torch_private.without_torch_function(),
        torch.inference_mode(False),
    ):
        plain = {key: plain_copy(t) if isinstance(t, PagedTensor) else t for key, t in packed.items()}
        return plain, unpack(dict(plain))


def _dense(values: torch.Tensor, layout: torch.Tensor) -> torch.Tensor:
    is_dense = values.stride() == layout.stride() and not values.storage_offset()
    return values if is_dense else torch.empty_like(layout, device=values.device).copy_(values)
