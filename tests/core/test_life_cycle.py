"""Settings, swap files, and giving everything back."""

import gc
import os
import resource
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import torch

import accelerators
import offload_core
from offload_core._sizes import parse_size
from tests.core.support import (
    MIB,
    ROOT,
    assert_same,
    assert_trains_alike,
    kernel_figure,
    mlp,
    paged,
    regression_loss,
    run_script,
    sample_and_whole,
    train,
    twins,
)


def swap_files(folder, pid="self"):
    """The nameless files that a process has open in the folder."""
    found = {}
    for link in list(Path(f"/proc/{pid}/fd").iterdir()):
        if link.exists() and os.readlink(link).startswith(f"{folder}/"):
            found[link.stat().st_ino] = link.stat()
    return list(found.values())


@pytest.mark.parametrize(
    ("size", "nbytes"),
    [("2GiB", 2 << 30), ("1.5 gb", 1_500_000_000), (" 64 mib ", 64 << 20), ("512M", 512_000_000), ("5e8", 500_000_000),
     ("1_000", 1000), (4096, 4096), (1e6, 1_000_000), ("0", 0)],
)  # fmt: skip
def test_sizes(size, nbytes):
    assert parse_size(size, "host_memory") == nbytes


@pytest.mark.parametrize(
    "size", ["", "lots", "2 GiBs", "-1GB", "1,5GB", "1.2.3MB", "GB", -1, True, float("nan"), [1], 512]
)
def test_a_bad_size_names_the_setting_and_an_example(size, tmp_path):
    with pytest.raises(offload_core.ConfigError, match=r"host_memory=.*512MiB"):
        offload_core.Engine(nvme_path=tmp_path, host_memory=size)


def test_a_bad_nvme_path(tmp_path):
    (tmp_path / "file").write_text("mine")
    for path in (tmp_path / "file", tmp_path / "file" / "below", "/proc/nowhere"):
        with pytest.raises(offload_core.StorageError, match=f"{path}.*Set nvme_path to a writable folder"):
            offload_core.Engine(nvme_path=path)
    for path in ("", [], 3):
        with pytest.raises(offload_core.ConfigError, match="must be a folder"):
            offload_core.Engine(nvme_path=path)
    assert (tmp_path / "file").read_text() == "mine"


def test_an_unknown_accelerator_lists_the_choices():
    with pytest.raises(offload_core.ConfigError, match="cpu"):
        offload_core.Engine(accelerator="abacus")


def test_too_little_space_is_found_before_training(cpu_engine):
    reference, model = twins(cpu_engine(), mlp(4, 512))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (8 * MIB, limits[1]))
    try:
        with pytest.raises(offload_core.StorageError, match=r"cannot grow to 16\.1 MiB.*ulimit -f"):
            offload_core.AdamW(model.parameters())
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert_same(model.state_dict(), reference.state_dict())


def test_more_than_the_disk_holds_is_refused_without_filling_it(cpu_engine, tmp_path):
    engine = cpu_engine()
    with pytest.raises(offload_core.StorageError, match=r"but only .* is free"):
        engine._pager.reserve([], [2 * shutil.disk_usage(tmp_path).total])
    assert swap_files(tmp_path / "swap")[0].st_blocks < 100


def test_tmpfs_gets_a_warning(cpu_engine, caplog):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        assert_trains_alike(cpu_engine(nvme_path=folder), mlp())
    assert sum("is in RAM" in record.message for record in caplog.records) == 1


def test_the_swap_file_is_one_private_nameless_and_preallocated(cpu_engine, tmp_path):
    engine = cpu_engine()
    model = engine.offload(mlp(4, 512))
    optimizer = offload_core.AdamW(model.parameters())
    (status,) = swap_files(tmp_path / "swap")
    assert not list((tmp_path / "swap").iterdir()) and status.st_mode & 0o077 == 0
    assert status.st_blocks * 512 >= status.st_size >= 16 * MIB
    train(model, optimizer, lambda m, step: regression_loss(m, step, 512), steps=2)
    # Slots of different sizes leave gaps, which depend on when writes finish.
    assert status.st_size <= swap_files(tmp_path / "swap")[0].st_size < 1.01 * status.st_size


def test_the_swap_grows_after_its_folder_was_removed(cpu_engine, tmp_path):
    engine = cpu_engine()
    (tmp_path / "swap").rmdir()
    assert_trains_alike(engine, mlp(8))


def test_several_folders_share_every_tensor(cpu_engine, tmp_path):
    folders = [tmp_path / name for name in "abc"]
    engine, values = cpu_engine(nvme_path=folders), torch.randn(1000, 999)
    tensor = paged(engine, values)
    assert all(abs(swap_files(folder)[0].st_size * 3 / values.nbytes - 1) < 0.02 for folder in folders)
    assert_same(torch.from_numpy(tensor.numpy()), values)
    assert_trains_alike(engine, mlp())


def test_two_models_and_two_engines_on_one_folder(cpu_engine):
    first, second = cpu_engine(), cpu_engine()
    trios = [twins(engine, mlp()) for engine in (first, first, second)]
    for _ in range(2):
        for reference, model in trios:
            assert_same(
                *(train(m, torch.optim.SGD(m.parameters(), lr=0.1), steps=1) for m in (model, reference))
            )
    first.close()
    assert_same(trios[2][1].state_dict(), trios[2][0].state_dict())


@pytest.mark.usefixtures("uncollected_processes")
def test_a_second_process_shares_the_folder_and_leaves_nothing_when_killed(cpu_engine, tmp_path):
    script = (
        "import sys, torch, offload_core; from tests.core.support import *\n"
        "engine = offload_core.Engine(sys.argv[1], '256KiB', min_paged_bytes=0, accelerator='cpu')\n"
        "while True: assert_trains_alike(engine, mlp()); print(flush=True)"
    )
    folder = tmp_path / "swap"
    with subprocess.Popen([sys.executable, "-c", script, folder], cwd=ROOT, stdout=subprocess.PIPE) as other:
        try:
            assert other.stdout.readline() and swap_files(folder, other.pid)
            assert_trains_alike(cpu_engine(), mlp())
            assert other.stdout.readline()
        finally:
            other.kill()
    assert other.returncode == -signal.SIGKILL and not list(folder.iterdir())


def held_resources(folder):
    gc.collect()
    return len(os.listdir("/proc/self/task")), len(os.listdir("/proc/self/fd")), swap_files(folder)


@pytest.mark.parametrize("closed", [True, False])
@sample_and_whole("count", 6, 20)
def test_many_engines_leave_nothing_behind(tmp_path, closed, count):
    kept = []

    def cycle():
        engine = offload_core.Engine(tmp_path, "16MiB", accelerator="cpu")
        model = engine.offload(mlp(6, 512))
        train(
            model,
            offload_core.AdamW(model.parameters()),
            lambda m, step: regression_loss(m, step, 512),
            steps=1,
        )
        model[0][0].weight.data_ptr()
        if closed:
            engine.close()
            kept.append((engine, model))

    cycle()
    baseline, resident = held_resources(tmp_path), kernel_figure("status", "VmRSS")
    for _ in range(count):
        cycle()
    assert held_resources(tmp_path) == baseline and not baseline[2]
    assert kernel_figure("status", "VmRSS") - resident < 48 * MIB


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="OpenMP never spins for long on one CPU")
@pytest.mark.slow
def test_the_idle_openmp_team_lasts_only_while_an_engine_pages(tmp_path):
    threads = run_script(
        """
        import copy, gc, os, pathlib
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
        torch.set_num_threads(2)
        torch.ones(1 << 20).sum()  # starts torch's own team

        def others():
            names = []
            for task in pathlib.Path("/proc/self/task").iterdir():
                try:
                    names.append((task / "comm").read_text())
                except OSError:  # a kernel worker that has just left
                    pass
            return sum(not name.startswith(("aio-", "iou-")) for name in names)

        def run(budget):
            engine = offload_core.Engine(sys.argv[1], budget, min_paged_bytes=4096, accelerator="cpu")
            oracle, inputs = mlp(24), torch.randn(8, 128)
            model = engine.offload(copy.deepcopy(oracle))
            assert_same(model(inputs), oracle(inputs))
            return engine, model

        engine, model = run("64MiB")
        engine.close()
        baseline, threads = others(), {}
        engine, model = run("64MiB")
        threads["all fits"] = others()
        engine, model = run("1MiB")
        threads["paging"] = others()
        engine.release()
        threads["released"] = others()
        regression_loss(model, 0)
        threads["paging again"] = others()
        engine.close()
        threads["closed"] = others()
        run("1MiB")
        gc.collect()
        threads["collected"] = others()
        torch.set_num_threads(1)
        engine, model = run("1MiB")
        threads["a core to spare"] = others()
        print(json.dumps({when: count - baseline for when, count in threads.items() if count > baseline}))
        """,
        tmp_path,
    )
    assert threads == {"paging": 2, "paging again": 2}


@pytest.mark.slow
def test_two_thousand_steps_are_flat(tmp_path):
    """In its own process: in a heap that numpy has asked huge pages for, the kernel fills holes at any time."""
    written, (_, early, _, late) = run_script(
        """
        import gc, os
        poison_frames()
        engine = offload_core.Engine(sys.argv[1], "64KiB", min_paged_bytes=4096, accelerator="cpu")
        model = engine.offload(mlp(2, 64))
        optimizer, readings = offload_core.AdamW(model.parameters()), []
        loss_of = lambda model, step: regression_loss(model[: 1 + step % 2], step, 64)
        for _ in range(4):
            train(model, optimizer, loss_of, steps=500, clip=1e-3)
            gc.collect()
            files, uses = os.listdir("/proc/self/fd"), engine._pager.caches.trace._uses
            readings.append([kernel_figure("status", "VmRSS"), len(files), engine.stats().swap_bytes, len(uses)])
        print(json.dumps([engine.stats().bytes_written, readings]))
        """,
        tmp_path,
    )
    assert written > 20 * MIB
    assert late[1:] == early[1:] and late[0] - early[0] < 2 * MIB


def test_paged_tensors_keep_their_engine_alive(tmp_path):
    reference, model = twins(offload_core.Engine(tmp_path, "256KiB", accelerator="cpu"), mlp(8))
    gc.collect()
    assert_same(*(train(m, torch.optim.AdamW(m.parameters())) for m in (model, reference)))


def test_after_close(any_engine):
    engine = any_engine()
    model = engine.offload(mlp())
    loss = regression_loss(model, 0)
    engine.close()
    engine.close()
    engine.release()
    weight = model[0][0].weight
    for use in (loss.backward, weight.sum, weight.t, weight.data_ptr, lambda: engine.offload(mlp())):
        with pytest.raises(offload_core.OffloadError, match="engine is closed"):
            use()
    assert "(128, 128)" in repr(weight) and engine.stats().host_bytes == engine.stats().swap_bytes == 0


def test_the_core_goes_through_its_backend(cpu_engine):
    calls = set()

    class Spy(accelerators.CpuAccelerator):
        name = "spy"

        def __getattribute__(self, name):
            calls.add(name)
            return super().__getattribute__(name)

    with cpu_engine(accelerator=Spy()) as engine:
        assert_trains_alike(engine, mlp())
    assert calls >= {"pin_memory", "aio_handle", "synchronize"}
