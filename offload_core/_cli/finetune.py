"""The arguments and help of `offload finetune`. Its work is imported late, since that loads torch."""

from pathlib import Path
from typing import Annotated, Any

import typer

from offload_core._cli import options
from offload_core._cli.app import app
from offload_core._cli.jobs import DataFormat, Decay, Finetuning, Optimization, Recipe, Split

_DATA, _OPTIMIZER, _SAVING = "Data", "AdamW", "Saving and resuming"
_DEFAULT_STEPS = 30


def _amount(metavar: str, text: str) -> Any:
    return typer.Option(
        min=0, callback=options.finite, metavar=metavar, help=text, rich_help_panel=_OPTIMIZER
    )


def _name(text: str) -> Any:
    return typer.Option(metavar="NAME", help=text, rich_help_panel=_DATA)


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
            min=0, max=options.MAX_SEED, metavar="N", help="For the order of the data, dropout and adapters."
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
            "--quantize needs --lora-rank or --adapter: packed weights cannot be trained",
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
    from offload_core._cli.finetuning.loop import run

    return run(job)
