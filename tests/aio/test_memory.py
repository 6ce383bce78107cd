import ctypes
import mmap
import os

import pytest
import torch

from aio_kernels import ALIGNMENT, File, IoQueue, is_io_memory, is_locked, locked_empty
from tests.aio.support import (
    MIB,
    drop_lock_privilege,
    in_child,
    libc,
    mainly_on,
    mapping_at,
    random_bytes,
    resident_bytes,
)


@pytest.mark.parametrize("nbytes", [0, 1, 4095, 4097, 2 * MIB + 1])
@pytest.mark.parametrize("align_bytes", [1, ALIGNMENT, 1 << 16, 1 << 24])
def test_size_and_alignment(nbytes, align_bytes):
    tensor = locked_empty(nbytes, align_bytes=align_bytes).fill_(7)
    assert (tensor.shape, tensor.dtype) == ((nbytes,), torch.uint8)
    assert tensor.untyped_storage().data_ptr() % max(align_bytes, ALIGNMENT) == 0
    assert is_io_memory(tensor)


def test_it_costs_nothing_until_touched_and_then_its_size():
    nbytes = 129 * MIB + MIB // 2
    torch.zeros(MIB).fill_(1)  # Starts torch's threads, which have a cost of their own.
    before = resident_bytes()
    tensor = locked_empty(nbytes)
    assert resident_bytes() - before < MIB // 2
    tensor.fill_(1)
    assert abs(resident_bytes() - before - nbytes) < MIB // 2
    del tensor
    assert resident_bytes() - before < MIB // 2


def test_the_kernel_agrees_that_it_is_locked():
    tensor = locked_empty(2 * ALIGNMENT).fill_(1)
    assert "lo" in mapping_at(tensor.data_ptr())["VmFlags"]
    assert all(map(is_locked, [tensor, tensor[5:99], tensor[::3], tensor[9:9], tensor.view(torch.float32)]))
    assert libc.munlock(ctypes.c_void_p(tensor.data_ptr()), ctypes.c_size_t(tensor.nbytes)) == 0
    assert is_io_memory(tensor) and not is_locked(tensor)


def test_other_tensors_are_not_claimed():
    locked = locked_empty(ALIGNMENT)
    for other in [locked.clone(), torch.empty(0), torch.empty(4, device="meta"), torch.eye(2).to_sparse()]:
        assert not is_locked(other) and not is_io_memory(other)


def test_a_view_keeps_the_mapping():
    view = locked_empty(4 * MIB)[100:200].fill_(3)
    address = view.data_ptr()
    assert view.sum() == 300 and mapping_at(address) is not None
    del view
    assert mapping_at(address) is None


def test_a_buffer_made_in_inference_mode_is_writable_outside():
    with torch.inference_mode():
        tensor = locked_empty(8)
    assert tensor.fill_(2).sum() == 16


@mainly_on("io_uring")
def test_a_low_lock_limit_gives_unlocked_memory_and_one_warning(engine, tmp_path, caplog):
    def body():
        drop_lock_privilege(64 << 10)
        source, result = locked_empty(MIB).copy_(random_bytes(MIB)), locked_empty(MIB)
        assert is_io_memory(source) and not is_locked(source) and source.data_ptr() % ALIGNMENT == 0
        assert ["ulimit -l" in message for message in caplog.messages] == [True]
        if mmap.PAGESIZE < 64 << 10:
            assert is_locked(locked_empty(ALIGNMENT))
        with IoQueue(engine=engine, queue_depth=8) as queue, File.temporary(tmp_path) as file:
            queue.write(file, 0, source).wait()
            queue.read(file, 0, result).wait()
        assert torch.equal(result, source)

    in_child(body)


def test_a_forked_child_gets_only_inherited_memory_and_no_lock():
    shared = locked_empty(ALIGNMENT).fill_(5)
    private = [locked_empty(4 * MIB, inherit=False).fill_(6)]
    assert "dc" in mapping_at(private[0].data_ptr())["VmFlags"]

    def body():
        assert shared[0] == 5 and is_io_memory(shared) and not is_locked(shared)
        assert not is_io_memory(private[0])
        # These may take the absent mapping's addresses, and must survive its release.
        successors = [locked_empty(4 * MIB).fill_(7) for _ in range(4)]
        private.clear()
        assert all(is_io_memory(tensor) and tensor.min() == 7 for tensor in successors)

    in_child(body)
    assert private[0].min() == 6


@pytest.mark.skipif(not os.path.exists("/sys/kernel/mm/transparent_hugepage"), reason="no huge pages")
def test_huge_pages_are_advised():
    tensor = locked_empty(4 * MIB)
    assert "hg" in mapping_at(tensor.data_ptr())["VmFlags"] and tensor.data_ptr() % (2 * MIB) == 0


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"nbytes": -1}, ValueError, "nbytes must be at least 0"),
        ({"nbytes": 1.5}, TypeError, "nbytes must be an integer"),
        ({"nbytes": 1, "align_bytes": 12}, ValueError, "power of two"),
        ({"nbytes": 2**60}, MemoryError, "cannot map"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        locked_empty(**arguments)
