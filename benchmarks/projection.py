"""Models a step of Llama-3-70B on several GPUs: traces rank 0 on hollow sim, and replays it on a virtual clock.

Usage: python -m benchmarks.projection [--gpus N ...] [--device-memory SIZE ...] [--rows N] [--network GB/s]
"""

import argparse
import dataclasses
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
import transformers

import offload_core
from benchmarks import workloads
from benchmarks.machines import GIB, MACHINES
from benchmarks.replay import replay
from benchmarks.step_model import become, print_stalls, trace_step, write_timeline
from offload_core._ranks.collectives import Collectives

# One of eight H200s in a host with 2 TiB, where two GPUs share each link to the host.
GPU = dataclasses.replace(MACHINES["h200"], host_bytes=256 * GIB, one_way_rate=27e9, both_ways_rate=23e9)
HOST_MEMORY = "200GiB"
DRIVE_RATES = 6e9, 3e9


def become_rank_0(gpus):
    """The other ranks do not exist. They are taken to say on the host, too, whatever this one says."""
    backend = become(GPU)
    dist.init_process_group(backend.collective_backend, store=dist.HashStore(), rank=0, world_size=gpus)
    mock.patch.object(dist, "new_group", lambda *_, **__: dist.group.WORLD).start()
    for name in ("host_all_gather", "host_all_gather_object"):
        mock.patch.object(Collectives, name, lambda _, value: [value] * gpus).start()
    return backend


def build_model(workload):
    config = transformers.LlamaConfig(
        vocab_size=workload.words,
        hidden_size=workload.width,
        intermediate_size=workload.width * 7 // 2,
        num_hidden_layers=workload.layers,
        num_attention_heads=64,
        num_key_value_heads=8,
        use_cache=False,
    )
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).train()
    (getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable)()
    return model


def trace_rank_0(workload, gpus, device_memory, warm_up):
    backend = become_rank_0(gpus)
    engine = offload_core.Engine(host_memory=HOST_MEMORY, device_memory=device_memory)
    with engine.init():
        model = build_model(workload)
    step = workloads.offloaded_step(workload, model, engine)
    backend.reset_peak()
    commands = trace_step(backend, step, workloads.batches(workload, backend.device), warm_up)
    return commands, backend.peak_bytes()


def print_rows(workload, gpus, device_memory, options):
    budget = None if device_memory == "default" else device_memory
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as child:  # hollow mode cannot be undone
        commands, peak_bytes = child.submit(trace_rank_0, workload, gpus, budget, options.warm_up).result()
    machine = dataclasses.replace(GPU, gpus=gpus, network_rate=options.network * 1e9)
    for tier, drive_rates in ("RAM", None), ("drive", DRIVE_RATES):
        step = replay(commands, dataclasses.replace(machine, drive_rates=drive_rates))
        count = sum(span.lane == "collective" for span in step.spans)
        print(
            f"{gpus:4}{device_memory:>9}{tier:>7}{step.seconds:7.1f}"
            f"{gpus * workload.rows * workload.length / step.seconds:10,.0f}{step.busy_seconds('compute'):9.1f}"
            f"{step.launch_seconds:8.1f}{step.busy_seconds('collective'):12.1f}{count:7}"
            f"{step.nbytes('collective') / 1e9:6.0f}{step.nbytes('upload') / 1e9:7.1f}"
            f"{step.nbytes('download') / 1e9:9.1f}{step.host_waits.total():7}{peak_bytes / GIB:10.0f}",
            flush=True,
        )
        if options.stalls:
            print_stalls(tier, step)
        if options.timeline:
            write_timeline(options.timeline / f"{gpus}-{device_memory}-{tier}.json", step)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gpus", nargs="+", type=int, default=[8, 64])
    parser.add_argument(
        "--device-memory", nargs="+", default=["24GiB", "default"], help="the engine's budget"
    )
    parser.add_argument("--rows", type=int, default=4, help="of 2,048 tokens, for each GPU")
    parser.add_argument("--layers", type=int, default=80)
    parser.add_argument(
        "--network", type=float, default=GPU.network_rate / 1e9, help="GB/s of a host, each way"
    )
    parser.add_argument("--warm-up", type=int, default=3, help="steps before the one that is modelled")
    parser.add_argument("--stalls", action="store_true", help="say what held compute up in each phase")
    parser.add_argument("--timeline", type=Path, metavar="FOLDER", help="write files that Perfetto opens")
    options = parser.parse_args()
    if min(options.gpus) < 2:
        parser.error("--gpus must be 2 or more. For one GPU, run benchmarks.step_model.")
    workload = workloads.Workload(layers=options.layers, width=8192, words=128256, rows=options.rows)
    print(
        f"Modelled, not measured: {workload.layers} layers of Llama-3-70B on H200s, "
        f"{workload.rows * workload.length:,} tokens for each. Times are seconds; bytes are one GPU's.\n"
        f"NVLink {GPU.nvlink_rate / 1e9:g} GB/s among {GPU.gpus_per_host} GPUs, and {options.network:g} GB/s "
        f"between hosts. For each GPU, {GPU.one_way_rate / 1e9:g} GB/s to RAM, and a drive that reads "
        f"{DRIVE_RATES[0] / 1e9:g} or writes {DRIVE_RATES[1] / 1e9:g} GB/s.\n"
        "GPUs   budget  state   step  tokens/s  compute  launch  collective  count    GB  GB-up  GB-down  waits"
        "  peak-GiB"
    )
    for gpus in options.gpus:
        for device_memory in options.device_memory:
            print_rows(workload, gpus, device_memory, options)


if __name__ == "__main__":
    main()
