"""A bad disk, or an interruption, ends in plain PyTorch's numbers or in a clear error."""

import contextlib
import errno
import functools
import os
import random

import pytest
import torch
from torch import nn

import accelerators
import offload_core
from offload_core._optim import kernel
from tests.aio.faults import Faults, inject
from tests.core.support import (
    adamw,
    assert_same,
    assert_trains_alike,
    mlp,
    outcome,
    paged,
    plain,
    press_ctrl_c,
    regression_loss,
    sabotage,
    sample_and_whole,
    train,
    twins,
)


@pytest.mark.accelerators_take_turns
@pytest.mark.parametrize("seed", range(3))
def test_short_late_and_reordered_transfers_change_nothing(any_engine, seed):
    with inject(Faults(seed=seed, short=0.2, late=0.3, reorder=0.5, interrupt=0.1)):
        assert_trains_alike(any_engine(), mlp(), clip=1)


def test_a_failed_write_loses_nothing(cpu_engine):
    engine, values = cpu_engine(), torch.randn(200, 200)
    tensor = paged(engine, values)
    with (
        inject(Faults(fail=1, errno=errno.ENOSPC)),
        pytest.raises(offload_core.StorageError, match="still in memory"),
    ):
        engine.release()
    engine.release()
    assert_same(tensor, values)


def test_a_failed_read_raises_and_can_be_retried(any_engine):
    engine = any_engine()
    reference, model = twins(engine, nn.Linear(128, 128))
    engine.release()
    with inject(Faults(fail=1)), pytest.raises(offload_core.StorageError, match="Input/output error"):
        regression_loss(model, 0)
    assert_same(model.state_dict(), reference.state_dict())


def test_training_goes_on_after_a_full_disk_is_cleared(cpu_engine):
    results = []
    for model in twins(cpu_engine(), mlp(6)):
        optimizer = adamw(model.parameters())
        torch.manual_seed(1)
        regression_loss(model, 0).backward()
        optimizer.step()
        if results:
            with (
                inject(Faults(fail=1, errno=errno.ENOSPC, only="write", after=5)),
                pytest.raises(offload_core.StorageError),
            ):
                regression_loss(model, 0)
        results.append(train(model, optimizer))
    assert_same(*results)


@pytest.mark.parametrize(
    "use", [torch.sum, lambda t: t[torch.tensor([0])], lambda t: t.numpy()], ids=["op", "lookup", "mapping"]
)
def test_one_flipped_bit_in_the_swap_file_is_caught(cpu_engine, use):
    engine = cpu_engine("1MiB", checksums=True)
    tensor = paged(engine, torch.ones(300, 300))
    engine.release()
    file, offset, _ = tensor._handle.block.pages[0].slot
    os.pwrite(file.fileno(), b"\1", offset + 100)
    with pytest.raises(offload_core.StorageError, match="damaged data"):
        use(tensor)
    tensor.fill_(2)
    engine.release()
    assert tensor.sum() == 2 * 300 * 300


class CorruptingQueue:
    """Stands between the engine and its real queue. Reports success for transfers that went wrong."""

    def __init__(self, queue, dice, rate):
        self.queue, self.dice, self.rate, self.close = queue, dice, rate, queue.close

    def read(self, file, offset, tensor, priority):
        request = self.queue.read(file, offset, tensor, priority)
        if self.dice.random() < self.rate:
            with contextlib.suppress(OSError):
                request.wait()
            tensor[self.dice.randrange(len(tensor))] ^= 1 << self.dice.randrange(8)
        return request

    def write(self, file, offset, tensor, priority):
        if self.dice.random() < self.rate:
            tensor = tensor[: len(tensor) // 8192 * 4096]  # torn, or lost altogether
        return self.queue.write(file, offset, tensor, priority)


class Corrupting(accelerators.CpuAccelerator):
    name = "corrupting"

    def __init__(self, dice, rate):
        super().__init__()
        self.dice, self.rate = dice, rate

    def aio_handle(self):
        return type(
            "Handle", (), {"queue": CorruptingQueue(super().aio_handle().queue, self.dice, self.rate)}
        )


@sample_and_whole("count", 30, 300)
def test_schedules_of_faults(cpu_engine, count):
    def loop(model, build, clip):
        optimizer = build(model.parameters())
        torch.manual_seed(1)
        for _ in range(2):
            regression_loss(model, 0, 64).backward()
            if clip:
                nn.utils.clip_grad_norm_(model.parameters(), clip)
            optimizer.step()
            optimizer.zero_grad()
        return plain(outcome(model, optimizer))

    def fresh_model():
        torch.manual_seed(0)
        return mlp(3, 64)

    expected = {clip: loop(fresh_model(), torch.optim.AdamW, clip) for clip in (None, 1e-3)}
    loops = [
        (torch.optim.AdamW, 1e-3),
        (adamw, 1e-3),
        (functools.partial(adamw, step_in_backward=True), None),
    ]
    endings = []
    for seed in range(count):
        dice, (build, clip) = random.Random(seed), loops[seed % 3]
        faults = Faults(
            seed=seed,
            short=0.1,
            late=0.1,
            max_delay_seconds=0.0005,
            reorder=0.5,
            fail=dice.choice([0, 0.01, 0.1]),
            errno=dice.choice([errno.EIO, errno.ENOSPC]),
        )
        backend = Corrupting(dice, dice.choice([0, 0.01, 0.05]))
        with (
            inject(faults),
            cpu_engine("64KiB", min_paged_bytes=4096, accelerator=backend, checksums=True) as engine,
        ):
            try:
                assert_same(loop(engine.offload(fresh_model()), build, clip), expected[clip])
                endings.append("same")
            except offload_core.StorageError as error:
                endings.append("damaged" if "damaged" in str(error) else "failed")
    assert all(endings.count(ending) > count / 15 for ending in ("same", "damaged", "failed"))


def test_an_edit_that_fails_half_way_is_refused_until_overwritten(cpu_engine):
    engine = cpu_engine()
    tensor = paged(engine, torch.ones(1000, 300))
    engine.release()
    with inject(Faults(fail=1, only="read", after=20)), pytest.raises(offload_core.StorageError):
        tensor.add_(1)
    with pytest.raises(offload_core.OffloadError, match="add_ failed half-way"):
        tensor.sum()
    assert tensor.copy_(torch.ones(1000, 300)).sum() == 300_000


def run_out_of_memory():
    raise MemoryError


@pytest.mark.parametrize("budget", ["256KiB", "8MiB"])
@pytest.mark.parametrize("tile", [1, 3, 6])
def test_ctrl_c_in_an_update_loses_nothing(cpu_engine, monkeypatch, budget, tile):
    reference, model = twins(cpu_engine(budget, min_paged_bytes="4KiB"), mlp())
    theirs, ours = torch.optim.AdamW(reference.parameters()), adamw(model.parameters())
    expected = train(reference, theirs, steps=1)
    sabotage(monkeypatch, kernel, "_apply", tile, press_ctrl_c)
    with pytest.raises(KeyboardInterrupt):
        train(model, ours, steps=1)
    assert_same(model.state_dict(), expected["weights"])
    assert_same(train(model, ours), train(reference, theirs))


@pytest.mark.parametrize("min_paged_bytes", [0, "4KiB"])
def test_out_of_memory_inside_an_update_is_not_trained_on(cpu_engine, monkeypatch, min_paged_bytes):
    model = cpu_engine(min_paged_bytes=min_paged_bytes).offload(mlp())
    optimizer = adamw(model.parameters())
    sabotage(monkeypatch, kernel, "_apply", 2, run_out_of_memory)
    with pytest.raises(MemoryError):
        train(model, optimizer, steps=1)
    with pytest.raises(offload_core.OffloadError, match="Load a checkpoint"):
        train(model, optimizer, steps=1)


@pytest.mark.parametrize("action", [press_ctrl_c, run_out_of_memory])
def test_a_torch_optimizer_that_stopped_half_way_is_noticed(cpu_engine, monkeypatch, tmp_path, action):
    engine = cpu_engine()
    model = engine.offload(mlp())
    optimizer = torch.optim.AdamW(model.parameters())
    train(model, optimizer, steps=1)
    sabotage(monkeypatch, torch.Tensor, "addcdiv_", 3, action)
    with pytest.raises((KeyboardInterrupt, MemoryError)):
        train(model, optimizer, steps=1)
    with pytest.raises(offload_core.OffloadError, match="interrupted"):
        engine.save_checkpoint(tmp_path / "checkpoint", model=model, optimizer=optimizer)
    with pytest.raises(offload_core.OffloadError, match="interrupted"):
        optimizer.step()


def test_a_step_that_changed_nothing_or_is_nested_is_no_failure(cpu_engine):
    class Decaying(torch.optim.SGD):
        def step(self, closure=None):
            with torch.no_grad():
                torch._foreach_mul_(self.param_groups[0]["params"], 0.9)
            return super().step(closure)

    model = cpu_engine().offload(mlp())
    optimizer = torch.optim.SGD(model.parameters())
    with pytest.raises(ZeroDivisionError):
        optimizer.step(lambda: 1 / 0)
    optimizer.step()
    assert_trains_alike(cpu_engine(), mlp(), optimizer=Decaying)


@pytest.mark.parametrize("with_optimizer", [True, False])
def test_a_checkpoint_mends_a_damaged_swap_space_as_far_as_it_is_loaded(cpu_engine, tmp_path, with_optimizer):
    engine = cpu_engine(checksums=True)
    reference, model = twins(engine, mlp(6))
    theirs, ours = torch.optim.AdamW(reference.parameters()), adamw(model.parameters())
    train(reference, theirs), train(model, ours)
    engine.save_checkpoint(tmp_path / "checkpoint", model=model, optimizer=ours)
    engine.release()
    regression_loss(model, 0).backward()
    ours.step()
    file, offset, _ = ours.state[model[3][0].weight]["exp_avg"]._handle.block.pages[0].slot
    os.pwrite(file.fileno(), b"damage", offset)
    engine.load_checkpoint(tmp_path / "checkpoint", model=model, optimizer=ours if with_optimizer else None)
    if with_optimizer:
        assert_same(train(model, ours), train(reference, theirs))
    else:
        with pytest.raises(offload_core.OffloadError, match="Load a checkpoint"):
            train(model, ours)
