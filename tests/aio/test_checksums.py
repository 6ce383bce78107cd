"""The checksums that the I/O threads compute."""

import struct

import pytest
import torch

from aio_kernels import ALIGNMENT, IoQueue, checksums, locked_empty
from tests.aio.faults import Faults, inject
from tests.aio.support import MIB, mainly_on, random_bytes


def crc32c(data):
    crc = 0xFFFFFFFF
    for byte in data:
        crc ^= byte
        for _ in range(8):
            crc = crc >> 1 ^ 0x82F63B78 * (crc & 1)
    return crc ^ 0xFFFFFFFF


def test_each_block_gets_its_crc32c():
    assert checksums(b"123456789") == struct.pack("I", 0xE3069283)  # the standard's check value
    data = random_bytes(6 * ALIGNMENT + 12).numpy().tobytes()
    expected = [crc32c(data[start : start + ALIGNMENT]) for start in range(1, len(data), ALIGNMENT)]
    assert checksums(memoryview(data)[1:]) == struct.pack("7I", *expected)
    assert checksums(b"") == b""


@mainly_on("threads")
@pytest.mark.parametrize("nbytes", [0, 17, 5 * ALIGNMENT, 3 * MIB + 17])
@pytest.mark.parametrize("shift", [0, 64], ids=["in place", "bounced"])
def test_requests_bring_the_sums_of_what_moved(engine, file, nbytes, shift):
    data, copy = (locked_empty(nbytes + 64)[shift : shift + nbytes] for _ in range(2))
    data.copy_(random_bytes(nbytes))
    faults = Faults(seed=nbytes, short=0.3, reorder=0.5)
    with IoQueue(engine=engine, block_size=300_000) as queue, inject(faults, queue):
        for transfer, memory in ((queue.write, data), (queue.read, copy)):
            request = transfer(file, 2 * ALIGNMENT, memory, checksums=True)
            request.wait()
            assert request.checksums() == checksums(data.numpy().tobytes())


def test_sums_that_were_not_computed_are_refused(queue, file):
    data = random_bytes(2 * ALIGNMENT)
    for offset, tensor in ((1, data), (0, data[::2]), (0, data.view(torch.complex64).conj())):
        with pytest.raises(ValueError, match="checksums need"):
            queue.write(file, offset, tensor, checksums=True)
    unasked, failed = queue.write(file, 0, data), queue.read(file, MIB, data.clone(), checksums=True)
    unasked.wait()
    with pytest.raises(OSError, match="too short"):
        failed.wait()
    for request in (unasked, failed):
        with pytest.raises(ValueError, match="no checksums"):
            request.checksums()
