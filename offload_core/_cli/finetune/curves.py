"""A run's figures, for TensorBoard."""

import contextlib
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from offload_core._cli.libraries import require
from offload_core._cli.paths import explaining

logger = logging.getLogger(__name__)


class Curves:
    """Without a folder, it does nothing. A log that cannot be written any more does not stop the run."""

    def __init__(self, folder: Path | None) -> None:
        self._folder = folder and folder.absolute()
        self._writer: Any = None
        if folder is not None:
            require("tensorboard", "--logging-dir")

    def start(self, resumed_step: int | None) -> None:
        if self._folder is None:
            return
        from torch.utils.tensorboard import SummaryWriter

        with explaining(f"Cannot write to {self._folder}", "Give --logging-dir a writable folder."):
            # What a killed run logged after its checkpoint is hidden.
            self._writer = SummaryWriter(self._folder, purge_step=resumed_step and resumed_step + 1)

    def add(self, step: int, values: dict[str, float]) -> None:
        if self._writer is not None:
            with self._giving_up():
                for tag, value in values.items():
                    self._writer.add_scalar(tag, value, step)
                self._writer.flush()

    def close(self) -> None:
        if self._writer is not None:
            with self._giving_up():
                self._writer.close()

    @contextlib.contextmanager
    def _giving_up(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self._writer = None
            logger.warning("Cannot write to %s: %s. Training goes on.", self._folder, error.strerror)
