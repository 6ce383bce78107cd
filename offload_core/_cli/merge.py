"""The arguments and help of `offload merge`. Its work is imported late, since that loads torch."""

from pathlib import Path
from typing import Annotated

import typer

from offload_core._cli import options
from offload_core._cli.app import app
from offload_core._cli.jobs import Merging


@app.command(epilog="Example: offload merge tuned --output merged")
def merge(
    adapter: Annotated[str, typer.Argument(metavar="ADAPTER", help="The folder of an adapter.")],
    output: Annotated[Path, typer.Option(metavar="DIR", help="The folder to save to.")],
    dtype: options.SavedDtype = "auto",
    nvme_path: options.NvmePath = None,
    host_memory: options.HostMemory = None,
    device_memory: options.DeviceMemory = None,
    io: options.Io = None,
    as_json: options.Json = False,
) -> None:
    """Add an adapter to the weights of its model, and save that as a model of its own."""
    job = Merging(
        adapter=adapter,
        resources=options.read_resources(nvme_path, host_memory, device_memory, io),
        dtype=options.read_dtype(dtype, "auto", "float32", "bfloat16", "float16"),
        output=output,
        as_json=as_json,
    )
    from offload_core._cli.merging import run

    run(job)
