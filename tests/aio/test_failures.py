"""Errors, and the fallbacks for what a system refuses."""

import ctypes
import errno
import mmap
import os
import resource

import pytest
import torch

from aio_kernels import File, IoQueue, locked_empty
from tests.aio.faults import Faults, inject
from tests.aio.support import (
    MIB,
    assert_round_trip,
    cached_pages,
    in_child,
    libc,
    lower_limit,
    mainly_on,
    needs_seccomp,
    random_bytes,
    raw,
    refuse,
)


def assert_fails(request, code, path):
    for _ in range(2):
        with pytest.raises(OSError) as caught:
            request.wait()
        assert (caught.value.errno, caught.value.filename) == (code, str(path))
    assert request.done() and not request.cancel()


@mainly_on("linux_aio")
@pytest.mark.parametrize("length", [0, 1, 8192, 3 * MIB - 4096, 3 * MIB - 1])
@pytest.mark.parametrize(("shift", "offset"), [(0, 0), (1, 0), (0, 9)])
def test_a_truncated_file(queue, path, length, shift, offset):
    path.write_bytes(bytes(offset + length))
    tensor = locked_empty(3 * MIB + shift)[shift:]
    assert_fails(queue.read(File.open(path), offset, tensor), errno.ENODATA, path)


def test_a_full_disk(queue):
    assert_fails(
        queue.write(File.open("/dev/full", writable=True), 0, torch.ones(MIB)), errno.ENOSPC, "/dev/full"
    )


@pytest.mark.parametrize("limit", [MIB, MIB + 100])
def test_a_file_size_limit(engine, file, path, limit, caplog):
    def body():
        lower_limit(resource.RLIMIT_FSIZE, limit)
        was_direct = file.direct
        with IoQueue(engine=engine) as queue:
            for tensor in (locked_empty(2 * MIB), torch.ones(limit + 1, dtype=torch.uint8)):
                assert_fails(queue.write(file, 0, tensor), errno.EFBIG, path)
            assert_round_trip(queue, file, 1000)
        assert file.direct == was_direct and not caplog.messages

    in_child(body)


@pytest.mark.parametrize("code", [errno.EIO, errno.ENOSPC, errno.EDQUOT, errno.EAGAIN])
def test_a_failure_midway_is_reported_and_the_queue_goes_on(queue, file, path, code):
    with inject(Faults(fail=1, errno=code, after=3), queue):
        assert_fails(queue.write(file, 0, random_bytes(5 * MIB)), code, path)
    assert_round_trip(queue, file)


def test_each_request_is_right_or_says_so_and_then_keeps_off_its_memory(queue, file, path):
    source = random_bytes(60 * 200_000).view(60, -1)
    path.write_bytes(raw(source))
    result = torch.zeros_like(source)
    outcomes = []
    with inject(Faults(seed=3, fail=0.15, short=0.5, late=0.5, reorder=1), queue):
        for row, request in enumerate([queue.read(file, i * 200_000, result[i]) for i in range(60)]):
            try:
                request.wait()
                outcomes.append(torch.equal(result[row], source[row]))
            except OSError as error:
                outcomes.append(error.errno)
            result[row] = 0
    queue.close()
    assert set(outcomes) == {True, errno.EIO} and not result.any()


def test_memory_that_the_kernel_cannot_pin_is_bounced(queue, file, path):
    source, result = locked_empty(9 * MIB).copy_(random_bytes(9 * MIB)), locked_empty(9 * MIB)
    with inject(Faults(fail=0.7, errno=errno.EFAULT, short=0.5), queue):
        queue.write(file, 0, source).wait()
        queue.read(file, 0, result).wait()
    assert path.read_bytes() == raw(source) == raw(result)


def test_secret_memory_which_really_cannot_be_pinned(queue, file, path):
    memfd_secret = 447
    fd = libc.syscall(ctypes.c_long(memfd_secret), ctypes.c_long(0))
    if fd < 0:
        pytest.skip("this kernel has no memfd_secret")
    os.ftruncate(fd, 16384)
    tensor = torch.frombuffer(mmap.mmap(fd, 16384), dtype=torch.uint8).copy_(random_bytes(16384))
    os.close(fd)
    queue.write(file, 0, tensor).wait()
    queue.read(file, 0, tensor.zero_()).wait()
    assert path.read_bytes() == raw(tensor) == raw(random_bytes(16384))


@pytest.mark.usefixtures("on_real_disk")
def test_direct_io_leaves_the_page_cache_empty(queue, file, path):
    assert_round_trip(queue, file)
    assert file.direct and cached_pages(path) == 0


@pytest.mark.usefixtures("on_real_disk")
def test_o_direct_refused_only_at_the_transfer(queue, file, path, caplog):
    with inject(Faults(fail=1, errno=errno.EINVAL), queue):
        assert_round_trip(queue, file)
        assert_round_trip(queue, file)
    assert not file.direct and cached_pages(path) == 0
    assert ["O_DIRECT" in message for message in caplog.messages] == [True]


@mainly_on("linux_aio")
@needs_seccomp
@pytest.mark.usefixtures("on_real_disk")
def test_o_direct_refused_at_open(engine, path, caplog):
    def body():
        refuse("openat", errno.EINVAL, os.O_DIRECT)
        with IoQueue(engine=engine) as queue:
            for file in (File.open(path, writable=True), File.temporary(path.parent)):
                assert not file.direct
                assert_round_trip(queue, file, 20 * MIB + 1)
        assert cached_pages(path) == 0
        assert ["O_DIRECT" in message for message in caplog.messages] == [True]

    in_child(body)


@pytest.mark.usefixtures("on_real_disk")
def test_no_descriptor_left_for_part_of_a_block(engine, file, caplog):
    def body():
        with IoQueue(engine=engine) as queue:
            lower_limit(resource.RLIMIT_NOFILE, 3)
            assert_round_trip(queue, file)
        assert not file.direct and len(caplog.messages) == 1

    in_child(body)


@needs_seccomp
@pytest.mark.parametrize(
    ("refused", "allowed"),
    [
        (["io_uring_setup"], ["linux_aio", "threads"]),
        (["io_uring_enter"], ["linux_aio", "threads"]),
        (["io_uring_setup", "io_setup"], ["threads"]),
        (["io_uring_enter", "io_submit"], ["threads"]),
    ],
)
def test_refused_engines(file, refused, allowed, caplog, monkeypatch):
    monkeypatch.delenv("OFFLOAD_AIO_ENGINE", raising=False)

    def body():
        for syscall in refused:
            refuse(syscall)
        for _ in range(2):
            with IoQueue() as queue:
                assert queue.engine in allowed
                assert_round_trip(queue, file)
        assert ["io_uring is unavailable" in message for message in caplog.messages] == [True]
        os.environ["OFFLOAD_AIO_ENGINE"] = "io_uring"
        with pytest.raises(OSError, match=r"io_uring is unavailable.*set OFFLOAD_AIO_ENGINE to auto"):
            IoQueue()

    in_child(body)


def test_the_argument_beats_the_environment(monkeypatch):
    monkeypatch.setenv("OFFLOAD_AIO_ENGINE", "libaio")
    with pytest.raises(ValueError, match="OFFLOAD_AIO_ENGINE must be one of auto, io_uring"):
        IoQueue()
    assert IoQueue(engine="threads").engine == "threads"


@pytest.mark.parametrize("name", ["block_size", "queue_depth", "threads"])
@pytest.mark.parametrize("value", [0, 2**40, "8"])
def test_bad_settings(name, value):
    with pytest.raises((TypeError, ValueError), match=name):
        IoQueue(**{name: value})
