"""The folders that a user names, checked and made absolute."""

import contextlib
import os
import tempfile
from collections.abc import Sequence
from pathlib import Path

from torch import nn

from offload_core._errors import ConfigError

Folder = str | os.PathLike[str]


def swap_folders(nvme_path: Folder | Sequence[Folder] | None) -> list[Path]:
    if nvme_path is None:
        return [_default_folder()]
    paths = nvme_path if isinstance(nvme_path, list | tuple) and nvme_path else [nvme_path]
    return [_folder(path, "nvme_path must be a folder, or a list of folders") for path in paths]


def checkpoint_folder(path: Folder) -> Path:
    return _folder(path, "path must be a folder for the checkpoint")


def _folder(path: object, rule: str) -> Path:
    if not isinstance(path, str | os.PathLike) or not (name := os.fsdecode(path)) or "\0" in name:
        # A model is a likely mistake here, and prints as many lines.
        given = f"a {type(path).__name__}" if isinstance(path, nn.Module) else repr(path)
        raise ConfigError(f"{rule}, not {given}.")
    return Path(os.path.expanduser(name)).absolute()


def _default_folder() -> Path:
    # The temporary folder comes second because it is often in RAM.
    folder = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "offload-core")
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    return folder if os.access(folder, os.W_OK) else Path(tempfile.gettempdir())
