"""`offload plan`: what `offload finetune` would need. It reads the model's config, and no weights."""

import shutil
from collections.abc import Iterator

from accelerators import CpuAccelerator
from offload_core._cli import models
from offload_core._cli.display import complain, say_json, show_table
from offload_core._cli.jobs import Plan
from offload_core._cli.plan.estimate import Estimate, make_estimate
from offload_core._cli.plan.machine import Machine
from offload_core._cli.plan.weights import Weights
from offload_core._sizes import format_size

_SECONDS_PER_DAY = 24 * 60 * 60


def run(job: Plan) -> None:
    config, machine = models.config_to_train(job), Machine(job)
    plan = make_estimate(job, Weights(job, config), machine)
    shortages = list(_shortages(plan, job, machine))
    if job.as_json:
        say_json({**plan._asdict(), "shortages": shortages})
        return
    show_table(_rows(plan))
    for shortage in shortages:
        complain("warning", shortage)


def _shortages(plan: Estimate, job: Plan, machine: Machine) -> Iterator[str]:
    """The advice is only what is left to try."""
    smaller = [*["--batch-size"] * (job.batch_size > 1), "--sequence-length"]
    unpaged = ["--activation-memory"] * (job.activation_memory != 0)

    def lower(*first: str) -> str:
        checkpointing = "" if job.activation_checkpointing else ", or add --activation-checkpointing"
        return f"Lower {' or '.join([*first, *smaller])}{checkpointing}"

    def shortage(what: str, needed: int, free: int, fix: str) -> Iterator[str]:
        if needed > free:
            yield f"This needs {format_size(needed)} of {what}, and {format_size(free)} is free here. {fix}."

    fix = "Give --nvme-path a larger disk" + ", or use --lora-rank" * (job.lora_rank is None)
    if plan.paged_activation_bytes:
        fix += f". {lower()}, to page fewer activations"
    free_disk = sum(shutil.disk_usage(folder).free for folder in machine.drives)
    yield from shortage("swap space", plan.swap_bytes, free_disk, fix)
    # A default cache gives way.
    ram_bytes = plan.ram_bytes - max(plan.cache_bytes - machine.least_host_budget, 0)
    fix = "Lower --host-memory" if plan.device_bytes else lower("--host-memory", *unpaged)
    yield from shortage("RAM", ram_bytes, CpuAccelerator().memory_info().free_bytes, fix)
    fix = lower("--device-memory", *unpaged)
    yield from shortage("device memory", plan.device_bytes, machine.free_bytes, fix)


def _rows(plan: Estimate) -> Iterator[tuple[str, str, str]]:
    yield "Parameters", f"{plan.parameters:,}", f"{plan.trained_parameters:,} trained"
    for name, nbytes, note in _sizes(plan):
        yield name, format_size(nbytes), note.strip()
    network = ", without the network" if plan.ranks > 1 else ""
    parts = f"roughly: {plan.compute_seconds:.2f} s of compute and {plan.disk_seconds:.2f} s of disk{network}"
    if plan.device_bytes:
        parts += ", which overlap with each other and with copies to the device"
    yield "Step time", f"{plan.step_seconds:.2f} s", parts


def _sizes(plan: Estimate) -> Iterator[tuple[str, int, str]]:
    each = f" on each of {plan.ranks} ranks" if plan.ranks > 1 else ""
    cache = f"{format_size(plan.cache_bytes)} of cache"
    activations = f"{format_size(plan.activation_bytes)} of activations"
    yield "Training state", plan.training_state_bytes, f"{format_size(plan.weight_bytes)} of weights"
    yield "Swap space", plan.swap_bytes, each and f"at most{each}"
    yield "Result", plan.output_bytes, ""
    yield "Checkpoint", plan.checkpoint_bytes, "twice that while one replaces another"
    if plan.device_bytes:
        yield "RAM", plan.ram_bytes, f"with {cache}{each}"
        yield "Device memory", plan.device_bytes, f"with {activations}{each}"
    else:
        yield "RAM", plan.ram_bytes, f"with {cache} and {activations}{each}"
        yield "Device memory", 0, "the CPU computes"
    if plan.paged_activation_bytes:
        yield "Paged activations", plan.paged_activation_bytes, f"in the caches and the swap space{each}"
    daily_bytes = plan.bytes_written_per_step * _SECONDS_PER_DAY / plan.step_seconds
    yield "Written a step", plan.bytes_written_per_step, f"{daily_bytes / 1e12:.1f} TB of wear a day{each}"
    yield "Read a step", plan.bytes_read_per_step, each
