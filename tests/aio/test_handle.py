"""DeepNVMe's calls."""

import errno
import os
import random
import resource
import stat

import pytest
import torch

from aio_kernels import ALIGNMENT, IoQueue, aio_handle, is_locked
from tests.aio.faults import Faults, inject, paused
from tests.aio.support import (
    MIB,
    descriptors,
    in_child,
    lower_limit,
    mainly_on,
    mapping_at,
    random_bytes,
    raw,
)


def test_settings():
    def settings(handle):
        names = ["block_size", "queue_depth", "single_submit", "overlap_events", "intra_op_parallelism"]
        return [getattr(handle, f"get_{name}")() for name in names]

    assert settings(aio_handle()) == [MIB, 128, False, False, 1]
    assert settings(aio_handle(1000, 8, True, True, 3)) == [1000, 8, True, True, 3]
    old = aio_handle(num_threads=2)
    assert (old.get_intra_op_parallelism(), old.get_alignment()) == (2, ALIGNMENT)
    assert isinstance(old.queue, IoQueue)


def test_return_values(handle, path):
    source, result = torch.randn(1025), torch.zeros(1025)
    assert handle.wait() == 0
    assert handle.write(source, path, True) == handle.read(result, path, True) == handle.wait() == 0
    assert torch.equal(result, source)
    assert handle.sync_pwrite(source, str(path)) == handle.sync_pread(result, str(path)) == 1
    assert handle.pwrite(source, path, False, False) == handle.pread(result, path, True, False) == 1
    assert (
        handle.pwrite(source, path, True, True) == handle.pread(result, path, False, **{"async": True}) == 0
    )
    assert handle.wait() == 2
    assert handle.async_pwrite(source, path) == handle.async_pread(result, path) == 0
    assert handle.sync_pread(buffer=result, filename=path, file_offset=0) == 3


@mainly_on("threads")
@pytest.mark.parametrize("nbytes", [0, 1, 4097, 5 * MIB + 1])
def test_files_hold_raw_bytes_are_private_and_are_not_truncated(handle, path, nbytes):
    source = random_bytes(nbytes)
    handle.sync_pwrite(source, path)
    assert path.read_bytes() == raw(source) and stat.S_IMODE(path.stat().st_mode) == 0o600
    path.write_bytes(b"x" * (nbytes + 20))
    handle.sync_pwrite(source, path, 10)
    assert path.read_bytes() == b"x" * 10 + raw(source) + b"x" * 10


@pytest.mark.parametrize("flags", [0, os.O_DIRECT])
@pytest.mark.usefixtures("on_real_disk")
def test_a_descriptor_may_be_closed_at_once(handle, path, flags):
    source = random_bytes(5000)
    fd = os.open(path, os.O_WRONLY | os.O_CREAT | flags)
    with paused(handle.queue):
        handle.async_pwrite(source, fd)
        handle.async_pwrite(buffer=source, fd=fd, file_offset=5000)
        with pytest.raises(OSError, match="not open for reading"):
            handle.async_pread(source, fd)
        os.close(fd)
    assert handle.wait() == 2 and path.read_bytes() == 2 * raw(source)


@mainly_on("threads")
def test_calls_that_share_bytes_keep_their_order(handle, tmp_path):
    dice = random.Random(0)
    memory = random_bytes(60_000)
    model = {"memory": bytearray(raw(memory)), "a": bytearray(60_000), "b": bytearray(60_000)}
    for name in "ab":
        (tmp_path / name).write_bytes(model[name])
    with inject(Faults(late=0.7), handle.queue):
        for _ in range(200):
            name, nbytes = dice.choice("ab"), dice.randrange(9000)
            in_file, in_memory = (slice(at, at + nbytes) for at in dice.sample(range(50_000), 2))
            if dice.random() < 0.5:
                handle.async_pwrite(memory[in_memory], tmp_path / name, in_file.start)
                model[name][in_file] = model["memory"][in_memory]
            else:
                handle.async_pread(memory[in_memory], tmp_path / name, in_file.start)
                model["memory"][in_memory] = model[name][in_file]
        assert handle.wait() == 200
    assert {"memory": raw(memory), **{name: (tmp_path / name).read_bytes() for name in "ab"}} == model


def test_independent_calls_overlap_and_follow_a_replaced_file(handle, path):
    source = random_bytes(100)
    with paused(handle.queue):
        for index in (0, 2, 1):
            handle.async_pwrite(source, path, 100 * index)
        old = path.rename(path.with_suffix(".old"))
        handle.async_pwrite(source, path)
    assert handle.wait() == 4
    assert (old.read_bytes(), path.read_bytes()) == (3 * raw(source), raw(source))


def test_errors_raise_and_leave_the_handle_usable(handle, path, tmp_path):
    with pytest.raises(FileNotFoundError):
        handle.async_pread(torch.ones(1), path)
    with pytest.raises(TypeError, match=r"torch\.Tensor"):
        handle.sync_pwrite([1], path)
    with pytest.raises(ValueError, match="file_offset"):
        handle.sync_pwrite(torch.ones(1), path, -1)
    assert not path.exists()

    path.write_bytes(b"abc")
    handle.async_pread(torch.ones(1), path)
    handle.async_pwrite(torch.ones(MIB), tmp_path / "other")
    with pytest.raises(OSError) as caught:
        handle.wait()
    assert (caught.value.errno, caught.value.filename) == (errno.ENODATA, str(path))
    assert (tmp_path / "other").read_bytes() == raw(torch.ones(MIB)) and handle.wait() == 0


def test_validate_notices_a_disk_that_loses_writes(handle):
    assert handle.write(torch.ones(9), "/dev/zero", False) == 0
    with pytest.raises(OSError, match="differ"):
        handle.write(torch.ones(9), "/dev/zero", True)


@mainly_on("threads")
@pytest.mark.parametrize("limit_first", [True, False])
@pytest.mark.parametrize("files", [150, pytest.param(1000, marks=pytest.mark.slow)])
def test_more_files_than_descriptors(engine, tmp_path, monkeypatch, limit_first, files):
    monkeypatch.setenv("OFFLOAD_AIO_ENGINE", engine)
    source = random_bytes(files * 4100).view(files, -1)

    def body():
        if limit_first:
            lower_limit(resource.RLIMIT_NOFILE, 64)
        handle, result = aio_handle(), torch.zeros_like(source)
        lower_limit(resource.RLIMIT_NOFILE, 64)
        before = descriptors()
        for transfer, rows in [(handle.async_pwrite, source), (handle.async_pread, result)]:
            for index, row in enumerate(rows):
                transfer(row, tmp_path / str(index))
        assert handle.wait() == 2 * files and torch.equal(result, source) and descriptors() == before

    in_child(body)


def test_dropping_the_handle_finishes_its_writes(engine, path, monkeypatch):
    monkeypatch.setenv("OFFLOAD_AIO_ENGINE", engine)
    before = descriptors()
    with inject(Faults(late=1)):
        aio_handle().async_pwrite(random_bytes(9 * MIB), path)
    assert path.read_bytes() == raw(random_bytes(9 * MIB)) and descriptors() == before


def test_dropping_the_handle_logs_a_failure_that_it_had_kept_for_wait(path, caplog):
    handle = aio_handle()
    handle.async_pwrite(torch.ones(1), "/dev/full")
    handle.write(torch.ones(1), path, False)
    del handle
    assert ["/dev/full" in text and "nobody waited" in text for text in caplog.messages] == [True]


def test_a_locked_tensor_made_in_inference_mode_is_writable_outside_it():
    with torch.inference_mode():
        tensor = aio_handle().new_cpu_locked_tensor(3, torch.empty(0))
    assert tensor.fill_(2).sum() == 6


def test_a_forked_child_is_refused(handle, path):
    def body():
        for call in (handle.wait, lambda: handle.sync_pwrite(torch.ones(1), path)):
            with pytest.raises(RuntimeError, match="forked"):
                call()

    in_child(body)
    assert handle.sync_pwrite(torch.ones(1), path) == 1


def test_locked_tensors(handle, path):
    tensor = handle.new_cpu_locked_tensor(3000, torch.empty(0, dtype=torch.bfloat16)).fill_(2)
    assert (tensor.shape, tensor.dtype, tensor.data_ptr() % ALIGNMENT) == ((3000,), torch.bfloat16, 0)
    assert is_locked(tensor) and handle.is_pinned(tensor[5:]) and not handle.is_pinned(tensor.clone())
    assert not handle.free_cpu_locked_tensor(torch.ones(3)) and not handle.free_cpu_locked_tensor(tensor[5:])
    assert handle.new_cpu_locked_tensor(0, torch.empty(0)).shape == (0,)

    view = tensor[:10]
    with paused(handle.queue):
        handle.async_pwrite(tensor, path)
        assert handle.free_cpu_locked_tensor(tensor)
    assert not handle.free_cpu_locked_tensor(tensor) and not handle.is_pinned(tensor)
    handle.wait()
    assert view.sum() == 20 and path.read_bytes() == raw(torch.full([3000], 2, dtype=torch.bfloat16))


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float32])
def test_freeing_returns_the_memory_at_once(dtype):
    handle = aio_handle()
    tensor = handle.new_cpu_locked_tensor(4 * MIB, torch.empty(0, dtype=dtype))
    address = tensor.data_ptr()
    assert handle.free_cpu_locked_tensor(tensor) and mapping_at(address) is None
