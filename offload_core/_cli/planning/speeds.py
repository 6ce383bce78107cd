"""The rates that a plan's times rest on: as given, or else measured here."""

import functools
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import torch

from accelerators import Accelerator
from offload_core._cli.disk_speed import probing
from offload_core._cli.jobs import Planning
from offload_core._sizes import MIB

_SECONDS = 0.3
_WIDTH, _MAX_ROWS, _COPY_BYTES = 1024, 4096, 128 * MIB
# Between those of an H200 and an RTX 4090, for a machine of which only the arithmetic is known.
_FLOPS_PER_BYTE = {"bfloat16": 250, "float32": 30}


class Speeds:
    """Each is for a second, and is measured only if it is needed."""

    def __init__(self, job: Planning, backend: Accelerator, drives: Sequence[Path]) -> None:
        self._job, self._backend, self._drives = job, backend, drives

    @functools.cached_property
    def flops(self) -> float:
        if self._job.flops_per_second:
            return self._job.flops_per_second
        recipe, device = self._job.recipe, self._backend.device
        rows = min(recipe.batch_size * recipe.sequence_length, _MAX_ROWS)
        width = (
            _WIDTH if device.type == "cpu" else 4 * _WIDTH
        )  # or launching would take longer than computing
        dtype = getattr(torch, recipe.dtype)
        inputs, weight = (torch.ones(n, width, dtype=dtype).to(device) for n in (rows, width))
        return 2 * rows * width**2 * self._rate(lambda: inputs.mm(weight))

    @functools.cached_property
    def memory_bytes(self) -> float:
        """Read plus written, where the ops run."""
        if self._job.flops_per_second:
            return self.flops / _FLOPS_PER_BYTE[self._job.recipe.dtype]
        return 2 * _COPY_BYTES * self._rate(self._on_device().zero_().neg_)

    @functools.cached_property
    def link_bytes(self) -> float:
        """One way."""
        if self._job.link_bytes_per_second:
            return self._job.link_bytes_per_second
        target, source = self._on_device(), self._backend.pinned_empty(_COPY_BYTES).zero_()
        return _COPY_BYTES * self._rate(lambda: target.copy_(source))

    @functools.cached_property
    def disk_bytes(self) -> float:
        return self._job.disk_bytes_per_second or sum(map(_disk_rate, self._drives))

    def _on_device(self) -> torch.Tensor:
        return torch.empty(_COPY_BYTES, dtype=torch.uint8, device=self._backend.device)

    def _rate(self, work: Callable[[], object]) -> float:
        work()  # the first call loads kernels
        self._backend.synchronize()
        began, count = time.perf_counter(), 0
        while (seconds := time.perf_counter() - began) < _SECONDS or not count:
            for _ in range(batch := count or 1):
                work()
            self._backend.synchronize()
            count += batch
        return count / seconds


def _disk_rate(folder: Path) -> float:
    with probing(folder, _SECONDS) as probe:
        return probe.bytes_per_second({}, _SECONDS)
