import errno
import mmap
import os
import resource
import stat

import pytest
import torch

from aio_kernels import File, IoQueue
from tests.aio.support import (
    MIB,
    assert_round_trip,
    descriptors,
    in_child,
    lower_limit,
    needs_seccomp,
    random_bytes,
    raw,
    refuse,
)


def test_writable_creates_privately_and_never_truncates(path):
    File.open(path, writable=True).close()
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    path.write_bytes(b"kept")
    File.open(path, writable=True).close()
    assert path.read_bytes() == b"kept"


def test_read_only_never_writes(queue, path):
    path.write_bytes(b"kept")
    before = path.stat().st_mtime_ns
    with File.open(path) as file:
        for attempt in (lambda: queue.write(file, 0, torch.ones(1)), lambda: file.allocate(0, 10)):
            with pytest.raises(OSError, match="writable=True"):
                attempt()
    assert (path.read_bytes(), path.stat().st_mtime_ns) == (b"kept", before)


def test_errors_name_the_path(tmp_path):
    missing = tmp_path / "missing \udcff é"
    for opener, target, code in [
        (File.open, missing, errno.ENOENT),
        (File.open, tmp_path, errno.EISDIR),
        (File.temporary, missing, errno.ENOENT),
    ]:
        with pytest.raises(OSError) as caught:
            opener(target)
        assert (caught.value.errno, caught.value.filename) == (code, str(target))
    with pytest.raises(ValueError, match="null"):
        File.open(f"{tmp_path}/a\0b", writable=True)


def test_a_named_pipe_is_an_error_and_not_a_hang(queue, path):
    os.mkfifo(path)
    with pytest.raises(OSError) as caught:
        queue.read(File.open(path), 0, torch.empty(1)).wait()
    assert caught.value.errno == errno.ESPIPE


def check_temporary(folder):
    with File.temporary(folder) as file, IoQueue() as queue:
        status = os.fstat(file.fileno())
        assert (os.listdir(folder), status.st_size, stat.S_IMODE(status.st_mode)) == ([], 0, 0o600)
        assert not os.get_inheritable(file.fileno()) and file.path == str(folder)
        assert_round_trip(queue, file)


def test_a_temporary_file_has_no_name(tmp_path):
    check_temporary(tmp_path)


@needs_seccomp
def test_a_temporary_file_without_o_tmpfile(tmp_path):
    def body():
        refuse("openat", errno.EOPNOTSUPP, os.O_TMPFILE & ~os.O_DIRECTORY)
        check_temporary(tmp_path)

    in_child(body)


def test_allocate_reserves_space_and_keeps_bytes(file, path):
    path.write_bytes(b"kept")
    file.allocate(0, MIB + 1)
    file.allocate(0, 2)
    file.allocate(5 * MIB, 0)
    assert path.read_bytes() == b"kept".ljust(MIB + 1, b"\0") and path.stat().st_blocks * 512 > MIB


def test_allocate_reports_the_true_error(file):
    def body():
        lower_limit(resource.RLIMIT_FSIZE, MIB)
        with pytest.raises(OSError) as caught:
            file.allocate(0, 2 * MIB)
        assert (caught.value.errno, caught.value.filename) == (errno.EFBIG, file.path)

    in_child(body)


@needs_seccomp
def test_allocate_without_fallocate(file, path, caplog):
    def body():
        refuse("fallocate", errno.EOPNOTSUPP)
        path.write_bytes(b"kept")
        file.allocate(0, MIB)
        file.allocate(0, 2)
        assert path.read_bytes() == b"kept".ljust(MIB, b"\0")
        with pytest.raises(OSError) as caught:
            file.allocate(0, 2**60)
        assert caught.value.errno == errno.ENOSPC and len(caplog.messages) == 1

    in_child(body)


def test_descriptors_return_on_close_and_on_collection(tmp_path):
    before = descriptors()
    closed, dropped = File.temporary(tmp_path), File.temporary(tmp_path)
    assert closed.fileno() != dropped.fileno()
    closed.close()
    closed.close()
    del dropped
    assert descriptors() == before
    with pytest.raises(ValueError, match="closed"):
        closed.fileno()


def test_a_shared_mapping_and_the_queue_see_each_other(queue, tmp_path):
    first, second, result = random_bytes(MIB, 1), random_bytes(MIB, 2), torch.empty(MIB, dtype=torch.uint8)
    with File.temporary(tmp_path) as file:
        file.allocate(0, MIB)
        with mmap.mmap(file.fileno(), MIB) as view:
            view[:] = raw(first)
            queue.read(file, 0, result).wait()
            assert torch.equal(result, first)
            queue.write(file, 0, second).wait()
            assert view[:] == raw(second)
