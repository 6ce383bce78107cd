"""The shipped conformance suite, on every backend that can run without a GPU."""

import subprocess
import sys

import pytest

from accelerators import Accelerator, AcceleratorError, resolve_accelerator
from accelerators._cuda import CudaAccelerator
from accelerators._xpu import XpuAccelerator
from accelerators.conformance import test_backend
from tests.backends.fakes import FakeCuda, FakeXpu, on_sim


class TestInstalled(test_backend.TestBackend):
    @pytest.fixture(params=["cpu", "example", "sim"])
    def accelerator(self, request):
        accelerator = resolve_accelerator(request.param)
        yield accelerator
        accelerator.synchronize()

    # Each starts an interpreter, which detects all three.
    @pytest.mark.parametrize(
        "accelerator",
        ["sim", *(pytest.param(name, marks=pytest.mark.slow) for name in ("cpu", "example"))],
        indirect=True,
    )
    def test_detection_leaves_the_process_safe_to_fork(self, accelerator):
        super().test_detection_leaves_the_process_safe_to_fork(accelerator)


@pytest.mark.slow
def test_detection_may_leave_a_native_thread_as_nvml_does():
    like_nvml = """
import ctypes, os, torch

def count():
    libc = ctypes.CDLL(None)
    libc.pthread_create(ctypes.byref(ctypes.c_ulong()), None, libc.pause, None)
    os.write(1, b"counted")
    return 0

torch.cuda.device_count = torch.cuda._device_count_nvml = count
"""
    command = [sys.executable, "-c", like_nvml + test_backend._DETECTION_PROGRAM, "cpu"]
    child = subprocess.run(command, capture_output=True, text=True)
    assert child.returncode == 0 and "counted" in child.stdout, child.stderr


class TestDefaultsOnADevice(test_backend.TestBackend):
    test_detection_leaves_the_process_safe_to_fork = None  # It is not installed.

    @pytest.fixture
    def accelerator(self, sim):
        class Least(Accelerator):
            name, priority, device, synchronize = "least", 1, sim.device, sim.synchronize

        return Least()

    def test_reports_memory(self, accelerator):
        with pytest.raises(AcceleratorError, match="device_memory"):
            accelerator.memory_info()


class TestOnFakeDrivers(test_backend.TestBackend):
    # A child process has no fakes. test_device_count.py covers how these two are detected.
    test_detection_leaves_the_process_safe_to_fork = None

    @pytest.fixture(
        params=[
            "cuda",
            "xpu",
            pytest.param("xpu with aligned blocks", marks=pytest.mark.slow),
            "xpu that the disk refuses",
        ]
    )
    def accelerator(self, request, monkeypatch, sim):
        if request.param == "cuda":
            FakeCuda(monkeypatch, sim)
            return on_sim(CudaAccelerator, sim)
        driver = FakeXpu(monkeypatch, sim, skew_bytes=0 if "aligned" in request.param else 512)
        if "refuses" in request.param:
            driver.refuse_direct_io()
        return on_sim(XpuAccelerator, sim)
