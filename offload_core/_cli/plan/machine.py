"""The machine that a plan is for: its budgets, and its speeds as given, or else as measured here."""

import functools
import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch

from accelerators import get_accelerator
from offload_core._cli.disk_speed import probing
from offload_core._cli.jobs import Plan
from offload_core._cli.paths import nearest_existing
from offload_core._engine import cache_budget, host_budget
from offload_core._errors import ConfigError
from offload_core._folders import swap_folders
from offload_core._sizes import MIB

_SECONDS = 0.3
_WIDTH, _MAX_ROWS, _COPY_BYTES = 1024, 4096, 128 * MIB
# Between those of an H200 and an RTX 4090, for a machine of which only the arithmetic is known.
_FLOPS_PER_BYTE = {"bfloat16": 250, "float32": 30}


class Machine:
    """Each speed is for a second, and is measured only if it is needed."""

    def __init__(self, job: Plan) -> None:
        self._job, self._backend = job, get_accelerator()
        folders = map(nearest_existing, swap_folders(job.nvme_path))
        self.drives = {folder.stat().st_dev: folder for folder in folders}.values()  # a folder on each
        self.least_host_budget, borrowed = host_budget(job.host_memory, "--host-memory", 1)
        self.host_budget, self.device_budget = self.least_host_budget + borrowed, 0  # 0 if the host computes
        # Where the ops run.
        self.device, self.free_bytes = str(self._backend.device), self._backend.memory_info().free_bytes
        if self._backend.device.type != "cpu":
            self.device_budget = cache_budget(job.device_memory, "--device-memory", self._backend)
        elif job.link_speed:
            if not (job.device_memory and job.tflops):
                raise ConfigError(
                    "This machine has no GPU. To plan for one, give --device-memory and --tflops too."
                )
            self.device, self.free_bytes, self.device_budget = "gpu", sys.maxsize, job.device_memory

    @functools.cached_property
    def flops(self) -> float:
        job, device = self._job, self._backend.device
        if job.tflops:
            return job.tflops * 1e12
        rows = min(job.batch_size * job.sequence_length, _MAX_ROWS)
        width = _WIDTH if device.type == "cpu" else 4 * _WIDTH  # or launching would take most of the time
        dtype = getattr(torch, job.dtype)
        inputs, weight = (torch.ones(n, width, dtype=dtype).to(device) for n in (rows, width))
        return 2 * rows * width**2 * self._rate(lambda: inputs.mm(weight))

    @functools.cached_property
    def memory_speed(self) -> float:
        """Read plus written, where the ops run."""
        if self._job.tflops:
            return self.flops / _FLOPS_PER_BYTE[self._job.dtype]
        return 2 * _COPY_BYTES * self._rate(self._on_device().zero_().neg_)

    @functools.cached_property
    def link_speed(self) -> float:
        """One way."""
        if self._job.link_speed:
            return self._job.link_speed
        target, source = self._on_device(), self._backend.pinned_empty(_COPY_BYTES).zero_()
        return _COPY_BYTES * self._rate(lambda: target.copy_(source))

    @functools.cached_property
    def disk_speed(self) -> float:
        return self._job.disk_speed or sum(map(self._disk_rate, self.drives))

    def _disk_rate(self, folder: Path) -> float:
        with probing(folder, _SECONDS) as probe:
            return probe.bytes_per_second(self._job.io or {}, _SECONDS)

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
