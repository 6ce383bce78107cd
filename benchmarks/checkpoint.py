"""Time saving and loading a checkpoint beside raw direct I/O on the same disk, interleaved.

    python benchmarks/checkpoint.py --folder /mnt/nvme

Rates are the checkpoint's size over the time taken. The swap file shares the disk, so state that does not fit
--host-memory crosses it twice: from swap to checkpoint, or back. A load also reads the weights an extra time,
to check them before the model changes. `raw copy` is the yardstick for that: it reads one file and writes
another. Raw writes are synced, as a save is.
"""

import argparse
import os
import statistics
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import torch
from torch import nn

import offload_core
from aio_kernels import File, IoQueue, locked_empty

MIB = 1 << 20
WIDTH = 2048
LAYER_STATE_MIB = 3 * 4 * WIDTH * WIDTH // MIB  # a weight and two moments


def build(engine: offload_core.Engine, layers: int) -> tuple[nn.Module, offload_core.AdamW]:
    with engine.init():
        model = nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(layers)))
    return model, offload_core.AdamW(model.parameters())


def move_raw(
    queue: IoQueue, buffers: torch.Tensor, nbytes: int, source: File | None, target: File | None
) -> None:
    if target is not None:
        target.allocate(0, nbytes)
    requests = []
    for index, offset in enumerate(range(0, nbytes, buffers.size(1))):
        if len(requests) == len(buffers):
            requests.pop(0).wait()
        buffer = buffers[index % len(buffers), : nbytes - offset]
        request = None if source is None else queue.read(source, offset, buffer)
        if target is not None:
            if request is not None:
                request.wait()
            request = queue.write(target, offset, buffer)
        requests.append(request)
    for request in requests:
        request.wait()
    if target is not None:
        os.fsync(target.fileno())


def measure(folder: Path, layers: int, host_memory: str, rounds: int) -> dict[str, list[float]]:
    """MiB/s, for each case and round."""
    rates = defaultdict(list)
    nbytes = layers * LAYER_STATE_MIB * MIB

    def timed(case, function, *arguments):
        began = time.perf_counter()
        function(*arguments)
        rates[case].append(nbytes / MIB / (time.perf_counter() - began))

    buffers = locked_empty(4 * 16 * MIB).random_().view(4, -1)
    with offload_core.Engine(nvme_path=folder, host_memory=host_memory) as engine, IoQueue() as queue:
        model, optimizer = build(engine, layers)
        model(torch.randn(2, WIDTH, device=engine.device)).square().sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        engine.save_checkpoint(folder, model, optimizer)  # finishes the step, which is not to be timed
        for _ in range(rounds):
            with File.temporary(folder) as first, File.temporary(folder) as second:
                timed("raw write", move_raw, queue, buffers, nbytes, None, first)
                timed("raw read", move_raw, queue, buffers, nbytes, first, None)
                timed("raw copy", move_raw, queue, buffers, nbytes, first, second)
            timed("save", engine.save_checkpoint, folder, model, optimizer)
            optimizer.state.clear()  # as in a new process
            timed("load", engine.load_checkpoint, folder, model, optimizer)
    return rates


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--folder", type=Path, required=True, help="a folder on the disk to measure")
    parser.add_argument("--state-mib", type=int, default=4096, help="the size of the checkpoint")
    parser.add_argument("--host-memory", default="512MiB")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    layers = max(options.state_mib // LAYER_STATE_MIB, 1)
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        rates = measure(Path(folder), layers, options.host_memory, options.rounds)
    print(f"{layers * LAYER_STATE_MIB} MiB of state, host_memory={options.host_memory}\n")
    print("| Case | Median MiB/s | Range | Against raw copy |\n|---|---|---|---|")
    for case, each in rates.items():
        median = statistics.median(each)
        ratio = median / statistics.median(rates["raw copy"])
        print(f"| {case} | {median:.0f} | {min(each):.0f} to {max(each):.0f} | {ratio:.2f} |")


if __name__ == "__main__":
    main()
