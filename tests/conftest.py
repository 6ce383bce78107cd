import gc
import os
import signal
import sys

import pytest

# For the processes that tests start too: rounding depends on the number of threads, and idle ones spin.
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

# A shell's background job starts with Ctrl-C ignored, and some tests press it.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_collection_finish():
    gc.freeze()  # or each full collection walks all that torch and transformers imported


def pytest_collection_modifyitems(items):
    """Once sim has started autograd's device thread, a forked child cannot run a backward pass."""
    items.sort(key=lambda item: item.get_closest_marker("trains_in_a_fork") is None)


@pytest.fixture(autouse=True)
def no_process_group_is_left():
    """The DeepSpeed layer starts one, which would change what every later engine of this process does."""
    yield
    if (dist := sys.modules.get("torch.distributed")) and dist.is_initialized():
        dist.destroy_process_group()
