"""Checks of an engine's settings that need no torch, so that the command line can make them at once."""

from collections.abc import Mapping

from offload_core._errors import ConfigError
from offload_core._sizes import KIB, format_size, parse_size

MIN_BUDGET_BYTES = 64 * KIB
MIN_PAGED_BYTES = 64 * KIB
_IO_SETTINGS = ("block_size", "queue_depth", "intra_op_parallelism")


def parse_budget(size: float | str, setting: str) -> int:
    if (nbytes := parse_size(size, setting)) < MIN_BUDGET_BYTES:
        raise ConfigError(
            f"{setting}={size!r} is {format_size(nbytes)}, and the least that works is "
            f"{format_size(MIN_BUDGET_BYTES)}. A bare number counts bytes; add a unit, as in '512MiB'."
        )
    return nbytes


def check_io(io: Mapping[str, int], setting: str) -> dict[str, int]:
    if not isinstance(io, Mapping) or not all(name in _IO_SETTINGS for name in io):
        raise ConfigError(f"{setting}={io!r} must be a dict with some of the keys {', '.join(_IO_SETTINGS)}.")
    return dict(io)
