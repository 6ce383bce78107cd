"""What each command is asked to do: its options, their help, and the combinations that are wrong usage."""

import enum
from dataclasses import dataclass, fields
from functools import partial
from pathlib import Path
from typing import Any

from offload_core._cli.options import (
    argument,
    flag,
    one_of,
    option,
    parse_io,
    parse_name,
    parse_speed,
    refuse,
)
from offload_core._settings import parse_budget
from offload_core._sizes import parse_size

_MACHINE, _STEP, _LORA, _SAVING = "Memory and disk", "The training step", "LoRA", "Saving and resuming"
_machine, _step, _lora, _saving, _data, _adamw, _many, _sampling = (
    partial(option, rich_help_panel=panel)
    for panel in (_MACHINE, _STEP, _LORA, _SAVING, "Data", "AdamW", "Many prompts", "Sampling")
)
_speed = partial(option, None, show_default="measured", rich_help_panel="Another machine's speeds")

_DEFAULT_STEPS, _MAX_SEED = 30, 2**32 - 1
_SAVED_DTYPE = "float32, bfloat16, float16, or auto: as the model was saved."
_saved_dtype = one_of("auto", "float32", "bfloat16", "float16")


class DataFormat(str, enum.Enum):
    AUTO = "auto"
    TEXT = "text"
    JSONL = "jsonl"
    CSV = "csv"
    PARQUET = "parquet"
    ARROW = "arrow"


@dataclass(kw_only=True)
class Reporting:
    as_json: bool = flag("--json", "Print JSON in place of text.")


@dataclass(kw_only=True)
class Disks:
    nvme_path: list[Path] | None = _machine(
        None,
        "DIR",
        "The folder to swap to. Repeat it to use several drives.",
        show_default="the cache folder",
    )


@dataclass(kw_only=True)
class Storage(Disks):
    host_memory: int | None = _machine(
        None,
        "SIZE",
        "The size of the cache in RAM, such as 2GiB.",
        show_default="up to 3/4 of free RAM",
        parse=parse_budget,
    )
    device_memory: int | None = _machine(
        None,
        "SIZE",
        "The size of the cache on a GPU.",
        show_default="what a step leaves free",
        parse=parse_budget,
    )
    io: dict[str, int] | None = _machine(
        None, "SETTINGS", "I/O settings, as `offload tune` prints them.", parse=parse_io
    )

    def storage_options(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(Storage)}


@dataclass(kw_only=True)
class Resources(Storage):
    activation_memory: int | None = _machine(
        None,
        "SIZE",
        "Saved activations, and a KV cache, are paged beyond this size.",
        show_default="what fits",
        parse=parse_size,
    )

    def engine_options(self) -> dict[str, Any]:
        return {**self.storage_options(), "activation_memory": self.activation_memory}


@dataclass(kw_only=True)
class RankResources(Resources):
    whole_weights: bool = flag(
        "--whole-weights",
        "With several ranks: each stores all of the weights, not a share.",
        rich_help_panel=_MACHINE,
    )


@dataclass(kw_only=True)
class OnModel(Reporting):
    model: str = argument(
        ..., "MODEL", "A causal language model: a Hugging Face name, or a folder.", parse=parse_name
    )
    quantize: str | None = _machine(
        None,
        "FORMAT",
        "nf4: pack the linear layers into 4 bits while loading them. Training is then QLoRA.",
        parse=one_of("nf4"),
    )


@dataclass(kw_only=True)
class Recipe(RankResources, OnModel):
    """What decides the size of a training step."""

    # It is "auto" until the model's config has been read. float16 would need loss scaling.
    dtype: str = _step(
        "auto",
        "TYPE",
        "The weights' type: float32, or bfloat16 with fp32 masters.",
        show_default="float32; bfloat16 if quantized",
        parse=one_of("auto", "float32", "bfloat16"),
    )
    sequence_length: int = _step(128, "N", "The most tokens in a sequence.", min=2)
    batch_size: int = _step(1, "N", "Sequences in a batch, on each rank.", min=1)
    accumulate: int = _step(1, "N", "Batches in each optimizer step.", min=1)
    activation_checkpointing: bool = flag(
        "--activation-checkpointing",
        "Compute activations again in the backward pass, to save memory.",
        rich_help_panel=_STEP,
    )
    lora_rank: int | None = _lora(
        None,
        "N",
        "Train an adapter of this rank, such as 8, and freeze the model.",
        show_default="train every weight",
        min=1,
    )
    lora_alpha: int | None = _lora(None, "N", "The adapter's scale.", show_default="twice the rank", min=1)
    lora_targets: str | None = _lora(
        None, "NAMES", "The layers to adapt, such as q_proj,v_proj.", show_default="all-linear"
    )
    lora_dropout: float | None = _lora(None, "P", "Dropout on the adapter's inputs.", show_default="0", min=0)

    @property
    def trains_adapter(self) -> bool:
        return self.lora_rank is not None

    def __post_init__(self) -> None:
        has_lora_option = self.lora_alpha or self.lora_targets is not None or self.lora_dropout
        refuse(
            ((self.lora_dropout or 0) >= 1, "--lora-dropout must be below 1"),
            (
                has_lora_option and not self.lora_rank,
                "--lora-alpha, --lora-dropout and --lora-targets need --lora-rank",
            ),
            (
                self.quantize and not self.trains_adapter,
                "--quantize needs --lora-rank, or in `finetune` an --adapter: packed weights cannot be trained",
            ),
        )
        self.lora_dropout = self.lora_dropout or None  # as a checkpoint's settings have it
        if self.lora_rank:
            self.lora_alpha = self.lora_alpha or 2 * self.lora_rank
            targets = sorted(set((self.lora_targets or "").replace(",", " ").split()))
            self.lora_targets = ",".join(targets) or "all-linear"


@dataclass(kw_only=True)
class Doctor(Disks, Reporting):
    """Check this machine's devices, disks and memory, and say how to fix each problem."""


@dataclass(kw_only=True)
class Plan(Recipe):
    """Estimate the disk, memory and time that `finetune` needs, from a model's config alone."""

    ranks: int = _machine(1, "N", "Processes under torchrun.", min=1)
    disk_speed: int | None = _speed(
        "SIZE", "What each rank's disks move in a second, such as 3GB.", parse=parse_speed
    )
    link_speed: int | None = _speed(
        "SIZE", "What moves from RAM to each GPU in a second, such as 25GB.", parse=parse_speed
    )
    tflops: float | None = _speed("RATE", "What each rank's device sustains, in TFLOP/s.", min=1e-6)


@dataclass(kw_only=True)
class Tune(Reporting):
    """Find the fastest I/O settings for a disk. It writes up to 8 GiB, and leaves nothing behind."""

    folder: Path = argument(..., "DIR", "A folder on the disk that you will swap to.")
    seconds: float = option(30, "N", "The longest to measure for.", min=1)


@dataclass(kw_only=True)
class Finetune(Recipe):
    """Fine-tune a model, or an adapter for it, with the training state on disk."""

    steps: int | None = option(
        None, "N", "How many optimizer steps to take, in total.", show_default=str(_DEFAULT_STEPS), min=1
    )
    epochs: float | None = option(None, "N", "Or how often to go through the data, in total.")
    seed: int = option(0, "N", "For the order of the data, dropout and adapters.", min=0, max=_MAX_SEED)

    adapter: str | None = _lora(
        None,
        "DIR",
        "In place of --lora-rank: go on training this adapter, with its own settings.",
        parse=parse_name,
    )
    merge: bool = flag(
        "--merge", "Also save the model with the adapter merged in, to OUTPUT/merged.", rich_help_panel=_LORA
    )

    learning_rate: float | None = _adamw(
        None,
        "RATE",
        "The learning rate at its peak.",
        show_default="5e-5; 2e-4 with LoRA; or the checkpoint's",
        min=0,
    )
    warmup_steps: float = _adamw(
        0, "N", "The rate rises from 0 over this many steps. Below 1, it is a share of the run.", min=0
    )
    lr_scheduler_type: str = _adamw(
        "constant",
        "TYPE",
        "After that it is constant, or falls to 0: linear or cosine.",
        parse=one_of("constant", "linear", "cosine"),
    )
    weight_decay: float = _adamw(0.01, "RATE", "For all trained weights.", min=0)
    max_grad_norm: float = _adamw(1.0, "NORM", "Gradients are clipped to this. 0 turns that off.", min=0)

    data: list[Path] | None = _data(
        None,
        "FILE",
        "Plain text, or JSON, CSV or Parquet with documents, completions, chats or instructions.",
        show_default="Python's language reference",
    )
    data_format: DataFormat = _data(
        DataFormat.AUTO,
        "FORMAT",
        "text, jsonl, csv, parquet, arrow, or auto: by each file's name and first line.",
    )
    eval_data: list[Path] | None = _data(None, "FILE", "Held-out data, whose loss is taken before and after.")
    dataset_name: str | None = _data(
        None, "NAME", "In place of --data: a data set on the Hub, or its folder.", parse=parse_name
    )
    dataset_config: str | None = _data(None, "NAME", "Its configuration, if it has several.")
    dataset_train_split: str = _data("train", "NAME", "Its split to train on.")
    dataset_test_split: str | None = _data(None, "NAME", "In place of --eval-data: its held-out split.")
    eval_every: int | None = _data(None, "STEPS", "Take the held-out loss this often too.", min=1)

    output: Path | None = _saving(
        None, "DIR", "The folder to save to.", show_default="a new folder, MODEL-finetuned"
    )
    save_every: int | None = _saving(
        None,
        "STEPS",
        "Save to OUTPUT/checkpoint this often, and at the end.",
        show_default="only on Ctrl-C or SIGTERM",
        min=1,
    )
    resume: bool = flag("--resume", "Go on from OUTPUT/checkpoint.", rich_help_panel=_SAVING)
    logging_dir: Path | None = _saving(None, "DIR", "Write logs for TensorBoard.")

    @property
    def trains_adapter(self) -> bool:
        return self.lora_rank is not None or self.adapter is not None

    def __post_init__(self) -> None:
        super().__post_init__()
        names_a_part = self.dataset_config or self.dataset_test_split or self.dataset_train_split != "train"
        refuse(
            (self.steps and self.epochs, "give either --steps or --epochs"),
            (self.epochs is not None and self.epochs <= 0, "--epochs must be above 0"),
            (
                self.warmup_steps > 1 and self.warmup_steps % 1,
                "--warmup-steps is a whole number, or a share below 1",
            ),
            (self.data and self.dataset_name, "give either --data or --dataset-name"),
            (self.eval_data and self.dataset_test_split, "give either --eval-data or --dataset-test-split"),
            (
                names_a_part and not self.dataset_name,
                "a data set's configuration and splits need --dataset-name",
            ),
            (
                self.eval_every and not (self.eval_data or self.dataset_test_split),
                "--eval-every needs --eval-data or --dataset-test-split",
            ),
            ("" in (self.dataset_name, self.adapter), "--dataset-name and --adapter cannot be empty"),
            (self.adapter and self.lora_rank, "give either --adapter or --lora-rank"),
            (self.merge and not self.trains_adapter, "--merge needs --lora-rank or --adapter"),
            _second_file(self.data, "--data"),
            _second_file(self.eval_data, "--eval-data"),
        )
        if not self.epochs:
            self.steps = self.steps or _DEFAULT_STEPS


@dataclass(kw_only=True)
class Merge(Storage, Reporting):
    """Add an adapter to the weights of its model, and save that as a model of its own."""

    adapter: str = argument(..., "ADAPTER", "The folder of an adapter.", parse=parse_name)
    output: Path = option(..., "DIR", "The folder to save to.")
    dtype: str = option("auto", "TYPE", _SAVED_DTYPE, parse=_saved_dtype)


@dataclass(kw_only=True)
class Generate(Resources, OnModel):
    """Write text with a model whose weights stay on disk, and print it as it comes.

    MODEL may also be the folder of an adapter.
    """

    prompt: list[str] | None = option(
        None, "TEXT", "The text to go on from, or to answer. - reads standard input. Repeat it for several."
    )
    system: str | None = option(None, "TEXT", "A system message, for a chat.")
    chat: bool | None = option(
        None,
        "",
        "Whether the prompt is a user's message.",
        "--chat/--no-chat",
        show_default="if the model has a chat template",
    )
    max_new_tokens: int = option(128, "N", "The most tokens to write.", min=1)
    dtype: str = option("auto", "TYPE", _SAVED_DTYPE, parse=_saved_dtype)

    prompts: list[Path] | None = _many(
        None, "FILE", 'A prompt on each line, or JSON, CSV or Parquet with "prompt" or "messages".'
    )
    data_format: DataFormat = _many(
        DataFormat.AUTO,
        "FORMAT",
        "text, jsonl, csv, parquet, arrow, or auto: by the file's name and first line.",
    )
    batch_size: int = _many(32, "N", "Prompts that share each read of the weights.", min=1)
    output: Path | None = _many(
        None, "FILE", "Where to write the answers, as JSON Lines.", show_default="standard output"
    )

    temperature: float = _sampling(0, "T", "0 takes the likeliest token; more samples.", min=0)
    top_p: float = _sampling(1, "P", "Sample from the likeliest tokens that add up to this.", min=0, max=1)
    seed: int | None = _sampling(None, "N", "Makes sampling repeatable.", min=0, max=_MAX_SEED)

    def __post_init__(self) -> None:
        refuse(
            (bool(self.prompt) == bool(self.prompts), "give either --prompt or --prompts"),
            (self.prompt and self.prompt.count("-") > 1, "only one --prompt can read standard input"),
            (self.top_p < 1 and self.temperature == 0, "--top-p needs a --temperature above 0"),
            (self.system is not None and self.chat is False, "--system cannot go with --no-chat"),
            _second_file(self.prompts, "--prompts"),
        )
        if self.output in (Path("-"), Path("/dev/stdout")):
            self.output = None


@dataclass(kw_only=True)
class Run(RankResources):
    """Run a Python program, unchanged, with its models paged."""

    script: str = argument(..., "SCRIPT", "A Python file, or an installed Python command such as trl.")
    arguments: list[str] | None = argument(None, "ARGS", "All that follows SCRIPT is its own.")
    is_module: bool = flag("-m", "SCRIPT is a module, as with `python -m`.")


def _second_file(paths: list[Path] | None, name: str) -> tuple[bool, str]:
    """--nvme-path adds up, so people expect these to, and taking the last would drop data."""
    count = len(set(paths or ()))
    return count > 1, (
        f"{name} takes one file, not {count}. Join text, JSON or CSV with `cat`. That would damage "
        "Parquet and Arrow files, whose folder `finetune` takes as --dataset-name."
    )
