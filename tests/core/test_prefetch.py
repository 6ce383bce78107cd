"""Prefetch follows the recorded order, finds its place again, and cleans up after itself."""

import random

import pytest
import torch
from torch import nn

import offload_core
from aio_kernels import Priority
from offload_core._paging.block import Content
from offload_core._paging.disk import Disk
from offload_core._paging.host import HostCache
from tests.aio.faults import Faults, inject, paused
from tests.core.support import (
    KIB,
    MIB,
    assert_same,
    assert_trains_alike,
    hit_rate,
    kernel_figure,
    mlp,
    outcome,
    random_input,
    regression_loss,
    sample_and_whole,
    train,
    twins,
)

LAYER_BYTES = 128 * 128 * 4


class Skipping(nn.Module):
    def __init__(self, layers):
        super().__init__()
        self.layers = mlp(layers)

    def forward(self, x, skipped=(), failing=None):
        for index, layer in enumerate(self.layers):
            if index == failing:
                raise ZeroDivisionError
            x = x if index in skipped else layer(x)
        return x


def assert_settled(engine):
    """A device keeps what it has fetched for the pass that it expects next."""
    assert engine.stats().in_flight == 0
    assert engine.device.type != "cpu" or not engine._pager.caches.host.prefetched


def test_a_steady_loop_is_prefetched(any_engine):
    engine = any_engine("1MiB", min_paged_bytes="4KiB")
    model = engine.offload(mlp(24))
    optimizer = offload_core.AdamW(model.parameters())
    train(model, optimizer, clip=1)
    assert hit_rate(engine, lambda: train(model, optimizer, steps=1, clip=1)) > 0.9


@pytest.mark.parametrize("batches", [2, 3, pytest.param(6, marks=pytest.mark.slow)])
def test_accumulation_is_prefetched_and_little_in_vain(cpu_engine, batches):
    engine = cpu_engine("1MiB", min_paged_bytes="4KiB")
    model = engine.offload(mlp(24))
    optimizer = offload_core.AdamW(model.parameters())

    def two_steps():
        for _ in range(2):
            for batch in range(batches):
                regression_loss(model, batch).backward()
            optimizer.step()
            optimizer.zero_grad()

    two_steps()
    discarded = engine.stats().prefetch_discarded
    assert hit_rate(engine, two_steps) > 0.9
    assert engine.stats().prefetch_discarded - discarded < 24


def test_a_weight_that_is_updated_in_tiles_is_not_copied_together(cpu_engine, monkeypatch):
    # A disk that is never late, so that the count does not depend on timing.
    monkeypatch.setattr(Disk, "is_idle", lambda disk, page: disk.finish_quietly(page) or True)
    engine = cpu_engine("1MiB", min_paged_bytes="4KiB")
    model = engine.offload(mlp(24))
    optimizer, move, moved = offload_core.AdamW(model.parameters()), HostCache._move, []
    train(model, optimizer, clip=1)

    def counting_move(cache, page, frame):
        moved.append(page.frame_bytes * (page.frame is not None))
        move(cache, page, frame)

    monkeypatch.setattr(HostCache, "_move", counting_move)
    train(model, optimizer, clip=1)
    assert sum(moved) < 0.5 * 3 * 24 * LAYER_BYTES


def test_pages_are_saved_ahead_in_training_that_follows_inference(cpu_engine, monkeypatch):
    engine = cpu_engine("1MiB", min_paged_bytes="4KiB")
    model = engine.offload(mlp(24))
    optimizer, start_write, priorities = offload_core.AdamW(model.parameters()), Disk.start_write, []
    train(model, optimizer)
    engine.release()
    with torch.no_grad():
        regression_loss(model, 0)

    def noting_write(disk, page, priority):
        priorities.append(priority)
        start_write(disk, page, priority)

    monkeypatch.setattr(Disk, "start_write", noting_write)
    train(model, optimizer)
    assert priorities.count(Priority.BACKGROUND) > 0.9 * len(priorities) > 0


def test_no_write_is_in_flight_while_the_user_may_write_through_a_mapping(cpu_engine):
    engine = cpu_engine("1MiB", min_paged_bytes="4KiB")
    model, writes = engine.offload(mlp(12, 256)), []
    array = engine.offload(nn.Linear(64, 64)).weight.detach().numpy()

    def count_writes(*_):
        writes.append(sum(page.content is Content.DIRTY for page in engine._pager.caches.disk.in_flight))
        array[0] = len(writes)

    for layer in model:
        layer.register_forward_pre_hook(count_writes)
    optimizer = offload_core.AdamW(model.parameters(), step_in_backward=True)
    for step in range(4):
        regression_loss(model, step, 256).backward()
        optimizer.step()
        optimizer.zero_grad()
    assert writes == [0] * 48 and array[0, 0] == 48


def test_reads_are_under_way_before_their_layer_runs(cpu_engine):
    engine = cpu_engine("1MiB", min_paged_bytes="4KiB")
    model, ahead = engine.offload(mlp(24)).requires_grad_(False), []
    model(torch.ones(128))
    engine.release()
    model[5].register_forward_pre_hook(lambda *_: ahead.extend(engine._pager.caches.host.prefetched))
    model(torch.ones(128))
    assert {page.block for page in ahead} >= {model[index][0].weight._handle.block for index in (5, 6)}


def test_a_layer_skipped_on_odd_steps(any_engine):
    engine = any_engine("256KiB", min_paged_bytes="4KiB")

    def loss_of(model, step):
        assert_settled(engine)
        return model(random_input(model, 8, 128), skipped=[1] * (step % 2)).square().mean()

    assert_trains_alike(engine, Skipping(3), loss_of, steps=8)
    assert_settled(engine)
    assert engine.stats().prefetch_discarded > 0


@sample_and_whole("steps", 40, 100)
def test_random_layer_drop_is_right_quiet_and_mostly_hits(cpu_engine, caplog, steps):
    engine = cpu_engine("512KiB", min_paged_bytes="4KiB")

    def loss_of(model, step):
        dice = random.Random(step)
        return (
            model(torch.randn(8, 128), [index for index in range(16) if dice.random() < 0.25]).square().mean()
        )

    def sgd(parameters):
        return torch.optim.SGD(parameters, lr=0.1)

    assert (
        hit_rate(engine, lambda: assert_trains_alike(engine, Skipping(16), loss_of, sgd, steps=steps)) >= 0.7
    )
    assert not caplog.records


def test_it_finds_its_place_again_within_the_step(cpu_engine):
    engine = cpu_engine("512KiB", min_paged_bytes="4KiB")
    model = engine.offload(Skipping(40)).requires_grad_(False)
    for _ in range(2):
        model(torch.ones(128))
    misses = engine.stats().prefetch_misses
    model(torch.ones(128), skipped=range(3, 20))
    assert engine.stats().prefetch_misses - misses <= 1


def test_several_orders_are_remembered(cpu_engine):
    engine = cpu_engine("512KiB", min_paged_bytes="4KiB")
    model = engine.offload(mlp(24))
    optimizer = offload_core.AdamW(model.parameters())

    @torch.no_grad()
    def backwards():
        for layer in reversed(model):
            layer(torch.ones(128))

    for _ in range(2):
        train(model, optimizer, steps=1)
        backwards()
    assert hit_rate(engine, lambda: train(model, optimizer, steps=1)) > 0.9
    assert hit_rate(engine, backwards) > 0.9


@pytest.mark.accelerators_take_turns
@pytest.mark.parametrize("where", ["forward", "backward"])
def test_a_pass_that_raises_leaves_nothing_in_flight(any_engine, where):
    engine = any_engine("512KiB", min_paged_bytes="4KiB")
    reference, model = twins(engine, Skipping(16))
    for _ in range(2):
        regression_loss(model, 0).backward()
    hook = model.layers[8][0].bias.register_hook(lambda _: 1 / 0)
    with inject(Faults(late=1, max_delay_seconds=0.01)), pytest.raises(ZeroDivisionError):
        model(random_input(model, 8, 128), failing=8 if where == "forward" else None).sum().backward()
    # On a device, autograd has its own thread, which ends the failed pass just after the error arrives here.
    (torch.ones(1, device=engine.device, requires_grad=True) * 2).backward()
    assert_settled(engine)
    assert engine.stats().prefetch_discarded > 0
    hook.remove()
    assert_same(*(train(m, torch.optim.AdamW(m.parameters()), steps=1) for m in (model, reference)))


def test_release_cancels_what_is_queued(cpu_engine):
    engine = cpu_engine("1MiB", min_paged_bytes="4KiB")
    model = engine.offload(mlp(24)).requires_grad_(False)
    for _ in range(2):
        engine.release()
        for layer in model:
            layer(torch.ones(128))
    engine.release()
    model[0][0].weight.sum()
    read = engine.stats().bytes_read
    with paused():
        model[0](torch.ones(128))
        queued = engine.stats().in_flight
        engine.release()
    stats = engine.stats()
    assert queued > 0 and (stats.in_flight, stats.host_bytes, stats.bytes_read) == (0, 0, read)


def test_release_is_safe_in_the_middle_of_passes(any_engine):
    engine = any_engine()

    def loss_of(model, step):
        if step == 0:
            model[2].register_forward_hook(lambda *_: engine.release())
            model[1][0].weight.register_post_accumulate_grad_hook(lambda _: engine.release())
        return regression_loss(model, step)

    assert_trains_alike(engine, mlp(), loss_of)


def test_demand_wins_in_a_budget_just_above_one_tensor(any_engine, caplog):
    def loss_of(model, step):
        x = random_input(model, 8, 128)
        for weight in model:
            x = torch.tanh(x @ weight)
        return x.square().mean()

    engine = any_engine(LAYER_BYTES + 4 * KIB)
    assert_trains_alike(engine, nn.ParameterList(torch.randn(128, 128) / 10 for _ in range(4)), loss_of)
    assert not caplog.records


@pytest.mark.parametrize(("share", "least", "most"), [(0.1, 0.85, 1), (0.5, 0.45, 0.68), (1, 0, 0)])
def test_bytes_read_fall_as_the_budget_grows(cpu_engine, share, least, most):
    model_bytes = 80 * LAYER_BYTES
    engine = cpu_engine(int(share * model_bytes), min_paged_bytes="4KiB")
    model = engine.offload(mlp(80)).requires_grad_(False)
    for _ in range(3):
        model(torch.ones(128))
    before = kernel_figure("io", "read_bytes"), engine.stats().bytes_read
    for _ in range(4):
        model(torch.ones(128))
    counted = engine.stats().bytes_read - before[1]
    assert least <= counted / (4 * model_bytes) <= most
    assert kernel_figure("io", "read_bytes") - before[0] >= counted


def test_a_branching_model_across_offload_and_reload(any_engine):
    engine, results = any_engine("1MiB"), []
    for model in twins(engine, Skipping(4)):
        torch.manual_seed(1)
        optimizer = torch.optim.AdamW(model.parameters())
        for step in range(3):
            optimizer.zero_grad()
            model(random_input(model, 8, 128), skipped=[step]).sum().backward()
            optimizer.step()
            held = engine.stats().host_bytes
            engine.offload_states()
            stats = engine.stats()
            assert (stats.host_bytes, stats.device_bytes, stats.in_flight) == (0, 0, 0)
            engine.reload_states(non_blocking=step == 1)
            assert engine.stats().host_bytes == held
        results.append(outcome(model, optimizer))
    assert_same(*results)


def test_offload_states_by_kind(any_engine):
    engine = any_engine("16MiB", min_paged_bytes="4KiB")
    model = engine.offload(mlp(8))
    optimizer = torch.optim.AdamW(model.parameters())
    train(model, optimizer)
    engine.offload_states(device="cpu")
    stats = engine.stats()
    assert (stats.host_bytes, stats.device_bytes, stats.bytes_written) == (4 * 8 * LAYER_BYTES, 0, 0)
    engine.offload_states(["optim_states"])
    assert engine.stats().host_bytes == 2 * 8 * LAYER_BYTES
    engine.offload_states("gradients")
    assert engine.stats().host_bytes == 8 * LAYER_BYTES
    read = engine.stats().bytes_read
    regression_loss(model, 0)
    assert engine.stats().bytes_read == read
    with pytest.raises(offload_core.ConfigError, match="parameters, gradients, optimizer"):
        engine.offload_states(["weights"])
    with pytest.raises(offload_core.ConfigError, match="'cpu' or 'nvme'"):
        engine.offload_states(device="tape")


def test_offloaded_memory_goes_back_to_the_system(cpu_engine):
    engine = cpu_engine("256MiB")
    model = engine.offload(mlp(12, 1024))
    optimizer = offload_core.AdamW(model.parameters())
    train(model, optimizer, lambda m, step: regression_loss(m, step, 1024), steps=1)
    for kinds, freed in ((["optimizer"], 96 * MIB), (None, 96 * MIB)):
        before = kernel_figure("status", "VmRSS")
        engine.offload_states(kinds)
        assert before - kernel_figure("status", "VmRSS") > 0.9 * freed


def test_a_page_that_two_slices_share_is_read_once(cpu_engine, monkeypatch):
    # A disk that is always late, so that no prefetch can move the shared page beside the next ones.
    monkeypatch.setattr(Disk, "is_idle", lambda disk, page: page.request is None)
    engine = cpu_engine("1MiB")
    weight = engine.offload(torch.nn.Linear(1024, 1024, bias=False)).weight.detach()
    for _ in range(4):
        before = engine.stats().bytes_read
        for rows in weight.split(33):
            rows.mv(torch.ones(1024))
    assert engine.stats().bytes_read - before <= weight.nbytes
