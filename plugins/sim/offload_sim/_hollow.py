"""sim without the data, so that a model of any size runs and its commands can be traced. See docs/step-model.md."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import NamedTuple

import torch

from accelerators import Stream
from offload_sim import _native, _process_group, _torch_backend
from offload_sim._accelerator import SimAccelerator


class Command(NamedTuple):
    """One thing that the launching thread did.

    | Kind | Fields |
    |---|---|
    | kernel, product, fp32 product, attention | `nbytes` read plus written, and `flops` |
    | upload, download | `nbytes`; `name` is the op's, "Stream.copy" or "unpinned" |
    | collective | `nbytes` of its inputs or its outputs, whichever is more |
    | record, wait, query, synchronize event | `event` |
    | synchronize stream, synchronize device | |
    | host op, pin | `nbytes` |
    | allocate, view, current stream, mark | |
    """

    kind: str
    name: str = ""
    stream: int = 0  # 0 computes
    event: int = 0
    nbytes: int = 0
    flops: int = 0
    calls: int = 0  # of Python functions and builtins, since the command before


class HollowAccelerator(SimAccelerator):
    """Constructing it makes large tensors meaningless for the rest of the process, on the host too.

    They have addresses and count against the capacity, but are never touched. No race is detected.
    A process group of any size needs no other process: each peer is taken to give what this rank gives.
    """

    _locks_memory = False

    def __init__(self) -> None:
        super().__init__()
        _make_hollow()

    @contextlib.contextmanager
    def tracing(self) -> Iterator[list[Command]]:
        """Yield a list that holds the block's commands once it has ended. Backward stays on this thread."""
        commands: list[Command] = []
        with torch.autograd.set_multithreading_enabled(False):
            _native.start_trace()
            try:
                yield commands
            finally:
                commands.extend(map(Command._make, _native.stop_trace()))

    def mark(self, name: str) -> None:
        """Name the part of the trace that begins here."""
        _native.trace("mark", name)

    def pinned_bytes(self) -> int:
        return _native.pinned_bytes()

    def current_stream(self) -> Stream:
        _native.trace("current stream", "")
        return super().current_stream()


@functools.cache
def _make_hollow() -> torch.library.Library:
    _native.make_hollow()
    _process_group.is_hollow = True
    return _torch_backend.fuse_attention()
