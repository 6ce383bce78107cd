"""Byte counts, to and from the text that people write."""

import math
import numbers
import re
from decimal import Decimal

from offload_core._errors import ConfigError

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30

_PREFIXES = "kmgtp"
_SIZE = re.compile(
    rf"(?P<number>(\d+(_\d+)*(\.\d*)?|\.\d+)(e\+?\d\d?)?)\s*((?P<prefix>[{_PREFIXES}])(?P<binary>i)?)?(b|bytes?)?"
)


def parse_size(size: float | str, setting: str) -> int:
    """Bytes in `size`. kB, MB and GB count in thousands; KiB, MiB and GiB in 1024s."""
    if isinstance(size, str):
        if match := _SIZE.fullmatch(size.strip().lower()):
            power = _PREFIXES.index(match["prefix"]) + 1 if match["prefix"] else 0
            return int(Decimal(match["number"]) * (1024 if match["binary"] else 1000) ** power)
    elif isinstance(size, numbers.Real) and not isinstance(size, bool) and 0 <= float(size) < math.inf:
        return int(size)
    raise ConfigError(
        f"{setting}={size!r} is not a size. Give a number of bytes, or text such as '512MiB' or '1.5 GB'."
    )


def format_size(nbytes: float) -> str:
    for unit, scale in (("TiB", GIB << 10), ("GiB", GIB), ("MiB", MIB), ("KiB", KIB)):
        if nbytes >= scale:
            return f"{nbytes / scale:.1f} {unit}"
    return f"{nbytes:.0f} B"


def round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple
