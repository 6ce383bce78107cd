"""Records what an engine does and when, in the trace event format that Perfetto opens."""

import contextlib
import itertools
import json
import logging
import os
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from aio_kernels import Request
from offload_core._errors import ConfigError, OffloadError
from offload_core._paging.trace import Pass

logger = logging.getLogger(__name__)

_MAX_EVENTS = 1_000_000
_POLL_SECONDS = 0.0005
_PASSES_TRACK = 1  # no thread of an ordinary process has this number


class Timeline:
    """Times are those of `time.perf_counter`. It costs nothing unless it is recording."""

    def __init__(self) -> None:
        self.is_recording = False
        self._events: list[dict[str, Any]] = []
        self._thread_names: dict[int, str] = {}
        self._passes: dict[Pass, float] = {}
        self._transfers: dict[Request, tuple[str, int, float]] = {}
        self._serials = itertools.count()

    @contextlib.contextmanager
    def recording(self, path: Path) -> Iterator[None]:
        if self.is_recording:
            raise ConfigError("This engine is already recording a timeline. End that block first.")
        try:
            file = path.open("w", encoding="utf-8")
        except (OSError, ValueError) as error:
            raise ConfigError(
                f"Cannot write a timeline: {error}. Give a file in a folder that exists."
            ) from error
        self._events, self._thread_names, self.is_recording = [], {_PASSES_TRACK: "passes"}, True
        watcher = threading.Thread(target=self._watch_transfers, name="offload-timeline", daemon=True)
        watcher.start()
        try:
            yield
        finally:
            self.is_recording = False
            watcher.join()
            try:
                with file:
                    json.dump({"traceEvents": self._take_events()}, file)
            except OSError as error:
                raise OffloadError(
                    f"Cannot write the timeline to {path}: {error.strerror}. Give a file on another disk."
                ) from error

    def span(self, category: str, name: object, began: float, track: int | None = None) -> None:
        """Something that ends now, by default on the calling thread's track."""
        if self.is_recording:
            if track is None:
                track = threading.get_native_id()
                self._thread_names.setdefault(track, threading.current_thread().name)
            self._add("X", category, str(name), began, tid=track, dur=(time.perf_counter() - began) * 1e6)

    def begin_pass(self, label: Pass) -> None:
        if self.is_recording:
            self._passes[label] = time.perf_counter()

    def end_pass(self, label: Pass) -> None:
        if (began := self._passes.pop(label, None)) is not None:
            self.span("pass", label.kind, began, _PASSES_TRACK)

    def begin_transfer(self, request: Request, name: str, nbytes: int) -> None:
        if self.is_recording:
            self._transfers[request] = name, nbytes, time.perf_counter()

    def end_transfer(self, request: Request) -> None:
        if (transfer := self._transfers.pop(request, None)) is not None:
            name, nbytes, began = transfer
            serial = {"local": hex(next(self._serials))}  # or Perfetto shows it apart from the process
            self._add("b", "disk", name, began, id2=serial, args={"bytes": nbytes})
            self._add("e", "disk", name, time.perf_counter(), id2=serial)

    def drop_transfer(self, request: Request) -> None:
        self._transfers.pop(request, None)

    def _watch_transfers(self) -> None:
        """Nobody else looks at a prefetch or a write-back until long after it has finished."""
        while self.is_recording:
            for request in list(self._transfers):
                if request.done():
                    self.end_transfer(request)
            time.sleep(_POLL_SECONDS)

    def _add(self, phase: str, category: str, name: str, seconds: float, **fields: Any) -> None:
        if len(self._events) < _MAX_EVENTS:
            self._events.append({"ph": phase, "cat": category, "name": name, "ts": seconds * 1e6, **fields})

    def _take_events(self) -> list[dict[str, Any]]:
        for request in list(self._transfers):
            self.end_transfer(request)
        events, self._events, self._passes = self._events, [], {}
        if len(events) >= _MAX_EVENTS:
            logger.warning("The timeline ends after its first %d events. Record fewer steps.", _MAX_EVENTS)
        events += [
            {"ph": "M", "name": "thread_name", "tid": track, "args": {"name": name}}
            for track, name in self._thread_names.items()
        ]
        events.append({"ph": "M", "name": "process_name", "args": {"name": "offload-core"}})
        process = os.getpid()
        return [{"pid": process, "tid": process, **event} for event in events]
