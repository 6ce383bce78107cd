"""Files opened for direct I/O."""

from __future__ import annotations

import errno
import mmap
import os
import stat
import tempfile

from aio_kernels import _native
from aio_kernels._checks import warn_once, whole_number
from aio_kernels._memory import ALIGNMENT

StrPath = str | os.PathLike[str]

_NO_DESCRIPTOR = -1
_UNSUPPORTED = (errno.EINVAL, errno.EOPNOTSUPP)


class File:
    """An open file for `IoQueue`. Make one with `open` or `temporary`.

    It holds two descriptors: one with O_DIRECT, and an ordinary one for parts of blocks.
    """

    __slots__ = ("__weakref__", "_descriptors", "_identity", "_writable", "path")

    path: str
    _descriptors: _native.File | None
    _identity: tuple[int, int]
    _writable: bool

    def __init__(self) -> None:
        raise TypeError("make a File with File.open(path) or File.temporary(folder)")

    @classmethod
    def open(cls, path: StrPath, *, writable: bool = False) -> File:
        """Open ``path``. ``writable`` creates a missing file with mode 0600, and never truncates."""
        name = os.fsdecode(path)
        # Without O_NONBLOCK, opening a named pipe by mistake would hang.
        access = os.O_RDWR | os.O_CREAT if writable else os.O_RDONLY
        return cls._adopt(os.open(name, access | os.O_NONBLOCK, 0o600), name, name, writable)

    @classmethod
    def temporary(cls, folder: StrPath) -> File:
        """Make a private, nameless file in ``folder``. Its space returns on close, even after a kill.

        Its `path` is the folder.
        """
        name = os.fsdecode(folder)
        try:
            fd = os.open(name, os.O_RDWR | os.O_TMPFILE | os.O_EXCL, 0o600)
            file = cls._adopt(fd, f"/proc/self/fd/{fd}", name, True, probe=True)
        except OSError:
            # No O_TMPFILE or no /proc. Any other cause comes up again here.
            file = cls._create_and_unlink(name)
        return file

    @classmethod
    def _create_and_unlink(cls, folder: str) -> File:
        try:
            fd, name = tempfile.mkstemp(prefix=".offload-", dir=folder)
            try:
                return cls._adopt(fd, name, folder, True, probe=True)
            finally:
                os.unlink(name)
        except OSError as error:
            raise OSError(error.errno, error.strerror, folder) from None

    @classmethod
    def _adopt(cls, fd: int, reopen_as: str, path: str, writable: bool, *, probe: bool = False) -> File:
        """Own ``fd``, even on failure. Only an empty file of our own may be probed."""
        direct_fd = _NO_DESCRIPTOR
        try:
            status = os.fstat(fd)
            if stat.S_ISDIR(status.st_mode):
                raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), path)
            if stat.S_ISREG(status.st_mode) or stat.S_ISBLK(status.st_mode):
                direct_fd = _open_direct(reopen_as, writable, probe)
                if direct_fd == _NO_DESCRIPTOR:
                    warn_buffered(path)
                elif not os.path.samestat(status, os.fstat(direct_fd)):
                    # The name was given to another file between the two opens. Keep to the first.
                    os.close(direct_fd)
                    direct_fd = _NO_DESCRIPTOR
                # Read-ahead would fill the page cache with what nobody asked for.
                os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_RANDOM)
        except BaseException:
            os.close(fd)
            if direct_fd != _NO_DESCRIPTOR:
                os.close(direct_fd)
            raise
        file = cls.__new__(cls)
        file._descriptors = _native.File(fd, direct_fd)
        file._identity = status.st_dev, status.st_ino
        file._writable = writable
        file.path = path
        return file

    @property
    def direct(self) -> bool:
        """Whether transfers use O_DIRECT. It turns false if the file system refuses one."""
        return self._open_descriptors().direct()

    def fileno(self) -> int:
        """The ordinary descriptor, for calls such as ``mmap``, ``fstat`` and ``fsync``."""
        return self._open_descriptors().fileno()

    def allocate(self, offset: int, nbytes: int) -> None:
        """Reserve disk space for a range, and grow the file to hold it. Existing bytes stay.

        Writes there cannot run out of space, and overlap better than writes that extend the file.
        """
        offset, nbytes = whole_number("offset", offset), whole_number("nbytes", nbytes)
        descriptors = self._open_descriptors(to_write=True)
        if nbytes == 0:
            return
        error = descriptors.allocate(offset, nbytes)
        if error in (errno.EOPNOTSUPP, errno.ENOSYS):
            error = _grow_sparsely(descriptors.fileno(), offset + nbytes, self.path)
        if error:
            raise OSError(error, f"{os.strerror(error)} (reserving {nbytes:,} bytes)", self.path)

    def close(self) -> None:
        """Let go of the file. Pending requests go on, and the descriptors close after the last."""
        self._descriptors = None

    def __enter__(self) -> File:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<aio_kernels.File {self.path!r}{'' if self._descriptors else ', closed'}>"

    def _open_descriptors(self, to_write: bool = False) -> _native.File:
        descriptors = self._descriptors
        if descriptors is None:
            raise ValueError(f"{self.path!r} is closed; open it again")
        if to_write and not self._writable:
            raise OSError(errno.EBADF, "File is read-only; open it with writable=True", self.path)
        return descriptors


def warn_buffered(path: str) -> None:
    warn_once(
        "direct",
        "The file system of %s refuses O_DIRECT. Using buffered I/O there, which is slower; "
        "a local ext4 or XFS folder avoids this.",
        path,
    )


def _open_direct(name: str, writable: bool, probe: bool) -> int:
    fd = _NO_DESCRIPTOR
    try:
        fd = os.open(name, os.O_DIRECT | (os.O_RDWR if writable else os.O_RDONLY))
        if probe:
            # Some file systems accept O_DIRECT at open and refuse it at the first write.
            with mmap.mmap(-1, ALIGNMENT) as block:
                os.pwrite(fd, block, 0)
            os.ftruncate(fd, 0)
    except OSError as error:
        if fd != _NO_DESCRIPTOR:
            os.close(fd)
        if error.errno not in _UNSUPPORTED:
            raise
        return _NO_DESCRIPTOR
    return fd


def _grow_sparsely(fd: int, end: int, path: str) -> int:
    """Stand in for fallocate, and return 0 or an errno.

    The C library's stand-in writes into every block, which would race with writes in flight.
    """
    warn_once(
        "allocate",
        "The file system of %s cannot reserve space, so a full disk will show only when it is written to.",
        path,
    )
    try:
        missing_bytes = end - os.fstat(fd).st_size
        if missing_bytes <= 0:
            return 0
        space = os.fstatvfs(fd)
        if space.f_blocks and missing_bytes > space.f_bavail * space.f_frsize:
            return errno.ENOSPC
        # Unlike ftruncate, this cannot cut off what another write has added meanwhile.
        os.pwrite(fd, b"\0", end - 1)
    except OSError as error:
        return error.errno or errno.EIO
    return 0
