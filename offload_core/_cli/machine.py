"""This machine as an engine would see it."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from accelerators import get_accelerator
from aio_kernels import IoQueue
from offload_core import Engine
from offload_core._cli.jobs import Resources
from offload_core._errors import ConfigError


def open_engine(resources: Resources, **options: Any) -> Engine:
    return Engine(**vars(resources), **options)


def nearest_existing(path: Path) -> Path:
    """Where a folder would be made, for asking about its disk without making it."""
    return next(place for place in (path, *path.absolute().parents) if os.path.lexists(place))


def open_queue(settings: Mapping[str, int]) -> IoQueue:
    """The queue that `Engine(io=settings)` would use."""
    try:
        return get_accelerator().aio_handle(**settings).queue
    except (OSError, ValueError) as error:
        raise ConfigError(f"{getattr(error, 'strerror', None) or error}.") from error


def file_system(folder: Path) -> str:
    """The type of the file system, such as ext4."""
    path, found = folder.resolve(), (0, "unknown")
    with open("/proc/self/mounts", errors="surrogateescape") as mounts:
        for _, escaped, kind, *_ in map(str.split, mounts):
            point = Path(re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), escaped))
            if path.is_relative_to(point) and len(point.parts) >= found[0]:  # a later mount hides an earlier
                found = len(point.parts), kind
    return found[1]
