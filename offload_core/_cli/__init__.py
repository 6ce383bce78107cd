"""The `offload` command. torch is imported only once a command runs, so that `--help` is quick."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from offload_core._errors import OffloadError
from offload_core._sizes import parse_size

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)


@app.callback()
def offload() -> None:
    """Train PyTorch models that are far larger than your memory."""


@app.command()
def finetune(
    model: Annotated[str, typer.Argument(help="A causal language model: a Hugging Face name, or a folder.")],
    data: Annotated[
        Path | None, typer.Option(help="A text file to train on.", show_default="Python's language reference")
    ] = None,
    steps: Annotated[int, typer.Option(min=1, help="How many optimizer steps to take, in total.")] = 30,
    nvme_path: Annotated[
        list[Path] | None,
        typer.Option(
            help="The folder to swap to. Repeat it to use several drives.", show_default="the cache folder"
        ),
    ] = None,
    host_memory: Annotated[
        str | None,
        typer.Option(
            metavar="SIZE", help="The size of the cache in RAM, such as 2GiB.", show_default="1/4 of free RAM"
        ),
    ] = None,
    output: Annotated[
        Path | None, typer.Option(help="The folder to save to.", show_default="a new folder, MODEL-finetuned")
    ] = None,
    learning_rate: Annotated[
        float | None,
        typer.Option(min=0, help="AdamW's learning rate.", show_default="5e-5, or the checkpoint's"),
    ] = None,
    sequence_length: Annotated[int, typer.Option(min=2, help="Tokens in each step.")] = 128,
    save_every: Annotated[
        int | None,
        typer.Option(
            min=1,
            metavar="STEPS",
            help="Save to OUTPUT/checkpoint this often, and at the end.",
            show_default="only on Ctrl-C or SIGTERM",
        ),
    ] = None,
    resume: Annotated[bool, typer.Option("--resume", help="Go on from OUTPUT/checkpoint.")] = False,
) -> None:
    """Fine-tune every weight of a model in fp32, with its training state on disk."""
    host_bytes = None if host_memory is None else parse_size(host_memory, "--host-memory")
    from offload_core._cli.finetune import Job, run

    status = run(
        Job(
            model=model,
            data=data,
            steps=steps,
            nvme_path=nvme_path or None,
            host_bytes=host_bytes,
            output=output,
            learning_rate=learning_rate,
            sequence_length=sequence_length,
            save_every=save_every,
            resume=resume,
        )
    )
    raise typer.Exit(status)


def main() -> None:
    try:
        app(prog_name="offload")
    except OffloadError as error:
        print(f"offload: error: {error}", file=sys.stderr)
        sys.exit(1)
