import os

import pytest
import torch

import accelerators
import offload_core
from tests.core.support import poison_frames

# `make gpu-check` sets this to the real device.
ACCELERATORS = os.environ.get("OFFLOAD_TEST_ACCELERATORS", "cpu,sim").split(",")

# The models are tiny, and idle OpenMP threads spin.
torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def poison_free_frames(monkeypatch):
    poison_frames(monkeypatch.setattr)


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture
def sim():
    backend = accelerators.resolve_accelerator("sim")
    whole = backend.memory_info().total_bytes
    yield backend
    backend.set_capacity(whole)


@pytest.fixture
def cpu_engine(tmp_path):
    """Makes engines that page every parameter, and closes them after the test."""
    engines = []

    def make(host_memory="256KiB", **options):
        defaults = {"nvme_path": tmp_path / "swap", "min_paged_bytes": 0, "accelerator": "cpu"}
        engines.append(offload_core.Engine(host_memory=host_memory, **{**defaults, **options}))
        return engines[-1]

    yield make
    for engine in engines:
        engine.close()


@pytest.fixture(params=[pytest.param(name, marks=pytest.mark.on_accelerator) for name in ACCELERATORS])
def any_engine(request, cpu_engine):
    """Like `cpu_engine`, once for each accelerator."""

    def make(host_memory="256KiB", **options):
        return cpu_engine(
            host_memory,
            **{"accelerator": request.param, "checksums": True, "device_memory": host_memory, **options},
        )

    return make
