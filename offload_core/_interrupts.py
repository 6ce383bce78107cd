"""Makes Ctrl-C wait for the end of an op, as it does for a plain tensor's.

torch's kernels cannot be interrupted half-way. Ours are Python, and would otherwise be.
"""

import _signal  # type: ignore[import-not-found]  # `signal` wraps this in enum look-ups that cost more than the call
import threading
from types import FrameType
from typing import Any

_SIGINT = _signal.SIGINT


class _HeldInterrupts:
    """A reentrant context. A second Ctrl-C is not held, so that a hung disk can still be escaped."""

    def __init__(self) -> None:
        self._depth = 0
        self._handler: Any = None
        self._arrived = False

    def __enter__(self) -> None:
        if threading.get_ident() != threading.main_thread().ident:
            return
        if self._depth == 0 and callable(handler := _signal.getsignal(_SIGINT)) and handler != self._hold:
            self._handler = handler
            _signal.signal(_SIGINT, self._hold)
        self._depth += 1

    def __exit__(self, *_: object) -> None:
        if threading.get_ident() != threading.main_thread().ident:
            return
        self._depth -= 1
        if self._depth == 0 and self._handler is not None:
            handler = self._handler
            _signal.signal(_SIGINT, handler)
            arrived, self._arrived, self._handler = self._arrived, False, None
            if arrived:
                handler(_SIGINT, None)

    def _hold(self, number: int, frame: FrameType | None) -> None:
        self._arrived = not self._arrived
        if not self._arrived:
            self._handler(number, frame)


interrupts_held = _HeldInterrupts()
