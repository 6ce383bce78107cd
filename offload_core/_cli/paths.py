"""Paths that a user gives, and why one cannot be used."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from offload_core._errors import ConfigError
from offload_core._folders import advice_for


def nearest_existing(path: Path) -> Path:
    """Where a folder would be made, for asking about its disk without making it."""
    return next(place for place in (path, *path.absolute().parents) if os.path.lexists(place))


@contextlib.contextmanager
def explaining(failure: str, fix: str = "") -> Iterator[None]:
    """Turns an `OSError` into one line: what failed, why, and the fix."""
    try:
        yield
    except OSError as error:
        raise ConfigError(f"{failure}: {error.strerror}. {advice_for(error, fix)}".rstrip()) from error
