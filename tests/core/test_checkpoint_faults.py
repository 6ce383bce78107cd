"""Checkpoints under damage, bad disks, kills and company."""

import errno
import fcntl
import itertools
import json
import os
import resource
import shutil
import stat
import types

import pytest
import torch
from torch import nn

import offload_core
from offload_core import CheckpointError
from offload_core._checkpoint import manifest, reader, stream
from tests.aio.faults import Faults, inject
from tests.core.support import (
    advance,
    assert_same,
    file_of,
    mlp,
    outcome,
    plain,
    press_ctrl_c,
    sabotage,
    sample_and_whole,
)
from tests.disks import on_a_small_disk
from tests.ranks.launch import run_forked


@pytest.fixture
def run(cpu_engine, tmp_path):
    """A run that has moved on since its checkpoint."""
    engine, folder = cpu_engine(), tmp_path / "c"
    model = engine.offload(mlp())
    optimizer = offload_core.AdamW(model.parameters())
    saved = advance(model, optimizer, 1)
    engine.save_checkpoint(folder, model, optimizer, "old")
    return types.SimpleNamespace(
        engine=engine,
        folder=folder,
        model=model,
        optimizer=optimizer,
        saved=saved,
        current=advance(model, optimizer, 1),
        save=lambda extra="new": engine.save_checkpoint(folder, model, optimizer, extra),
        load=lambda: engine.load_checkpoint(folder, model, optimizer),
        state=lambda: outcome(model, optimizer),
    )


def assert_refused(run, pattern, model=None, optimizer=None):
    model, optimizer = (run.model, run.optimizer) if model is None else (model, optimizer)
    weights, generator = plain(dict(model.state_dict())), torch.get_rng_state()
    with pytest.raises(CheckpointError, match=pattern):
        run.engine.load_checkpoint(run.folder, model, optimizer)
    assert_same(dict(model.state_dict()), weights)
    assert_same(run.state(), run.current)
    assert torch.get_rng_state().equal(generator)


def flipped(data, position):
    data = bytearray(data)
    data[position] ^= 1
    return data


DAMAGE = {
    "last byte": (lambda data: flipped(data, -1), "tensor '.+' does not match"),
    "header": (lambda data: flipped(data, 100), "header does not match"),
    "truncated": (lambda data: data[:-1], "should have"),
    "longer": (lambda data: data + b"\0", "should have"),
    "oversized header": (
        lambda data: (1 << 60).to_bytes(8, "little") + data[8:],
        "does not start with a header",
    ),
}


@pytest.mark.parametrize("part", ["model", "optimizer", "extra"])
def test_a_damaged_file_is_refused_before_anything_changes(run, part):
    path = file_of(run.folder, part)
    data, fresh = path.read_bytes(), run.engine.offload(mlp())
    for damage, pattern in DAMAGE.values():
        path.write_bytes(damage(data))
        assert_refused(run, f"{path.name}.*{pattern}")
        assert_refused(run, path.name, fresh, offload_core.AdamW(fresh.parameters()))
    path.unlink()
    assert_refused(run, f"No such file.*{path.name}")
    os.mkfifo(path)
    assert_refused(run, "not a regular file")
    path.unlink()
    (run.folder.parent / "outside").write_bytes(data)
    path.symlink_to("../outside")
    assert_refused(run, "outside the checkpoint's folder")


def test_a_bad_manifest_is_refused(run):
    path = run.folder / "manifest.json"
    text = path.read_text()
    for bad, pattern in [
        (text[:-20], "not whole JSON"),
        (text.replace('"lr", 0.001', '"lr", 0.002'), "does not match its checksum"),
        (text.replace('"version": 1', '"version": 2'), "version 2.*Upgrade"),
        (text.replace('"model-', '"../model-'), "not directly inside"),
        (text.replace('"model-', '"/model-'), "not directly inside"),
        (text.replace('"files"', '"flies"'), "malformed"),
        ("[" * 100_000, "not the manifest"),
    ]:
        path.write_text(bad)
        assert_refused(run, f"manifest.json.*{pattern}")
    os.truncate(path, 1 << 40)
    assert_refused(run, "at most")
    path.unlink()
    assert_refused(run, "no checkpoint in")
    path.write_text(json.dumps(json.loads(text), indent=4, sort_keys=True))  # reformatting is no damage
    assert run.load() == "old"
    assert_same(run.state(), run.saved)


def test_another_model_or_optimizer_is_refused(run):
    tied, model = mlp(), mlp()
    tied[1][0].weight = tied[0][0].weight
    parameters = list(model.parameters())
    assert_refused(run, "lacks '4.0.bias', '4.0.weight'", mlp(5))
    assert_refused(run, "has '3.0.bias', '3.0.weight', which the model lacks", mlp(3))
    assert_refused(run, r"'0.0.weight' .*\(128, 128\).*\(64, 64\)", mlp(width=64))
    assert_refused(run, "'0.0.weight' is torch.float32.*bfloat16", mlp().bfloat16())
    assert_refused(run, "'1.0.weight' and '0.0.weight' differ", tied)
    assert_refused(run, "from offload_core.AdamW.*SGD", model, torch.optim.SGD(parameters))
    assert_refused(run, "'0.0.weight', which the optimizer lacks", model, torch.optim.AdamW(parameters[1:]))
    assert_refused(run, "no group like", model, torch.optim.AdamW([{"params": [p]} for p in parameters]))
    assert_refused(run, "not the model's", model, run.optimizer)
    run.engine.save_checkpoint(run.folder, model, torch.optim.Adam(parameters, weight_decay=0.1))
    assert_refused(run, "Adam's weight decay", model, torch.optim.AdamW(parameters))
    run.engine.save_checkpoint(run.folder, run.model)
    assert_refused(run, "no optimizer state")


def test_files_that_others_wrote_are_left_alone(run):
    strangers = [
        "notes.txt",
        "model.safetensors",
        f"model-{'0' * 16}.safetensors",
        f"manifest-{'0' * 16}.tmp",
    ]
    for name in strangers:
        (run.folder / name).write_text(name)
    run.save()
    assert [(run.folder / name).read_text() for name in strangers] == strangers
    assert len(os.listdir(run.folder)) == len(strangers) + 4


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("manifest.json", '{"name": "my app"}'),
        ("manifest.json", '{"format": "offload-core checkpoint", "version": 2}'),
        (".offload-journal", "dear diary"),
    ],
)
def test_a_file_of_the_same_name_is_not_overwritten(cpu_engine, tmp_path, name, text):
    (folder := tmp_path / "c").mkdir()
    (folder / name).write_text(text)
    with pytest.raises(CheckpointError, match=f"{name}.*save elsewhere"):
        cpu_engine().save_checkpoint(folder, mlp(1))
    assert os.listdir(folder) == [name] and (folder / name).read_text() == text


def test_a_damaged_checkpoint_can_be_saved_over(run):
    os.truncate(run.folder / "manifest.json", 5000)
    run.save()
    assert run.load() == "new" and len(os.listdir(run.folder)) == 4


def test_a_full_disk_leaves_the_old_checkpoint_and_nothing_else(tmp_path):
    def body(disk):
        with offload_core.Engine(tmp_path, "256KiB", accelerator="cpu") as engine:
            model = engine.offload(mlp())
            engine.save_checkpoint(disk, model, extra="old")
            names = sorted(os.listdir(disk))
            with pytest.raises(CheckpointError, match=r"needs 2\d\d\.\d KiB, and the disk has .* free"):
                engine.save_checkpoint(disk, model, extra="new")
            assert sorted(os.listdir(disk)) == names and engine.load_checkpoint(disk, model) == "old"

    on_a_small_disk(tmp_path / "disk", 400_000, body)


@pytest.mark.parametrize(
    ("which", "value", "fix"),
    [(resource.RLIMIT_FSIZE, 400_000, "ulimit -f"), (resource.RLIMIT_NOFILE, 0, "ulimit -n")],
)
def test_a_limit_of_the_process_is_named(run, which, value, fix):
    run.engine.release()
    names, limits = sorted(os.listdir(run.folder)), resource.getrlimit(which)
    with pytest.raises(CheckpointError, match=fix):
        resource.setrlimit(which, (value, limits[1]))
        try:
            run.save()
        finally:
            resource.setrlimit(which, limits)
    assert sorted(os.listdir(run.folder)) == names and run.load() == "old"


def test_each_file_keeps_its_permissions_and_is_never_more_open(run, monkeypatch):
    def modes():
        return {
            path.name.split("-")[0]: stat.S_IMODE(path.stat().st_mode) for path in run.folder.glob("[!.]*")
        }

    wanted = {"model": 0o600, "optimizer": 0o640, "extra": 0o400, "manifest.json": 0o660}
    for path in run.folder.iterdir():
        path.chmod(wanted[path.name.split("-")[0]])
    while_writing = set()
    sabotage(monkeypatch, stream.Stream, "write", 1, lambda: while_writing.update(modes().values()))
    run.save()
    assert modes() == wanted and while_writing and not any(mode & stat.S_IRWXO for mode in while_writing)
    run.engine.save_checkpoint(run.folder, run.model)
    run.save()
    assert modes()["optimizer"] == wanted["model"]


def test_without_locks_a_save_whose_files_were_swept_away_commits_nothing(run, monkeypatch):
    def no_locks(*_):
        raise OSError(errno.ENOLCK, "no locks")

    monkeypatch.setattr(fcntl, "flock", no_locks)
    sabotage(monkeypatch, stream.Stream, "write", 1, lambda: run.save("other"))
    with pytest.raises(CheckpointError):
        run.save()
    assert run.load() == "other"


def test_a_write_may_fail_at_any_point(run):
    for after in itertools.count():
        try:
            with inject(Faults(fail=1, only="write", after=after)):
                run.save()
            break
        except CheckpointError as error:
            assert error.__cause__.errno == errno.EIO and len(os.listdir(run.folder)) == 4
            assert run.engine.load_checkpoint(run.folder, mlp()) == "old"
    assert after > 5 and run.load() == "new"
    assert_same(run.state(), run.current)


def test_short_and_late_transfers_change_nothing(run):
    with inject(Faults(short=0.3, late=0.5, reorder=0.5, interrupt=0.2)):
        run.save()
        run.load()
    assert_same(run.state(), run.current)


EIO, CTRL_C = OSError(errno.EIO, "injected"), KeyboardInterrupt()


@sample_and_whole("errors", (EIO, CTRL_C), (CTRL_C, EIO))
def test_any_call_on_the_folder_may_fail(run, monkeypatch, errors):
    def failing(function):
        def call(*args, **kwargs):
            if next(calls) == doomed:
                raise errors[doomed % 2]
            return function(*args, **kwargs)

        return call

    found = set()
    for doomed in itertools.count():
        run.save("old")
        assert len(os.listdir(run.folder)) == 4
        calls, failed = itertools.count(), False
        with monkeypatch.context() as patches:
            for name in ("fsync", "replace", "unlink"):
                patches.setattr(os, name, failing(getattr(os, name)))
            try:
                run.save()
            except (CheckpointError, KeyboardInterrupt):
                failed = True
        found.add((failed, run.load()))
        if next(calls) <= doomed:
            break
    assert {(True, "old"), (True, "new"), (False, "new")} == found


def test_everything_is_synced_before_the_rename_and_the_rename_before_deleting(run, monkeypatch):
    events, fsync, replace, unlink = [], os.fsync, os.replace, os.unlink
    monkeypatch.setattr(os, "fsync", lambda fd: (events.append(os.fstat(fd).st_ino), fsync(fd)))
    monkeypatch.setattr(os, "replace", lambda *paths: (events.append("rename"), replace(*paths)))
    monkeypatch.setattr(os, "unlink", lambda path: (os.stat(path), events.append("delete"), unlink(path)))
    run.save()
    rename, folder = events.index("rename"), run.folder.stat().st_ino
    assert {path.stat().st_ino for path in run.folder.iterdir()} <= set(events[:rename])
    assert events[rename - 1] == events[rename + 1] == folder and events.index("delete") > rename


def test_a_load_that_stops_half_way_leaves_a_model_that_refuses_use(run, monkeypatch):
    scatter, calls = stream._scatter, itertools.count()

    def failing(piece, memory):
        if next(calls) == 3:
            raise OSError(errno.EIO, "injected")
        scatter(piece, memory)

    with monkeypatch.context() as patches, pytest.raises(CheckpointError, match="half-way"):
        patches.setattr(stream, "_scatter", failing)
        run.load()
    for use in (lambda: run.model(torch.ones(128)), run.save):
        with pytest.raises(offload_core.OffloadError, match="half-way"):
            use()
    assert run.load() == "old"
    assert_same(run.state(), run.saved)


def test_plain_weights_and_optimizers_refuse_too(cpu_engine, tmp_path, monkeypatch):
    engine, model = cpu_engine(), mlp()
    optimizer = offload_core.AdamW(model.parameters())
    advance(model, optimizer, 1)
    engine.save_checkpoint(tmp_path, model, optimizer)
    expected = advance(model, optimizer, 1)
    sabotage(monkeypatch, stream, "_scatter", 4, press_ctrl_c)
    with pytest.raises(KeyboardInterrupt):
        engine.load_checkpoint(tmp_path, model, optimizer)
    for use in (lambda: model(torch.ones(128)), lambda: engine.save_checkpoint(tmp_path, model)):
        with pytest.raises(CheckpointError, match="half-way, so the model"):
            use()
    engine.load_checkpoint(tmp_path, model)
    for use in (optimizer.step, lambda: engine.save_checkpoint(tmp_path, model, optimizer)):
        with pytest.raises(CheckpointError, match="half-way, so the optimizer"):
            use()
    engine.load_checkpoint(tmp_path, model, optimizer)
    assert_same(advance(model, optimizer, 1), expected)


def test_a_load_into_a_new_optimizer_ends_the_old_ones_interrupted_step(cpu_engine, tmp_path, monkeypatch):
    engine = cpu_engine()
    model = engine.offload(mlp())
    old, new = (torch.optim.AdamW(model.parameters()) for _ in range(2))
    engine.save_checkpoint(tmp_path, model, old)
    sabotage(monkeypatch, torch.Tensor, "addcdiv_", 3, press_ctrl_c)
    with pytest.raises(KeyboardInterrupt):
        advance(model, old, 1)
    engine.load_checkpoint(tmp_path, model, new)
    engine.save_checkpoint(tmp_path, model, new, "later")
    assert engine.load_checkpoint(tmp_path, model, new) == "later"


@pytest.mark.accelerators_take_turns
@pytest.mark.parametrize(("dtype", "good_writes"), [(torch.float32, 0), (torch.bfloat16, 25)])
def test_a_run_is_saved_from_a_swap_drive_that_takes_no_more_writes(any_engine, tmp_path, dtype, good_writes):
    def start(engine):
        torch.manual_seed(0)
        model = engine.offload(mlp(width=131).to(dtype))
        return model, offload_core.AdamW(model.parameters())

    def step(model, optimizer):
        model(torch.ones(131).to(engine.device, dtype)).sum().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        optimizer.zero_grad()

    engine, healthy = any_engine(min_paged_bytes="4KiB"), any_engine(min_paged_bytes="4KiB")
    failing, unbroken, resumed = start(engine), start(healthy), start(healthy)
    for each in (failing, unbroken, failing, unbroken):
        step(*each)  # the last update waits for the next forward pass
    swap_queue = engine._pager.caches.disk._queue
    with inject(Faults(fail=1, only="write", after=good_writes), swap_queue):
        with pytest.raises(offload_core.StorageError, match="still in memory"):
            step(*failing)
        engine.save_checkpoint(tmp_path / "c", *failing)
    healthy.load_checkpoint(tmp_path / "c", *resumed)
    assert_same(outcome(*resumed), outcome(*unbroken))
    assert_same(outcome(*failing), outcome(*unbroken))


def test_a_load_that_a_save_overtakes_gets_the_new_checkpoint(run, monkeypatch):
    sabotage(monkeypatch, reader.Reader, "open", 1, run.save)
    assert run.load() == "new"


def test_no_descriptor_or_swap_space_is_left_over(run):
    run.load()
    before = len(os.listdir("/proc/self/fd")), run.engine.stats().paged_bytes
    for _ in range(3):
        run.save()
        run.load()
    assert (len(os.listdir("/proc/self/fd")), run.engine.stats().paged_bytes) <= before


def test_bad_arguments(run, tmp_path):
    with pytest.raises(offload_core.ConfigError, match="model= takes"):
        run.engine.save_checkpoint(tmp_path, run.model.state_dict())
    with pytest.raises(offload_core.ConfigError, match="optimizer= takes"):
        run.engine.save_checkpoint(tmp_path, run.model, {"step": 1})
    with pytest.raises(CheckpointError, match="folder that can be written"):
        run.engine.save_checkpoint(shutil.copy(run.folder / manifest.NAME, tmp_path), nn.Identity())


# Children are forked from a process that has imported and run everything once, and has no engine open.
FORKING = """
    import os, random, signal, time, traceback
    torch.set_num_threads(1)
    swap, folder = sys.argv[1], sys.argv[1] + "/c"

    def start(engine):
        torch.manual_seed(0)
        model = engine.offload(mlp(layers=2))
        return model, offload_core.AdamW(model.parameters())

    def step(model, optimizer):
        regression_loss(model, 0).backward()
        optimizer.step()
        optimizer.zero_grad()

    def new_engine():
        return offload_core.Engine(swap, "256KiB", accelerator="cpu")

    def fork(work):
        if child := os.fork():
            return child
        try:
            work()
            os._exit(0)
        except BaseException:
            traceback.print_exc()
            os._exit(1)

    with new_engine() as engine:
        run = start(engine)
        began = time.perf_counter()
        engine.save_checkpoint(folder, *run, 0)
        unbroken, save_seconds = [plain(outcome(*run))], time.perf_counter() - began
        for _ in range(STEPS):
            step(*run)
            unbroken.append(plain(outcome(*run)))
        engine.load_checkpoint(folder, *run)

    def resume(engine):
        run = start(engine)
        done = engine.load_checkpoint(folder, *run)
        assert_same(outcome(*run), unbroken[done])
        return run, done
"""


@sample_and_whole("kills", 10, 100)
def test_kills_while_saving(tmp_path, kills):
    script = """
    def train_and_save():
        run, done = resume(engine := new_engine())
        step(*run)
        os.write(writing, bytes([done]))
        while True:
            engine.save_checkpoint(folder, *run, done + 1)

    chance, left_files, window, before = random.Random(0), 0, 2 * save_seconds, 0
    for kill in range(100):
        if kill >= STEPS and before:  # a sample goes on until some save has committed
            break
        reading, writing = os.pipe()
        child = fork(train_and_save)
        os.close(writing)
        (done,) = os.read(reading, 1)
        # Whatever the machine's speed, about one kill in three comes after the commit.
        window, before = window * (0.8 if done > before else 1.1), done
        time.sleep(chance.uniform(0, window))
        os.kill(child, signal.SIGKILL)
        assert os.waitpid(child, 0)[1] == signal.SIGKILL
        os.close(reading)
        left_files += len(os.listdir(folder)) > 4
    run, done = resume(engine := new_engine())
    engine.save_checkpoint(folder, *run, done)
    print(json.dumps([done, left_files, os.listdir(folder)]))
    """
    commits, left_files, names = run_forked((FORKING + script).replace("STEPS", str(kills)), tmp_path)
    assert commits > 0 and left_files > 0 and len(names) == 4


def test_processes_that_save_to_one_folder_take_turns(tmp_path):
    script = """
    def save_often(steps):
        run = start(engine := new_engine())
        for _ in range(steps):
            step(*run)
        for _ in range(10):
            engine.save_checkpoint(folder, *run, steps)
            resume(engine)

    children = [fork(lambda: save_often(steps)) for steps in (1, 2, 3)]
    print(json.dumps([[os.waitpid(child, 0)[1] for child in children], os.listdir(folder)]))
    """
    statuses, names = run_forked(FORKING.replace("STEPS", "3") + script, tmp_path)
    assert statuses == [0, 0, 0] and len(names) == 4
