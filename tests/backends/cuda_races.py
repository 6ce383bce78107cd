"""Trains under torch's detector of races between CUDA streams. It needs a GPU, so only `make gpu-check` runs it.

Usage: TORCH_CUDA_SANITIZER=1 python -m tests.backends.cuda_races
"""

import contextlib
import io
import tempfile
from unittest import mock

import torch
from torch.cuda import _sanitizer

import offload_core
from offload_core._tensor.paged import PagedTensor
from tests.core.support import mlp, train


def look_inside_paged_ops():
    """Left alone, the detector asks each paged tensor for its address, which takes it out of the caches."""
    mode = _sanitizer.CUDASanitizerDispatchMode
    watch = mode.__torch_dispatch__

    def watch_plain_ops(self, op, types, args=(), kwargs=None):
        if PagedTensor in types:
            return NotImplemented
        if op.overloadpacket is torch.ops.aten.set_:  # It would count as a write, but runs no kernel.
            return op(*args, **(kwargs or {}))
        return watch(self, op, types, args, kwargs)

    mode.__torch_dispatch__ = watch_plain_ops


def train_paged(host_memory, optimizer_class):
    with (
        tempfile.TemporaryDirectory() as folder,
        offload_core.Engine(folder, host_memory, device_memory="256KiB", min_paged_bytes="4KiB") as engine,
    ):
        model = engine.offload(mlp(8))
        train(model, optimizer_class(model.parameters()), clip=1.0)


def detects_hidden_waits():
    """The control: the waits still happen, but the detector is not told of them."""
    syncs = _sanitizer.cuda_sanitizer.dispatch.event_handler.syncs
    with mock.patch.object(syncs, "stream_wait_for_event"), contextlib.redirect_stderr(io.StringIO()):
        try:
            train_paged("8MiB", offload_core.AdamW)
        except _sanitizer.CUDASanitizerErrors:
            return True
    return False


def main():
    if not _sanitizer.cuda_sanitizer.enabled:
        raise SystemExit("Set TORCH_CUDA_SANITIZER=1.")
    look_inside_paged_ops()
    for host_memory in ("512KiB", "8MiB"):
        for optimizer_class in (offload_core.AdamW, torch.optim.AdamW):
            train_paged(host_memory, optimizer_class)
    if not detects_hidden_waits():
        raise SystemExit("The CUDA sanitizer does not see the engine's copies, so this run proves nothing.")
    print("The CUDA sanitizer found no race.")


if __name__ == "__main__":
    main()
