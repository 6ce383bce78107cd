"""The link between host and device: a stream for each direction, and the stream that computes."""

from collections import deque

import torch

from accelerators import Accelerator, Event, Stream
from offload_core._errors import OffloadError
from offload_core._paging.block import Buffer
from offload_core._paging.stats import Stats


class Link:
    """Every copy starts after the compute that was queued before it, and compute waits for the copies that it needs.

    So uploads and downloads are ordered through the compute stream, and never wait for each other. On `cpu`, a
    copy is done when it returns.
    """

    def __init__(self, accelerator: Accelerator, stats: Stats) -> None:
        self.device = accelerator.device
        self.compute = accelerator.current_stream()
        self.uploads = accelerator.new_stream()
        self.downloads = accelerator.new_stream()
        self._accelerator = accelerator
        self._stats = stats
        self._last_work: Event | None = None
        # Each copy, with the traffic up to its end.
        self._recent: deque[tuple[Event, int]] = deque(maxlen=1024)

    def join(self) -> None:
        """Compute on this thread's stream from now on. Paged ops on several streams take turns."""
        stream, last_work, self._last_work = self._accelerator.current_stream(), self._last_work, None
        if stream is self.compute:
            return
        if self._accelerator.device != self.device:
            raise OffloadError(
                f"This engine computes on {self.device}, but this thread's current device is "
                f"{self._accelerator.device}. Select {self.device} in each thread that uses the model."
            )
        stream.wait(last_work or self.compute.record())
        self.compute = stream

    def mark_end_of_work(self) -> None:
        """The next stream to join waits only for what is queued now, and not for the program's collectives."""
        self._last_work = self._last_work or self.compute.record()

    def copy(self, stream: Stream, destination: torch.Tensor, source: torch.Tensor) -> Event:
        stream.copy(destination, source)
        stats, event = self._stats, stream.record()
        if not source.is_cpu:
            stats.bytes_downloaded += source.numel()
        elif not destination.is_cpu:
            stats.bytes_uploaded += source.numel()
        self._recent.append((event, stats.bytes_uploaded + stats.bytes_downloaded))
        return event

    def copy_now(self, destination: torch.Tensor, source: torch.Tensor) -> None:
        """In either direction, for bytes that go around the caches."""
        self.copy(self.compute, destination, source).synchronize()

    def release(self, buffer: Buffer) -> None:
        """Before the buffer's memory is freed, or given to the program. Only streams wait."""
        if buffer.upload is not None:
            self.compute.wait(buffer.upload)
        if buffer.download is not None:
            self.compute.wait(buffer.download)
        if buffer.stream is not self.compute:
            buffer.stream.wait(self.compute.record())

    def catch_up(self, lag_bytes: int) -> None:
        """Wait for all but the newest copies. The disk can use a frame only when the host knows that it is free."""
        newest = self._stats.bytes_uploaded + self._stats.bytes_downloaded - lag_bytes
        while self._recent and self._recent[0][1] < newest:
            self._recent.popleft()[0].synchronize()
