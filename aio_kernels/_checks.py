"""Argument checks, and what the package logs."""

import logging
import operator
import os

logger = logging.getLogger("aio_kernels")
_warned: set[str] = set()


def warn_once(topic: str, message: str, *args: object) -> None:
    if topic not in _warned:
        _warned.add(topic)
        logger.warning(message, *args)


def report_dropped_failure(path: str, cause: int | Exception) -> None:
    reason = os.strerror(cause) if isinstance(cause, int) else cause
    logger.error("A write to %s failed (%s), and nobody waited for it.", path, reason)


def check_int(name: str, value: int, lowest: int = 0, highest: int = 2**62) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, not {value!r}") from None
    if not lowest <= number <= highest:
        bound = f"at least {lowest}" if number < lowest else f"at most {highest}"
        raise ValueError(f"{name} must be {bound}, not {number}")
    return number
