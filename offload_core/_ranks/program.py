"""Tells a rank that is slow from one that is held up in a collective of the program's own."""

import sys
import threading
import time

import torch.distributed as dist

from offload_core._torch_private import collectives_entered


class ProgramWatch:
    def __init__(self) -> None:
        self._at_last_meeting = collectives_entered()
        self._seen: object = None
        self._seen_since = time.monotonic()

    def note_meeting(self) -> None:
        """Counts start again, because sends and receives leave the ranks' totals unequal."""
        self._at_last_meeting = collectives_entered()

    def look(self, progress: int, *, is_in_other_engine: bool) -> tuple[int, bool, float]:
        """Collectives since the last meeting, whether one is running, and for how long nothing has changed."""
        frame = sys._current_frames().get(threading.main_thread().ident or 0)
        is_inside = is_in_other_engine or (
            frame is not None and frame.f_code.co_filename == dist.distributed_c10d.__file__
        )
        count, now = collectives_entered() - self._at_last_meeting, time.monotonic()
        if (seen := (count, is_inside, progress)) != self._seen:
            self._seen, self._seen_since = seen, now
        return count, is_inside, now - self._seen_since
