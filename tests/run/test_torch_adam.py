"""torch's Adam and AdamW on the streamed path, as `offload run` has them."""

import copy
import functools

import pytest
import torch

from offload_core._optim.torch_adam import streamed_step
from tests.core.conftest import any_engine, cpu_engine, seed
from tests.core.support import assert_same, mlp, outcome, train, twins

__all__ = ["any_engine", "cpu_engine", "seed"]


class Streamed(torch.optim.Adam):
    def step(self, closure=None):
        return streamed_step(torch.optim.Adam.step, self, closure)


AdamW = functools.partial(Streamed, weight_decay=0.01, decoupled_weight_decay=True)


def loss_of(model, step):
    weight = next(model.parameters())
    return (model(torch.randn(8, 128).to(weight.device, weight.dtype)).float() - 0.3).square().mean()


def engine_of(make):
    return make("512KiB", min_paged_bytes="16KiB")


@pytest.mark.accelerators_take_turns
@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        (torch.float32, {}),
        (torch.bfloat16, {"fused": True}),
        (torch.bfloat16, {"foreach": True}),
        (torch.bfloat16, {"amsgrad": True, "maximize": True}),
        (torch.float32, {"lr": torch.tensor(1e-3)}),
    ],
    ids=str,
)
def test_numbers_and_state_are_torchs(any_engine, dtype, options):
    reference, model = twins(engine_of(any_engine), mlp(4).to(dtype))
    theirs, ours = torch.optim.AdamW(reference.parameters(), **options), AdamW(model.parameters(), **options)
    assert_same(train(model, ours, loss_of, clip=0.01), train(reference, theirs, loss_of, clip=0.01))
    assert ours.state_dict()["param_groups"] == theirs.state_dict()["param_groups"]
    assert list(ours.state_dict()["state"][0]) == list(theirs.state_dict()["state"][0])

    saved = copy.deepcopy([ours.state_dict(), theirs.state_dict()])
    theirs.load_state_dict(torch.utils._pytree.tree_map_only(torch.Tensor, _plain, saved[0]))
    ours.load_state_dict(saved[1])
    assert_same(train(model, ours, loss_of, steps=1), train(reference, theirs, loss_of, steps=1))


def _plain(tensor):
    return torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor)


def test_adam_adds_its_decay_to_the_gradient_and_takes_a_closure(any_engine):
    results = []
    for model, make in zip(twins(engine_of(any_engine), mlp()), (torch.optim.Adam, Streamed), strict=True):
        optimizer = make(model.parameters(), weight_decay=0.1)

        def closure(model=model):
            (loss := loss_of(model, 0)).backward()
            return loss

        torch.manual_seed(0)
        results.append([[optimizer.step(closure) for _ in range(2)], outcome(model, optimizer)])
    assert_same(*results)


def test_a_scaler_skips_and_unscales_as_it_does_for_plain_weights(cpu_engine):
    results = []
    for model, make in zip(twins(engine_of(cpu_engine), mlp()), (torch.optim.AdamW, AdamW), strict=True):
        optimizer, scaler = make(model.parameters(), fused=True), torch.amp.GradScaler("cpu")
        train(model, optimizer, steps=1)
        for factor in (1, torch.inf, 1):
            optimizer.zero_grad()
            scaler.scale(loss_of(model, 0) * factor).backward()
            scaler.step(optimizer)
            scaler.update()
        results.append(outcome(model, optimizer))
    assert_same(*results)


def test_a_clipped_step_moves_fewer_bytes_than_torchs_own(cpu_engine):
    traffic = []
    for make in (AdamW, torch.optim.AdamW):
        engine = engine_of(cpu_engine)
        model = engine.offload(mlp(12))
        train(model, make(model.parameters(), fused=True), steps=4, clip=0.01)
        traffic.append(engine.stats().bytes_read + engine.stats().bytes_written)
    assert traffic[0] < 0.98 * traffic[1]  # about 0.945, and prefetching moves it by a percent
