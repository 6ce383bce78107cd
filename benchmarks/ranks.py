"""Each rank's disk and network traffic in a training step, beside the formulas of docs/distributed.md.

    torchrun --nproc-per-node 2 -m benchmarks.ranks --folder /mnt/nvme

Run it without torchrun for one process. Traffic is the kernel's count: /proc/self/io for the disk and, if each
rank has a network interface to itself (benchmarks/namespaces.sh), that interface's bytes.
"""

import argparse
import copy
import json
import os
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

import offload_core

WIDTH, LAYERS, ROWS = 1024, 24, 8
WARM_STEPS, MEASURED_STEPS = 2, 2


def predicted(ranks: int, partition_weights: bool, step_in_backward: bool) -> dict[str, float]:
    """Bytes for each parameter, in fp32 with no cache."""
    others = (ranks - 1) / ranks
    gradient = 0 if step_in_backward else 4 / ranks
    if partition_weights:
        return {"read": 16 / ranks + gradient, "written": 12 / ranks + gradient, "sent": 12 * others}
    return {"read": 8 + 16 / ranks, "written": 4 + 12 / ranks, "sent": 8 * others}


def counters(engine: offload_core.Engine, interface: str | None) -> dict[str, float]:
    io = dict(line.split(": ") for line in Path("/proc/self/io").read_text().splitlines())
    sent = float(engine.stats().bytes_sent)
    if interface is not None:
        lines = Path("/proc/self/net/dev").read_text().replace(":", " ").splitlines()
        sent = next(int(fields[9]) for fields in map(str.split, lines) if fields[0] == interface)
    return {"read": int(io["read_bytes"]), "written": int(io["write_bytes"]), "sent": sent}


def step(model: nn.Module, optimizer: torch.optim.Optimizer, number: int, ranks: list[int]) -> None:
    generators = [torch.Generator().manual_seed(1000 * number + rank) for rank in ranks]
    batch = torch.cat([torch.randn(ROWS, WIDTH, generator=generator) for generator in generators])
    (model(batch.to(next(model.parameters()).device)) - 0.3).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()


def measure(
    options: argparse.Namespace, partition_weights: bool, step_in_backward: bool
) -> dict[str, object]:
    rank, ranks = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    torch.manual_seed(0)
    reference = nn.Sequential(*(nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh()) for _ in range(LAYERS)))
    parameters = sum(weight.numel() for weight in reference.parameters())
    with offload_core.Engine(options.folder, "16MiB", "16MiB", partition_weights=partition_weights) as engine:
        model = engine.offload(copy.deepcopy(reference))
        optimizer = offload_core.AdamW(model.parameters(), eps=1e-4, step_in_backward=step_in_backward)
        for number in range(WARM_STEPS + MEASURED_STEPS):
            if number == WARM_STEPS:
                before = counters(engine, options.interface)
            step(model, optimizer, number, [rank])
        after = counters(engine, options.interface)
        plain_optimizer = torch.optim.AdamW(reference.parameters(), eps=1e-4)
        for number in range(WARM_STEPS + MEASURED_STEPS):
            step(reference, plain_optimizer, number, list(range(ranks)))
        with torch.no_grad():
            pairs = zip(model.parameters(), reference.parameters(), strict=True)
            difference = max(float((ours.cpu() - theirs).abs().max()) for ours, theirs in pairs)
    formula = predicted(ranks, partition_weights, step_in_backward)
    return {
        "rank": f"{rank}/{ranks}",
        "partition_weights": partition_weights,
        "step_in_backward": step_in_backward,
        "largest weight difference": difference,
        **{
            name: f"{(after[name] - before[name]) / MEASURED_STEPS / parameters:.2f} ({formula[name]:.2f})"
            for name in formula
        },
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--folder", required=True, help="for the swap files")
    parser.add_argument("--interface", help="a network interface that only this rank uses")
    options = parser.parse_args()
    if "WORLD_SIZE" in os.environ:
        dist.init_process_group("gloo")
    layouts = (True, False) if dist.is_initialized() else (True,)
    for partition_weights in layouts:
        for step_in_backward in (False, True):
            print(
                json.dumps(measure(options, partition_weights, step_in_backward)) + "\n", end="", flush=True
            )


if __name__ == "__main__":
    main()
