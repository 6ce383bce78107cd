"""Finds out, with a real read, whether the disk can transfer straight into a driver's memory."""

from __future__ import annotations

import errno
import os
import sys

import torch

import aio_kernels


def direct_io_failure(page: torch.Tensor) -> str | None:
    """Say why `page`, one aligned page of uint8, cannot be trusted with direct I/O, or None if it can."""
    # The swap folder is not known here, but a failure comes from the memory, whichever disk is read.
    for path in (torch.__file__, sys.executable):
        try:
            descriptor = os.open(path, os.O_RDONLY | os.O_DIRECT)
        except OSError:
            continue
        try:
            expected = _read_if_truly_direct(descriptor)
            if expected is not None:
                return _read_failure(descriptor, page, expected)
        finally:
            os.close(descriptor)
    return "no file that takes direct I/O was found to try it with"


def _read_if_truly_direct(descriptor: int) -> torch.Tensor | None:
    """Read the first page into ordinary memory, unless the file system only pretends to be direct."""
    control = aio_kernels.locked_empty(2 * aio_kernels.ALIGNMENT)
    try:
        os.preadv(descriptor, [control[1 : aio_kernels.ALIGNMENT].numpy().data], 1)
    except OSError as error:
        if error.errno != errno.EINVAL:
            return None
    else:
        # Only a copy through the page cache, as on tmpfs, accepts that misaligned read.
        return None
    page = control[: aio_kernels.ALIGNMENT]
    return page if _read_failure(descriptor, page, page) is None else None


def _read_failure(descriptor: int, page: torch.Tensor, expected: torch.Tensor) -> str | None:
    page.zero_()
    try:
        nbytes = os.preadv(descriptor, [page.numpy().data], 0)
    except OSError as error:
        return f"a direct read into it failed: {error.strerror}"
    if nbytes != page.numel() or not torch.equal(page, expected):
        return "a direct read into it gave the wrong bytes"
    return None
