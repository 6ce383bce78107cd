"""Checks that a step's bookkeeping is linear in the number of tensors: 300 against 3,000, taking turns.

Usage: python -m benchmarks.scaling
"""

import statistics
import time

import torch
from torch import nn

import offload_core

WIDTH = 128


def stepper(count):
    engine = offload_core.Engine(
        host_memory=count * WIDTH * WIDTH, accelerator="cpu"
    )  # a quarter of the weights
    model = engine.offload(nn.Sequential(*(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(count))))
    for layer in model:
        nn.init.orthogonal_(layer.weight)  # or the signal fades to denormal numbers, which are slow
    optimizer = offload_core.AdamW(model.parameters(), lr=1e-7)
    while True:
        began = time.perf_counter()
        model(torch.ones(WIDTH)).sum().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        yield (time.perf_counter() - began) / count


if __name__ == "__main__":
    few, many = stepper(300), stepper(3000)
    rounds = [(next(few), next(many)) for _ in range(5)][2:]
    few_seconds, many_seconds = (statistics.median(column) for column in zip(*rounds, strict=True))
    print(
        f"A step, for each tensor: {few_seconds * 1e3:.2f} ms with 300, {many_seconds * 1e3:.2f} ms with 3,000"
    )
