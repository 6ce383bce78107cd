"""The future of one transfer."""

import enum
import errno
import os

from aio_kernels import _native
from aio_kernels._file import warn_buffered
from aio_kernels._staged_io import StagedTransfer

CHECKSUM_BYTES = 4

# The two have the same methods, and `wait` returns 0 or an errno.
Transfer = _native.Request | StagedTransfer


class Priority(enum.IntEnum):
    """A waiting DEMAND request starts before any BACKGROUND one. Within each, the oldest starts first."""

    DEMAND = 0
    BACKGROUND = 1


class Request:
    """One read or write. It runs whether or not anyone waits, and keeps its tensor and file alive."""

    __slots__ = ("__weakref__", "_nbytes", "_offset", "_path", "_transfer", "_write")

    def __init__(self, transfer: Transfer, write: bool, path: str, offset: int, nbytes: int) -> None:
        self._transfer = transfer
        self._write = write
        self._path = path
        self._offset = offset
        self._nbytes = nbytes

    def done(self) -> bool:
        """Whether it has succeeded, failed or been cancelled. Only `wait` tells which."""
        return self._transfer.done()

    def wait(self) -> None:
        """Return once every byte has moved, or raise OSError with the path and the errno.

        ENODATA means that the file is too short, and ECANCELED that `cancel` succeeded. It may be called
        again and from any thread. Ctrl-C interrupts the wait and leaves the request running.
        """
        error = self._transfer.wait()
        if self._transfer.lost_direct():
            warn_buffered(self._path)
        if error:
            cause = "File is too short" if error == errno.ENODATA else os.strerror(error)
            raise OSError(error, f"{cause} ({self._describe()})", self._path)

    def cancel(self) -> bool:
        """Cancel it if it has not started. True means that no byte has moved or ever will."""
        return self._transfer.cancel()

    def expedite(self) -> None:
        """Raise what is left of it from BACKGROUND to DEMAND."""
        self._transfer.expedite()

    def checksums(self) -> bytes:
        """`aio_kernels.checksums` of the bytes that moved, once a request that asked for them has succeeded."""
        return self._transfer.checksums()

    def __repr__(self) -> str:
        return f"<aio_kernels.Request {self._describe()} of {self._path!r}>"

    def _describe(self) -> str:
        return f"{'writing' if self._write else 'reading'} {self._nbytes:,} bytes at offset {self._offset:,}"
