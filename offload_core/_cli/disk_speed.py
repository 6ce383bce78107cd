"""Times a disk with traffic like an engine's: whole pages, read and written at once, in no order."""

import contextlib
import random
import shutil
import time
from collections import deque
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy

from accelerators import get_accelerator
from aio_kernels import File, Request
from offload_core._cli.paths import explaining
from offload_core._errors import ConfigError, StorageError
from offload_core._sizes import MIB, format_size

_PAGE_BYTES = 8 * MIB
_PAGES_IN_FLIGHT = 8
_FEWEST_PAGES, _MOST_PAGES = 16, 64


class DiskProbe:
    def __init__(self, file: File, pages: int, fill_seconds: float) -> None:
        self.bytes_written = 0
        self._file = file
        self._shuffler = random.Random(0)
        self._frames = get_accelerator().pinned_empty(_PAGES_IN_FLIGHT * _PAGE_BYTES).split(_PAGE_BYTES)
        # Random, because some drives and file systems compress.
        for index, frame in enumerate(self._frames):
            frame.numpy().data[:] = numpy.random.default_rng(index).bytes(_PAGE_BYTES)
        file.allocate(0, pages * _PAGE_BYTES)
        # Reading what was never written does not reach the disk.
        filled, _ = self._move({}, [(page, True) for page in range(pages)], fill_seconds)
        self._pages = list(range(filled))

    def bytes_per_second(self, settings: Mapping[str, int], seconds: float) -> float:
        """Reads and writes together, over the whole file once or for about `seconds`, whichever is less."""
        self._shuffler.shuffle(self._pages)
        transfers = [(page, index % 2 == 1) for index, page in enumerate(self._pages)]
        moved, elapsed = self._move(settings, transfers, seconds)
        return moved * _PAGE_BYTES / elapsed

    def _move(
        self, settings: Mapping[str, int], transfers: list[tuple[int, bool]], seconds: float
    ) -> tuple[int, float]:
        pending: deque[Request] = deque()
        moved = 0
        with open_handle(settings).queue as queue:
            began = time.perf_counter()
            for page, is_write in transfers:
                if len(pending) == _PAGES_IN_FLIGHT:
                    pending.popleft().wait()
                    if time.perf_counter() - began > seconds:
                        break
                start = queue.write if is_write else queue.read
                pending.append(start(self._file, page * _PAGE_BYTES, self._frames[moved % _PAGES_IN_FLIGHT]))
                self.bytes_written += is_write * _PAGE_BYTES
                moved += 1
            for request in pending:
                request.wait()
            return moved, time.perf_counter() - began


@contextlib.contextmanager
def probing(folder: Path, fill_seconds: float) -> Iterator[DiskProbe]:
    """The probe's file has no name, so nothing is left behind."""
    with (
        explaining(f"Cannot measure the disk in {folder}", "Give a writable folder with free space."),
        File.temporary(folder) as file,
    ):
        free_bytes = shutil.disk_usage(folder).free
        if (pages := min(free_bytes // 2 // _PAGE_BYTES, _MOST_PAGES)) < _FEWEST_PAGES:
            raise StorageError(
                f"Measuring {folder} needs {format_size(2 * _FEWEST_PAGES * _PAGE_BYTES)}, but only "
                f"{format_size(free_bytes)} is free. Free some space."
            )
        yield DiskProbe(file, pages, fill_seconds)


def open_handle(settings: Mapping[str, int]) -> Any:
    """Its queue is the one that `Engine(io=settings)` would use."""
    try:
        return get_accelerator().aio_handle(**settings)
    except (OSError, ValueError) as error:
        raise ConfigError(f"{getattr(error, 'strerror', None) or error}.") from error
