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


def pytest_collection_modifyitems(items):
    """Once sim has started autograd's device thread, a forked child cannot run a backward pass."""
    items.sort(key=lambda item: item.get_closest_marker("trains_in_a_fork") is None)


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
