"""Runs a test's body on each of several real ranks, over gloo."""

import dataclasses
import datetime
import functools
import importlib
import inspect
import json
import multiprocessing
import os
import signal
import sys
import tempfile
import textwrap
import time
import traceback
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import offload_core
from offload_core._ranks import schedule
from tests.core.support import PREAMBLE, poison_frames

DEADLINE_SECONDS = 120
_processes = multiprocessing.get_context("forkserver")
_processes.set_forkserver_preload(["tests.ranks.preloaded"])


@dataclasses.dataclass
class Rank:
    number: int
    count: int
    folder: Path  # the same for all ranks

    def engine(self, host_memory="512KiB", accelerator="cpu", **options):
        defaults = {
            "nvme_path": self.folder / "swap",
            "min_paged_bytes": "4KiB",
            "device_memory": host_memory,
        }
        return offload_core.Engine(
            host_memory=host_memory, accelerator=accelerator, **{**defaults, **options}
        )


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def on_ranks(*counts):
    """The test takes a `Rank` first, and then only parametrized values. With no counts, `ranks` is one of those."""

    def decorate(body):
        @functools.wraps(body)
        def test(ranks, tmp_path, **arguments):
            launch(ranks, tmp_path, body, **arguments)

        names = ["ranks", "tmp_path", *list(inspect.signature(body).parameters)[1:]]
        test.__signature__ = inspect.Signature(
            [inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD) for name in names]
        )
        return pytest.mark.parametrize("ranks", counts)(test) if counts else test

    return decorate


def launch(count, folder, body, *, killed=(), **arguments):
    """Returns what each rank returned, or None for the ranks in `killed`, which must have killed themselves."""
    with tempfile.TemporaryDirectory() as scratch:
        job = (body.__module__, body.__name__, arguments, Path(scratch))
        ranks = [_processes.Process(target=_run, args=(Rank(n, count, folder), *job)) for n in range(count)]
        deadline = time.monotonic() + DEADLINE_SECONDS
        try:
            for process in ranks:
                process.start()
            for process in ranks:
                process.join(max(deadline - time.monotonic(), 0))
            codes = [process.exitcode for process in ranks]
        finally:
            for process in ranks:
                process.kill()
        errors = "\n".join(path.read_text() for path in sorted(Path(scratch).glob("*.error")))
        expected = [-signal.SIGKILL if number in killed else 0 for number in range(count)]
        assert not errors and codes == expected, f"Exit codes, with None for a hang: {codes}\n{errors}"
        results = [Path(scratch, f"{number}.result") for number in range(count)]
        return [torch.load(path, weights_only=False) if path.exists() else None for path in results]


def _run(rank, module, name, arguments, scratch):
    try:
        torch.set_num_threads(1)
        torch.manual_seed(0)
        schedule.STUCK_SECONDS, schedule.PATIENCE_SECONDS = 1.5, 1.0
        poison_frames()
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        dist.init_process_group(
            "gloo",
            init_method=f"file://{scratch}/store",
            rank=rank.number,
            world_size=rank.count,
            timeout=datetime.timedelta(seconds=10 * DEADLINE_SECONDS),
        )
        body = inspect.unwrap(getattr(importlib.import_module(module), name))
        torch.save(body(rank, **arguments), scratch / f"{rank.number}.result")
    except BaseException:
        (scratch / f"{rank.number}.error").write_text(f"Rank {rank.number}: {traceback.format_exc()}")


def run_forked(source, *arguments):
    """Like `run_script`, in a process that has done the slow imports."""
    with tempfile.TemporaryDirectory() as scratch:
        process = _processes.Process(target=_execute, args=(source, list(map(str, arguments)), Path(scratch)))
        process.start()
        try:
            process.join(DEADLINE_SECONDS * 2)
            code = process.exitcode
        finally:
            process.kill()
        assert code == 0, f"Exit code, with None for a hang: {code}\n{Path(scratch, 'stderr').read_text()}"
        return json.loads(Path(scratch, "stdout").read_text().splitlines()[-1])


def _execute(source, arguments, scratch):
    for descriptor, name in (1, "stdout"), (2, "stderr"):
        os.dup2(os.open(scratch / name, os.O_WRONLY | os.O_CREAT), descriptor)
    sys.argv[1:] = arguments
    exec(PREAMBLE + textwrap.dedent(source), {})
