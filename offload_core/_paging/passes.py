"""What happens where a forward pass, a backward pass or an optimizer step begins and ends."""

import contextlib
import weakref
from collections.abc import Callable

from offload_core._cpu_tuning import CoreClaim
from offload_core._errors import OffloadError, StorageError
from offload_core._paging.aliases import Aliases
from offload_core._paging.budgets import DeviceBudget
from offload_core._paging.caches import Caches
from offload_core._paging.guard import Guard
from offload_core._paging.timeline import Timeline
from offload_core._paging.trace import Pass


class Passes:
    def __init__(
        self, guard: Guard, caches: Caches, budget: DeviceBudget | None, aliases: Aliases, timeline: Timeline
    ) -> None:
        # For each optimizer whose step has begun and not ended: whether it has changed anything yet.
        self.open_steps: weakref.WeakKeyDictionary[object, Callable[[], bool]] = weakref.WeakKeyDictionary()
        self.core_claim = CoreClaim()
        self.at_end: Callable[[], None] = lambda: None  # runs under the guard
        self._guard = guard
        self._caches = caches
        self._budget = budget
        self._aliases = aliases
        self._timeline = timeline

    def begin(self, label: Pass, length: int = 0) -> None:
        """A forward pass or an optimizer step begins."""
        self._timeline.begin_pass(label)
        if self._guard.peers is not None:
            self._guard.peers.begin_pass()
        with self._guard.exclusive():
            self._aliases.collect(brief_holds=True)
            if self._budget is not None and label.kind == "forward":
                self._budget.begin_forward(length)
            self._caches.begin_pass(label)
            if self._caches.is_short and self._caches.device is None:
                self.core_claim.take()

    def end(self, label: Pass) -> None:
        """Never raises: it runs while another exception may be on its way up."""
        self.settle_peers()
        with contextlib.suppress(OffloadError), self._guard.exclusive():
            self.at_end()
            with contextlib.suppress(StorageError):
                self._aliases.collect(brief_holds=True, long_holds=label.kind == "step")
                if self._budget is not None:
                    self._budget.end_pass(label)
            self._caches.end_pass(label)
        self._timeline.end_pass(label)

    def settle_peers(self, *, release: bool = False) -> None:
        if self._guard.peers is not None:
            self._guard.peers.settle(release=release)

    def check_whole(self) -> None:
        if any(has_changed_anything() for has_changed_anything in self.open_steps.values()):
            raise OffloadError(
                "An optimizer step was interrupted after it had updated some weights and not others, so this "
                "state is not one that training passed through. Load a checkpoint."
            )
