"""The one line that says what was paged and where: at the first optimizer step, or else at the end."""

import contextlib
import os
import sys
from collections import Counter
from pathlib import Path

from offload_core._ranks.launcher import is_main_process
from offload_core._run.job import Job
from offload_core._sizes import format_size

_MOST_NAMES = 4


class Report:
    def __init__(self, job: Job) -> None:
        self.job = job
        self.models: Counter[str] = Counter()
        self.nbytes = 0
        self.place = ""
        self.is_due = True

    def tell(self) -> None:
        if not (self.is_due and self.place):
            return
        names = [name if count == 1 else f"{count} x {name}" for name, count in self.models.items()]
        if len(names) > _MOST_NAMES:
            names[_MOST_NAMES:] = ["others"]
        self._say(f"paged {format_size(self.nbytes)} of weights ({', '.join(names)}) {self.place}.")
        if os.getpid() != self.job.pid:
            with contextlib.suppress(OSError):
                os.kill(self.job.pid, 0)  # or nobody would remove the file
                Path(self.job.receipt).touch()

    def at_exit(self) -> None:
        self.tell()
        if os.getpid() != self.job.pid:
            return
        try:
            os.remove(self.job.receipt)
        except OSError:
            self._say(
                "nothing was paged by this command. It pages the large models that a program loads with "
                "transformers or diffusers, or moves to the device."
            )

    def _say(self, line: str) -> None:
        is_due, self.is_due = self.is_due, False
        if is_due and is_main_process():
            with contextlib.suppress(OSError, ValueError, AttributeError):  # the program may have closed it
                sys.stderr.write(f"offload: {line}\n")
                sys.stderr.flush()
