"""The folder that `offload finetune` saves to."""

import glob
import itertools
import logging
import os
import shutil
import tempfile
from pathlib import Path

from offload_core._atomic.folder import recover
from offload_core._checkpoint import manifest
from offload_core._cli.footprint import Footprint
from offload_core._cli.jobs import Finetune
from offload_core._cli.lora import ADAPTER_CONFIG
from offload_core._cli.paths import explaining, nearest_existing
from offload_core._cli.saving import MODEL_CONFIG
from offload_core._errors import ConfigError, StorageError
from offload_core._sizes import format_size

logger = logging.getLogger(__name__)

CHECKPOINT, MERGED = "checkpoint", "merged"
_MORE_ROOM = "Free some space, or give --output a folder on another disk."


def has_checkpoint(output: Path) -> bool:
    return os.path.exists(output / CHECKPOINT / manifest.NAME)


def choose_output(job: Finetune) -> Path:
    output = _default_output(job) if job.output is None else job.output
    _free_bytes(output)  # first, since it also repairs what a killed save has left
    if job.resume and not has_checkpoint(output):
        raise ConfigError(f"{output} has no checkpoint to resume. Check --output, or leave out --resume.")
    if not job.resume and has_checkpoint(output):
        raise ConfigError(
            f"{output} holds the checkpoint of an earlier run. Add --resume, or give --output another folder."
        )
    if not job.resume:  # which first has its settings checked, for a better message
        refuse_mixture(output, job.trains_adapter)
    if job.merge:
        check_merged(job.model, output / MERGED)
    elif job.trains_adapter and os.path.exists(output / MERGED / MODEL_CONFIG):
        logger.warning("%s will not have this run's training. To renew it, add --merge.", output / MERGED)
    return output


def check_merged(model: str, output: Path) -> None:
    _free_bytes(output)
    refuse_mixture(output, False)
    if replaces_its_model(model, output):
        raise ConfigError(
            f"Merging into {output} would replace the model that the adapter needs. Change --output."
        )
    if has_checkpoint(output):
        raise ConfigError(f"{output} holds a run of `finetune`, with its checkpoint. Change --output.")


def refuse_mixture(output: Path, is_adapter: bool) -> None:
    """From a folder that has a model and an adapter, transformers would load the one with the other."""
    other, file = ("a model", MODEL_CONFIG) if is_adapter else ("an adapter", ADAPTER_CONFIG)
    if os.path.exists(output / file):
        raise ConfigError(
            f"{output} holds {other}, which would be mixed up with the result. Change --output."
        )


def replaces_its_model(model: str, output: Path) -> bool:
    try:
        return output.samefile(model)
    except OSError:
        return False


def require_room(output: Path, nbytes: int) -> int:
    """Returns what is free."""
    if (free_bytes := _free_bytes(output)) < nbytes:
        raise StorageError(
            f"Saving to {output} needs {format_size(nbytes)}, but only {format_size(free_bytes)} is free. {_MORE_ROOM}"
        )
    return free_bytes


def check_room(job: Finetune, steps: int, output: Path, footprint: Footprint, merged_bytes: int) -> None:
    """Find out before training whether the run can be saved."""
    results = footprint.trained + merged_bytes
    checkpoints = 0
    if job.save_every:  # an old checkpoint stays until the new one is whole
        checkpoints = 1 if job.resume or job.save_every >= steps else 2
    free_bytes = require_room(output, results + footprint.checkpoint * checkpoints)
    if free_bytes < footprint.checkpoint:
        logger.warning(
            "%s has room for the result, but not for a checkpoint: that needs %s, and %s is free. If SIGTERM or "
            "Ctrl-C stops this run, only its weights are saved, and --resume cannot go on from there. %s",
            output,
            format_size(footprint.checkpoint),
            format_size(free_bytes),
            _MORE_ROOM,
        )


def _free_bytes(output: Path) -> int:
    """Also finds out, and leaves nothing behind, whether the folder can be written."""
    with explaining(f"Cannot save to {output}", "Give --output a writable folder."):
        recover(output)
        existing = nearest_existing(output)
        tempfile.TemporaryFile(dir=existing).close()
        return shutil.disk_usage(existing).free


def _default_output(job: Finetune) -> Path:
    stem = f"{Path(job.model).resolve().name}-finetuned"
    if not job.resume:
        names = itertools.chain([stem], (f"{stem}-{number}" for number in itertools.count(2)))
        return next(Path(name) for name in names if not os.path.lexists(name))
    found = [path for path in sorted(Path().glob(f"{glob.escape(stem)}*")) if has_checkpoint(path)]
    if len(found) != 1:
        seen = f"{', '.join(map(str, found))} each have one" if found else f"{stem} has none"
        raise ConfigError(f"--resume needs a checkpoint, and {seen}. Name the run's folder with --output.")
    return found[0]
