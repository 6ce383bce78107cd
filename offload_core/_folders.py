"""The folders that a user names, checked and made absolute, and what to do when one cannot be used."""

import contextlib
import errno
import os
import re
import resource
import tempfile
from collections.abc import Sequence
from pathlib import Path

from torch import nn

from offload_core._errors import ConfigError
from offload_core._sizes import format_size

Folder = str | os.PathLike[str]

IN_RAM = ("tmpfs", "ramfs")


def swap_folders(nvme_path: Folder | Sequence[Folder] | None) -> list[Path]:
    if nvme_path is None:
        return [_default_folder()]
    paths = nvme_path if isinstance(nvme_path, list | tuple) and nvme_path else [nvme_path]
    return [_folder(path, "nvme_path must be a folder, or a list of folders") for path in paths]


def checkpoint_folder(path: Folder) -> Path:
    return _folder(path, "path must be a folder for the checkpoint")


def advice_for(error: BaseException, otherwise: str = "") -> str:
    """The fix for a limit that caused the error. If none did, the folder is at fault: `otherwise`."""
    code = getattr(error, "errno", None)
    if code == errno.EMFILE:
        limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        return f"This process has reached its limit of {limit} open files. Raise it with `ulimit -n`."
    if code == errno.ENFILE:
        return (
            "The system has reached its limit of open files. End other programs, or raise sysctl fs.file-max."
        )
    if code == errno.EFBIG:
        limit = resource.getrlimit(resource.RLIMIT_FSIZE)[0]
        if limit == resource.RLIM_INFINITY:
            return "That file system limits the size of a file. Use a folder on ext4 or XFS."
        return f"This process has a file-size limit of {format_size(limit)}. Raise it with `ulimit -f`."
    if code == errno.EDQUOT:
        return "Your disk quota is used up. Free some space, or use another disk."
    return otherwise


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


def file_system(folder: Path) -> str:
    """The type of the file system, such as ext4."""
    path, found = folder.resolve(), (0, "unknown")
    with open("/proc/self/mounts", errors="surrogateescape") as mounts:
        for _, escaped, kind, *_ in map(str.split, mounts):
            point = Path(re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), escaped))
            if path.is_relative_to(point) and len(point.parts) >= found[0]:  # a later mount hides an earlier
                found = len(point.parts), kind
    return found[1]
