"""The folder that `offload finetune` saves to."""

import glob
import itertools
import os
import shutil
import tempfile
from pathlib import Path
from typing import Any

from offload_core._cli.jobs import Finetuning
from offload_core._cli.lora import ADAPTER_CONFIG, save_adapter
from offload_core._cli.machine import nearest_existing
from offload_core._cli.resuming import has_checkpoint
from offload_core._errors import ConfigError, StorageError
from offload_core._sizes import format_size


def choose_output(job: Finetuning) -> Path:
    output = _default_output(job) if job.output is None else job.output.expanduser()
    if job.resume and not has_checkpoint(output):
        raise ConfigError(f"{output} has no checkpoint to resume. Check --output, or leave out --resume.")
    if not job.resume and has_checkpoint(output):
        raise ConfigError(
            f"{output} holds the checkpoint of an earlier run. Add --resume, or give --output another folder."
        )
    # From a folder that has both, transformers would load the one with the other.
    other, file = (
        ("an adapter", ADAPTER_CONFIG) if job.recipe.lora_rank is None else ("a model", "config.json")
    )
    if not job.resume and os.path.exists(output / file):
        raise ConfigError(
            f"{output} holds {other}, which would be mixed up with the result. Change --output."
        )
    check_room(output, 0)
    return output


def check_room(output: Path, nbytes: int) -> None:
    """Find out now, and leave nothing behind, whether the result can be saved."""
    try:
        existing = nearest_existing(output)
        tempfile.TemporaryFile(dir=existing).close()
        free_bytes = shutil.disk_usage(existing).free
    except OSError as error:
        raise ConfigError(
            f"Cannot save to {output}: {error.strerror}. Give --output a writable folder."
        ) from error
    if free_bytes < nbytes:
        raise StorageError(
            f"Saving to {output} needs {format_size(nbytes)}, but only {format_size(free_bytes)} is free. "
            "Free some space, or give --output a folder on another disk."
        )


def save_result(model: Any, tokenizer: Any, output: Path, *, is_adapter: bool) -> None:
    from safetensors import SafetensorError

    try:
        if is_adapter:
            save_adapter(model, output)
        else:
            model.save_pretrained(output)
        tokenizer.save_pretrained(output)
    except (OSError, SafetensorError) as error:
        raise StorageError(f"Cannot save to {output}: {error}") from error


def _default_output(job: Finetuning) -> Path:
    stem = f"{Path(job.model).expanduser().resolve().name}-finetuned"
    if not job.resume:
        names = itertools.chain([stem], (f"{stem}-{number}" for number in itertools.count(2)))
        return next(Path(name) for name in names if not os.path.lexists(name))
    found = [path for path in sorted(Path().glob(f"{glob.escape(stem)}*")) if has_checkpoint(path)]
    if len(found) != 1:
        seen = f"{', '.join(map(str, found))} each have one" if found else f"{stem} has none"
        raise ConfigError(f"--resume needs a checkpoint, and {seen}. Name the run's folder with --output.")
    return found[0]
