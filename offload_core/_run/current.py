"""This process's part in `offload run`, if it has one."""

import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from offload_core._run.report import Report

if TYPE_CHECKING:
    from offload_core._run.placement import Placement


class Run:
    def __init__(self, report: Report, config_options: Callable[[], dict[str, Any]]) -> None:
        self.report, self._config_options = report, config_options
        # By process: a forked one cannot use its parent's engines.
        self._placements: dict[int, Placement] = {}

    def placement(self) -> "Placement":
        from offload_core._run.placement import Placement  # only now, since it imports torch

        return self._placements.get(pid := os.getpid()) or self._placements.setdefault(
            pid, Placement(self.report, self._config_options)
        )


run: Run | None = None
