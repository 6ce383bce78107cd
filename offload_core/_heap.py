"""Keeps glibc's heap close to what the plain tensors need, at the cost of few page faults."""

import os

from offload_core._process import libc, resident
from offload_core._sizes import MIB

_CHECK_BYTES = 2 * MIB  # unpacking a quantized weight frees many times its size
_MIN_SLACK_BYTES, _MAX_SLACK_BYTES = 16 * MIB, 320 * MIB

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
# glibc raises both by itself as large tensors are freed, up to these. A call to mallopt stops that.
HEAP_LIMIT_BYTES = 32 * MIB  # anything larger is mapped afresh, each time
_USUAL_TOP_BYTES, _MOST_TOP_BYTES = 2 * HEAP_LIMIT_BYTES, (1 << 31) - 1
_USER_SETTINGS = ("MALLOC_TRIM_THRESHOLD_", "MALLOC_TOP_PAD_", "MALLOC_MMAP_THRESHOLD_", "MALLOC_MMAP_MAX_")

_keepers: set["Heap"] = set()  # the thresholds are the process's, so the last engine lowers them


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

    def keep_for_training(self) -> None:
        """Each step needs what the last one freed, so that should neither fragment nor be given back."""
        if self not in _keepers:
            _keepers.add(self)
            _let_top_grow_to(_MOST_TOP_BYTES)

    def stop_keeping(self) -> None:
        if self in _keepers:
            _keepers.discard(self)
            if not _keepers:
                _let_top_grow_to(_USUAL_TOP_BYTES)

    def give_back(self) -> None:
        self.stop_keeping()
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


def _let_top_grow_to(nbytes: int) -> None:
    """Beyond this, glibc returns the free end of the heap by itself."""
    is_tuned = "glibc.malloc" in os.environ.get("GLIBC_TUNABLES", "") or any(
        name in os.environ for name in _USER_SETTINGS
    )
    if hasattr(libc, "malloc_trim") and not is_tuned and libc.mallopt(_M_MMAP_THRESHOLD, HEAP_LIMIT_BYTES):
        libc.mallopt(_M_TRIM_THRESHOLD, nbytes)
