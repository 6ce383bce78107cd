"""The process's own memory, as the kernel and the C library see it."""

import contextlib
import ctypes
import mmap
from typing import NamedTuple

from offload_core._sizes import KIB, MIB

libc = ctypes.CDLL(None, use_errno=True)

_MADV_POPULATE_READ = 22
_HEAP_CHECK_BYTES = 16 * MIB
_MIN_HEAP_SLACK_BYTES, _MAX_HEAP_SLACK_BYTES = 16 * MIB, 256 * MIB


class Resident(NamedTuple):
    anonymous_bytes: int
    file_bytes: int


def resident() -> Resident:
    with open("/proc/self/statm", "rb", buffering=0) as statm:
        total, shared = (int(field) * mmap.PAGESIZE for field in statm.read(mmap.PAGESIZE).split()[1:3])
    return Resident(total - shared, shared)


def peak_resident_bytes() -> int:
    # Not getrusage, whose figure a process inherits from the one that started it.
    with open("/proc/self/status", "rb") as status:
        return next(int(line.split()[1]) * KIB for line in status if line.startswith(b"VmHWM"))


def fresh_zeros(nbytes: int, *, huge_pages: bool) -> mmap.mmap:
    """Memory that costs nothing until written, and then takes a page fault every 2 MiB or every 4 KiB."""
    memory = mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE)
    with contextlib.suppress(OSError):  # a kernel without huge pages, or one before 5.14
        memory.madvise(mmap.MADV_HUGEPAGE if huge_pages else mmap.MADV_NOHUGEPAGE)
        if not huge_pages:
            memory.madvise(_MADV_POPULATE_READ)  # or reading would take a fault for each page too
    return memory


def trim_heap() -> None:
    """Hand freed heap memory back to the system. Only glibc needs, or has, this."""
    if hasattr(libc, "malloc_trim"):
        libc.malloc_trim(0)


def drop_mapped_pages(address: int, nbytes: int) -> None:
    """Stop part of a mapped file from counting as resident. Only for bytes that were never written."""
    start = address - address % mmap.PAGESIZE
    libc.madvise(ctypes.c_void_p(start), ctypes.c_size_t(address + nbytes - start), mmap.MADV_DONTNEED)


def heap_slack_bytes(budget_bytes: int) -> int:
    """How much freed memory the heap may keep. With less, every step faults its activations in again."""
    return min(max(budget_bytes, _MIN_HEAP_SLACK_BYTES), _MAX_HEAP_SLACK_BYTES)


class HeapTrimmer:
    """Stops glibc from hoarding the plain tensors that were paged and freed, gradients above all.

    Trimmed memory must be faulted in again, so it trims only when the process outgrows the most
    that it has really needed.
    """

    def __init__(self, budget_bytes: int) -> None:
        self._slack_bytes = heap_slack_bytes(budget_bytes)
        self._unchecked_bytes = 0
        self._baseline_bytes = 0

    def reset(self) -> None:
        self._baseline_bytes = 0

    def note_turnover(self, nbytes: int) -> None:
        self._unchecked_bytes += nbytes
        if self._unchecked_bytes < _HEAP_CHECK_BYTES:
            return
        self._unchecked_bytes = 0
        now = resident().anonymous_bytes
        if now > self._baseline_bytes + self._slack_bytes:
            trim_heap()
            self._baseline_bytes = max(self._baseline_bytes, resident().anonymous_bytes)
