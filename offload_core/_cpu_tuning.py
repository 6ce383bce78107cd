"""The only tuning for computing on the CPU: it tells OpenMP that the I/O needs a core too.

torch's idle threads spin for milliseconds. libgomp cuts that short once it has more threads than the
process has CPUs (see GOMP_SPINCOUNT in its manual), but it does not know of ours. So an idle team of
its own stands in for them. Unlike fewer threads for torch, that changes no rounding.
"""

import contextlib
import ctypes
import os
import threading
import time

import torch

from offload_core._process import libc

# With many, a lost core matters less, and waking all the threads for each op costs more.
_MAX_CPUS = 4
_EXIT_SECONDS = 1.0
_Job = ctypes.CFUNCTYPE(None, ctypes.c_void_p)


class CoreClaim:
    def __init__(self) -> None:
        self._team: _IdleTeam | None = None

    def take(self) -> None:
        if self._team is None and _would_help():
            with contextlib.suppress(RuntimeError):  # at the thread limit, or while Python exits
                self._team = _IdleTeam()

    def give_up(self) -> None:
        team, self._team = self._team, None
        if team is not None:
            team.dismiss()


def _would_help() -> bool:
    # LLVM's and Intel's runtimes answer to libgomp's names, but have other rules.
    is_libgomp = hasattr(libc, "GOMP_parallel") and not hasattr(libc, "kmp_set_blocktime")
    return is_libgomp and 1 < len(os.sched_getaffinity(0)) <= min(torch.get_num_threads(), _MAX_CPUS)


class _IdleTeam:
    """A team lasts as long as the thread that began it."""

    def __init__(self) -> None:
        self._thread_ids: list[int] = []
        # Not an Event: a finalizer may dismiss the team on a thread that is inside that very Event.
        self._needed = threading.Lock()
        self._needed.acquire()
        formed = threading.Event()
        threading.Thread(target=self._lead, args=[formed], name="offload-openmp", daemon=True).start()
        formed.wait()

    def dismiss(self) -> None:
        self._needed.release()
        # libgomp's threads cannot be joined.
        deadline = time.monotonic() + _EXIT_SECONDS
        for thread_id in self._thread_ids:
            while os.path.exists(f"/proc/self/task/{thread_id}") and time.monotonic() < deadline:
                time.sleep(0.0005)

    def _lead(self, formed: threading.Event) -> None:
        try:
            sign_in = _Job(lambda _: self._thread_ids.append(threading.get_native_id()))
            libc.GOMP_parallel(sign_in, None, 2, 0)  # the job, its argument, the threads, the flags
        finally:
            formed.set()
        self._needed.acquire()
