"""Swap space under other kernels, file systems and limits than this machine's."""

import ctypes
import errno
import fcntl
import itertools
import mmap
import os
import re
import resource

import pytest
import torch
import transformers

import accelerators
import aio_kernels
import offload_core
from aio_kernels import _file
from offload_core._process import libc
from offload_core._storage.swap import SwapSpace
from tests.aio.support import in_child, lower_limit
from tests.core.models import build, model_loss
from tests.core.support import adamw, assert_same, paged, train, twins

MIB = 1 << 20


@pytest.fixture
def large_pages(monkeypatch):
    """A kernel with pages of 64 KiB, which maps nothing smaller."""
    page_bytes, real = 64 << 10, libc.mmap

    def strict_mmap(address, nbytes, protection, flags, fd, offset):
        if offset % page_bytes or nbytes % page_bytes:
            ctypes.set_errno(errno.EINVAL)
            return -1
        return real(address, nbytes, protection, flags, fd, offset)

    monkeypatch.setattr(mmap, "PAGESIZE", page_bytes)
    monkeypatch.setattr(libc, "mmap", strict_mmap)


@pytest.mark.parametrize("drives", [pytest.param(1, marks=pytest.mark.slow), 2])
def test_saving_after_training_with_large_pages(cpu_engine, tmp_path, large_pages, drives):
    folders = [tmp_path / f"swap{drive}" for drive in range(drives)]
    engine = cpu_engine("384KiB", nvme_path=folders, min_paged_bytes="4KiB")
    reference, model = twins(engine, build("llama"))
    theirs, ours = torch.optim.AdamW(reference.parameters()), adamw(model.parameters())
    for _ in range(2):  # training goes on from where saving left the weights
        train(reference, theirs, model_loss, steps=1), train(model, ours, model_loss, steps=1)
        model.save_pretrained(tmp_path / "saved")
        torch.save(model.state_dict(), tmp_path / "state.pt")
        saved = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "saved")
        assert_same(saved.state_dict(), reference.state_dict())
        assert_same(torch.load(tmp_path / "state.pt"), reference.state_dict())


def test_scattered_slots_are_shared_both_ways_with_large_pages(cpu_engine, large_pages):
    engine = cpu_engine("64KiB", min_paged_bytes=0)
    neighbours = [paged(engine, torch.full((1024,), float(number))) for number in range(60)]
    engine.release()
    del neighbours[::2]
    tensor = paged(engine, torch.arange(25_000.0))
    array = tensor.numpy()
    array += 1
    tensor.mul_(2)
    assert torch.equal(torch.from_numpy(array), (torch.arange(25_000.0) + 1) * 2)
    del array
    engine.release()
    assert_same(tensor, (torch.arange(25_000.0) + 1) * 2)
    assert [int(neighbour.min()) for neighbour in neighbours] == list(range(1, 60, 2))


def test_copy_on_write_is_turned_off_while_the_file_is_empty(tmp_path, monkeypatch):
    attributes = {}

    def ioctl_of_btrfs(fd, request, flags):
        if request == _file._FS_IOC_GETFLAGS:
            flags[0] = attributes.get(fd, 0)
        elif os.fstat(fd).st_size == 0:
            attributes[fd] = flags[0]

    monkeypatch.setattr(fcntl, "ioctl", ioctl_of_btrfs)
    with aio_kernels.File.temporary(tmp_path) as file:
        assert file.no_copy_on_write


def test_space_that_was_not_really_reserved_is_still_counted(tmp_path, monkeypatch):
    def allocate_of_zfs(file, offset, nbytes):
        os.ftruncate(file.fileno(), offset + nbytes)

    monkeypatch.setattr(aio_kernels.File, "allocate", allocate_of_zfs)
    disk, swap = os.statvfs(tmp_path), SwapSpace([tmp_path])
    most_bytes = disk.f_bavail * disk.f_frsize * 2 // 3 // MIB * MIB
    swap.grow_to(most_bytes)
    with pytest.raises(offload_core.StorageError, match="Not enough swap space"):
        swap.grow_to(2 * most_bytes)
    swap.close()


def test_a_file_size_limit_is_named(cpu_engine):
    def body():
        engine = cpu_engine()
        early = paged(engine, torch.ones(MIB))
        lower_limit(resource.RLIMIT_FSIZE, MIB)
        with pytest.raises(offload_core.StorageError, match=r"cannot grow.*file-size limit of 1.*ulimit -f"):
            paged(engine, torch.ones(MIB)).sum()
        with pytest.raises(offload_core.StorageError, match=r"still in memory.*file-size limit"):
            early.add_(1)

    in_child(body)


def test_a_descriptor_limit_is_named_wherever_it_strikes(tmp_path):
    def body():
        messages = []
        for limit in itertools.count(3):
            lower_limit(resource.RLIMIT_NOFILE, limit)
            try:
                offload_core.Engine([tmp_path] * 3, "1MiB", accelerator="cpu").close()
                break
            except (offload_core.OffloadError, accelerators.AcceleratorError) as error:
                messages.append(str(error))
        assert all(
            re.search("open files|files are open", text) and "writable" not in text for text in messages
        )
        assert any(re.search(r"swap file.*limit of \d+ open files.*ulimit -n", text) for text in messages)

    in_child(body)
