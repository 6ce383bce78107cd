"""Models the GPU benchmark without a GPU: traces a step on hollow sim, and replays it on a virtual clock.

Usage: python -m benchmarks.step_model [--case NAME ...] [--machine NAME] [--stalls] [--timeline FOLDER]
"""

import argparse
import dataclasses
import functools
import importlib
import json
import multiprocessing
import resource
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from unittest import mock

import torch
from offload_sim import HollowAccelerator

import accelerators
import offload_core
from benchmarks import workloads
from benchmarks.machines import MACHINES
from benchmarks.replay import Replay, replay
from benchmarks.workloads import CASES, Case, Workload

# Seconds on the H200: plain PyTorch, and this library at commit 9a12d2c.
MEASURED = {
    "2GiB-2k": (Case(Workload(rows=1), "2GiB"), 0.10, 2.07),
    "2GiB-8k": (CASES["2GiB-8k"], 0.26, 2.10),
    "2GiB-32k": (CASES["2GiB-32k"], 0.97, 2.76),
    "40GiB-8k": (Case(Workload(), "40GiB"), 0.26, 2.1),
    "in-backward-8k": (CASES["in-backward-8k"], None, 2.53),
    "lora-2k": (Case(Workload(rows=1, lora=True), "1GiB"), 0.10, 0.62),
    "lora-8k": (CASES["lora-8k"], 0.32, 0.62),
    "generate-fits": (CASES["generate-fits"], 0.144, 0.476),
    "generate-1GiB": (CASES["generate-1GiB"], 0.144, 1.37),
}
_LANES = ("compute", "upload", "download")
_MAX_FILE_BYTES = 64 << 20


def become(machine):
    """Make this process see the machine's memory, for good."""
    # The disk is not modelled, and real reads would fill the hollow memory, so swap space is refused.
    resource.setrlimit(resource.RLIMIT_FSIZE, (_MAX_FILE_BYTES, _MAX_FILE_BYTES))
    backend = HollowAccelerator()
    backend.set_capacity(machine.device_bytes)
    accelerators.set_accelerator(backend)
    mock.patch.object(
        accelerators.CpuAccelerator,
        "memory_info",
        lambda _: accelerators.MemoryInfo(machine.host_bytes - backend.pinned_bytes(), machine.host_bytes),
    ).start()
    return backend


def trace_step(backend, step, batches, warm_up):
    """The commands of one steady step, without the upload of its tokens and the reading of its loss."""
    for _ in range(warm_up):
        step(next(batches)).item()
        backend.synchronize()
    tokens = next(batches)
    with backend.tracing() as commands:
        step(tokens, backend.mark)
        backend.mark("drain")
    backend.synchronize()
    return commands


@dataclasses.dataclass
class Row:
    replay: Replay
    parameters: int
    peak_bytes: int


def _model_here(workload, budgets, machine, warm_up):
    backend = become(machine)
    try:
        model = workloads.build_model(workload, backend.device)
        parameters = sum(weight.numel() for weight in model.parameters())
        if budgets is None:
            step = workloads.plain_step(workload, model)
        else:
            step = workloads.offloaded_step(workload, model, offload_core.Engine(**dict(budgets)))
        backend.reset_peak()
        commands = trace_step(backend, step, workloads.batches(workload, backend.device), warm_up)
    except torch.OutOfMemoryError:
        return None
    return Row(replay(commands, machine), parameters, backend.peak_bytes())


@functools.cache
def _model_in_child(*arguments):
    # Hollow mode cannot be undone. A fork saves each row this import, which takes longer than it does.
    importlib.import_module("transformers.models.llama.modeling_llama")
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as child:
        return child.submit(_model_here, *arguments).result()


def model_plain(case, machine, warm_up):
    """None if the device is too small."""
    return _model_in_child(case.workload, None, machine, min(warm_up, 1))


def model_ours(case, machine, warm_up):
    budgets = ("device_memory", case.device_memory), ("host_memory", case.host_memory)
    if case.activation_memory is not None:
        budgets += (("activation_memory", case.activation_memory),)
    return _model_in_child(case.workload, budgets, machine, warm_up)


def print_targets(cases, options):
    machine = MACHINES[options.machine]
    print(
        f"Modelled, not measured: a step on {options.machine}. Times are seconds; the targets are the H200's."
    )
    print(
        f"{'case':<20}{'plain':>7}{'ours':>7}{'ratio':>6}  {'target':<18}{'B/param up':>10}{'down':>6}"
        f"{'waits':>6}{'launch':>7}{'compute':>8}{'upload':>7}{'download':>9}{'peak GiB':>9}"
    )
    for name, case in cases.items():
        plain = model_plain(case, machine, options.warm_up)
        plain_seconds = plain and plain.replay.seconds
        line = f"{name:<20}{f'{plain_seconds:.3f}' if plain else 'OOM':>7}"
        try:
            ours = model_ours(case, machine, options.warm_up)
        except offload_core.StorageError:
            print(f"{line}  needs the disk, which is not modelled", flush=True)
            continue
        if ours is None:
            print(f"{line}{'OOM':>7}", flush=True)
            continue
        step = ours.replay
        up, down = (step.nbytes(lane) / ours.parameters for lane in _LANES[1:])
        verdict = (
            case.verdict(step.seconds, plain_seconds, max(up, down)) if options.machine == "h200" else ""
        )
        compute, upload, download = map(step.busy_seconds, _LANES)
        print(
            f"{line}{step.seconds:7.3f}{f'{step.seconds / plain_seconds:.2f}' if plain else '':>6}  "
            f"{case.target():<11}{verdict:<7}{up:10.2f}{down:6.2f}{step.host_waits.total():6}"
            f"{step.launch_seconds:7.3f}{compute:8.3f}{upload:7.3f}{download:9.3f}{ours.peak_bytes / 2**30:9.1f}",
            flush=True,
        )
        for system, row in (("plain", plain), ("ours", ours)):
            if row and options.stalls:
                print_stalls(system, row.replay)
            if row and options.timeline:
                write_timeline(options.timeline / f"{name}-{system}.json", row.replay)


def print_stalls(system, step):
    """Phases are as the compute stream passes through them; it is idle in the drain, while copies end."""
    print(
        f"    {system}: {step.calls:,} calls, launch {step.launch_seconds:.3f}, waits {dict(step.host_waits)}"
    )
    for phase in (span for span in step.spans if span.lane == "phase"):
        busy = (f"{lane} {step.busy_seconds(lane, phase.start, phase.stop):.3f}" for lane in _LANES)
        stalls = (
            f"{cause} {step.busy_seconds('stall', phase.start, phase.stop, cause):.3f}"
            for cause in ("upload", "download", "collective", "host")
            if cause != "collective" or step.nbytes(cause)
        )
        print(
            f"      {phase.name:<10}{phase.stop - phase.start:.3f}  busy: {', '.join(busy)}  "
            f"stalled by: {', '.join(stalls)}"
        )


def write_timeline(path, step):
    lanes = ("phase", "compute", "stall", "upload", "download", "collective", "host wait")
    events = [
        {"ph": "M", "name": "thread_name", "pid": 0, "tid": index, "args": {"name": f"{lane} (modelled)"}}
        for index, lane in enumerate(lanes)
    ]
    for lane, name, start, stop, nbytes in step.spans:
        times = {"ts": start * 1e6, "dur": (stop - start) * 1e6}
        events.append(
            {"ph": "X", "name": name, "pid": 0, "tid": lanes.index(lane), "args": {"bytes": nbytes}, **times}
        )
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps({"traceEvents": events}))


def print_validation(system, warm_up):
    print(f"{system} on the H200, in seconds\n{'case':<20}{'measured':>9}{'modelled':>9}{'error':>7}")
    for name, (case, plain, ours) in MEASURED.items():
        measured, model = (plain, model_plain) if system == "plain" else (ours, model_ours)
        if measured is not None:
            seconds = model(case, MACHINES["h200"], warm_up).replay.seconds
            print(f"{name:<20}{measured:9.3f}{seconds:9.3f}{seconds / measured - 1:+7.0%}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--case", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--machine", choices=MACHINES, default="h200")
    parser.add_argument("--warm-up", type=int, default=3, help="steps before the one that is modelled")
    parser.add_argument("--device-memory", help="in place of each case's budget")
    parser.add_argument("--stalls", action="store_true", help="say what held compute up in each phase")
    parser.add_argument("--timeline", type=Path, metavar="FOLDER", help="write files that Perfetto opens")
    parser.add_argument(
        "--validate",
        choices=("plain", "9a12d2c"),
        help="compare with what was measured; for 9a12d2c, offload_core must be that commit's",
    )
    options = parser.parse_args()
    if options.validate:
        return print_validation(options.validate, options.warm_up)
    budget = {"device_memory": options.device_memory} if options.device_memory else {}
    print_targets({name: dataclasses.replace(CASES[name], **budget) for name in options.case}, options)


if __name__ == "__main__":
    main()
