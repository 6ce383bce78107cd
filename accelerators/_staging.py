"""Streams for host memory that the device cannot reach: copies pass through a few driver-pinned buffers.

No thread is involved. A download's last step, from buffer to destination, runs when its buffer is needed
again or when the host learns that an event is done, which is the first moment at which it may look.
"""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from accelerators._contract import Event
from accelerators._torch_device import TorchEvent, TorchStream

_BUFFER_BYTES = 4 << 20
_BUFFER_COUNT = 4


@dataclass
class _Slot:
    buffer: torch.Tensor
    event: Event | None = None
    # Where the buffer's bytes go once the event is done, if it holds a download.
    destination: torch.Tensor | None = None

    def finish(self) -> None:
        if self.event is not None:
            self.event.synchronize()
        if self.destination is not None:
            ctypes.memmove(self.destination.data_ptr(), self.buffer.data_ptr(), self.destination.numel())
        self.event = self.destination = None


class StagingBuffers:
    """Shared by all streams of a backend, since an event also vouches for the streams that it waited for."""

    def __init__(self, allocate: Callable[[int], torch.Tensor]) -> None:
        self._allocate = allocate
        self._slots: list[_Slot] = []  # The least recently used comes first.
        self._lock = threading.RLock()

    def copy(
        self,
        destination: torch.Tensor,
        source: torch.Tensor,
        enqueue: Callable[[torch.Tensor, torch.Tensor], Event],
    ) -> None:
        """Copy piece by piece. `enqueue` starts a copy of pinned memory and returns its event."""
        to_host = destination.is_cpu
        with self._lock:
            self._finish_downloads_into(destination if to_host else source)
            for target, piece in zip(
                destination.split(_BUFFER_BYTES), source.split(_BUFFER_BYTES), strict=True
            ):
                slot = self._next_slot()
                buffer = slot.buffer[: piece.numel()]
                if to_host:
                    slot.event = enqueue(buffer, piece)
                    slot.destination = target
                else:
                    ctypes.memmove(buffer.data_ptr(), piece.data_ptr(), piece.numel())
                    slot.event = enqueue(target, buffer)

    def deliver(self) -> None:
        """Complete the downloads that have reached their buffers."""
        with self._lock:
            for slot in self._slots:
                if slot.destination is not None and slot.event is not None and slot.event.done():
                    slot.finish()

    def _finish_downloads_into(self, host: torch.Tensor) -> None:
        begin, end = host.data_ptr(), host.data_ptr() + host.numel()
        for slot in self._slots:
            pending = slot.destination
            if pending is not None and begin - pending.numel() < pending.data_ptr() < end:
                slot.finish()

    def _next_slot(self) -> _Slot:
        if len(self._slots) < _BUFFER_COUNT:
            with torch.inference_mode(False):
                self._slots.append(_Slot(self._allocate(_BUFFER_BYTES)))
        else:
            self._slots[0].finish()
            self._slots.append(self._slots.pop(0))
        return self._slots[-1]


class _StagedEvent(TorchEvent):
    def __init__(self, native: Any, staging: StagingBuffers) -> None:
        super().__init__(native)
        self._staging = staging

    def done(self) -> bool:
        done = super().done()
        if done:
            self._staging.deliver()
        return done

    def synchronize(self) -> None:
        super().synchronize()
        self._staging.deliver()


class StagedStream(TorchStream):
    def __init__(self, module: Any, native: Any, staging: StagingBuffers) -> None:
        super().__init__(module, native)
        self._staging = staging

    def _enqueue(self, destination: torch.Tensor, source: torch.Tensor) -> None:
        if (destination if destination.is_cpu else source).is_pinned():
            super()._enqueue(destination, source)
        else:
            self._staging.copy(destination, source, self._enqueue_piece)

    def _enqueue_piece(self, destination: torch.Tensor, source: torch.Tensor) -> Event:
        super()._enqueue(destination, source)
        return super().record()

    def record(self) -> Event:
        return _StagedEvent(self.native.record_event(), self._staging)

    def synchronize(self) -> None:
        super().synchronize()
        self._staging.deliver()
