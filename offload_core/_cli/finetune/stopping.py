"""Turns SIGTERM, Ctrl-C and a closed terminal into a request to stop between two steps."""

import contextlib
import os
import signal
import time

from offload_core._cli.finetune.group import Group

# Launchers pass Ctrl-C on to a child that has already had it from the terminal.
_ECHO_SECONDS = 1.0
_NOTICE = b"\noffload: saving after this step. Press Ctrl-C again to quit without saving.\n"


class StopRequest:
    """While entered, the signals only leave a note."""

    def __init__(self, group: Group) -> None:
        self._group = group
        self._exit_status = 0
        self._made_at = 0.0

    def agreed_status(self) -> int:
        """The status to exit with if any rank has had a signal, or else 0. All ranks ask together."""
        return int(max(self._group.gather(self._exit_status)))

    def __enter__(self) -> "StopRequest":
        numbers = [signal.SIGINT, signal.SIGTERM]
        if signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN:  # as under nohup
            numbers.append(signal.SIGHUP)
        self._handlers = {number: signal.signal(number, self._note) for number in numbers}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, handler)

    def _note(self, number: int, _: object) -> None:
        if not self._exit_status:
            self._exit_status, self._made_at = 128 + number, time.monotonic()
            if self._group.is_leader:
                with contextlib.suppress(OSError):
                    os.write(2, _NOTICE)  # `print` is not reentrant
        elif number == signal.SIGINT and time.monotonic() - self._made_at > _ECHO_SECONDS:
            raise KeyboardInterrupt
