"""Time each engine of aio_kernels beside DeepNVMe and fio, interleaved, on random data.

Set-up, once. DeepSpeed gets its own environment, and compiles for a few minutes on first use:

    apt-get install fio libaio-dev
    python3 -m venv peer-venv
    peer-venv/bin/pip install torch==2.13.0 numpy ninja setuptools
    peer-venv/bin/pip install deepspeed==0.20.3

Then, on a quiet machine with 10 GiB of free memory and a lock limit above 1 GiB:

    python benchmarks/aio.py --folder /mnt/nvme --peer-python peer-venv/bin/python

Each library runs in a process of its own, and makes the same `aio_handle` calls. All tools use the same
files, which exist and are fully written before the clock starts. Ours runs with its defaults; each peer runs
with several settings, and ratios are taken against its best median. A missing peer is left out.
"""

import argparse
import json
import os
import random
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path

MIB = 1 << 20
SMALL_BYTES = 64 << 10
SMALL_COUNT = 1000
ENGINES = ("io_uring", "linux_aio", "threads")
# block_size, queue_depth, single_submit, overlap_events, intra_op_parallelism
DEEPNVME_SETTINGS = {
    "defaults": (MIB, 128, False, False, 1),
    "1M x 32, overlapped": (MIB, 32, False, True, 1),
    "1M x 32, 2 threads": (MIB, 32, False, True, 2),
    "8M x 8, 4 threads": (8 * MIB, 8, False, True, 4),
}
FIO_SETTINGS = {"io_uring 1M x 32": ("io_uring", MIB, 32), "libaio 8M x 8": ("libaio", 8 * MIB, 8)}
# For each case: its title, the peers that it is judged against, and the target ratio.
CASES = {
    "locked": ("one large locked tensor", ("DeepNVMe", "fio"), 0.95),
    "ordinary": ("one large ordinary tensor", ("DeepNVMe",), 2.0),
    "small": ("1000 ordinary tensors of 64 KiB, a file each", ("DeepNVMe",), 2.0),
    "small-locked": ("1000 locked tensors of 64 KiB, a file each", ("DeepNVMe",), 2.0),
    "small-one-file": ("1000 ordinary tensors of 64 KiB, in one file", ("DeepNVMe",), 2.0),
}

# Takes a case and "read" or "write"; returns seconds, or None if the tool does not run that case.
Timer = Callable[[str, str], float | None]


def serve(library: str, folder: Path, large_bytes: int) -> None:
    """The body of a library's process: time one transfer for each line of input."""
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # DeepSpeed prints.
    import torch

    if library == "DeepNVMe":
        from deepspeed.ops.op_builder import AsyncIOBuilder

        make_handle = AsyncIOBuilder().load(verbose=False).aio_handle
        handles = {name: make_handle(*settings) for name, settings in DEEPNVME_SETTINGS.items()}
    else:
        from aio_kernels import aio_handle

        handles = {}
        for engine in ENGINES:
            os.environ["OFFLOAD_AIO_ENGINE"] = engine
            try:
                handles[engine] = aio_handle()
            except OSError as error:
                print(error, file=sys.stderr)

    # Random data, because some disks compress or skip zeros. Each read is checked against it.
    torch.manual_seed(0)
    torch.set_num_threads(1)
    expected = torch.empty(max(large_bytes, SMALL_COUNT * SMALL_BYTES) // 8, dtype=torch.int64)
    expected.random_(-(2**63), None)
    large = expected[: large_bytes // 8]
    small = expected[: SMALL_COUNT * SMALL_BYTES // 8].chunk(SMALL_COUNT)
    new_locked = next(iter(handles.values())).new_cpu_locked_tensor
    locked = new_locked(len(large), large)
    small_locked = [new_locked(len(values), values) for values in small]
    small_tensors = [values.clone() for values in small]
    calls = {
        "locked": [(locked, f"{folder}/large", 0, large)],
        "ordinary": [(large.clone(), f"{folder}/large", 0, large)],
        "small": [(small_tensors[i], f"{folder}/small-{i}", 0, small[i]) for i in range(SMALL_COUNT)],
        "small-locked": [(small_locked[i], f"{folder}/small-{i}", 0, small[i]) for i in range(SMALL_COUNT)],
        "small-one-file": [
            (small_tensors[i], f"{folder}/packed", i * SMALL_BYTES, small[i]) for i in range(SMALL_COUNT)
        ],
    }
    print(json.dumps(list(handles)), file=answers)

    for line in sys.stdin:
        name, case, direction = json.loads(line)
        handle = handles[name]
        start_transfer = handle.async_pwrite if direction == "write" else handle.async_pread
        for tensor, _, _, values in calls[case]:
            tensor.copy_(values) if direction == "write" else tensor.zero_()
        began = time.perf_counter()
        for tensor, path, offset, _ in calls[case]:
            start_transfer(tensor, path, offset)
        completed = handle.wait()
        seconds = time.perf_counter() - began
        right = all(torch.equal(tensor, values) for tensor, _, _, values in calls[case])
        if completed != len(calls[case]) or not right:
            raise SystemExit(f"{library} ({name}) moved wrong bytes in: {case} {direction}")
        print(seconds, file=answers)


def start_library(stack: ExitStack, library: str, python: str, folder: Path, mib: int) -> dict[str, Timer]:
    command = [python, __file__, "--serve", library, "--folder", str(folder), "--mib", str(mib)]
    # DeepSpeed looks for ninja on PATH.
    environment = {**os.environ, "PATH": f"{Path(python).parent}{os.pathsep}{os.environ['PATH']}"}
    process = stack.enter_context(
        subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=environment)
    )

    def answer():
        line = process.stdout.readline()
        if not line:
            raise SystemExit(f"the {library} process ended early; see its messages above")
        return json.loads(line)

    def measure(name: str, case: str, direction: str) -> float:
        print(json.dumps([name, case, direction]), file=process.stdin, flush=True)
        return answer()

    return {f"{library} {name}": partial(measure, name) for name in answer()}


def time_fio(
    folder: Path, nbytes: int, settings: tuple[str, int, int], case: str, direction: str
) -> float | None:
    if case != "locked":
        return None
    engine, block_bytes, depth = settings
    options = {
        "name": "peer",
        "filename": folder / "large",
        "rw": direction,
        "size": nbytes,
        "bs": block_bytes,
        "ioengine": engine,
        "iodepth": depth,
        "direct": 1,
        "output-format": "json",
    }
    # Huge pages for its buffers, as the other tools have. They can make it several times faster.
    environment = {**os.environ, "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}
    command = ["fio", *(f"--{key}={value}" for key, value in options.items())]
    run = subprocess.run(command, capture_output=True, env=environment)
    if run.returncode != 0:
        print(f"fio with {engine} failed: {run.stderr.decode().strip()}", file=sys.stderr)
        return None
    return nbytes / json.loads(run.stdout)["jobs"][0][direction]["bw_bytes"]


def collect(timers: dict[str, Timer], case: str, rounds: int) -> dict[str, dict[str, list[float]]]:
    """Seconds by direction and tool. The first round is a warm-up, and creates the files."""
    seconds: dict[str, dict[str, list[float]]] = {"write": defaultdict(list), "read": defaultdict(list)}
    order = list(timers)
    shuffler = random.Random(0)
    for round_index in range(rounds + 1):
        for name in order:
            for direction, samples in seconds.items():
                elapsed = timers[name](case, direction)
                if round_index > 0 and elapsed is not None:
                    samples[name].append(elapsed)
        shuffler.shuffle(order)
    return seconds


def report(case: str, nbytes: int, seconds: dict[str, dict[str, list[float]]]) -> None:
    title, peers, target = CASES[case]
    print(f"\n{title}, {nbytes / MIB:g} MiB. Target: {target:g} times the best of {' and '.join(peers)}.\n")
    print("| Tool | Write GB/s (range) | Ratio | Read GB/s (range) | Ratio |\n|---|---|---|---|---|")
    for name in sorted(seconds["write"], key=lambda name: (not name.startswith("aio_kernels"), name)):
        cells = []
        for samples in seconds.values():
            median = statistics.median(samples[name])
            low, middle, high = (nbytes / 1e9 / s for s in (max(samples[name]), median, min(samples[name])))
            rivals = [statistics.median(times) for tool, times in samples.items() if tool.startswith(peers)]
            cells += [
                f"{middle:.2f} ({low:.2f} to {high:.2f})",
                f"{min(rivals) / median:.2f}" if rivals else "-",
            ]
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--folder", type=Path, default=Path.cwd(), help="a folder on the disk to measure")
    parser.add_argument("--peer-python", help="the Python of an environment that has DeepSpeed")
    parser.add_argument("--mib", type=int, default=1024, help="size of the large tensor (default: 1024)")
    parser.add_argument("--rounds", type=int, default=7, help="timings behind each median (default: 7)")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--serve", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    large_bytes = arguments.mib * MIB
    if arguments.serve:
        serve(arguments.serve, arguments.folder, large_bytes)
        return

    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=arguments.folder)))
        timers = start_library(stack, "aio_kernels", sys.executable, folder, arguments.mib)
        if arguments.peer_python:
            timers |= start_library(stack, "DeepNVMe", arguments.peer_python, folder, arguments.mib)
        else:
            print("No --peer-python: leaving DeepNVMe out.", file=sys.stderr)
        if shutil.which("fio"):
            for name, settings in FIO_SETTINGS.items():
                timers[f"fio {name}"] = partial(time_fio, folder, large_bytes, settings)
        else:
            print("fio is not installed: leaving it out.", file=sys.stderr)
        for case in arguments.cases:
            nbytes = SMALL_COUNT * SMALL_BYTES if case.startswith("small") else large_bytes
            report(case, nbytes, collect(timers, case, arguments.rounds))


if __name__ == "__main__":
    main()
