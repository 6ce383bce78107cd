"""Keeps glibc's heap close to what the plain tensors need, at the cost of few page faults."""

from offload_core._process import libc, resident
from offload_core._sizes import MIB

_CHECK_BYTES = 2 * MIB  # unpacking a quantized weight frees many times its size
_MIN_SLACK_BYTES, _MAX_SLACK_BYTES = 16 * MIB, 320 * MIB
HEAP_LIMIT_BYTES = 32 * MIB  # glibc maps anything larger afresh, each time


def heap_slack_bytes(budget_bytes: int) -> int:
    """How much freed memory the heap may keep. With less, every step faults its activations in again."""
    return min(max(budget_bytes, _MIN_SLACK_BYTES), _MAX_SLACK_BYTES)


class Heap:
    """Stops glibc from hoarding the plain tensors that were paged and freed, gradients above all.

    Trimmed memory must be faulted in again, so it trims only when the process outgrows the most
    that it has really needed.
    """

    def __init__(self, budget_bytes: int) -> None:
        self._slack_bytes = heap_slack_bytes(budget_bytes)
        self._unchecked_bytes = self._baseline_bytes = 0

    def give_back(self) -> None:
        _trim()
        self._baseline_bytes = 0

    def note_turnover(self, nbytes: int) -> None:
        self._unchecked_bytes += nbytes
        if self._unchecked_bytes < _CHECK_BYTES:
            return
        self._unchecked_bytes = 0
        if resident().anonymous_bytes > self._baseline_bytes + self._slack_bytes:
            _trim()
            self._baseline_bytes = max(self._baseline_bytes, resident().anonymous_bytes)


def _trim() -> None:
    if hasattr(libc, "malloc_trim"):  # only glibc needs, or has, this
        libc.malloc_trim(0)
