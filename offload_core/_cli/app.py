"""The commands, as typer sees them."""

import importlib
from typing import Annotated, Any

import typer

from offload_core._cli import jobs
from offload_core._cli.libraries import require
from offload_core._cli.options import as_command

_EXAMPLES = {
    jobs.Doctor: "--nvme-path /mnt/nvme",
    jobs.Finetune: "openai-community/gpt2 --data text.txt --output tuned",
    jobs.Generate: 'openai-community/gpt2 --prompt "Once upon a time"',
    jobs.Merge: "tuned --output merged",
    jobs.Plan: "openai-community/gpt2 --host-memory 512MiB --batch-size 4",
    jobs.Run: "--nvme-path /mnt/nvme --host-memory 2GiB train.py --epochs 3",
    jobs.Tune: "/mnt/nvme",
}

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
            "--version", metavar="", callback=_show_version, is_eager=True, help="Show the version and exit."
        ),
    ] = False,
) -> None:
    """Train and run PyTorch models that are far larger than your memory."""


def _run(job: object) -> Any:
    """The command's module is imported only now, since that loads torch."""
    name = type(job).__name__.lower()
    if isinstance(job, jobs.OnModel | jobs.Merge):
        require("transformers", f"`offload {name}`")
    return importlib.import_module(f"offload_core._cli.{name}").run(job)


for _job_type, _example in _EXAMPLES.items():
    _name = _job_type.__name__.lower()
    app.command(
        _name,
        help=_job_type.__doc__,
        epilog=f"Example: offload {_name} {_example}",
        context_settings={"allow_interspersed_args": _job_type is not jobs.Run},
    )(as_command(_job_type, _run))
