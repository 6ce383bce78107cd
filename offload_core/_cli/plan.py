"""The arguments and help of `offload plan`. Its work is imported late, since that loads torch."""

from typing import Annotated

import typer

from offload_core._cli import options
from offload_core._cli.app import app
from offload_core._cli.jobs import Planning, Recipe

_SPEEDS = "Another machine's speeds"


@app.command(epilog="Example: offload plan openai-community/gpt2 --host-memory 512MiB --batch-size 4")
@options.takes_recipe
def plan(
    model: options.Model,
    *,
    nvme_path: options.NvmePath = None,
    host_memory: options.HostMemory = None,
    device_memory: options.DeviceMemory = None,
    activation_memory: options.ActivationMemory = None,
    ranks: Annotated[
        int,
        typer.Option(min=1, metavar="N", help="Processes under torchrun.", rich_help_panel=options.MACHINE),
    ] = 1,
    whole_weights: options.WholeWeights = False,
    recipe: Recipe,
    disk_speed: Annotated[
        str | None,
        typer.Option(
            metavar="SIZE",
            help="What each rank's disks move in a second, such as 3GB.",
            show_default="measured",
            rich_help_panel=_SPEEDS,
        ),
    ] = None,
    link_speed: Annotated[
        str | None,
        typer.Option(
            metavar="SIZE",
            help="What moves from RAM to each GPU in a second, such as 25GB.",
            show_default="measured",
            rich_help_panel=_SPEEDS,
        ),
    ] = None,
    tflops: Annotated[
        float | None,
        typer.Option(
            min=1e-6,
            callback=options.finite,
            metavar="RATE",
            help="What each rank's device sustains, in TFLOP/s.",
            show_default="measured",
            rich_help_panel=_SPEEDS,
        ),
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Estimate the disk, memory and time that `finetune` needs, from a model's config alone."""
    if recipe.quantize and not recipe.lora_rank:
        raise typer.BadParameter("--quantize needs --lora-rank: packed weights cannot be trained")
    job = Planning(
        model=model,
        resources=options.read_resources(
            nvme_path, host_memory, device_memory, activation_memory=activation_memory
        ),
        recipe=recipe,
        ranks=ranks,
        partition_weights=not whole_weights,
        disk_bytes_per_second=options.read_speed(disk_speed, "--disk-speed"),
        link_bytes_per_second=options.read_speed(link_speed, "--link-speed"),
        flops_per_second=None if tflops is None else tflops * 1e12,
        as_json=as_json,
    )
    from offload_core._cli.planning.report import run

    run(job)
