"""The arguments and help of `offload generate`. Its work is imported late, since that loads torch."""

from pathlib import Path
from typing import Annotated

import typer

from offload_core._cli import options
from offload_core._cli.app import app
from offload_core._cli.jobs import DataFormat, Generation

_MANY, _SAMPLING = "Many prompts", "Sampling"


@app.command(epilog='Example: offload generate openai-community/gpt2 --prompt "Once upon a time"')
def generate(
    model: Annotated[
        str,
        typer.Argument(
            metavar="MODEL",
            help="A causal language model, by Hugging Face name or folder; or an adapter's folder.",
        ),
    ],
    prompt: Annotated[
        list[str] | None,
        typer.Option(
            metavar="TEXT",
            help="The text to go on from, or to answer. - reads standard input. Repeat it for several.",
        ),
    ] = None,
    prompts: Annotated[
        list[Path] | None,
        typer.Option(
            metavar="FILE",
            help='A prompt on each line, or JSON, CSV or Parquet with "prompt" or "messages".',
            rich_help_panel=_MANY,
        ),
    ] = None,
    data_format: Annotated[
        DataFormat,
        typer.Option(
            case_sensitive=False,
            metavar="FORMAT",
            help="text, jsonl, csv, parquet, arrow, or auto: by the file's name and first line.",
            rich_help_panel=_MANY,
        ),
    ] = DataFormat.AUTO,
    batch_size: Annotated[
        int,
        typer.Option(
            min=1, metavar="N", help="Prompts that share each read of the weights.", rich_help_panel=_MANY
        ),
    ] = 32,
    output: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            help="Where to write the answers, as JSON Lines.",
            show_default="standard output",
            rich_help_panel=_MANY,
        ),
    ] = None,
    system: Annotated[str | None, typer.Option(metavar="TEXT", help="A system message, for a chat.")] = None,
    chat: Annotated[
        bool | None,
        typer.Option(
            "--chat/--no-chat",
            metavar=options.NO_VALUE,
            help="Whether the prompt is a user's message.",
            show_default="if the model has a chat template",
        ),
    ] = None,
    max_new_tokens: Annotated[int, typer.Option(min=1, metavar="N", help="The most tokens to write.")] = 128,
    dtype: options.SavedDtype = "auto",
    quantize: options.Quantize = None,
    temperature: Annotated[
        float,
        typer.Option(
            min=0,
            callback=options.finite,
            metavar="T",
            help="0 takes the likeliest token; more samples.",
            rich_help_panel=_SAMPLING,
        ),
    ] = 0,
    top_p: Annotated[
        float,
        typer.Option(
            min=0,
            max=1,
            callback=options.finite,
            metavar="P",
            help="Sample from the likeliest tokens that add up to this.",
            rich_help_panel=_SAMPLING,
        ),
    ] = 1,
    seed: Annotated[
        int | None,
        typer.Option(
            min=0,
            max=options.MAX_SEED,
            metavar="N",
            help="Makes sampling repeatable.",
            rich_help_panel=_SAMPLING,
        ),
    ] = None,
    nvme_path: options.NvmePath = None,
    host_memory: options.HostMemory = None,
    device_memory: options.DeviceMemory = None,
    activation_memory: options.ActivationMemory = None,
    io: options.Io = None,
    as_json: options.Json = False,
) -> None:
    """Write text with a model whose weights stay on disk, and print it as it comes."""
    if bool(prompt) == bool(prompts):
        raise typer.BadParameter("give either --prompt or --prompts")
    if prompt and prompt.count("-") > 1:
        raise typer.BadParameter("only one --prompt can read standard input")
    if top_p < 1 and temperature == 0:
        raise typer.BadParameter("--top-p needs a --temperature above 0")
    if system is not None and chat is False:
        raise typer.BadParameter("--system cannot go with --no-chat")
    job = Generation(
        model=model,
        resources=options.read_resources(
            nvme_path, host_memory, device_memory, io, activation_memory=activation_memory
        ),
        dtype=options.read_dtype(dtype, "auto", "float32", "bfloat16", "float16"),
        quantize=quantize and quantize.value,
        prompts=prompt or (),
        prompts_file=options.read_one_file(prompts, "--prompts"),
        data_format=data_format,
        batch_size=batch_size,
        output=None if output in (Path("-"), Path("/dev/stdout")) else output,
        system=system,
        chat=True if system is not None else chat,
        max_new_tokens=max_new_tokens,
        temperature=temperature,
        top_p=top_p,
        seed=seed,
        as_json=as_json,
    )
    from offload_core._cli.generation.loop import run

    run(job)
