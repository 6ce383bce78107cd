"""The process group "sim", behind csrc/process_group.cpp. One thread runs the collectives of all groups."""

from __future__ import annotations

import dataclasses
import datetime
import functools
import os
import queue
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from offload_sim import _native
from offload_sim._collectives import Call
from offload_sim._peers import ClosedError, Header, Mirror, Peers

_SHUTDOWN_SECONDS = 2
_HOLLOW_ELEMENTS = 1 << 10  # as in csrc/hollow.cpp


class Collective(NamedTuple):
    op: str  # the name of the function in `torch.distributed`
    nbytes: int  # of the inputs or of the outputs, whichever is more
    thread: threading.Thread
    group: str  # its `group_name`


launched: list[Collective] = []
is_hollow = False


def create(options: Any, backend_options: object) -> object:
    return _native.new_backend(options.group_rank, options.group_size, _Group(options))


class _Process:
    """What all groups share."""

    def __init__(self) -> None:
        self.peers = Mirror() if is_hollow else Peers()
        self.launching = threading.RLock()
        self.jobs: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        threading.Thread(target=self._run, name="sim collectives", daemon=True).start()

    def _run(self) -> None:
        _native.never_block()
        with torch.inference_mode():
            while True:
                self.jobs.get()()


_process = functools.cache(_Process)
os.register_at_fork(after_in_child=_process.cache_clear)


@dataclasses.dataclass
class _Progress:
    """It holds no operand, so that the running thread has no say in when device memory is freed."""

    event: _native.Event
    finished: threading.Event = dataclasses.field(default_factory=threading.Event)
    error: str | None = None

    def finish(self) -> None:
        _native.finish_collective(self.event)
        self.finished.set()


@dataclasses.dataclass
class _Work:
    group: _Group
    progress: _Progress
    outputs: list[Tensor]
    blocks_host: bool

    def is_completed(self) -> bool:
        return self.progress.finished.is_set() and self.wait(datetime.timedelta())

    def wait(self, timeout: datetime.timedelta) -> bool:
        # From here on, another thread that waits for this one's stream is stuck too, as on a GPU.
        _native.put_compute_behind(self.progress.event)
        if not self.progress.finished.wait(timeout.total_seconds() or None):
            raise RuntimeError(f"sim: a collective did not finish within {timeout}")
        _native.compute_stream().wait(self.progress.event)
        self.group.release(self.progress)
        if self.progress.error:
            raise RuntimeError(f"sim: {self.progress.error}")
        if self.blocks_host or timeout:
            _native.compute_stream().record().synchronize()
        return True

    def result(self) -> list[Tensor]:
        return self.outputs


class _Group:
    def __init__(self, options: Any) -> None:
        self._rank, self._size, self._name = options.group_rank, options.group_size, options.group_id
        self._timeout = options.timeout.total_seconds()
        self._process = _process()
        self._peers = self._process.peers
        ranks = list(options.global_ranks_in_group) or list(range(self._size))
        self._members = self._peers.join(options.store, self._rank, ranks, self._timeout)
        self._stream = _native.new_stream()
        self._count = 0
        # NCCL too keeps the operands alive until their collective is waited for.
        self._unwaited: list[tuple[_Progress, Call]] = []

    def sequence_number(self) -> int:
        return self._count

    def launch(self, op: str, outputs: list[Tensor], inputs: list[Tensor], *options: Any) -> _Work:
        call = Call(self._rank, self._size, op, outputs, inputs, *options)
        call.check()
        try:
            self._peers.check_open(self._members.key)
        except RuntimeError as error:
            raise RuntimeError(f"sim: {op} on a group that is closed, because {error}") from None
        on_host = dataclasses.replace(
            call, outputs=list(map(_native.host_view, outputs)), inputs=list(map(_native.host_view, inputs))
        )
        with self._process.launching:
            event = _native.launch_collective(self._stream, inputs, call.written(), op, call.nbytes())
            self._count += 1
            description = f"{call.signature()} as number {self._count} of group {self._name}"
            header = Header(self._members.key, self._count, description)
            progress = _Progress(event)
            self._unwaited = [each for each in self._unwaited if not each[0].event.done()]
            self._unwaited.append((progress, call))
            launched.append(Collective(op, call.nbytes(), threading.current_thread(), self._name))
            if not is_hollow:
                self._process.jobs.put(functools.partial(self._run, progress, header, on_host))
            elif all(tensor.numel() <= _HOLLOW_ELEMENTS for tensor in (*outputs, *inputs)):
                self._run(progress, header, on_host)
            else:
                progress.finish()
        return _Work(self, progress, outputs, blocks_host=op == "barrier")

    def _run(self, progress: _Progress, header: Header, call: Call) -> None:
        try:
            call.complete(self._peers.exchange(self._members, header, call.contribution(), self._timeout))
        except Exception as error:
            progress.error = str(error)
            keys = error.group_keys if isinstance(error, ClosedError) else [self._members.key]
            self._peers.close(progress.error, *keys)
        progress.finish()

    def release(self, waited: _Progress) -> None:
        """Compute now follows that collective, and with it all earlier ones of this group."""
        with self._process.launching:
            for index, (progress, _) in enumerate(self._unwaited):
                if progress is waited:
                    del self._unwaited[: index + 1]
                    return

    def shutdown(self) -> None:
        """NCCL would wait for ever for what is in flight."""
        for progress, _ in self._unwaited[-1:]:
            progress.finished.wait(_SHUTDOWN_SECONDS)
        self.abort()

    def abort(self) -> None:
        rank = self._members.ranks[self._rank]
        self._peers.close(f"rank {rank} destroyed group {self._name}", self._members.key)
