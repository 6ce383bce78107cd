"""Data, measurements of this process, and ways to take privileges from a child process."""

import ctypes
import errno
import mmap
import multiprocessing
import os
import platform
import resource
import struct
import subprocess
import sys
import textwrap
import time
import traceback
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch

from aio_kernels import ENGINES

MIB = 1 << 20
libc = ctypes.CDLL(None, use_errno=True)


def mainly_on(engine):
    """For a costly test, whose runs on the other engines are marked slow."""
    engines = [pytest.param(name, marks=() if name == engine else pytest.mark.slow) for name in ENGINES]
    return pytest.mark.parametrize("engine", engines, indirect=True)


def random_bytes(nbytes, seed=0):
    return torch.from_numpy(np.frombuffer(np.random.default_rng(seed).bytes(nbytes), np.uint8).copy())


def raw(tensor):
    """The tensor's bytes in row-major order."""
    plain = torch.empty(tensor.numel(), dtype=tensor.dtype)
    plain.view(tensor.shape).copy_(tensor.detach())
    return plain.view(torch.uint8).numpy().tobytes()


def resident_bytes():
    with open("/proc/self/smaps_rollup") as rollup:
        return next(int(line.split()[1]) for line in rollup if line.startswith("Anonymous:")) * 1024


def mapping_at(address):
    """The kernel's description of the mapping that holds ``address``, or None."""
    fields = None
    with open("/proc/self/smaps") as smaps:
        for line in smaps:
            key, *values = line.split()
            if key.endswith(":"):
                if fields is not None:
                    fields[key[:-1]] = values
            elif fields is not None:
                break
            elif int(key.split("-")[0], 16) <= address < int(key.split("-")[1], 16):
                fields = {}
    return fields


def cached_pages(path):
    with open(path, "rb") as stream, mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_COPY) as view:
        pages = ctypes.create_string_buffer(-(-len(view) // mmap.PAGESIZE))
        address = ctypes.addressof(ctypes.c_char.from_buffer(view))
        assert libc.mincore(ctypes.c_void_p(address), ctypes.c_size_t(len(view)), pages) == 0
    return sum(flags & 1 for flags in pages.raw)


def descriptors():
    return len(os.listdir("/proc/self/fd"))


def threads():
    return set(os.listdir("/proc/self/task"))


def eventually(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.001)


def in_child(body):
    """Run ``body`` in a fork, where limits and lost privileges do not reach the other tests."""
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)

    def run():
        torch.set_num_threads(1)  # OpenMP's threads do not survive a fork.
        try:
            body()
            sender.send(None)
        except BaseException:
            sender.send(traceback.format_exc())

    child = context.Process(target=run)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # Forking with threads is under test.
        child.start()
    sender.close()
    try:
        assert receiver.poll(60), "the child hangs"
        failure = receiver.recv()
    finally:
        child.kill()
        child.join()
        child.close()
        receiver.close()
    assert failure is None, failure


def run_python(source, *arguments):
    command = [sys.executable, "-c", textwrap.dedent(source), *map(str, arguments)]
    return subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, timeout=120)


def lower_limit(which, value):
    resource.setrlimit(which, (value, resource.getrlimit(which)[1]))


def drop_lock_privilege(limit_bytes):
    """Lose CAP_IPC_LOCK, which lets root ignore the lock limit."""
    version_3, ipc_lock = 0x20080522, 14
    header = (ctypes.c_uint32 * 2)(version_3, 0)
    sets = (ctypes.c_uint32 * 6)()
    assert libc.capget(header, sets) == 0
    for index in range(3):
        sets[index] &= ~(1 << ipc_lock)
    assert libc.capset(header, sets) == 0
    lower_limit(resource.RLIMIT_MEMLOCK, limit_bytes)


_SYSCALLS = {
    "x86_64": {"io_setup": 206, "io_submit": 209, "openat": 257, "fallocate": 285},
    "aarch64": {"io_setup": 0, "io_submit": 2, "openat": 56, "fallocate": 47},
}
needs_seccomp = pytest.mark.skipif(platform.machine() not in _SYSCALLS, reason="unknown system call numbers")


def refuse(syscall, error=errno.EPERM, open_flag=None):
    """Have the kernel refuse a call from now on, as a container would. Use it inside `in_child`."""
    number = {**_SYSCALLS[platform.machine()], "io_uring_setup": 425, "io_uring_enter": 426}[syscall]
    load, jump_equal, jump_set, answer = 0x20, 0x15, 0x45, 0x06
    third_argument, allow, fail = 32, 0x7FFF0000, 0x00050000
    flag_test = [] if open_flag is None else [(load, 0, 0, third_argument), (jump_set, 0, 1, open_flag)]
    program = [
        (load, 0, 0, 0),
        (jump_equal, 0, len(flag_test) + 1, number),
        *flag_test,
        (answer, 0, 0, fail | error),
        (answer, 0, 0, allow),
    ]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in program))
    no_new_privileges, set_seccomp, filter_mode = 38, 22, 2
    assert libc.prctl(no_new_privileges, *map(ctypes.c_ulong, (1, 0, 0, 0))) == 0
    description = struct.pack("HP", len(program), ctypes.addressof(code))
    assert libc.prctl(set_seccomp, ctypes.c_ulong(filter_mode), description) == 0


def assert_round_trip(queue, file, nbytes=3 * MIB + 17, offset=5):
    source, result = random_bytes(nbytes), torch.zeros(nbytes, dtype=torch.uint8)
    queue.write(file, offset, source).wait()
    queue.read(file, offset, result).wait()
    assert torch.equal(result, source)
