"""What steers a device's memory when it is short: giving back what was borrowed, and uploading activations ahead."""

import pytest
import torch
from torch import nn

import offload_core
from tests.core.support import KIB, MIB, assert_same, mlp, plain, twins

WIDTH = 256


def leave_free(sim, nbytes):
    sim.set_capacity(sim.allocated_bytes() + nbytes)


def step(model, optimizer, length=4):
    x = torch.linspace(-1, 1, length * WIDTH).view(1, length, WIDTH).to(next(model.parameters()).device)
    model(x).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()


@pytest.fixture
def borrowing(cpu_engine, sim):
    """A plain model and a paged one with their optimizers, after the cache has grown past its own share."""
    leave_free(sim, 16 * MIB)
    engine = cpu_engine("64MiB", accelerator=sim, min_paged_bytes="4KiB")
    reference = mlp(8, WIDTH)
    model = engine.offload(mlp(8, WIDTH))
    model.load_state_dict(reference.state_dict())
    pairs = [
        (model, offload_core.AdamW(model.parameters())),
        (reference, torch.optim.AdamW(reference.parameters(), fused=True)),
    ]
    for pair in pairs * 3:
        step(*pair)
    assert engine.stats().device_bytes > engine._pager.settings.device_bytes
    return engine, pairs


def test_an_op_that_runs_out_takes_back_what_the_cache_borrowed(borrowing, sim):
    engine, [(model, _), (reference, _)] = borrowing
    x, before = torch.randn(1024, WIDTH), engine.stats().device_bytes
    weight, on_device = model[0][0].weight.detach(), x.to(sim.device)
    weight.sum()  # its update is done now
    engine._pager.device_budget.before_op = lambda *_: None  # a forecast that fails
    leave_free(sim, 512 * KIB)
    assert_same(on_device @ weight, x @ reference[0][0].weight, 1e-5)
    assert engine.stats().device_bytes < before
    leave_free(sim, 0)
    with pytest.raises(torch.OutOfMemoryError):
        on_device @ weight


def test_an_update_that_runs_out_takes_it_back_too_and_is_made_once(borrowing, sim):
    engine, [(model, optimizer), (reference, expected)] = borrowing
    for each, own in ((model, optimizer), (reference, expected)):
        for weight in each.parameters():
            weight.grad = torch.ones_like(weight)
            weight.grad.mul_(0.5)
        own.step()
    before = engine.stats().device_bytes
    leave_free(sim, 0)
    engine._pager.finish_pending()
    assert engine.stats().device_bytes < before
    leave_free(sim, 16 * MIB)
    assert_same(model.state_dict(), reference.state_dict(), 1e-5)


def test_a_longer_sequence_gets_room_before_it_needs_it(borrowing):
    engine, pairs = borrowing
    before, during = engine.stats().device_bytes, []
    pairs[0][0][0].register_forward_pre_hook(lambda *_: during.append(engine.stats().device_bytes))
    for pair in pairs:
        step(*pair, length=512)
    assert during[0] < before
    assert_same(*(model.state_dict() for model, _ in pairs), 1e-4)


@pytest.mark.parametrize("layers_used", [8, 2])
def test_activations_are_uploaded_ahead_and_dropped_if_the_pass_ends_early(cpu_engine, layers_used):
    engine = cpu_engine("4MiB", accelerator="sim", device_memory="4MiB", activation_memory=0)
    x, results = torch.randn(64, 128).to(engine.device), []
    for model in twins(engine, mlp(8)):
        loss, weights = model(x).square().mean(), list(model[-layers_used:].parameters())
        before = engine.stats()
        results.append(plain(torch.autograd.grad(loss, weights, retain_graph=True)))
        after = engine.stats()
        loss.backward()
        results[-1].append(plain([weight.grad for weight in model.parameters()]))
    assert_same(*results)
    assert after.prefetch_hits > before.prefetch_hits
    assert (after.prefetch_discarded > before.prefetch_discarded) == (layers_used < 8)


@pytest.mark.parametrize("foreach", [False, True])
def test_the_norm_of_accumulated_gradients_is_that_of_the_last_sum(cpu_engine, foreach):
    engine, results = cpu_engine("4MiB", accelerator="sim", device_memory="4MiB"), []
    batches = torch.randn(2, 3, 8, 128).to(engine.device)
    for model in twins(engine, mlp(2)):
        results.append([])
        for parts in batches:
            model.zero_grad()
            for x in parts:
                model(x).square().mean().backward()
            results[-1].append(nn.utils.clip_grad_norm_(model.parameters(), 0.01, foreach=foreach))
        results[-1].append([weight.grad for weight in model.parameters()])
    assert_same(*results)
