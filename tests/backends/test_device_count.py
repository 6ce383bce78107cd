"""Counting devices must not start their driver in this process."""

import sys

import pytest
import torch

from accelerators import AcceleratorError, _device_count
from accelerators._device_count import count_devices


@pytest.fixture(autouse=True)
def machine_with_drivers(monkeypatch, tmp_path):
    monkeypatch.setattr(_device_count, "_DRIVER_NODES", {"cuda": [tmp_path], "xpu": [tmp_path]})
    monkeypatch.setattr(torch.version, "hip", None)
    for module in (torch.cuda, torch.xpu):
        monkeypatch.setattr(module, "_is_compiled", lambda: True)
        monkeypatch.setattr(module, "is_initialized", lambda: False)
        monkeypatch.setattr(module, "device_count", lambda: pytest.fail("this may start the driver"))
    _device_count._count_in_child.cache_clear()
    yield
    _device_count._count_in_child.cache_clear()


@pytest.fixture
def child_torch(tmp_path, monkeypatch):
    """The file that a child process imports as torch, by way of our `sys.path`."""
    monkeypatch.setattr(sys, "path", [str(tmp_path), *sys.path])
    return tmp_path / "torch.py"


@pytest.mark.parametrize(("hip", "counter"), [(None, "_device_count_nvml"), ("6.4", "_device_count_amdsmi")])
def test_asks_the_management_library(monkeypatch, hip, counter):
    monkeypatch.setattr(torch.version, "hip", hip)
    monkeypatch.setattr(torch.cuda, counter, lambda: 2)
    assert count_devices("cuda") == 2


@pytest.mark.parametrize("device_type", ["cuda", "xpu"])
def test_asks_a_child_when_the_library_fails_or_torch_has_none(monkeypatch, child_torch, device_type):
    monkeypatch.setattr(torch.cuda, "_device_count_nvml", lambda: -1)
    monkeypatch.delattr(torch.xpu, "_device_count_zes", raising=False)
    child_torch.write_text(f"print('driver notice')\nclass {device_type}: device_count = lambda: 3")
    assert count_devices(device_type) == 3


def test_a_child_that_crashes(monkeypatch, child_torch):
    monkeypatch.setattr(torch.cuda, "_device_count_nvml", lambda: -1)
    child_torch.write_text("raise SystemExit('driver mismatch')")
    with pytest.raises(AcceleratorError, match="status 1: driver mismatch"):
        count_devices("cuda")


def test_no_child_is_started_on_a_machine_without_a_driver(monkeypatch, tmp_path, child_torch):
    monkeypatch.setattr(_device_count, "_DRIVER_NODES", {"cuda": [tmp_path / "absent"]})
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    child_torch.write_text("raise SystemExit('started')")
    assert count_devices("cuda") == 0
