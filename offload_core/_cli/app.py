"""The `offload` command itself. Each of its commands adds itself to it."""

from typing import Annotated

import typer

from offload_core._cli import options

app = typer.Typer(
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["--help", "-h"]},
)


def _show_version(is_wanted: bool) -> None:
    if is_wanted:
        from importlib.metadata import version

        print(f"offload-core {version('offload-core')}")
        raise typer.Exit


@app.callback(
    epilog="Exit status: 0 done, 1 failed, 2 wrong usage, 129, 130 and 143 stopped by SIGHUP, Ctrl-C and SIGTERM."
)
def offload(
    version: Annotated[
        bool,
        typer.Option(
            "--version",
            metavar=options.NO_VALUE,
            callback=_show_version,
            is_eager=True,
            help="Show the version and exit.",
        ),
    ] = False,
) -> None:
    """Train and run PyTorch models that are far larger than your memory."""
