"""Swap space: one private, nameless, preallocated file in each folder, with pages striped over them."""

import itertools
import logging
import mmap
import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from aio_kernels import ALIGNMENT, File
from offload_core._errors import StorageError
from offload_core._folders import IN_RAM, advice_for, file_system
from offload_core._sizes import format_size, round_up
from offload_core._storage.extents import FreeList

logger = logging.getLogger(__name__)


class Slot(NamedTuple):
    """Where one page rests."""

    file: File
    offset: int
    nbytes: int


class _Drive:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.space = FreeList()
        try:
            folder.mkdir(parents=True, exist_ok=True)
            self.file = File.temporary(folder)
            is_in_memory = file_system(folder) in IN_RAM
        except OSError as error:
            reason = "it is not a folder" if isinstance(error, FileExistsError) else error.strerror
            advice = advice_for(error, "Set nvme_path to a writable folder on a fast local disk.")
            raise StorageError(f"Cannot create a swap file in {folder}: {reason}. {advice}") from error
        if is_in_memory:
            logger.warning("%s is in RAM (tmpfs), so swapping there saves no memory. Use a disk.", folder)

    @property
    def used_bytes(self) -> int:
        return self.space.size - self.space.free_bytes

    def take(self, nbytes: int) -> int:
        if shortfall := self.space.shortfall(nbytes):
            self.grow(shortfall)
        return self.space.take(nbytes)

    def free_disk_bytes(self) -> int:
        disk = os.fstatvfs(self.file.fileno())  # the folder looks empty, and may have been removed
        status = os.fstat(self.file.fileno())
        # ZFS, among others, reserves nothing. What the file has yet to fill must come from the free space too.
        unbacked_bytes = max(status.st_size - status.st_blocks * 512, 0)
        return max(disk.f_bavail * disk.f_frsize - unbacked_bytes, 0)

    def grow(self, nbytes: int) -> None:
        free_bytes = self.free_disk_bytes()
        # Asking anyway would fill the disk, for everyone, before it failed.
        if nbytes > free_bytes:
            raise self._too_small(nbytes, f"only {format_size(free_bytes)} is free")
        try:
            self.file.allocate(self.space.size, nbytes)
        except OSError as error:
            os.ftruncate(self.file.fileno(), self.space.size)
            if advice := advice_for(error):
                size = format_size(self.space.size + nbytes)
                raise StorageError(
                    f"The swap file in {self.folder} cannot grow to {size}. {advice}"
                ) from error
            raise self._too_small(nbytes, f"{error.strerror} ({format_size(free_bytes)} is free)") from error
        self.space.grow(nbytes)

    def _too_small(self, nbytes: int, reason: str) -> StorageError:
        return StorageError(
            f"Not enough swap space in {self.folder}: {format_size(nbytes)} more is needed, but {reason}. "
            "Free some space, or set nvme_path to a larger disk."
        )


class SwapSpace:
    def __init__(self, folders: Sequence[Path]) -> None:
        self._drives = [_Drive(folder) for folder in folders]

    @property
    def nbytes(self) -> int:
        return sum(drive.space.size for drive in self._drives)

    def free_disk_bytes(self) -> int:
        return min(drive.free_disk_bytes() for drive in self._drives)

    def has_gap(self, nbytes: int) -> bool:
        return any(not drive.space.shortfall(nbytes) for drive in self._drives)

    def grow_to(self, nbytes: int) -> None:
        """Preallocate now, so that a disk that is too small is found before the work starts."""
        share = round_up(nbytes // len(self._drives), ALIGNMENT)
        for drive in self._drives:
            if share > drive.space.size:
                drive.grow(share - drive.space.size)

    def allocate(self, nbytes: int) -> Slot:
        """On the emptiest drive, which deals pages round. A file grows only if none has a gap."""
        drive = min(self._drives, key=lambda drive: (drive.space.shortfall(nbytes) > 0, drive.used_bytes))
        return Slot(drive.file, drive.take(nbytes), nbytes)

    def allocate_mappable(self, page_sizes: Sequence[int]) -> list[Slot]:
        """Adjacent slots that fill whole pages of the kernel's, for which the last is made longer."""
        drive = min(self._drives, key=lambda drive: drive.used_bytes)
        nbytes = round_up(sum(page_sizes), mmap.PAGESIZE)
        with_slack = nbytes + mmap.PAGESIZE - ALIGNMENT
        first = drive.take(with_slack)
        start = round_up(first, mmap.PAGESIZE)
        for spare in (range(first, start), range(start + nbytes, first + with_slack)):
            if spare:
                drive.space.give_back(spare.start, len(spare))
        bounds = [*itertools.accumulate(page_sizes[:-1], initial=start), start + nbytes]
        return [Slot(drive.file, first, stop - first) for first, stop in itertools.pairwise(bounds)]

    def free(self, slot: Slot) -> None:
        next(drive for drive in self._drives if drive.file is slot.file).space.give_back(
            slot.offset, slot.nbytes
        )

    def close(self) -> None:
        for drive in self._drives:
            drive.file.close()
        self._drives.clear()
