"""The xpu backend against a fake driver. test_conformance.py runs the rest of the contract on it."""

import sys

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import aio_kernels
from accelerators import _direct_io_probe, _ipex, _xpu, get_accelerator
from accelerators._xpu import XpuAccelerator
from tests.backends.fakes import TOTAL_BYTES, FakeCuda, FakeXpu, on_sim

MIB = 1 << 20
THIS_TORCH = ".".join(torch.__version__.split(".")[:2])


@pytest.fixture
def driver(monkeypatch, sim):
    return FakeXpu(monkeypatch, sim)


@pytest.fixture
def xpu(driver, sim):
    return on_sim(XpuAccelerator, sim)


@pytest.fixture
def direct_io():
    if failure := _direct_io_probe.direct_io_failure(aio_kernels.locked_empty(4096)):
        pytest.skip(failure)


def scratch(xpu, nbytes):
    return xpu.pin_memory(torch.empty(nbytes, dtype=torch.uint8, device="meta"))


def test_is_detected_without_starting_the_driver(driver):
    xpu = XpuAccelerator()
    assert xpu.unavailable_reason() is None
    assert (xpu.device, xpu.collective_backend) == (torch.device("xpu:0"), "xccl")
    assert not driver.initialized


def test_uses_the_drivers_memory_when_the_disk_takes_it(xpu, driver, direct_io, caplog):
    pinned = xpu.pin_memory(torch.ones(10_000))
    assert pinned.is_pinned() and pinned.data_ptr() % 4096 == 0 and not caplog.messages


def test_an_aligned_block_is_not_padded_and_is_given_back(xpu, driver, direct_io):
    driver.skew_bytes = 0
    slab = scratch(xpu, 8 * MIB)
    assert slab.is_pinned() and list(driver.blocks.values()) == [8 * MIB]
    torch.accelerator.empty_host_cache.side_effect = lambda: left.append(len(driver.blocks))
    left = []
    del slab
    assert left == [0]


@pytest.mark.parametrize(
    ("cause", "reason"), [("disk", "Bad address"), ("driver", "OUT_OF_HOST_MEMORY"), ("size", "power of two")]
)
def test_falls_back_to_staging_and_says_so_once(xpu, driver, direct_io, caplog, cause, reason):
    if cause == "disk":
        driver.refuse_direct_io()
    elif cause == "driver":
        driver.limit_bytes = MIB
    slabs = [scratch(xpu, 2 * MIB) for _ in range(2)]
    assert all(aio_kernels.is_io_memory(slab) for slab in slabs) and not driver.blocks
    assert [reason in message for message in caplog.messages] == [True]


def test_memory_that_is_not_for_the_disk_needs_no_probe(xpu, driver):
    driver.refuse_direct_io()
    assert xpu.pin_memory(torch.ones(100), align_bytes=1).is_pinned()


def test_a_file_system_that_only_pretends_proves_nothing(monkeypatch):
    monkeypatch.setattr(_direct_io_probe.os, "O_DIRECT", 0)
    assert "no file that takes direct I/O" in _direct_io_probe.direct_io_failure(
        aio_kernels.locked_empty(4096)
    )


OFFSETS = st.integers(0, 200)
COPIES = st.tuples(st.booleans(), st.booleans(), OFFSETS, OFFSETS, st.integers(0, 100))


@settings(max_examples=60, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(st.lists(COPIES, max_size=12))
def test_staged_copies_keep_their_order(driver, sim, monkeypatch, copies):
    monkeypatch.setattr(_xpu, "_SLOT_BYTES", 32)
    xpu = on_sim(XpuAccelerator, sim)
    expected_host, expected_device = torch.arange(300).byte(), torch.arange(300).byte().flip(0)
    host, device = expected_host.clone(), expected_device.to(sim.device)
    streams, event = [xpu.new_stream(), xpu.new_stream()], xpu.current_stream().record()
    for which, to_host, host_start, device_start, nbytes in copies:
        on_host, on_device = (
            slice(host_start, host_start + nbytes),
            slice(device_start, device_start + nbytes),
        )
        streams[which].wait(event)
        if to_host:
            streams[which].copy(host[on_host], device[on_device])
            expected_host[on_host] = expected_device[on_device]
        else:
            streams[which].copy(device[on_device], host[on_host])
            expected_device[on_device] = expected_host[on_host]
        event = streams[which].record()
    event.synchronize()
    assert torch.equal(host, expected_host) and torch.equal(device.cpu(), expected_device)


def test_a_staged_download_does_not_block_and_is_delivered_by_polling(xpu, sim):
    host, device = torch.zeros(100, dtype=torch.uint8), torch.ones(100, dtype=torch.uint8, device=sim.device)
    xpu.current_stream().copy(host, device)
    event = xpu.current_stream().record()
    assert not event.done() and not host.any()
    sim.synchronize()
    assert event.done() and host.all()


def test_memory_figures_without_the_drivers_help(xpu, driver, caplog):
    def unsupported(device=None):
        raise RuntimeError("The device doesn't support querying the available free memory.")

    driver.patch("mem_get_info", unsupported)
    assert xpu.memory_info() == xpu.memory_info() == (TOTAL_BYTES - (1 << 30), TOTAL_BYTES)
    assert len(caplog.messages) == 1


@pytest.fixture
def install_ipex(tmp_path, monkeypatch, driver):
    """Install a stand-in, on a machine where torch alone sees no device. Return its mark of import."""
    driver.patch("device_count", lambda: 0)
    driver.start()
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "intel_extension_for_pytorch", raising=False)
    _ipex.load_ipex.cache_clear()

    def install(version, source="", library="libintel-ext-pt-gpu.so"):
        mark = tmp_path / "imported"
        (tmp_path / "intel_extension_for_pytorch.py").write_text(
            f"open({str(mark)!r}, 'w').close()\n{source}"
        )
        (tmp_path / library).touch()
        info = tmp_path / "intel_extension_for_pytorch-0.dist-info"
        info.mkdir()
        (info / "METADATA").write_text(f"Name: intel_extension_for_pytorch\nVersion: {version}\n")
        (info / "RECORD").write_text(f"{library},,\n")
        return mark

    yield install
    sys.modules.pop("intel_extension_for_pytorch", None)
    _ipex.load_ipex.cache_clear()


def test_a_matching_ipex_can_bring_the_device(install_ipex):
    install_ipex(f"{THIS_TORCH}.10+xpu", "import torch; torch.xpu.device_count = lambda: 1")
    assert XpuAccelerator.unavailable_reason() is None


def test_ipex_is_left_alone_when_torch_sees_the_device(install_ipex, driver):
    mark = install_ipex(f"{THIS_TORCH}.10+xpu")
    driver.patch("device_count", lambda: 1)
    assert XpuAccelerator.unavailable_reason() is None and not mark.exists()


@pytest.mark.parametrize(
    ("version", "library", "reason"),
    [
        ("2.1.40+xpu", "libintel-ext-pt-gpu.so", "needs torch 2.1, not"),
        ("nightly", "libintel-ext-pt-gpu.so", "cannot be compared"),
        (f"{THIS_TORCH}.0", "libintel-ext-pt-cpu.so", "is the CPU build"),
    ],
)
def test_an_unfit_ipex_is_never_imported(install_ipex, version, library, reason):
    mark = install_ipex(version, library=library)
    assert reason in XpuAccelerator.unavailable_reason() and not mark.exists()


@pytest.mark.parametrize("source", ["raise SystemExit(127)", "import os; os.exit(127)"])
def test_an_ipex_that_exits_does_not_stop_cuda(install_ipex, monkeypatch, sim, source):
    install_ipex(f"{THIS_TORCH}.10+xpu", source)
    FakeCuda(monkeypatch, sim)
    assert "failed with" in XpuAccelerator.unavailable_reason()
    assert get_accelerator().name == "cuda"
