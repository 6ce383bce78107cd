"""A short check on the accelerator: the step time and memory of an offloaded model beside a resident one.

Usage: python -m benchmarks.device [--layers N] [--width N] [--rows N]
"""

import argparse
import copy
import statistics
import time

import torch
from torch import nn

import accelerators
import offload_core


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=32)
    parser.add_argument("--width", type=int, default=2048)
    parser.add_argument("--rows", type=int, default=512)
    options = parser.parse_args()
    accelerator = accelerators.get_accelerator()
    torch.manual_seed(0)
    layers = [
        (nn.Linear(options.width, options.width), nn.LayerNorm(options.width)) for _ in range(options.layers)
    ]
    model = nn.Sequential(*(nn.Sequential(*layer) for layer in layers))
    inputs, targets = torch.randn(2, options.rows, options.width).to(accelerator.device)
    weight_bytes = sum(parameter.nbytes for parameter in model.parameters())

    resident = copy.deepcopy(model).to(accelerator.device)
    systems = {"resident": (resident, torch.optim.AdamW(resident.parameters(), lr=1e-5), None)}
    for name, host_bytes in (("host offload", 5 * weight_bytes), ("disk offload", weight_bytes // 2)):
        engine = offload_core.Engine(host_memory=host_bytes, device_memory=weight_bytes // 4)
        offloaded = engine.offload(copy.deepcopy(model))
        systems[name] = (offloaded, offload_core.AdamW(offloaded.parameters(), lr=1e-5), engine)

    seconds, losses = {name: [] for name in systems}, {}
    for _ in range(6):
        for name, (network, optimizer, _) in systems.items():
            began = time.perf_counter()
            loss = nn.functional.mse_loss(network(inputs), targets)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            accelerator.synchronize()
            seconds[name].append(time.perf_counter() - began)
            losses[name] = loss.item()

    print(f"{accelerator.name}, torch {torch.__version__}, {weight_bytes >> 20} MiB of weights")
    medians = {name: statistics.median(times[2:]) for name, times in seconds.items()}
    for name, (_, _, engine) in systems.items():
        ratio = medians[name] / medians["resident"]
        print(f"{name}: {medians[name]:.3f} s/step ({ratio:.2f} x resident), loss {losses[name]:.6f}")
        if engine is not None:
            print(f"  {engine.stats()}")
            engine.close()
    if max(losses.values()) - min(losses.values()) > 1e-3:
        raise SystemExit("The losses differ.")


if __name__ == "__main__":
    main()
