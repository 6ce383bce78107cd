"""What is put off, fused or skipped to save disk traffic changes no number."""

import functools
import gc
import re

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import offload_core
from tests.core.support import (
    Tied,
    adamw,
    assert_same,
    kernel_figure,
    mlp,
    plain,
    random_input,
    regression_loss,
    train,
    twins,
)
from tests.ranks.launch import slow

early = functools.partial(adamw, step_in_backward=True)


def step(model, optimizer, clip=None, width=128):
    regression_loss(model, 0, width).backward()
    if clip:
        nn.utils.clip_grad_norm_(model.parameters(), clip)
    optimizer.step()
    optimizer.zero_grad()


@pytest.mark.parametrize(("build", "clip", "limit"), [(adamw, 1e-3, 38), (early, None, 28)])
def test_disk_bytes_for_each_parameter(cpu_engine, build, clip, limit):
    engine = cpu_engine("8MiB", min_paged_bytes="4KiB")
    model = engine.offload(mlp(128, 256))
    optimizer, readings = build(model.parameters()), []
    for _ in range(4):
        step(model, optimizer, clip, 256)
        readings.append(kernel_figure("io", "read_bytes") + kernel_figure("io", "write_bytes"))
    assert 20 < (readings[3] - readings[2]) / (128 * 256 * 256) <= limit


def test_a_budget_that_holds_most_of_the_state_saves_most_of_the_writes(cpu_engine):
    engine = cpu_engine("26MiB", min_paged_bytes="4KiB")
    model = engine.offload(mlp(32, 256))
    optimizer, readings = adamw(model.parameters()), []
    for _ in range(5):
        step(model, optimizer, 1e-3, 256)
        readings.append(kernel_figure("io", "write_bytes"))
    # The state is 32 MiB. What does not fit must be written, and so is the quarter that is kept clean.
    assert 6 << 20 <= (readings[4] - readings[2]) / 2 < 15 << 20


def test_inference_keeps_most_of_the_budget_cached(cpu_engine):
    engine = cpu_engine("8MiB", min_paged_bytes="4KiB")
    model, readings = engine.offload(mlp(64, 256)), []
    with torch.no_grad():
        for _ in range(26):
            regression_loss(model, 0, 256)
            readings.append(kernel_figure("io", "read_bytes"))
    # The weights are 16 MiB. Looking a third of the budget ahead, as training does, would read 9.7 MiB.
    assert 8 << 20 <= (readings[25] - readings[1]) / 24 < 9.3 * 2**20


@pytest.mark.parametrize("foreach", [False, True])
def test_clipping_costs_no_io(any_engine, foreach):
    engine = any_engine()
    reference, model = twins(engine, mlp(8))
    for _ in range(2):
        norms = []
        for network in (reference, model):
            torch.manual_seed(1)
            network.zero_grad()
            regression_loss(network, 0).backward()
            before = engine.stats()
            norms.append(
                nn.utils.clip_grad_norm_(
                    network.parameters(), 1e-3, foreach=foreach and engine.device.type == "cpu"
                )
            )
    after = engine.stats()
    assert (after.bytes_read, after.bytes_written) == (before.bytes_read, before.bytes_written)
    assert_same(*norms)
    assert_same([p.grad for p in model.parameters()], [p.grad for p in reference.parameters()])


def test_dropped_gradients_go_at_once(cpu_engine):
    engine = cpu_engine()
    model = engine.offload(mlp())
    weights = engine.stats().paged_bytes
    gc.disable()
    try:
        regression_loss(model, 0).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1e-3)
        model.zero_grad()
        assert engine.stats().paged_bytes == weights
    finally:
        gc.enable()


def first(model):
    return model[0][0].weight


# Each runs between one call of the loop and the next, and what it returns is compared too.
MEDDLING = {
    "read the gradient": lambda model, optimizer: first(model).grad.sum(),
    "norm again": lambda model, optimizer: first(model).grad.norm(),
    "edit the gradient": lambda model, optimizer: (
        first(model).grad[3].fill_(9).sum() + first(model).grad.norm()
    ),
    "scale twice": lambda model, optimizer: first(model).grad.mul_(0.3).mul_(torch.tensor(0.7)).sum(),
    "scale a row": lambda model, optimizer: first(model).grad[1].mul_(0.5).sum(),
    "zero the gradient": lambda model, optimizer: optimizer.zero_grad(set_to_none=False),
    "edit through numpy": lambda model, optimizer: first(model).grad.numpy().__imul__(2).sum(),
    "look up a row": lambda model, optimizer: first(model).detach()[torch.tensor([5])],
    "edit the weight": lambda model, optimizer: first(model).data.mul_(0.5).sum(),
    "zero the weight": lambda model, optimizer: first(model).data.zero_().sum(),
    "replace the weight": lambda model, optimizer: setattr(first(model), "data", torch.ones(128, 128) / 99),
    "read the state": lambda model, optimizer: optimizer.state_dict()["state"],
    "change the rate": lambda model, optimizer: optimizer.param_groups[0].update(lr=0.05),
    "step again": lambda model, optimizer: optimizer.step(),
    "accumulate": lambda model, optimizer: regression_loss(model, 0).backward(),
}


def when_it_matters(meddling):
    """Clipping puts off work on gradients, and a step puts off work on weights and state."""
    if meddling in ("edit the gradient", "zero the gradient", "accumulate"):
        return "backward", "clip", "step"
    return ("clip",) if re.search("gradient|norm|scale|numpy", meddling) else ("step",)


@pytest.mark.parametrize(
    ("meddling", "after"),
    [
        (meddling, after) if after in when_it_matters(meddling) else slow(meddling, after)
        for meddling in MEDDLING
        for after in ("backward", "clip", "step")
    ],
)
def test_nothing_sees_work_that_was_put_off(cpu_engine, meddling, after):
    results = []
    for model, build in zip(twins(cpu_engine(), mlp(3)), (torch.optim.AdamW, adamw), strict=True):
        torch.manual_seed(1)
        optimizer, seen = build(model.parameters()), []
        for _ in range(3):
            calls = {
                "backward": regression_loss(model, 0).backward,
                "clip": functools.partial(nn.utils.clip_grad_norm_, list(model.parameters()), 1e-3),
                "step": optimizer.step,
            }
            for name, call in calls.items():
                seen.append(call())
                if name == after:
                    seen.append(plain(MEDDLING[meddling](model, optimizer)))
            optimizer.zero_grad()
        results.append([seen, model.state_dict(), optimizer.state_dict()["state"]])
    assert_same(*results)


def test_an_array_over_a_weight_sees_the_step_at_once(cpu_engine):
    arrays = []
    for model, build in zip(twins(cpu_engine(), mlp()), (torch.optim.AdamW, adamw), strict=True):
        torch.manual_seed(1)
        arrays.append(first(model).detach().numpy())
        step(model, build(model.parameters()), clip=1e-3)
    assert (arrays[0] == arrays[1]).all()


class Checkpointed(nn.Module):
    def __init__(self, reentrant, layers):
        super().__init__()
        self.reentrant, self.layers = reentrant, layers

    def forward(self, x):
        x.requires_grad_()
        for layer in self.layers:
            x = checkpoint(layer, x, use_reentrant=self.reentrant)
        return x


@pytest.mark.accelerators_take_turns
@pytest.mark.parametrize("set_to_none", [True, False])
@pytest.mark.parametrize(
    "build", [mlp, Tied, lambda: Checkpointed(True, mlp(2)), lambda: Checkpointed(False, mlp(2))]
)
def test_step_in_backward_gives_the_same_numbers(any_engine, build, set_to_none):
    results = []
    models = twins(any_engine(min_paged_bytes="4KiB"), build())
    for model, optimizer_class in zip(models, (torch.optim.AdamW, early), strict=True):
        torch.manual_seed(1)
        optimizer = optimizer_class(model.parameters())
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda index: 1 / (1 + index))
        for _ in range(3):
            regression_loss(model, 0).backward()
            optimizer.step()
            schedule.step()
            optimizer.zero_grad(set_to_none)
            optimizer.load_state_dict(optimizer.state_dict())
        results.append([model.state_dict(), optimizer.state_dict()["state"]])
    assert_same(*results)


def test_step_in_backward_keeps_masters_and_stores_no_gradient(cpu_engine):
    engine = cpu_engine()
    models = [engine.offload(copy) for copy in twins(cpu_engine(min_paged_bytes="1GiB"), mlp().bfloat16())]

    def loss_of(model, _):
        return model(random_input(model, 8, 128).bfloat16()).float().sum()

    expected = train(models[0], adamw(models[0].parameters()), loss_of)
    optimizer = early(models[1].parameters())
    torch.manual_seed(1)
    for _ in range(3):
        optimizer.zero_grad()
        loss_of(models[1], 0).backward()
        stored = engine.stats().paged_bytes
        optimizer.step()
    optimizer.zero_grad()
    assert engine.stats().paged_bytes == stored
    assert_same(
        [models[1].state_dict(), optimizer.state_dict()["state"]], [expected["weights"], expected["state"]]
    )


CANNOT = {
    "clip": lambda model, optimizer, loss: nn.utils.clip_grad_norm_(model.parameters(), 1.0),
    "accumulate": lambda model, optimizer, loss: regression_loss(model, 0).backward(),
    "second backward": lambda model, optimizer, loss: loss.backward(),
    "skip the step": lambda model, optimizer, loss: (optimizer.zero_grad(), regression_loss(model, 0)),
    "drop the gradients": lambda model, optimizer, loss: (optimizer.zero_grad(), optimizer.step()),
    "late rate": lambda model, optimizer, loss: (optimizer.param_groups[0].update(lr=1), optimizer.step()),
    "never zero": lambda model, optimizer, loss: (optimizer.step(), regression_loss(model, 0).backward()),
    "read the state": lambda model, optimizer, loss: plain(optimizer.state_dict()["state"]),
    "replace a weight": lambda model, optimizer, loss: (
        setattr(first(model), "data", torch.ones(128, 128)),
        optimizer.step(),
    ),
    "save": lambda model, optimizer, loss: plain(model.state_dict()),
}


@pytest.mark.parametrize("attempt", CANNOT)
def test_step_in_backward_raises_where_it_would_differ(cpu_engine, attempt):
    model = cpu_engine().offload(mlp())
    optimizer, loss = early(model.parameters()), regression_loss(model, 0)
    loss.backward(retain_graph=True)
    with pytest.raises(RuntimeError, match=r"step_in_backward|modified by an inplace"):
        CANNOT[attempt](model, optimizer, loss)


def test_step_in_backward_refuses_a_weight_shared_by_reentrant_checkpoints(cpu_engine):
    model = cpu_engine().offload(Checkpointed(True, nn.ModuleList([nn.Linear(128, 128)] * 2)))
    optimizer = early(model.parameters())
    with pytest.raises(offload_core.OffloadError, match="step_in_backward"):
        step(model, optimizer)
