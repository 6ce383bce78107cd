"""The cuda backend against a fake driver. test_conformance.py runs the rest of the contract on it."""

import os

import pytest
import torch

import aio_kernels
from accelerators import get_accelerator
from accelerators._cuda import CudaAccelerator
from tests.backends.fakes import TOTAL_BYTES, FakeCuda, on_sim


@pytest.fixture
def driver(monkeypatch, sim):
    return FakeCuda(monkeypatch, sim)


@pytest.fixture
def cuda(driver, sim):
    return on_sim(CudaAccelerator, sim)


def test_is_detected_without_starting_the_driver(driver):
    cuda = get_accelerator()
    assert (cuda.name, cuda.device, cuda.collective_backend) == ("cuda", torch.device("cuda:0"), "nccl")
    assert not cuda.is_pinned(torch.ones(1))
    assert not driver.initialized


def test_follows_the_current_device(driver):
    driver.start()
    driver.index = 3
    assert CudaAccelerator().device == torch.device("cuda:3")


@pytest.mark.parametrize(("built", "reason"), [(True, "CUDA_VISIBLE_DEVICES"), (False, "built without CUDA")])
def test_says_why_it_is_unavailable(driver, built, reason):
    driver.patch("device_count", lambda: 0)
    driver.patch("_is_compiled", lambda: built)
    assert reason in CudaAccelerator.unavailable_reason()


def test_registers_the_exact_size_until_the_last_view_goes(cuda, driver):
    pinned = cuda.pin_memory(torch.ones(5000))
    registration = {pinned.data_ptr(): 20_000}
    view = pinned[100:].detach()
    del pinned
    assert driver.registrations == registration
    del view
    assert driver.registrations == {} and driver.pending_error is None


def test_pinning_does_not_count_against_the_lock_limit(cuda):
    pinned = cuda.pinned_empty(5000)
    assert cuda.is_pinned(pinned) and not aio_kernels.is_locked(pinned)


def test_waits_for_copies_before_unregistering(cuda, sim):
    buffer = torch.empty(100, dtype=torch.uint8, device=sim.device)
    cuda.current_stream().copy(buffer, cuda.pin_memory(torch.full((100,), 9, dtype=torch.uint8)))
    cuda.synchronize()
    assert buffer.tolist() == [9] * 100


def test_a_forked_child_leaves_the_driver_alone(cuda, driver):
    pinned = cuda.pin_memory(torch.ones(4))
    if (child := os.fork()) == 0:
        del pinned
        os._exit(len(driver.registrations))
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 1


def test_a_refused_registration_gives_working_memory_and_one_warning(cuda, driver, sim, caplog):
    driver.limit_bytes = 0
    source, result = (cuda.pin_memory(torch.full((5000,), value, dtype=torch.uint8)) for value in (1, 0))
    assert not cuda.is_pinned(source) and source.data_ptr() % 4096 == 0
    buffer = torch.ones(5000, device=sim.device).byte() * 0
    cuda.current_stream().copy(buffer, source)
    cuda.current_stream().copy(result, buffer)
    cuda.synchronize()
    assert result.all()
    del source, result
    assert driver.pending_error is None
    assert ["refused to pin 5000 bytes (out of memory)" in text for text in caplog.messages] == [True]


def test_a_broken_context_is_not_mistaken_for_a_refusal(cuda, driver):
    driver.limit_bytes, driver.context_is_broken = 0, True
    with pytest.raises(RuntimeError, match="illegal memory access"):
        cuda.pin_memory(torch.ones(4))


def test_a_refused_unregistration_is_logged_and_cleared(cuda, driver, caplog):
    pinned = cuda.pin_memory(torch.ones(4))
    driver.cudaHostUnregister(pinned.data_ptr())
    del pinned
    assert driver.pending_error is None and "refused to unpin" in caplog.text


def test_free_memory_includes_torchs_idle_cache(cuda):
    assert cuda.memory_info() == (12 << 30, TOTAL_BYTES)


def test_a_stream_refuses_what_is_not_of_its_device(cuda, sim):
    host = torch.zeros(4, dtype=torch.uint8)
    with pytest.raises(ValueError, match="cannot copy from cpu to cpu"):
        cuda.new_stream().copy(host, host.clone())
    with pytest.raises(TypeError, match="cannot wait for"):
        cuda.new_stream().wait(sim.new_stream().record())
