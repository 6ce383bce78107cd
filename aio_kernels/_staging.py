"""A ring of host buffers between a tensor and an asynchronous copy that cannot reach it.

The copy is a disk request for a device tensor, or a device copy for unpinned host memory. The ring has no
thread: a received chunk reaches its tensor when its buffer is needed again, or when `finish` is called.
"""

import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Protocol

import torch

from aio_kernels._tensors import chunks


class Event(Protocol):
    """The end of an asynchronous copy. `synchronize` raises if the copy failed."""

    def done(self) -> bool: ...
    def synchronize(self) -> None: ...


@dataclass
class _Slot:
    buffer: torch.Tensor
    event: Event | None = None
    # The destination and source of the blocking copy that is owed once the event is done.
    received: tuple[torch.Tensor, torch.Tensor] | None = None


class StagingRing:
    """Reuses a buffer only after its event. ``copy(destination, source)`` must block until it is done."""

    def __init__(
        self,
        *,
        slots: int,
        slot_bytes: int,
        allocate: Callable[[int], torch.Tensor],
        copy: Callable[[torch.Tensor, torch.Tensor], object],
    ) -> None:
        self._slots: deque[_Slot] = deque(maxlen=slots)  # The least recently used comes first.
        self._slot_bytes = slot_bytes
        self._allocate = allocate
        self._copy = copy
        self._lock = threading.RLock()

    def transfer(
        self, tensor: torch.Tensor, start: Callable[[int, torch.Tensor], Event], *, send: bool
    ) -> None:
        """Send or receive ``tensor``. ``start(offset, buffer)`` begins the asynchronous copy of one chunk."""
        offset = 0
        with self._lock:
            for chunk in chunks(tensor, self._slot_bytes):
                slot = self._next_slot()
                buffer = slot.buffer[: chunk.nbytes].view(chunk.dtype).view(chunk.shape)
                if send:
                    self._copy(buffer, chunk)
                slot.event = start(offset, buffer)
                slot.received = None if send else (chunk, buffer)
                offset += chunk.nbytes

    def finish(self) -> None:
        """Wait for every chunk, and copy the received ones to their tensors."""
        with self._lock:
            for slot in self._slots:
                self._finish(slot)

    def finish_received(self, select: Callable[[torch.Tensor, Event], bool]) -> None:
        """Finish only the received chunks that ``select(destination, event)`` accepts."""
        with self._lock:
            for slot in self._slots:
                if slot.received and slot.event and select(slot.received[0], slot.event):
                    self._finish(slot)

    def discard(self) -> None:
        """After a failure, wait until no copy uses a buffer, and drop what was received."""
        with self._lock:
            for slot in self._slots:
                slot.received = None
                with suppress(Exception):
                    self._finish(slot)
                slot.event = None

    def _next_slot(self) -> _Slot:
        if len(self._slots) == self._slots.maxlen:
            self._finish(self._slots[0])
            self._slots.rotate(-1)
        else:
            # The buffer outlives the caller's mode, and an inference tensor could not be written later.
            with torch.inference_mode(False):
                self._slots.append(_Slot(self._allocate(self._slot_bytes)))
        return self._slots[-1]

    def _finish(self, slot: _Slot) -> None:
        if slot.event:
            slot.event.synchronize()
        if slot.received:
            self._copy(*slot.received)
        slot.event = slot.received = None
