"""DeepSpeed's layout around our checkpoints: a folder for each tag, and a file that names the latest."""

import contextlib
import itertools
import logging
import os
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from offload_core._atomic.files import replacing_file, sync
from offload_core._checkpoint import manifest
from offload_core._engine import Engine
from offload_core._errors import CheckpointError, ConfigError
from offload_core._folders import Folder, advice_for
from offload_core.deepspeed._config_file import shown

logger = logging.getLogger(__name__)

_LATEST = "latest"
_MAX_TAG_BYTES = 4096


def root_folder(folder: Folder) -> Path:
    if not isinstance(folder, str | os.PathLike) or not os.fspath(folder):
        raise ConfigError(f"{shown(folder)} is not a folder for checkpoints.")
    return Path(os.path.expanduser(folder))


def tag_folder(root: Path, tag: str) -> Path:
    parts = Path(tag).parts
    if (
        not parts
        or parts[0] in (_LATEST, "/")
        or ".." in parts
        or not tag.isprintable()
        or tag != tag.strip()
    ):
        raise CheckpointError(
            f"{shown(tag)} cannot be a checkpoint's tag in {root}. A tag names a folder inside it, other "
            f"than {_LATEST!r}, such as 'global_step100'. Leave out tag= for the latest."
        )
    return root / tag


def write_latest(engine: Engine, root: Path, tag: str) -> None:
    def write() -> None:
        with replacing(root / _LATEST) as file:
            file.write(tag.encode())

    engine._group.on_first_rank("note the latest checkpoint", write)


def find(directory: Folder, tag: object) -> Path | None:
    """The folder to load, or None if nothing has been saved yet."""
    root = root_folder(directory)
    if tag is None and (tag := _read_latest(root)) is None:
        _refuse_deepspeeds_format(root, root.parent)
        if (root / manifest.NAME).exists():
            raise CheckpointError(f"{root} is one checkpoint. Pass its parent, and tag={root.name!r}.")
        logger.warning("There is no %r file in %s, so no checkpoint was loaded.", _LATEST, root)
        return None
    folder = tag_folder(root, str(tag))
    _refuse_deepspeeds_format(folder, root)
    return folder


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    try:
        with replacing_file(path) as file:
            yield file
    except (OSError, RuntimeError) as error:
        cause = error.__context__ if type(error) is RuntimeError else error  # as torch.save hides it
        if not isinstance(cause, OSError):
            raise
        advice = advice_for(cause, "Free some space, or save elsewhere.")
        raise CheckpointError(f"Cannot write {path}: {cause}. {advice}") from error


def set_aside_preferred_weights(path: Path) -> None:
    """transformers reads a folder's safetensors, and would pass over the newer weights in `path`."""
    if path.name != "pytorch_model.bin":
        return
    # The one that it prefers goes last, so that it loads the same old weights until it loads the new.
    for old in (path.with_name("model.safetensors.index.json"), path.with_name("model.safetensors")):
        if old.exists():
            names = (old.with_name(f"{old.name}.old{number}") for number in itertools.count(1))
            aside = next(name for name in names if not os.path.lexists(name))
            try:
                old.rename(aside)
                sync(path.parent)
            except OSError as error:
                raise CheckpointError(
                    f"{path} is saved, but transformers would load {old.name} instead ({error.strerror}). Move it."
                ) from error
            logger.warning(
                "%s is now %s, since it would be loaded instead of %s.", old, aside.name, path.name
            )


def _read_latest(root: Path) -> str | None:
    try:
        with (root / _LATEST).open(encoding="utf-8-sig", errors="replace") as file:
            return file.read(_MAX_TAG_BYTES).strip()
    except FileNotFoundError:
        return None
    except OSError as error:
        raise CheckpointError(
            f"Cannot read {root / _LATEST}: {error.strerror}. Give the folder that save_checkpoint() was given."
        ) from error


def _refuse_deepspeeds_format(folder: Path, root: Path) -> None:
    if os.path.exists(folder / manifest.NAME) or not os.path.isdir(folder):
        return
    if any(folder.glob("*_model_states.pt")) or any(folder.glob("*_optim_states.pt")):
        raise CheckpointError(
            f"The checkpoint in {folder} was written by DeepSpeed, whose format is not read here. To bring its "
            f"weights over, go to {root} where DeepSpeed is installed, and run `python zero_to_fp32.py . weights` "
            "(with --tag for one that is not the latest). Then call "
            "model.load_state_dict(torch.load('weights/pytorch_model.bin')). From ZeRO stage 0, load the "
            "'module' entry of mp_rank_00_model_states.pt instead. The optimizer's state starts afresh."
        )
