"""Files opened for direct I/O."""

from __future__ import annotations

import errno
import fcntl
import os
import stat
import tempfile
from array import array
from contextlib import suppress

from aio_kernels import _native
from aio_kernels._checks import check_int, warn_once

StrPath = str | os.PathLike[str]

# From linux/fs.h. They are what chattr uses.
_FS_IOC_GETFLAGS, _FS_IOC_SETFLAGS, _FS_NOCOW_FL = 0x80086601, 0x40086602, 0x00800000


class File:
    """An open file for `IoQueue`. Make one with `open` or `temporary`."""

    __slots__ = ("__weakref__", "_descriptors", "_writable", "path")

    path: str
    _descriptors: _native.File | None
    _writable: bool

    def __init__(self, *_: object) -> None:
        raise TypeError("make a File with File.open(path) or File.temporary(folder)")

    @classmethod
    def open(cls, path: StrPath, *, writable: bool = False) -> File:
        """Open ``path``. ``writable`` creates a missing file with mode 0600, and never truncates."""
        name = os.fsdecode(path)
        descriptors = _open(name, os.O_RDWR | os.O_CREAT if writable else os.O_RDONLY)
        return cls._wrap(descriptors, name, writable)

    @classmethod
    def temporary(cls, folder: StrPath) -> File:
        """Make a private, nameless file in ``folder``. Its space returns on close, even after a kill.

        Its `path` is the folder. Copy-on-write is turned off where the file system allows that.
        """
        name = os.fsdecode(folder)
        try:
            descriptors = _open(name, os.O_RDWR | os.O_TMPFILE | os.O_EXCL)
        except OSError as error:
            if error.errno not in (errno.EOPNOTSUPP, errno.EISDIR, errno.EINVAL):
                raise
            with tempfile.NamedTemporaryFile(prefix=".offload-", dir=name) as named:
                descriptors = _open(named.name, os.O_RDWR | os.O_NOFOLLOW)
                # On NFS, a file cannot be opened again once its name is gone.
                descriptors.buffered_fd()
        _turn_off_copy_on_write(descriptors.main_fd())
        return cls._wrap(descriptors, name, True)

    @classmethod
    def _wrap(cls, descriptors: _native.File, path: str, writable: bool) -> File:
        if not descriptors.direct() and descriptors.on_disk():
            warn_buffered(path)
        file = cls.__new__(cls)
        file._descriptors = descriptors
        file._writable = writable
        file.path = path
        return file

    @property
    def direct(self) -> bool:
        """Whether transfers use O_DIRECT. It turns false if the file system refuses one."""
        return self._open_descriptors().direct()

    @property
    def no_copy_on_write(self) -> bool:
        """Whether the file has the attribute of ``chattr +C``, which only some file systems know."""
        return bool(_attributes(self._open_descriptors().main_fd()) & _FS_NOCOW_FL)

    def fileno(self) -> int:
        """A descriptor without O_DIRECT, for calls such as ``mmap``, ``fstat`` and ``fsync``."""
        return self._open_descriptors().buffered_fd()

    def allocate(self, offset: int, nbytes: int) -> None:
        """Reserve disk space for a range, and grow the file to hold it. Existing bytes stay.

        Writes there cannot run out of space, and overlap better than writes that extend the file.
        """
        offset, nbytes = check_int("offset", offset), check_int("nbytes", nbytes)
        descriptors = self._open_descriptors(to_write=True)
        if nbytes == 0:
            return
        error = descriptors.allocate(offset, nbytes)
        if error in (errno.EOPNOTSUPP, errno.ENOSYS):
            error = _grow_sparsely(descriptors.buffered_fd(), offset + nbytes, self.path)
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
        "O_DIRECT is unavailable for %s. Using buffered I/O, which is slower. "
        "The usual cause is the file system; local ext4 and XFS support it.",
        path,
    )


def _open(name: str, flags: int) -> _native.File:
    flags |= os.O_NONBLOCK  # Or opening a named pipe by mistake would hang.
    try:
        descriptors = _native.File(os.open(name, flags | os.O_DIRECT, 0o600), True)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.EOPNOTSUPP):
            raise
        descriptors = _native.File(os.open(name, flags, 0o600), False)
    if not descriptors.on_disk() and stat.S_ISDIR(os.fstat(descriptors.main_fd()).st_mode):
        raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), name)
    return descriptors


def _attributes(fd: int) -> int:
    flags = array("I", [0])
    with suppress(OSError):
        fcntl.ioctl(fd, _FS_IOC_GETFLAGS, flags)
    return flags[0]


def _turn_off_copy_on_write(fd: int) -> None:
    """Otherwise btrfs needs new space for every overwrite, and buffers direct writes. The file must be empty."""
    with suppress(OSError):
        fcntl.ioctl(fd, _FS_IOC_SETFLAGS, array("I", [_attributes(fd) | _FS_NOCOW_FL]))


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
