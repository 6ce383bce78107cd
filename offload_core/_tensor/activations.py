"""What autograd saves for the backward pass. Beyond a limit the oldest is paged, and comes back in reverse order.

A storage is paged only once nothing but the graph refers to it. So nobody can write to it meanwhile, paging it frees
its memory, and all of its views go and come together.
"""

from __future__ import annotations

import contextlib
import itertools
import weakref
from collections.abc import Iterator

import torch
from sortedcontainers import SortedDict

from accelerators import Stream
from offload_core import _torch_private
from offload_core._errors import StorageError
from offload_core._paging.block import Kind
from offload_core._paging.handle import Handle, new_block
from offload_core._paging.pager import Pager
from offload_core._paging.spill import Spill, Transfer
from offload_core._sizes import MIB
from offload_core._tensor.passes import note_use

# Copies run this many of the largest storages ahead of compute, or behind it.
_STORAGES_PER_WINDOW = 2
_MAX_READ_BYTES, _MAX_READ_STORAGES = 512 * MIB, 64


class _Storage:
    """It lives as long as a graph has one of its views."""

    def __init__(self, owner: Activations, memory: torch.UntypedStorage, stream: Stream | None) -> None:
        self.owner = owner
        self.nbytes = memory.nbytes()
        self.memory: torch.UntypedStorage | None = memory
        self.handle: Handle | None = None  # instead of the memory
        self.stream = stream
        self.position = 0  # of its latest view, among all that were ever saved
        self.views: weakref.WeakSet[Saved] = weakref.WeakSet()
        self.awaited: weakref.WeakSet[Saved] = (
            weakref.WeakSet()
        )  # those that this backward pass has yet to use

    def __del__(self) -> None:
        if self.memory is not None:
            self.owner.plain_bytes -= self.nbytes


class Saved:
    """What autograd holds in place of a tensor."""

    __slots__ = ("__weakref__", "layout", "position", "storage", "tensor", "version")

    def __init__(self, tensor: torch.Tensor, position: int) -> None:
        # An op's own result refers to the graph. The alias shares its count of writes, also while it has no memory.
        self.tensor = tensor if tensor.is_leaf and tensor.requires_grad else tensor.detach()
        self.version = _torch_private.write_count(tensor)
        self.position = position
        self.storage: _Storage | None = None
        self.layout: tuple[int, torch.Size, tuple[int, ...]] | None = None

    def check_unchanged(self) -> None:
        """Autograd leaves this to whoever hooks into its saving."""
        if (version := _torch_private.write_count(self.tensor)) != self.version:
            shape = self.tensor.shape if self.layout is None else self.layout[1]
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an inplace operation: "
                f"[{self.tensor.dtype} {list(shape)}] is at version {version}; expected version {self.version} "
                "instead. torch.autograd.set_detect_anomaly(True) shows the op that saved it."
            )


class Activations:
    def __init__(self, pager: Pager) -> None:
        self.limit_bytes = 0
        self.plain_bytes = 0
        self.sent_count = 0
        self._reference = weakref.ref(pager)
        self._spill = Spill(pager.caches, pager.device)
        self._positions = itertools.count()
        self._largest_bytes = 0
        self._by_id: weakref.WeakValueDictionary[int, _Storage] = weakref.WeakValueDictionary()
        # Those that may be paged, oldest first; those that are, by position; and those on their way back.
        self._idle: weakref.WeakKeyDictionary[_Storage, None] = weakref.WeakKeyDictionary()
        self._paged: SortedDict[int, weakref.ref[_Storage]] = SortedDict()
        self._arriving: dict[int, Transfer] = {}

    @property
    def _pager(self) -> Pager:
        pager = self._reference()
        assert pager is not None
        return pager

    def pack(self, tensor: torch.Tensor) -> Saved:
        saved, pager = Saved(tensor, next(self._positions)), self._pager
        if saved.tensor is tensor or not _is_plain(tensor, pager.device) or not pager.is_usable:
            return saved
        memory = tensor.untyped_storage()
        # Memory that torch did not allocate may have users that it does not count.
        if memory.nbytes() < max(pager.settings.min_paged_bytes, 1) or not memory.resizable():
            return saved
        with pager.guard.lock:
            if (storage := self._by_id.get(_torch_private.storage_id(memory))) is None:
                storage = _Storage(self, memory, pager.current_stream())
                self._hold(storage, memory)
            saved.storage, storage.position = storage, saved.position
            storage.views.add(saved)
            self._idle.pop(storage, None)
            self._idle[storage] = None
            self._keep_to_limit()
        return saved

    def unpack(self, saved: Saved) -> torch.Tensor:
        storage, pager = saved.storage, self._pager
        with pager.guard.lock:
            if storage is not None and storage.memory is None:
                self._reload(storage)
            tensor = (
                saved.tensor if storage is None else saved.tensor.detach()
            )  # which keeps it from being paged
            if storage is not None:
                self._note_unpacked(storage, saved)
            if self.sent_count and pager.is_usable:
                note_use(pager, None)  # to hear of the end of the pass
                with contextlib.suppress(StorageError, torch.OutOfMemoryError):  # it recurs when it matters
                    self._keep_to_limit()
                    self._prefetch(saved.position)
        return tensor

    def settle(self) -> None:
        """At the end of a pass, under the pager's guard: free all memory that only a copy still holds."""
        self._spill.release_sent(down_to_bytes=0)
        while self._arriving:
            self._spill.finish(self._arriving.popitem()[1])
            self._pager.caches.stats.prefetch_discarded += 1
        for position in [position for position, storage in self._paged.items() if storage() is None]:
            del self._paged[position]

    def _hold(self, storage: _Storage, memory: torch.UntypedStorage) -> None:
        storage.memory = memory
        self._by_id[_torch_private.storage_id(memory)] = storage
        self.plain_bytes += storage.nbytes

    def _note_unpacked(self, storage: _Storage, saved: Saved) -> None:
        """Once a pass has used all of its views, it lives on only if the graph is retained."""
        if not storage.awaited:
            storage.awaited.update(storage.views)
        storage.awaited.discard(saved)
        self._idle.pop(storage, None)
        if not storage.awaited:
            self._idle[storage] = None

    def _keep_to_limit(self) -> None:
        excess_bytes, victims = self.plain_bytes - self.limit_bytes, []
        for storage in self._idle if excess_bytes > 0 else ():
            assert storage.memory is not None
            if _torch_private.storage_users(storage.memory) == len(storage.views):
                victims.append(storage)
                if (excess_bytes := excess_bytes - storage.nbytes) <= 0:
                    break
        for storage in victims:
            self._send(storage)

    def _send(self, storage: _Storage) -> None:
        pager, memory = self._pager, storage.memory
        assert memory is not None
        handle = new_block(pager, storage.nbytes, (storage.nbytes // 4,), 4, kind=Kind.ACTIVATIONS)
        self._largest_bytes = max(self._largest_bytes, storage.nbytes)
        with pager.guard.exclusive():
            self._spill.send(memory, storage.stream, handle, storage.position)
            self._spill.release_sent(_STORAGES_PER_WINDOW * self._largest_bytes)
            for view in storage.views:
                view.layout = int(view.tensor.storage_offset()), view.tensor.shape, view.tensor.stride()
                view.tensor.data = view.tensor.new_empty(0)
            del self._by_id[_torch_private.storage_id(memory)], self._idle[storage]
            storage.memory, storage.handle = None, handle
            self._paged[storage.position] = weakref.ref(storage)
            self.plain_bytes -= storage.nbytes
            self.sent_count += 1
        if pager.device.type == "cpu":
            del memory
            pager.heap.note_turnover(storage.nbytes)

    def _reload(self, storage: _Storage) -> None:
        assert storage.handle is not None
        pager = self._pager
        with pager.guard.exclusive():
            self._spill.release_sent(down_to_bytes=0)
            transfer = self._arriving.pop(storage.position, None)
            is_late = transfer is None and (
                pager.device.type != "cpu" or any(page.is_on_disk_only for page in storage.handle.block.pages)
            )
            pager.caches.stats.prefetch_misses += is_late
            pager.caches.stats.prefetch_hits += not is_late
            transfer = transfer or self._spill.fetch(storage.handle)
            self._spill.finish(transfer)
            for view in storage.views:
                assert view.layout is not None
                view.tensor.data, view.layout = (
                    view.tensor.new_empty(0).set_(transfer.storage, *view.layout),
                    None,
                )
            del self._paged[storage.position]
            storage.handle, storage.stream = None, transfer.stream
            self._hold(storage, transfer.storage)
        if pager.device.type == "cpu":
            pager.heap.note_turnover(storage.nbytes)

    def _prefetch(self, position: int) -> None:
        """From disk into RAM further ahead than from there to a device."""
        pager, stream, ahead_bytes = self._pager, self._pager.current_stream(), 0
        upload_bytes = 0 if stream is None else _STORAGES_PER_WINDOW * self._largest_bytes
        read_bytes = (
            min(pager.caches.host.arena.capacity // 4, _MAX_READ_BYTES)
            if pager.caches.stats.bytes_written
            else 0
        )
        with pager.guard.exclusive():
            self._spill.release_sent(down_to_bytes=0)
            for storage in itertools.islice(self._paged_before(position), _MAX_READ_STORAGES):
                assert storage.handle is not None
                if ahead_bytes >= max(upload_bytes, read_bytes):
                    return
                ahead_bytes += storage.nbytes
                if storage.position in self._arriving or not self._spill.read_ahead(storage.handle.block):
                    continue
                # Memory that is used on another stream than it was allocated on could be reused too early.
                if ahead_bytes <= upload_bytes and storage.stream is stream:
                    self._arriving[storage.position] = self._spill.fetch(storage.handle)

    def _paged_before(self, position: int) -> Iterator[_Storage]:
        for earlier in self._paged.irange(maximum=position, reverse=True):
            if (storage := self._paged[earlier]()) is not None:
                yield storage


def _is_plain(tensor: torch.Tensor, device: torch.device) -> bool:
    return (
        type(tensor) is torch.Tensor
        and tensor.device == device
        and tensor.layout is torch.strided
        and not (tensor.is_nested or tensor.is_quantized or tensor.is_conj() or tensor.is_neg())
        and not _torch_private.is_symbolic_zero(tensor)
    )
