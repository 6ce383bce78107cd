"""Replaces a folder's checkpoint atomically and durably.

New files get new names, and one rename of the manifest commits them. A journal lists each file of ours that a
kill could leave behind, before that can happen, so that the next save deletes those and no others. The journal
is also the lock between savers.
"""

import contextlib
import logging
import os
import re
import secrets
from collections.abc import Collection, Iterator
from pathlib import Path

from offload_core._atomic.files import locked, make_folder, sync
from offload_core._atomic.permissions import copy_permissions, creation_mode
from offload_core._checkpoint import manifest
from offload_core._errors import CheckpointError

logger = logging.getLogger(__name__)

_JOURNAL = ".offload-journal"
_JOURNAL_TITLE = b"offload-core: files that a save may leave behind\n"
_OWN_NAME = re.compile(r"[a-z]+[0-9]*-[0-9a-f]{16}\.(safetensors|tmp)")


class Transaction:
    def __init__(self, folder: Path, journal: int) -> None:
        self._folder = folder
        self._journal = journal
        self._suffix = secrets.token_hex(8)
        self._old_names = _committed_files(folder)
        self._predecessors: dict[Path, Path] = {}

    def create(self, stem: str, extension: str) -> Path:
        """A new, empty file, which goes again unless a committed manifest names it."""
        path = self._folder / f"{stem}-{self._suffix}.{extension}"
        self._note([path.name])
        self._predecessors[path] = self._predecessor(stem)
        path.touch(creation_mode(self._predecessors[path]), exist_ok=False)
        return path

    def commit(self, text: bytes) -> None:
        """The files that the manifest names must have been synced."""
        draft = self.create("manifest", "tmp")
        with draft.open("wb") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        for path, predecessor in self._predecessors.items():
            path.stat()  # without locks, another saver may have swept it away
            copy_permissions(predecessor, path)
        self._note([name for name in _committed_files(self._folder) if _OWN_NAME.fullmatch(name)])
        sync(self._folder)
        os.replace(draft, self._folder / manifest.NAME)
        sync(self._folder)

    def sweep(self) -> None:
        """Delete what the journal lists and the manifest does not."""
        committed = _committed_files(self._folder)
        # Also makes the last rename durable, before the files that it replaced go.
        sync(self._folder)
        listed = os.pread(self._journal, os.fstat(self._journal).st_size, 0).decode(errors="replace")
        for name in listed.split():
            if _OWN_NAME.fullmatch(name) and name not in committed:
                (self._folder / name).unlink(missing_ok=True)

    def _predecessor(self, stem: str) -> Path:
        """The old file of the same part. For a part or a saver that is new, that of the weights."""
        names = (name for part in (stem, "model") for name in self._old_names if name.startswith(f"{part}-"))
        files = (self._folder / name for name in names if stem != "manifest" and _OWN_NAME.fullmatch(name))
        return next(filter(Path.exists, files), self._folder / manifest.NAME)

    def _note(self, names: Collection[str]) -> None:
        with open(self._journal, "ab", closefd=False) as file:
            if not os.fstat(self._journal).st_size:
                file.write(_JOURNAL_TITLE)
            file.write("".join(f"\n{name}" for name in names).encode())  # an earlier line may be cut short
        os.fsync(self._journal)


@contextlib.contextmanager
def replacing(folder: Path) -> Iterator[Transaction]:
    make_folder(folder)
    _committed_files(folder)  # refuses a foreign manifest before anything is written
    with locked(folder / _JOURNAL) as journal:
        _refuse_foreign_journal(journal, folder / _JOURNAL)
        transaction = Transaction(folder, journal)
        try:
            transaction.sweep()
            yield transaction
        finally:
            try:
                transaction.sweep()
                sync(folder)
                (folder / _JOURNAL).unlink()
            except (OSError, CheckpointError) as error:
                logger.warning("Unused files may remain in %s until the next save there: %s", folder, error)


def _committed_files(folder: Path) -> list[str]:
    try:
        return manifest.file_names(manifest.read(folder))
    except FileNotFoundError:
        return []
    except manifest.DamagedError:
        return manifest.salvage_file_names(folder)
    except CheckpointError as error:
        raise CheckpointError(f"{error} It will not be overwritten: move it, or save elsewhere.") from error


def _refuse_foreign_journal(journal: int, path: Path) -> None:
    start = os.pread(journal, len(_JOURNAL_TITLE), 0)
    if not _JOURNAL_TITLE.startswith(re.split(b"[\0\n]", start)[0]):  # a crash can cut it short
        raise CheckpointError(f"{path} was not written by offload-core. Move it, or save elsewhere.")
