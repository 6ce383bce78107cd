"""By default the caches use what the machine has, and give it back when the program needs it."""

import copy
import io
import resource

import pytest
import torch
from torch.utils.checkpoint import checkpoint_sequential

import accelerators
import offload_core
from accelerators import MemoryInfo
from offload_core._paging import budgets
from offload_core._storage.swap import SwapSpace
from tests.core.support import (
    KIB,
    MIB,
    adamw,
    assert_same,
    assert_trains_alike,
    mlp,
    plain,
    regression_loss,
    train,
    twins,
)

WEIGHT_BYTES = 24 * 256 * KIB


@pytest.fixture
def card():
    """sim, with the given number of bytes free."""
    sim = accelerators.resolve_accelerator("sim")
    whole = sim.memory_info().total_bytes

    def with_free(nbytes):
        sim.set_capacity(sim.allocated_bytes() + nbytes)
        return sim

    yield with_free
    sim.set_capacity(whole)


def step(model, optimizer, rows):
    loss = model(torch.full((rows, 256), 0.5, device=next(model.parameters()).device)).square().mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return plain(loss)


def uploads_of(engine, work):
    before = engine.stats().bytes_uploaded
    work()
    return engine.stats().bytes_uploaded - before


def test_the_device_cache_takes_what_a_step_leaves_and_gives_it_back(cpu_engine, card):
    reference = mlp(24, 256)
    free_bytes = 5 * WEIGHT_BYTES + 2 * MIB  # the state is four fifths of it
    engine = cpu_engine("64MiB", accelerator=card(free_bytes), min_paged_bytes="4KiB")
    model = engine.offload(copy.deepcopy(reference))
    ours, theirs = (
        offload_core.AdamW(model.parameters()),
        torch.optim.AdamW(reference.parameters(), fused=True),
    )

    def compare(rows):
        assert_same(step(model, ours, rows), step(reference, theirs, rows))

    for _ in range(4):
        compare(8)
    assert uploads_of(engine, lambda: compare(8)) == 0 and engine.stats().device_bytes > free_bytes // 2
    for rows in (720, 8, 720, 8):  # its activations take over half of the device
        compare(rows)
        assert engine.stats().device_bytes < free_bytes // 2


def test_a_first_backward_pass_finds_room_after_inference_has_filled_the_device(cpu_engine, card):
    engine = cpu_engine("64MiB", accelerator=card(WEIGHT_BYTES * 3 // 2), min_paged_bytes="4KiB")
    model = engine.offload(mlp(24, 256))
    x = torch.ones(160, 256, device=engine.device)
    with torch.no_grad():
        assert [uploads_of(engine, lambda: model(x)) for _ in range(4)][-1] == 0
    model(x).sum().backward()
    assert all(weight.grad is not None for weight in model.parameters())


@pytest.mark.parametrize("through", ["the model", "one op"])
def test_memory_that_the_program_takes_between_passes_is_made_up_for(cpu_engine, card, through):
    sim = card(2 * WEIGHT_BYTES)
    engine = cpu_engine("64MiB", accelerator=sim, min_paged_bytes="4KiB")
    model = engine.offload(mlp(24, 256)).requires_grad_(False)
    x = torch.ones(512, 256, device=engine.device)
    run = model if through == "the model" else model[0][0]
    with torch.no_grad():
        expected = [plain(each(x)) for each in (model, model, run)][-1]
        assert engine.stats().device_bytes >= WEIGHT_BYTES
        ballast = torch.empty(
            sim.memory_info().free_bytes - 64 * KIB, dtype=torch.uint8, device=engine.device
        )
        assert_same(run(x), expected)
    del ballast


def several_graphs(model, x):
    sum(model(x).sum() for _ in range(5)).backward()


def without_checkpointing(model, x):
    model.checkpoints = False
    model(x).sum().backward()


class Checkpointed(torch.nn.Sequential):
    checkpoints = True

    def forward(self, x):
        return (
            checkpoint_sequential(list(self), 6, x, use_reentrant=False)
            if self.checkpoints
            else super().forward(x)
        )


@pytest.mark.parametrize("change", [several_graphs, without_checkpointing])
def test_a_step_that_saves_more_of_the_same_batch_finds_room(cpu_engine, card, change):
    engine = cpu_engine(
        "64MiB", accelerator=card(4 * WEIGHT_BYTES), min_paged_bytes="4KiB", activation_memory="1GiB"
    )
    model = engine.offload(Checkpointed(*mlp(24, 256)))
    optimizer = offload_core.AdamW(model.parameters())
    for _ in range(4):
        step(model, optimizer, 256)
    before = engine.stats().device_bytes
    change(model, torch.ones(256, 256, device=engine.device))
    assert engine.stats().device_bytes < before


def test_a_given_budget_never_grows(cpu_engine):
    engine = cpu_engine("64MiB", device_memory="1MiB", accelerator="sim")
    model = engine.offload(mlp(12, 256))
    optimizer = offload_core.AdamW(model.parameters())
    for _ in range(3):
        step(model, optimizer, 8)
    assert engine.stats().device_bytes <= MIB


@pytest.fixture
def ram(monkeypatch):
    """A machine with 32 MiB available, less what the engines in the list hold and what the test takes."""
    machine = {"engines": [], "taken": 0}

    def memory_info(_):
        held = sum(engine._pager.caches.host.arena.used_bytes for engine in machine["engines"])
        return MemoryInfo(32 * MIB - held - machine["taken"], 32 * MIB)

    monkeypatch.setattr(accelerators.CpuAccelerator, "memory_info", memory_info)
    monkeypatch.setattr(budgets, "_POLL_SECONDS", 0)
    return machine


def test_the_host_cache_takes_most_of_the_ram_and_gives_it_back(cpu_engine, ram):
    engine, reference = cpu_engine(None), mlp(80, 256)
    ram["engines"].append(engine)
    model = engine.offload(copy.deepcopy(reference))
    x = torch.ones(256)
    assert_same(model(x), reference(x))
    stats = engine.stats()
    assert stats.host_bytes > 20 * MIB and stats.swap_bytes == 0
    ram["taken"] = 10 * MIB
    assert_same(model(x), reference(x))
    assert engine.stats().host_bytes <= 14 * MIB


def test_the_ranks_of_a_machine_share_one_allowance(cpu_engine, ram, monkeypatch):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "8")
    engine = cpu_engine(None)
    model = engine.offload(mlp(24, 256))
    assert 2 * MIB < engine.stats().host_bytes <= 3 * MIB < sum(w.nbytes for w in model.parameters())


@pytest.fixture
def disk_of():
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    yield lambda nbytes: resource.setrlimit(resource.RLIMIT_FSIZE, (nbytes, limits[1]))
    resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize("optimizer", [adamw, torch.optim.SGD])
def test_what_fits_the_host_needs_no_swap_space(any_engine, optimizer):
    engine = any_engine("8MiB", device_memory="256KiB")
    assert_trains_alike(engine, mlp(12), optimizer=optimizer)
    assert engine.stats().swap_bytes == 0


def test_swap_space_is_reserved_only_for_the_rest_and_is_enough(any_engine, disk_of):
    engine, reference = any_engine("8MiB", device_memory="2MiB", min_paged_bytes="4KiB"), mlp(48)
    model = engine.offload(copy.deepcopy(reference))
    reference.to(engine.device)
    ours, theirs = adamw(model.parameters()), torch.optim.AdamW(reference.parameters(), foreach=False)
    reserved = engine.stats().swap_bytes
    assert 4 * MIB <= reserved < 6.5 * MIB  # of 12
    disk_of(reserved)
    for number in range(4):
        for each, optimizer in ((model, ours), (reference, theirs)):
            torch.manual_seed(number)
            regression_loss(each, number).backward()
            optimizer.step()
            optimizer.zero_grad()
    assert_same(model.state_dict(), reference.state_dict())


def test_the_space_reserved_for_half_precision_weights_is_enough(any_engine, disk_of):
    engine = any_engine("8MiB", device_memory="2MiB", min_paged_bytes="4KiB")
    model = engine.offload(mlp(12, 256).bfloat16())
    optimizer = offload_core.AdamW(model.parameters())
    disk_of(engine.stats().swap_bytes)
    x = torch.ones(8, 256, dtype=torch.bfloat16).to(engine.device)
    losses = train(model, optimizer, lambda model, _: model(x).float().square().mean())["losses"]
    assert losses[-1] < losses[0]


def test_a_model_that_needed_no_swap_space_is_saved_without_any(any_engine, disk_of):
    reference, model = twins(any_engine("8MiB"), mlp(4))
    disk_of(0)
    saved, array = io.BytesIO(), model[0][0].weight.detach().numpy(force=True)
    torch.save(model.state_dict(), saved)
    assert_same(torch.load(io.BytesIO(saved.getvalue())), reference.state_dict())
    array += 1
    del array
    assert_same(model[0][0].weight, reference[0][0].weight + 1)


def test_the_swap_file_leaves_a_tight_disk_to_the_checkpoints(cpu_engine, monkeypatch):
    monkeypatch.setattr(SwapSpace, "free_disk_bytes", lambda _: 12 * MIB)
    engine = cpu_engine("8MiB", min_paged_bytes="4KiB")
    model = engine.offload(mlp(48))
    optimizer, reserved = offload_core.AdamW(model.parameters()), engine.stats().swap_bytes
    train(model, optimizer, clip=1)
    assert engine.stats().swap_bytes == reserved
