import gc

import pytest

from offload_core.deepspeed import _config
from tests.core.conftest import ACCELERATORS, poison_free_frames, seed  # noqa: F401


@pytest.fixture(autouse=True)
def as_a_new_script(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(_config, "_reported_keys", set())


@pytest.fixture(autouse=True, scope="module")
def close_engines():
    yield
    gc.collect()


@pytest.fixture(params=[pytest.param(name, marks=pytest.mark.on_accelerator) for name in ACCELERATORS])
def on_each_accelerator(request, monkeypatch):
    monkeypatch.setenv("OFFLOAD_ACCELERATOR", request.param)
