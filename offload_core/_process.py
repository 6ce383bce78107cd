"""The process's own memory, as the kernel and the C library see it."""

import ctypes
import mmap
import os
from typing import NamedTuple

from offload_core._sizes import KIB

libc = ctypes.CDLL(None, use_errno=True)


class Resident(NamedTuple):
    anonymous_bytes: int
    file_bytes: int


def resident() -> Resident:
    statm = os.open("/proc/self/statm", os.O_RDONLY)  # a file object would double the cost
    try:
        _, total, shared, *_ = os.read(statm, 256).split()
    finally:
        os.close(statm)
    return Resident((int(total) - int(shared)) * mmap.PAGESIZE, int(shared) * mmap.PAGESIZE)


def peak_resident_bytes() -> int:
    # Not getrusage, whose figure a process inherits from the one that started it.
    with open("/proc/self/status", "rb") as status:
        return next(int(line.split()[1]) * KIB for line in status if line.startswith(b"VmHWM"))


def drop_mapped_pages(address: int, nbytes: int) -> None:
    """Stop part of a mapped file from counting as resident. Only for bytes that were never written."""
    start = address - address % mmap.PAGESIZE
    libc.madvise(ctypes.c_void_p(start), ctypes.c_size_t(address + nbytes - start), mmap.MADV_DONTNEED)
