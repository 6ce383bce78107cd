"""The arguments and help of `offload tune`. Its work is imported late, since that loads torch."""

from pathlib import Path
from typing import Annotated

import typer

from offload_core._cli import options
from offload_core._cli.app import app


@app.command(epilog="Example: offload tune /mnt/nvme")
def tune(
    folder: Annotated[
        Path, typer.Argument(metavar="DIR", help="A folder on the disk that you will swap to.")
    ],
    seconds: Annotated[
        float, typer.Option(min=1, callback=options.finite, metavar="N", help="The longest to measure for.")
    ] = 30,
    as_json: options.Json = False,
) -> None:
    """Find the fastest I/O settings for a disk. It writes up to 8 GiB, and leaves nothing behind."""
    from offload_core._cli.tuning import run

    run(folder, seconds, as_json)
