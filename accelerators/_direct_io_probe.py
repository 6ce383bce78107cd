"""Finds out, with a real read, whether the disk can transfer straight into a driver's memory."""

import errno
import os
import sys

import torch

import aio_kernels


def direct_io_failure(page: torch.Tensor) -> str | None:
    """Say why `page`, one aligned page of uint8, cannot be trusted with direct I/O, or None if it can."""
    control = aio_kernels.locked_empty(page.numel())
    # The swap folder is not known here, but a failure comes from the memory, whichever disk is read.
    for path in (torch.__file__, sys.executable):
        # A file system that only pretends to be direct, such as tmpfs, accepts the misaligned read.
        if _read(path, 1, control[1:]) != errno.EINVAL or _read(path, 0, control) != 0:
            continue
        if error := _read(path, 0, page.zero_()):
            return f"a direct read into it failed: {os.strerror(error)}"
        return None if torch.equal(page, control) else "a direct read into it gave the wrong bytes"
    return "no file that takes direct I/O was found to try it with"


def _read(path: str, offset: int, memory: torch.Tensor) -> int:
    """Fill `memory` with O_DIRECT, and return 0 or an errno."""
    try:
        with open(os.open(path, os.O_RDONLY | os.O_DIRECT), "rb", buffering=0) as file:
            nbytes = os.preadv(file.fileno(), [memory.numpy().data], offset)
    except OSError as error:
        return error.errno or errno.EIO
    return 0 if nbytes == memory.numel() else errno.ENODATA
