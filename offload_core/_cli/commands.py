"""Each command's arguments and help. The work is in the command's own module, which is imported late."""

from pathlib import Path
from typing import Annotated, Any

import typer

from offload_core._cli import options
from offload_core._cli.jobs import (
    DataFormat,
    Decay,
    Finetuning,
    Generation,
    Merging,
    Optimization,
    Planning,
    Recipe,
    Split,
)

_DATA, _SAVING, _SAMPLING, _SPEEDS = "Data", "Saving and resuming", "Sampling", "Another machine's speeds"
_MANY, _OPTIMIZER = "Many prompts", "AdamW"
_ONLY_ADAPTERS = "packed weights cannot be trained"
_DEFAULT_STEPS = 30
_MAX_SEED = 2**32 - 1

app = typer.Typer(
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["--help", "-h"]},
)


def _amount(metavar: str, text: str) -> Any:
    return typer.Option(
        min=0, callback=options.finite, metavar=metavar, help=text, rich_help_panel=_OPTIMIZER
    )


def _name(text: str) -> Any:
    return typer.Option(metavar="NAME", help=text, rich_help_panel=_DATA)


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


@app.command(epilog="Example: offload doctor --nvme-path /mnt/nvme")
def doctor(nvme_path: options.NvmePath = None, as_json: options.Json = False) -> int:
    """Check this machine's devices, disks and memory, and say how to fix each problem."""
    from offload_core._cli.doctor import run

    return run(nvme_path or None, as_json)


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
        raise typer.BadParameter(f"--quantize needs --lora-rank: {_ONLY_ADAPTERS}")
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
    from offload_core._cli.plan import run

    run(job)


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
    from offload_core._cli.tune import run

    run(folder, seconds, as_json)


@app.command(epilog="Example: offload finetune openai-community/gpt2 --data text.txt --output tuned")
@options.takes_recipe
def finetune(
    model: options.Model,
    *,
    steps: Annotated[
        int | None,
        typer.Option(
            min=1,
            metavar="N",
            help="How many optimizer steps to take, in total.",
            show_default=str(_DEFAULT_STEPS),
        ),
    ] = None,
    epochs: Annotated[
        float | None,
        typer.Option(
            callback=options.finite, metavar="N", help="Or how often to go through the data, in total."
        ),
    ] = None,
    learning_rate: Annotated[
        float | None,
        typer.Option(
            min=0,
            callback=options.finite,
            metavar="RATE",
            help="The learning rate at its peak.",
            show_default="5e-5; 2e-4 with LoRA; or the checkpoint's",
            rich_help_panel=_OPTIMIZER,
        ),
    ] = None,
    warmup_steps: Annotated[
        float, _amount("N", "The rate rises from 0 over this many steps. Below 1, it is a share of the run.")
    ] = Optimization.warmup_steps,
    lr_scheduler_type: Annotated[
        Decay,
        typer.Option(
            case_sensitive=False,
            metavar="TYPE",
            help="After that it is constant, or falls to 0: linear or cosine.",
            rich_help_panel=_OPTIMIZER,
        ),
    ] = Decay.CONSTANT,
    weight_decay: Annotated[float, _amount("RATE", "For all trained weights.")] = Optimization.weight_decay,
    max_grad_norm: Annotated[
        float, _amount("NORM", "Gradients are clipped to this. 0 turns that off.")
    ] = Optimization.max_grad_norm,
    seed: Annotated[
        int,
        typer.Option(
            min=0, max=_MAX_SEED, metavar="N", help="For the order of the data, dropout and adapters."
        ),
    ] = 0,
    data: Annotated[
        list[Path] | None,
        typer.Option(
            metavar="FILE",
            help="Plain text, or JSON, CSV or Parquet with documents, completions, chats or instructions.",
            show_default="Python's language reference",
            rich_help_panel=_DATA,
        ),
    ] = None,
    data_format: Annotated[
        DataFormat,
        typer.Option(
            case_sensitive=False,
            metavar="FORMAT",
            help="text, jsonl, csv, parquet, arrow, or auto: by each file's name and first line.",
            rich_help_panel=_DATA,
        ),
    ] = DataFormat.AUTO,
    eval_data: Annotated[
        list[Path] | None,
        typer.Option(
            metavar="FILE", help="Held-out data, whose loss is taken before and after.", rich_help_panel=_DATA
        ),
    ] = None,
    dataset_name: Annotated[
        str | None, _name("In place of --data: a data set on the Hub, or its folder.")
    ] = None,
    dataset_config: Annotated[str | None, _name("Its configuration, if it has several.")] = None,
    dataset_train_split: Annotated[str, _name("Its split to train on.")] = "train",
    dataset_test_split: Annotated[str | None, _name("In place of --eval-data: its held-out split.")] = None,
    eval_every: Annotated[
        int | None,
        typer.Option(
            min=1, metavar="STEPS", help="Take the held-out loss this often too.", rich_help_panel=_DATA
        ),
    ] = None,
    nvme_path: options.NvmePath = None,
    host_memory: options.HostMemory = None,
    device_memory: options.DeviceMemory = None,
    activation_memory: options.ActivationMemory = None,
    io: options.Io = None,
    whole_weights: options.WholeWeights = False,
    recipe: Recipe,
    adapter: Annotated[
        str | None,
        typer.Option(
            metavar="DIR",
            help="In place of --lora-rank: go on training this adapter, with its own settings.",
            rich_help_panel=options.LORA,
        ),
    ] = None,
    merge: Annotated[
        bool,
        typer.Option(
            "--merge",
            metavar=options.NO_VALUE,
            help="Also save the model with the adapter merged in, to OUTPUT/merged.",
            rich_help_panel=options.LORA,
        ),
    ] = False,
    output: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR",
            help="The folder to save to.",
            show_default="a new folder, MODEL-finetuned",
            rich_help_panel=_SAVING,
        ),
    ] = None,
    save_every: Annotated[
        int | None,
        typer.Option(
            min=1,
            metavar="STEPS",
            help="Save to OUTPUT/checkpoint this often, and at the end.",
            show_default="only on Ctrl-C or SIGTERM",
            rich_help_panel=_SAVING,
        ),
    ] = None,
    resume: Annotated[
        bool,
        typer.Option(
            "--resume",
            metavar=options.NO_VALUE,
            help="Go on from OUTPUT/checkpoint.",
            rich_help_panel=_SAVING,
        ),
    ] = False,
    logging_dir: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Write logs for TensorBoard.", rich_help_panel=_SAVING)
    ] = None,
    as_json: options.Json = False,
) -> int:
    """Fine-tune a model, or an adapter for it, with the training state on disk."""
    names_a_part = dataset_config or dataset_test_split or dataset_train_split != "train"
    for is_wrong, problem in [
        (steps and epochs, "give either --steps or --epochs"),
        (epochs is not None and epochs <= 0, "--epochs must be above 0"),
        (warmup_steps > 1 and warmup_steps % 1, "--warmup-steps is a whole number, or a share below 1"),
        (data and dataset_name, "give either --data or --dataset-name"),
        (eval_data and dataset_test_split, "give either --eval-data or --dataset-test-split"),
        (names_a_part and not dataset_name, "a data set's configuration and splits need --dataset-name"),
        (
            eval_every and not (eval_data or dataset_test_split),
            "--eval-every needs --eval-data or --dataset-test-split",
        ),
        ("" in (dataset_name, adapter), "--dataset-name and --adapter cannot be empty"),
        (adapter and recipe.lora_rank, "give either --adapter or --lora-rank"),
        (merge and not (adapter or recipe.lora_rank), "--merge needs --lora-rank or --adapter"),
        (
            recipe.quantize and not (adapter or recipe.lora_rank),
            f"--quantize needs --lora-rank or --adapter: {_ONLY_ADAPTERS}",
        ),
    ]:
        if is_wrong:
            raise typer.BadParameter(problem)

    def split(name: str | None) -> Split | None:
        return None if dataset_name is None or name is None else Split(dataset_name, dataset_config, name)

    job = Finetuning(
        model=model,
        resources=options.read_resources(
            nvme_path, host_memory, device_memory, io, activation_memory=activation_memory
        ),
        recipe=recipe,
        optimization=Optimization(
            warmup_steps=warmup_steps,
            lr_scheduler_type=lr_scheduler_type.value,
            weight_decay=weight_decay,
            max_grad_norm=max_grad_norm,
        ),
        adapter=adapter,
        merge=merge,
        data=options.read_one_file(data, "--data") or split(dataset_train_split),
        data_format=data_format,
        eval_data=options.read_one_file(eval_data, "--eval-data") or split(dataset_test_split),
        eval_every=eval_every,
        steps=None if epochs else steps or _DEFAULT_STEPS,
        epochs=epochs,
        learning_rate=learning_rate,
        seed=seed,
        output=output,
        save_every=save_every,
        resume=resume,
        logging_dir=logging_dir,
        partition_weights=not whole_weights,
        as_json=as_json,
    )
    from offload_core._cli.finetune import run

    return run(job)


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
    from offload_core._cli.merge import run

    run(job)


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
            min=0, max=_MAX_SEED, metavar="N", help="Makes sampling repeatable.", rich_help_panel=_SAMPLING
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
    from offload_core._cli.generate import run

    run(job)
