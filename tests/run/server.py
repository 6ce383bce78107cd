"""One `offload run` that has done the slow imports, and forks the ranks of each program that a test gives it."""

import atexit
import functools
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import traceback
from pathlib import Path

import torch

from tests.cli.support import Result
from tests.imports import preload

DEADLINE_SECONDS = 200
PRELOADED = (
    "tests.deepspeed.programs",
    "transformers.models.llama.modeling_llama",
    "offload_core._run.placement",
    "offload_core.deepspeed",
)
SMALL = {"host_memory": 256 << 10, "device_memory": 256 << 10}


def offloaded(program, *arguments, ranks=1, options=None, variables=None, **keywords):
    """Calls `program` in the current folder, with the `options` of the command. Returns rank 0's log too."""
    server = _server()
    with tempfile.TemporaryDirectory() as scratch:
        job = {
            "call": (program, arguments, keywords),
            "folder": os.getcwd(),
            "options": options or {},
            "variables": {"XDG_CACHE_HOME": scratch, **(variables or {})},
        }
        torch.save(job, Path(scratch, "job"))
        print(json.dumps([scratch, ranks]), file=server.stdin, flush=True)
        status = server.stdout.readline()
        logs = [path.read_text() for path in sorted(Path(scratch).glob("*.log"))]
        assert status == "0\n", "\n".join([status, *(log[-3000:] for log in logs)])
        results = [torch.load(Path(scratch, f"{rank}.result"), weights_only=False) for rank in range(ranks)]
    return results, Result(0, "", logs[0])


@functools.cache
def _server():
    home = tempfile.TemporaryDirectory()
    server = subprocess.Popen(
        [sys.executable, "-m", "offload_core", "run", "-m", __name__],
        cwd=Path(__file__).parents[2],
        env={**os.environ, "HF_HOME": home.name, "HF_HUB_OFFLINE": "1"},
        text=True,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
    )
    atexit.register(home.cleanup)
    atexit.register(server.communicate)
    return server


def _run_rank(scratch, rank, ranks, port):
    from offload_core._run import current

    signal.alarm(DEADLINE_SECONDS)
    log = os.open(scratch / f"{rank}.log", os.O_WRONLY | os.O_CREAT)
    os.dup2(log, 1)
    os.dup2(log, 2)
    job = torch.load(scratch / "job", weights_only=False)
    os.chdir(job["folder"])
    os.environ.update(job["variables"])
    current.run.report.job.options.update(job["options"])
    if ranks > 1:
        numbers = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks}
        launch = {**numbers, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "GLOO_SOCKET_IFNAME": "lo"}
        os.environ.update({name: str(value) for name, value in launch.items()})
    program, arguments, keywords = job["call"]
    torch.save(program(*arguments, **keywords), scratch / f"{rank}.result")
    if torch.distributed.is_initialized():
        torch.distributed.barrier()
    atexit._run_exitfuncs()  # in which a rank serves the others until they end too


def _serve():
    preload(*PRELOADED)
    for line in sys.stdin:
        (scratch, ranks), children = json.loads(line), []
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        for rank in range(ranks):
            if not (child := os.fork()):
                try:
                    _run_rank(Path(scratch), rank, ranks, port)
                except BaseException:
                    traceback.print_exc()
                    os._exit(1)
                os._exit(0)
            children.append(child)
        print(max(os.waitpid(child, 0)[1] for child in children), flush=True)


if __name__ == "__main__":
    _serve()
