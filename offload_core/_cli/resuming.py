"""What lets `offload finetune` stop and go on: its checkpoints, and the signals that ask for one."""

import contextlib
import dataclasses
import os
import signal
import time
from pathlib import Path
from typing import Any

from offload_core import AdamW, ConfigError, Engine
from offload_core._checkpoint import manifest

_FOLDER = "checkpoint"
# Launchers pass Ctrl-C on to a child that has already had it from the terminal.
_ECHO_SECONDS = 1.0
_NOTICE = b"\noffload: saving after this step. Press Ctrl-C again to quit without saving.\n"


@dataclasses.dataclass(kw_only=True)
class Position:
    step: int
    loss_before: float


def has_checkpoint(output: Path) -> bool:
    return os.path.exists(output / _FOLDER / manifest.NAME)


@dataclasses.dataclass
class Checkpoints:
    engine: Engine
    model: Any
    optimizer: AdamW
    output: Path
    text_checksum: str
    sequence_length: int
    _saved_step: int | None = None

    def save(self, position: Position) -> None:
        if position.step != self._saved_step:
            extra = {**vars(position), "text": self.text_checksum, "sequence_length": self.sequence_length}
            self.engine.save_checkpoint(self.output / _FOLDER, self.model, self.optimizer, extra)
            self._saved_step = position.step

    def load(self, total_steps: int) -> Position:
        folder = self.output / _FOLDER
        extra = self.engine.load_checkpoint(folder, self.model, self.optimizer)
        if not isinstance(extra, dict) or not extra.keys() >= {
            "step",
            "loss_before",
            "text",
            "sequence_length",
        }:
            raise ConfigError(f"{folder} was not saved by `offload finetune`. Give --output another folder.")
        if extra["text"] != self.text_checksum:
            raise ConfigError(f"The run in {self.output} was trained on other text. Give the same --data.")
        if extra["sequence_length"] != self.sequence_length:
            raise ConfigError(f"To resume {self.output}, pass --sequence-length {extra['sequence_length']}.")
        if extra["step"] > total_steps:
            raise ConfigError(
                f"The run in {self.output} has done {extra['step']} steps, and --steps is the total. "
                "Pass at least that."
            )
        return Position(step=extra["step"], loss_before=extra["loss_before"])


class StopRequest:
    """While entered, SIGTERM and Ctrl-C only leave a note, for the loop to act on between steps."""

    def __init__(self) -> None:
        self.exit_status = 0
        self._made_at = 0.0

    @property
    def is_made(self) -> bool:
        return self.exit_status != 0

    def __enter__(self) -> "StopRequest":
        self._handlers = {
            number: signal.signal(number, self._note) for number in (signal.SIGINT, signal.SIGTERM)
        }
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, handler)

    def _note(self, number: int, _: object) -> None:
        if not self.is_made:
            self.exit_status, self._made_at = 128 + number, time.monotonic()
            with contextlib.suppress(OSError):
                os.write(2, _NOTICE)  # `print` is not reentrant
        elif number == signal.SIGINT and time.monotonic() - self._made_at > _ECHO_SECONDS:
            raise KeyboardInterrupt
