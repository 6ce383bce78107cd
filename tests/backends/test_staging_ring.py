"""The ring alone, with sim's copies as the asynchronous side: they land only once the host has waited."""

import pytest
import torch

from aio_kernels._staging import StagingRing
from tests.aio.support import random_bytes


class Failed:
    def done(self):
        return True

    def synchronize(self):
        raise OSError("the copy failed")


@pytest.fixture
def buffers():
    return []


@pytest.fixture
def ring(sim, buffers):
    def allocate(nbytes):
        buffers.append(sim.pinned_empty(nbytes))
        return buffers[-1]

    return StagingRing(slots=3, slot_bytes=16, allocate=allocate, copy=torch.Tensor.copy_)


def copier(sim, device, *, send, fail_at=None):
    stream = sim.new_stream()
    stream.wait(sim.current_stream().record())

    def start(offset, buffer):
        if offset == fail_at:
            return Failed()
        chunk = device[offset : offset + len(buffer)]
        stream.copy(*((chunk, buffer) if send else (buffer, chunk)))
        return stream.record()

    return start


@pytest.mark.parametrize("nbytes", [1, 48, 49, 200])
def test_a_buffer_is_reused_only_after_its_copy(sim, ring, buffers, nbytes):
    source, result = random_bytes(nbytes), torch.zeros(nbytes, dtype=torch.uint8)
    device = torch.empty_like(source, device=sim.device)
    for send, host in [(True, source), (False, result)]:
        waits = sim.host_waits()
        ring.transfer(host, copier(sim, device, send=send), send=send)
        assert sim.host_waits() - waits == max(-(-nbytes // 16) - 3, 0)
        ring.finish()
    assert torch.equal(result, source) and len(buffers) <= 3


def test_after_a_failure_no_more_is_delivered_and_the_ring_goes_on(sim, ring):
    source, result = random_bytes(100), torch.zeros(100, dtype=torch.uint8)
    device = source.to(sim.device)
    with pytest.raises(OSError, match="the copy failed"):
        ring.transfer(result, copier(sim, device, send=False, fail_at=16), send=False)
    ring.discard()
    ring.finish()
    assert torch.equal(result[:16], source[:16]) and not result[16:].any()
    ring.transfer(result, copier(sim, device, send=False), send=False)
    ring.finish()
    assert torch.equal(result, source)
