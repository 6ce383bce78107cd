import collections
import gc
import os
import signal
import sys
from pathlib import Path

import pytest

# For the processes that tests start too: rounding depends on the number of threads, and idle ones spin.
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

# A shell's background job starts with Ctrl-C ignored, and some tests press it.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_collection():
    gc.disable()  # imports make many objects and little garbage


def pytest_collection_finish():
    gc.freeze()  # or each full collection walks all that torch and transformers imported
    gc.enable()


@pytest.hookimpl(tryfirst=True)  # before -m selects
def pytest_collection_modifyitems(items):
    let_accelerators_take_turns(items)
    # Side by side, the tests of `offload run` go to one worker, and only that one starts their server.
    items.sort(key=lambda item: not hasattr(getattr(item, "module", None), "offloaded"))
    # Once sim has started autograd's device thread, a forked child cannot run a backward pass.
    items.sort(key=lambda item: item.get_closest_marker("trains_in_a_fork") is None)


def let_accelerators_take_turns(items):
    """Each case of a marked sweep stays quick on one accelerator, beginning with the last, which is a device."""
    sweeps = collections.defaultdict(dict)
    for item in items:
        if item.get_closest_marker("accelerators_take_turns") and not item.get_closest_marker("slow"):
            sweeps[item.function].setdefault(item.callspec.params["any_engine"], []).append(item)
    for sweep in sweeps.values():
        for turn, cases in enumerate(reversed(sweep.values())):
            for number, item in enumerate(cases):
                if number % len(sweep) != turn:
                    item.add_marker("slow")


@pytest.fixture(autouse=True)
def no_process_group_is_left():
    """The DeepSpeed layer starts one, which would change what every later engine of this process does."""
    yield
    if (dist := sys.modules.get("torch.distributed")) and dist.is_initialized():
        dist.destroy_process_group()


@pytest.fixture
def uncollected_processes(monkeypatch):
    """Collecting garbage is a third of a short process's time. Not for tests of memory, or of cleaning up."""
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).with_name("uncollected")), prepend=os.pathsep)
