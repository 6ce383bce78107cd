"""What the ranks must do together: change a partitioned tensor, or pass values from rank 0.

A change starts with a meeting, so no rank is still reading the old values, and until every rank has made it no
rank is served alone. An optimizer's step is one such change, however many ops it has.
"""

import contextlib
import functools
import itertools
import threading
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import torch

from offload_core._ranks.courier import Courier


class Lockstep:
    def __init__(self, courier: Courier) -> None:
        self.courier = courier
        self.before_meeting: Callable[[], None] = lambda: None
        self.step_number: int | None = None  # while in a step
        self._steps = itertools.count()
        self._made_in_step = itertools.count()
        self._stepping_thread: int | None = None

    @property
    def is_in_step(self) -> bool:
        return self._stepping_thread == threading.get_ident()

    def meet(self, label: Hashable, activity: str, note: Any = None, **options: Any) -> list[Any]:
        self.before_meeting()
        return self.courier.meet(label, activity, note, **options)

    def broadcast(self, label: Hashable, activity: str, memory: torch.Tensor) -> torch.Tensor:
        """Rank 0's byte tensor. The others' is overwritten, or only says how long it is."""
        memory = memory.to(self.courier.wire.device)
        then = functools.partial(self.courier.wire.broadcast, memory, 0)
        self.meet((label, len(memory)), activity, then=then)
        return memory

    @contextlib.contextmanager
    def changing(self, label: Hashable, activity: str) -> Iterator[None]:
        if self.is_in_step:
            yield
            return
        self.meet(label, activity, starts_writing=True)
        try:
            yield
        finally:
            self.courier.stop_writing()

    def begin_step(self, label: Hashable, activity: str) -> None:
        self.meet(label, activity, starts_writing=True)
        self.step_number, self._made_in_step = next(self._steps), itertools.count()
        self._stepping_thread = threading.get_ident()

    def end_step(self) -> None:
        self.step_number = self._stepping_thread = None
        self.courier.stop_writing()

    def name_in_step(self) -> str:
        return f"tensor {next(self._made_in_step)} of step {self.step_number}"
