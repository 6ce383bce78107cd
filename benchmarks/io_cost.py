"""How much of the cores' time the disk's bytes take, with the part that a hypervisor takes unseen.

A process counts on each CPU. What they fail to count while bytes move is what the I/O cost.
"""

import argparse
import itertools
import multiprocessing
import os
import statistics
import time
from collections import deque

import torch

import aio_kernels

MIB = 1 << 20
PAGE_BYTES = 16 * MIB
PAGES_IN_FLIGHT = 4


def count(counter):
    while True:
        sum(range(10_000))
        counter.value += 1


def counted_during(counters, work, *arguments):
    """The counts, and the seconds."""
    before, began = sum(counter.value for counter in counters), time.perf_counter()
    work(*arguments)
    return sum(counter.value for counter in counters) - before, time.perf_counter() - began


def move(transfer, file, offsets, frames):
    requests = deque()
    for offset, frame in zip(offsets, itertools.cycle(frames)):
        if len(requests) == PAGES_IN_FLIGHT:
            requests.popleft().wait()
        requests.append(transfer(file, offset, frame))
    for request in requests:
        request.wait()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", default=".", help="on the disk to measure")
    parser.add_argument("--file-mib", type=int, default=6144)
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    forking = multiprocessing.get_context("fork")
    counters = [forking.RawValue("q") for _ in os.sched_getaffinity(0)]
    for counter in counters:
        forking.Process(target=count, args=[counter], daemon=True).start()
    memory = aio_kernels.locked_empty(512 * MIB)
    memory.view(torch.int64).random_()
    frames, offsets = memory.split(PAGE_BYTES), range(0, options.file_mib * MIB, PAGE_BYTES)
    nbytes, costs = len(offsets) * PAGE_BYTES, {"read": [], "write": []}
    with aio_kernels.IoQueue() as queue, aio_kernels.File.temporary(options.folder) as file:
        file.allocate(0, nbytes)
        move(queue.write, file, offsets, frames)
        for _ in range(options.rounds):
            for direction, history in costs.items():
                free_counts, free_seconds = counted_during(counters, time.sleep, 1)
                counts, seconds = counted_during(
                    counters, move, getattr(queue, direction), file, offsets, frames
                )
                lost_seconds = seconds - counts / free_counts * free_seconds
                history.append(len(counters) * lost_seconds / (nbytes / 1e9))
    for direction, history in costs.items():
        print(
            f"{direction}: {statistics.median(history):.2f} core-seconds for each GB "
            f"({min(history):.2f} to {max(history):.2f})"
        )


if __name__ == "__main__":
    main()
