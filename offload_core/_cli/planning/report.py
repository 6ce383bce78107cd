"""`offload plan`: what `offload finetune` would need. It reads the model's config, and no weights."""

import shutil
import sys
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from pathlib import Path

from accelerators import CpuAccelerator, get_accelerator
from offload_core._cli import models
from offload_core._cli.display import complain, say_json, show_table
from offload_core._cli.jobs import Planning
from offload_core._cli.machine import nearest_existing
from offload_core._cli.planning.estimate import Machine, Plan, make_plan
from offload_core._cli.planning.speeds import Speeds
from offload_core._engine import cache_budget, host_budget
from offload_core._errors import ConfigError
from offload_core._folders import swap_folders
from offload_core._sizes import format_size

_SECONDS_PER_DAY = 24 * 60 * 60


def run(job: Planning) -> None:
    config = models.load_config(job.model)
    recipe = models.settle_recipe(job.model, config, job.recipe, trains_adapter=bool(job.recipe.lora_rank))
    job = replace(job, recipe=recipe)
    # One folder for each drive.
    folders = map(nearest_existing, swap_folders(job.resources.nvme_path))
    drives = list({folder.stat().st_dev: folder for folder in folders}.values())
    machine = _machine(job, drives)
    plan = make_plan(job, config, machine)
    shortages = list(_shortages(plan, job, machine, drives))
    if job.as_json:
        say_json({**asdict(plan), "shortages": shortages})
        return
    show_table(_rows(plan))
    for shortage in shortages:
        complain("warning", shortage)


def _host_budget(job: Planning) -> tuple[int, int]:
    return host_budget(job.resources.host_memory, "--host-memory", 1)


def _machine(job: Planning, drives: Sequence[Path]) -> Machine:
    backend, device_memory = get_accelerator(), job.resources.device_memory
    host_bytes, speeds = sum(_host_budget(job)), Speeds(job, backend, drives)
    if backend.device.type != "cpu":
        device_bytes = cache_budget(device_memory, "--device-memory", backend)
        return Machine(
            str(backend.device), host_bytes, device_bytes, backend.memory_info().free_bytes, speeds
        )
    if job.link_bytes_per_second is None:
        return Machine("cpu", host_bytes, 0, backend.memory_info().free_bytes, speeds)
    if not (device_memory and job.flops_per_second):
        raise ConfigError("This machine has no GPU. To plan for one, give --device-memory and --tflops too.")
    return Machine("gpu", host_bytes, device_memory, sys.maxsize, speeds)


def _advice(job: Planning, sizes: Sequence[str], *, holds_activations: bool = True) -> str:
    """Only what is left to try."""
    recipe = job.recipe
    if holds_activations:
        sizes = [*sizes, *["--batch-size"] * (recipe.batch_size > 1), "--sequence-length"]
    checkpointing = ", or add --activation-checkpointing" * (
        holds_activations and not recipe.activation_checkpointing
    )
    return f"Lower {' or '.join(filter(None, [', '.join(sizes[:-1]), sizes[-1]]))}{checkpointing}"


def _shortages(plan: Plan, job: Planning, machine: Machine, drives: Sequence[Path]) -> Iterator[str]:
    least_cache_bytes, more_disk = _host_budget(job)[0], "Give --nvme-path a larger disk"
    more_disk += ", or use --lora-rank" * (job.recipe.lora_rank is None)
    if plan.paged_activation_bytes:
        more_disk += f". {_advice(job, [])}, to page fewer activations"
    unpaged = ["--activation-memory"] * (job.resources.activation_memory != 0)
    free_disk = sum(shutil.disk_usage(folder).free for folder in drives)
    checks = [
        ("swap space", plan.swap_bytes, free_disk, more_disk),
        (
            "RAM",
            plan.ram_bytes - max(plan.cache_bytes - least_cache_bytes, 0),  # a default cache gives way
            CpuAccelerator().memory_info().free_bytes,
            _advice(
                job,
                ["--host-memory", *unpaged * (not plan.device_bytes)],
                holds_activations=not plan.device_bytes,
            ),
        ),
    ]
    if plan.device_bytes:
        advice = _advice(job, ["--device-memory", *unpaged])
        checks.append(("device memory", plan.device_bytes, machine.free_bytes, advice))
    for what, needed, free, fix in checks:
        if needed > free:
            yield f"This needs {format_size(needed)} of {what}, and {format_size(free)} is free here. {fix}."


def _rows(plan: Plan) -> Iterator[tuple[str, str, str]]:
    each = f" on each of {plan.ranks} ranks" if plan.ranks > 1 else ""
    activations = f"{format_size(plan.activation_bytes)} of activations"
    daily_bytes = plan.bytes_written_per_step * _SECONDS_PER_DAY / plan.step_seconds
    yield "Parameters", f"{plan.parameters:,}", f"{plan.trained_parameters:,} trained"
    yield (
        "Training state",
        format_size(plan.training_state_bytes),
        f"{format_size(plan.weight_bytes)} of weights",
    )
    yield "Swap space", format_size(plan.swap_bytes), each and f"at most{each}"
    yield "Result", format_size(plan.output_bytes), ""
    yield "Checkpoint", format_size(plan.checkpoint_bytes), "twice that while one replaces another"
    cache = f"with {format_size(plan.cache_bytes)} of cache"
    if plan.device_bytes:
        yield "RAM", format_size(plan.ram_bytes), f"{cache}{each}"
        yield "Device memory", format_size(plan.device_bytes), f"with {activations}{each}"
    else:
        yield "RAM", format_size(plan.ram_bytes), f"{cache} and {activations}{each}"
        yield "Device memory", "none", "the CPU computes"
    if plan.paged_activation_bytes:
        yield (
            "Paged activations",
            format_size(plan.paged_activation_bytes),
            f"in the caches and the swap space{each}",
        )
    yield (
        "Written a step",
        format_size(plan.bytes_written_per_step),
        f"{daily_bytes / 1e12:.1f} TB of wear a day{each}",
    )
    yield "Read a step", format_size(plan.bytes_read_per_step), each.strip()
    network = ", without the network" if plan.ranks > 1 else ""
    parts = f"roughly: {plan.compute_seconds:.2f} s of compute and {plan.disk_seconds:.2f} s of disk{network}"
    if plan.device_bytes:
        parts += ", which overlap with each other and with copies to the device"
    yield "Step time", f"{plan.step_seconds:.2f} s", parts
