"""`offload plan`: what `offload finetune` would need. It reads the model's config, and no weights."""

import shutil
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import torch

from accelerators import Accelerator, CpuAccelerator, get_accelerator
from offload_core._cli import models, needs, quantization, traffic
from offload_core._cli.compute_speed import flops_per_second
from offload_core._cli.disk_speed import probing
from offload_core._cli.display import complain, say_json, show_table
from offload_core._cli.footprint import Footprint
from offload_core._cli.jobs import Planning
from offload_core._cli.machine import nearest_existing
from offload_core._cli.rehearsal import rehearse
from offload_core._cli.saved import SavedTensors
from offload_core._engine import cache_budget, host_budget
from offload_core._folders import swap_folders
from offload_core._paging.budgets import RESERVE_SHARE, default_room
from offload_core._process import resident
from offload_core._sizes import format_size
from offload_core._tensor.placing import Placing

_PROBE_SECONDS = 0.3
_SLOW_TO_PLAN_WEIGHTS = 250
_SECONDS_PER_DAY = 24 * 60 * 60


@dataclass(frozen=True, kw_only=True)
class Plan:
    """The fields are the keys of `--json`. Those from `swap_bytes` on are for each rank."""

    model: str
    device: str
    ranks: int
    parameters: int
    trained_parameters: int
    weight_bytes: int
    training_state_bytes: int
    output_bytes: int
    checkpoint_bytes: int
    swap_bytes: int
    ram_bytes: int
    device_bytes: int
    cache_bytes: int
    activation_bytes: int
    paged_activation_bytes: int
    bytes_written_per_step: int
    bytes_read_per_step: int
    flops_per_step: int
    compute_seconds: float
    disk_seconds: float
    step_seconds: float


def run(job: Planning) -> None:
    backend = get_accelerator()
    # One folder for each drive.
    folders = map(nearest_existing, swap_folders(job.resources.nvme_path))
    drives = list({folder.stat().st_dev: folder for folder in folders}.values())
    plan = _make_plan(job, backend, drives)
    shortages = list(_shortages(plan, job, backend, drives))
    if job.as_json:
        say_json({**asdict(plan), "shortages": shortages})
        return
    show_table(_rows(plan))
    for shortage in shortages:
        complain("warning", shortage)


def _host_budget(job: Planning) -> tuple[int, int]:
    return host_budget(job.resources.host_memory, "--host-memory", 1)


def _make_plan(job: Planning, backend: Accelerator, drives: Sequence[Path]) -> Plan:
    is_on_host = backend.device.type == "cpu"
    host_bytes = sum(_host_budget(job))
    device_budget = 0 if is_on_host else cache_budget(job.resources.device_memory, "--device-memory", backend)
    config = models.load_config(job.model)
    recipe = models.settle_recipe(job.model, config, job.recipe, trains_adapter=bool(job.recipe.lora_rank))
    job = replace(job, recipe=recipe)
    saved_dtype, dtype = config.dtype or torch.float32, getattr(torch, job.recipe.dtype)
    with torch.device("meta"):
        base = models.build_without_weights(config, recipe.dtype)
        packed = quantization.packed_sizes(base, recipe.quantize)
        model = models.prepare(base, recipe)
        weights = [
            torch.empty(packed[w], dtype=torch.uint8) if w in packed else w for w in model.parameters()
        ]
    footprint = Footprint.of(weights)
    if len(weights) > _SLOW_TO_PLAN_WEIGHTS:
        complain("note", "Rehearsing the steps, which may take a minute.")
    space = needs.estimate(model, weights, job, saved_dtype, host_bytes, device_budget)
    host_cache = needs.cache_bytes(job, host_bytes, computes_there=is_on_host)
    computing_cache = needs.cache_bytes(job, device_budget or host_bytes, computes_there=True)
    saved = SavedTensors(model)
    work = rehearse(model, job.recipe, Placing(computing_cache, is_on_host, space.exceeds_cache))
    paged_bytes = max(saved.nbytes - _room_for_activations(job, backend, device_budget), 0)
    # The backward pass brings each back for a moment.
    activation_bytes = work.peak_bytes - max(min(paged_bytes, work.peak_bytes) - saved.largest_bytes, 0)
    if paged_bytes:
        space = needs.estimate(model, weights, job, saved_dtype, host_bytes, device_budget, paged_bytes)

    cached_bytes = space.host_cache_bytes if is_on_host else space.device_cache_bytes
    transit_bytes = needs.transit_bytes(model, job, device_budget or host_bytes, cached_bytes)
    computing_bytes = activation_bytes + transit_bytes + space.unpaged_bytes
    # This process has imported what a run would, and holds no tensor yet.
    process_bytes = needs.process_bytes(
        sum(resident()),
        config,
        activation_bytes=activation_bytes * is_on_host,
        gradient_bytes=footprint.trained * is_on_host,
        transit_bytes=transit_bytes * is_on_host,
        cache_bytes=host_cache,
    )
    read = written = 0
    if space.exceeds_cache:
        read, written = traffic.of_a_step(weights, work.touches, job, host_cache, is_on_host)
    spilled = space.spilled_activation_bytes * job.recipe.accumulate
    read, written = read + spilled, written + spilled
    flops, moved = work.flops * job.recipe.accumulate, read + written
    rows = job.recipe.batch_size * job.recipe.sequence_length
    compute_seconds = flops / (job.flops_per_second or flops_per_second(backend, dtype, rows, _PROBE_SECONDS))
    disk_seconds = moved and moved / (job.disk_bytes_per_second or sum(map(_bytes_per_second, drives)))
    return Plan(
        model=job.model,
        device=str(backend.device),
        ranks=job.ranks,
        parameters=sum(weight.numel() for weight in model.parameters()),
        trained_parameters=sum(weight.numel() for weight in weights if weight.requires_grad),
        weight_bytes=footprint.weights,
        training_state_bytes=footprint.training_state,
        output_bytes=footprint.trained,
        checkpoint_bytes=footprint.checkpoint,
        swap_bytes=space.swap_bytes,
        ram_bytes=process_bytes + space.host_cache_bytes + computing_bytes * is_on_host,
        device_bytes=0 if is_on_host else space.device_cache_bytes + computing_bytes,
        cache_bytes=space.host_cache_bytes,
        activation_bytes=activation_bytes,
        paged_activation_bytes=paged_bytes,
        bytes_written_per_step=written,
        bytes_read_per_step=read,
        flops_per_step=flops,
        compute_seconds=compute_seconds,
        disk_seconds=disk_seconds,
        step_seconds=compute_seconds + disk_seconds,
    )


def _room_for_activations(job: Planning, backend: Accelerator, device_budget: int) -> int:
    if job.resources.activation_memory is not None:
        return job.resources.activation_memory
    free_bytes = backend.memory_info().free_bytes
    return default_room(free_bytes, device_budget or _host_budget(job)[0], free_bytes // RESERVE_SHARE)


def _bytes_per_second(folder: Path) -> float:
    with probing(folder, _PROBE_SECONDS) as probe:
        return probe.bytes_per_second({}, _PROBE_SECONDS)


def _advice(job: Planning, sizes: Sequence[str], *, holds_activations: bool = True) -> str:
    """Only what is left to try."""
    recipe = job.recipe
    if holds_activations:
        sizes = [*sizes, *["--batch-size"] * (recipe.batch_size > 1), "--sequence-length"]
    checkpointing = ", or add --activation-checkpointing" * (
        holds_activations and not recipe.activation_checkpointing
    )
    return f"Lower {' or '.join(filter(None, [', '.join(sizes[:-1]), sizes[-1]]))}{checkpointing}"


def _shortages(plan: Plan, job: Planning, backend: Accelerator, drives: Sequence[Path]) -> Iterator[str]:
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
        free_bytes = backend.memory_info().free_bytes
        checks.append(
            ("device memory", plan.device_bytes, free_bytes, _advice(job, ["--device-memory", *unpaged]))
        )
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
    yield "Step time", f"{plan.step_seconds:.2f} s", parts
