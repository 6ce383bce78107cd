"""Replaces a folder's checkpoint atomically and durably.

New files get new names, and one rename of the manifest commits them. A journal lists each file of ours that a
kill could leave behind, before that can happen, so that the next save deletes those and no others. The journal
is also the lock between savers.
"""

import contextlib
import errno
import fcntl
import functools
import logging
import os
import re
import secrets
from collections.abc import Collection, Iterator
from pathlib import Path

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

    def create(self, stem: str, extension: str) -> Path:
        """A new, empty file, which goes again unless a committed manifest names it."""
        path = self._folder / f"{stem}-{self._suffix}.{extension}"
        self._note([path.name])
        path.touch(exist_ok=False)
        return path

    def commit(self, text: bytes) -> None:
        """The files that the manifest names must have been synced."""
        draft = self.create("manifest", "tmp")
        with draft.open("wb") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        self._note([name for name in _committed_files(self._folder) if _OWN_NAME.fullmatch(name)])
        _sync_folder(self._folder)
        os.replace(draft, self._folder / manifest.NAME)
        _sync_folder(self._folder)

    def sweep(self) -> None:
        """Delete what the journal lists and the manifest does not."""
        committed = _committed_files(self._folder)
        # Also makes the last rename durable, before the files that it replaced go.
        _sync_folder(self._folder)
        listed = os.pread(self._journal, os.fstat(self._journal).st_size, 0).decode(errors="replace")
        for name in listed.split():
            if _OWN_NAME.fullmatch(name) and name not in committed:
                (self._folder / name).unlink(missing_ok=True)

    def _note(self, names: Collection[str]) -> None:
        with open(self._journal, "ab", closefd=False) as file:
            if not os.fstat(self._journal).st_size:
                file.write(_JOURNAL_TITLE)
            file.write("".join(f"\n{name}" for name in names).encode())  # an earlier line may be cut short
        os.fsync(self._journal)


@contextlib.contextmanager
def replacing(folder: Path) -> Iterator[Transaction]:
    _make_folder(folder)
    _committed_files(folder)  # refuses a foreign manifest before anything is written
    with _locked_journal(folder / _JOURNAL) as journal:
        transaction = Transaction(folder, journal)
        try:
            transaction.sweep()
            yield transaction
        finally:
            try:
                transaction.sweep()
                _sync_folder(folder)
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


@contextlib.contextmanager
def _locked_journal(path: Path) -> Iterator[int]:
    while True:
        journal = os.open(path, os.O_RDWR | os.O_CREAT | os.O_APPEND | os.O_NOFOLLOW, 0o666)
        try:
            _lock(journal, path.parent)
            if not _is_named(journal, path):
                continue  # the saver that we waited for has deleted it
            start = os.pread(journal, len(_JOURNAL_TITLE), 0)
            if not _JOURNAL_TITLE.startswith(re.split(b"[\0\n]", start)[0]):  # a crash can cut it short
                raise CheckpointError(f"{path} was not written by offload-core. Move it, or save elsewhere.")
            yield journal
            return
        finally:
            with contextlib.suppress(OSError):
                fcntl.flock(journal, fcntl.LOCK_UN)  # a forked child would otherwise keep the lock
            os.close(journal)


def _lock(journal: int, folder: Path) -> None:
    try:
        fcntl.flock(journal, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        logger.warning("Waiting for another save to %s to finish.", folder)
        fcntl.flock(journal, fcntl.LOCK_EX)
    except OSError as error:
        if error.errno not in (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP):
            raise
        _warn_of_no_locks()


@functools.cache
def _warn_of_no_locks() -> None:
    logger.warning(
        "A checkpoint's file system has no locks. Let only one process at a time save to a folder."
    )


def _is_named(descriptor: int, path: Path) -> bool:
    try:
        return os.path.samestat(os.fstat(descriptor), path.stat())
    except FileNotFoundError:
        return False


def _make_folder(folder: Path) -> None:
    if not folder.is_dir():
        if not folder.parent.exists():
            _make_folder(folder.parent)
        folder.mkdir(exist_ok=True)
        _sync_folder(folder.parent)


def _sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno != errno.EINVAL:  # some network file systems have nothing to sync
            raise
    finally:
        os.close(descriptor)
