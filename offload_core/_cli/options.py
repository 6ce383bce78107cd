"""The options that several commands share, and the reading of their values."""

import functools
import inspect
import json
import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, TypeVar

import typer

from offload_core._cli.jobs import Quantization, Recipe, Resources
from offload_core._errors import ConfigError
from offload_core._settings import check_io, parse_budget
from offload_core._sizes import parse_size

T = TypeVar("T")

MACHINE, STEP, LORA = "Memory and disk", "The training step", "LoRA"
# Or the help shows `--json <bool>`, as if a flag took a value.
NO_VALUE = ""
MAX_SEED = 2**32 - 1

_DTYPE_ALIASES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}


def finite(value: float | None) -> float | None:
    if value is not None and not math.isfinite(value):
        raise typer.BadParameter(f"{value} is not a finite number")
    return value


Model = Annotated[
    str, typer.Argument(metavar="MODEL", help="A causal language model: a Hugging Face name, or a folder.")
]
Json = Annotated[bool, typer.Option("--json", metavar=NO_VALUE, help="Print JSON in place of text.")]
NvmePath = Annotated[
    list[Path] | None,
    typer.Option(
        metavar="DIR",
        help="The folder to swap to. Repeat it to use several drives.",
        show_default="the cache folder",
        rich_help_panel=MACHINE,
    ),
]
HostMemory = Annotated[
    str | None,
    typer.Option(
        metavar="SIZE",
        help="The size of the cache in RAM, such as 2GiB.",
        show_default="up to 3/4 of free RAM",
        rich_help_panel=MACHINE,
    ),
]
DeviceMemory = Annotated[
    str | None,
    typer.Option(
        metavar="SIZE",
        help="The size of the cache on a GPU.",
        show_default="what a step leaves free",
        rich_help_panel=MACHINE,
    ),
]
ActivationMemory = Annotated[
    str | None,
    typer.Option(
        metavar="SIZE",
        help="Saved activations, and a KV cache, are paged beyond this size.",
        show_default="what fits",
        rich_help_panel=MACHINE,
    ),
]
Io = Annotated[
    str | None,
    typer.Option(
        metavar="SETTINGS", help="I/O settings, as `offload tune` prints them.", rich_help_panel=MACHINE
    ),
]
WholeWeights = Annotated[
    bool,
    typer.Option(
        "--whole-weights",
        metavar=NO_VALUE,
        help="With several ranks: each stores all of the weights, not a share.",
        rich_help_panel=MACHINE,
    ),
]
TrainingDtype = Annotated[
    str,
    typer.Option(
        metavar="TYPE",
        help="The weights' type: float32, or bfloat16 with fp32 masters.",
        show_default="float32; bfloat16 if quantized",
        rich_help_panel=STEP,
    ),
]
Quantize = Annotated[
    Quantization | None,
    typer.Option(
        case_sensitive=False,
        metavar="FORMAT",
        help="nf4: pack the linear layers into 4 bits while loading them. Training is then QLoRA.",
        rich_help_panel=MACHINE,
    ),
]
SequenceLength = Annotated[
    int, typer.Option(min=2, metavar="N", help="The most tokens in a sequence.", rich_help_panel=STEP)
]
BatchSize = Annotated[
    int, typer.Option(min=1, metavar="N", help="Sequences in a batch, on each rank.", rich_help_panel=STEP)
]
Accumulate = Annotated[
    int, typer.Option(min=1, metavar="N", help="Batches in each optimizer step.", rich_help_panel=STEP)
]
ActivationCheckpointing = Annotated[
    bool,
    typer.Option(
        "--activation-checkpointing",
        metavar=NO_VALUE,
        help="Compute activations again in the backward pass, to save memory.",
        rich_help_panel=STEP,
    ),
]
LoraRank = Annotated[
    int | None,
    typer.Option(
        min=1,
        metavar="N",
        help="Train an adapter of this rank, such as 8, and freeze the model.",
        show_default="train every weight",
        rich_help_panel=LORA,
    ),
]
LoraAlpha = Annotated[
    int | None,
    typer.Option(
        min=1, metavar="N", help="The adapter's scale.", show_default="twice the rank", rich_help_panel=LORA
    ),
]
LoraTargets = Annotated[
    str | None,
    typer.Option(
        metavar="NAMES",
        help="The layers to adapt, such as q_proj,v_proj.",
        show_default="all-linear",
        rich_help_panel=LORA,
    ),
]
LoraDropout = Annotated[
    float,
    typer.Option(
        min=0, callback=finite, metavar="P", help="Dropout on the adapter's inputs.", rich_help_panel=LORA
    ),
]
SavedDtype = Annotated[
    str, typer.Option(metavar="TYPE", help="float32, bfloat16, float16, or auto: as the model was saved.")
]


def read_size(text: str | None, option: str, parse: Callable[[str, str], int] = parse_size) -> int | None:
    return None if text is None else _read(parse, text, option)


def read_speed(text: str | None, option: str) -> int | None:
    if (rate := read_size(text and text.removesuffix("/s"), option)) == 0:
        raise typer.BadParameter("it must be above 0", param_hint=f"'{option}'")
    return rate


def _read(parse: Callable[[Any, str], T], value: Any, option: str) -> T:
    try:
        return parse(value, option)
    except ConfigError as error:
        raise typer.BadParameter(str(error)) from error


def read_one_file(paths: list[Path] | None, option: str) -> Path | None:
    """--nvme-path adds up, so people expect these to, and taking the last would drop data."""
    if paths and len(set(paths)) > 1:
        raise typer.BadParameter(
            f"{option} takes one file, not {len(paths)}. Join text, JSON or CSV with `cat`. That would damage "
            "Parquet and Arrow files, whose folder `finetune` takes as --dataset-name."
        )
    return paths[0] if paths else None


def read_dtype(text: str, *choices: str) -> str:
    name = text.strip().lower().removeprefix("torch.")
    if (name := _DTYPE_ALIASES.get(name, name)) not in choices:
        raise typer.BadParameter(f"{text!r} is not one of {', '.join(choices)}", param_hint="'--dtype'")
    return name


def read_resources(
    nvme_path: list[Path] | None,
    host_memory: str | None,
    device_memory: str | None,
    io: str | None = None,
    *,
    activation_memory: str | None = None,
) -> Resources:
    return Resources(
        nvme_path=nvme_path or None,
        host_memory=read_size(host_memory, "--host-memory", parse_budget),
        device_memory=read_size(device_memory, "--device-memory", parse_budget),
        io=None if io is None else _read_io(io),
        activation_memory=read_size(activation_memory, "--activation-memory"),
    )


def read_recipe(
    *,
    dtype: TrainingDtype = "auto",
    quantize: Quantize = None,
    sequence_length: SequenceLength = 128,
    batch_size: BatchSize = 1,
    accumulate: Accumulate = 1,
    activation_checkpointing: ActivationCheckpointing = False,
    lora_rank: LoraRank = None,
    lora_alpha: LoraAlpha = None,
    lora_targets: LoraTargets = None,
    lora_dropout: LoraDropout = 0,
) -> Recipe:
    if lora_dropout >= 1:
        raise typer.BadParameter("it must be below 1", param_hint="'--lora-dropout'")
    if lora_rank is not None:
        lora_alpha = lora_alpha or 2 * lora_rank
        lora_targets = ",".join(sorted(set((lora_targets or "").replace(",", " ").split()))) or "all-linear"
    elif lora_alpha is not None or lora_targets is not None or lora_dropout:
        raise typer.BadParameter("--lora-alpha, --lora-dropout and --lora-targets need --lora-rank")
    return Recipe(
        # float16 would need loss scaling.
        dtype=read_dtype(dtype, "auto", "float32", "bfloat16"),
        quantize=quantize and quantize.value,
        sequence_length=sequence_length,
        batch_size=batch_size,
        accumulate=accumulate,
        activation_checkpointing=activation_checkpointing,
        lora_rank=lora_rank,
        lora_alpha=lora_alpha,
        lora_targets=lora_targets,
        lora_dropout=lora_dropout or None,
    )


def takes_recipe(command: Callable[..., T]) -> Callable[..., T]:
    """Puts the options of `read_recipe` in place of the command's `recipe`. typer has no groups of options."""
    group, signature = inspect.signature(read_recipe).parameters, inspect.signature(command)
    parameters = [
        parameter
        for own in signature.parameters.values()
        for parameter in (group.values() if own.name == "recipe" else [own])
    ]

    @functools.wraps(command)
    def expanded(**values: Any) -> T:
        recipe = read_recipe(**{name: values.pop(name) for name in group})
        return command(recipe=recipe, **values)

    expanded.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    expanded.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return expanded


def _read_io(text: str) -> dict[str, int]:
    """Either of the forms that `offload tune` prints."""
    try:
        if text.lstrip().startswith("{"):
            settings = json.loads(text)
        else:
            settings = dict(re.split(r"\s*=\s*", part.strip()) for part in text.split(","))
    except ValueError as error:
        raise typer.BadParameter(
            f"--io={text!r} is not a list of settings. Write it as block_size=1MiB,queue_depth=32."
        ) from error
    known = _read(check_io, settings, "--io")
    return {name: _read(parse_size, value, f"--io {name}") for name, value in known.items()}
