"""A user's checkpoint file, which weights are read from in place. It is never written."""

import os
from pathlib import Path

from aio_kernels import File
from offload_core._errors import StorageError


class SourceFile:
    def __init__(self, path: Path) -> None:
        self.file = File.open(path)
        self._stamp = self._current_stamp()

    @property
    def identity(self) -> tuple[int, ...]:
        """Equal in two processes only if they have opened the same file."""
        return os.fstat(self.file.fileno()).st_ino, *self._stamp

    def _current_stamp(self) -> tuple[int, int]:
        status = os.fstat(self.file.fileno())
        return status.st_size, status.st_mtime_ns

    def check_unchanged(self) -> None:
        """Call after reading. Deleting or renaming over the file is harmless: it stays open here."""
        if self._current_stamp() != self._stamp:
            raise StorageError(
                f"{self.file.path} was modified while weights were being read from it in place. "
                "Load the model again, and leave its files alone while it is in use."
            )
