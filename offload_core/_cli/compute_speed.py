"""Times a backend with matrix products like a step's."""

import time

import torch

from accelerators import Accelerator

_WIDTH, _MAX_ROWS = 1024, 4096


def flops_per_second(backend: Accelerator, dtype: torch.dtype, rows: int, least_seconds: float) -> float:
    rows = min(rows, _MAX_ROWS)
    inputs, weight = (torch.ones(n, _WIDTH, dtype=dtype).to(backend.device) for n in (rows, _WIDTH))
    inputs.mm(weight)  # the first call loads kernels
    backend.synchronize()
    began, count = time.perf_counter(), 0
    while (seconds := time.perf_counter() - began) < least_seconds or not count:
        for _ in range(batch := count or 1):
            inputs.mm(weight)
        backend.synchronize()
        count += batch
    return count * 2 * rows * _WIDTH**2 / seconds
