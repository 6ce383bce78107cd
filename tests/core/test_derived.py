"""Functions of frozen weights: plain PyTorch's very bits, with nothing written, and values that last."""

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import offload_core
from offload_core._tensor.derived import Derivation
from tests.core.support import KIB, assert_same, hit_rate, is_paged, mlp, paged, plain, twins

WIDTH, EXPERTS, RANK = 128, 8, 2


def is_derived(tensor):
    return is_paged(tensor) and isinstance(tensor._handle.pending, Derivation)


def frozen(tensor):
    return nn.Parameter(tensor, requires_grad=False)


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.scales = (
            frozen(torch.randn(WIDTH, WIDTH) / 11),
            frozen(torch.rand(2 * WIDTH, 1) / 500),
        )
        self.codes = frozen(torch.randint(-127, 128, (WIDTH, WIDTH), dtype=torch.int8))
        self.experts = frozen(torch.randn(EXPERTS, WIDTH // EXPERTS, WIDTH) / 11)
        self.up = nn.Parameter(torch.randn(EXPERTS, WIDTH // EXPERTS, RANK) / 11)
        self.down = nn.Parameter(torch.randn(EXPERTS, RANK, WIDTH) / 11)


def by_experts(x, stack):
    return torch.cat([functional.linear(x, expert) for expert in stack], -1)


def under_autocast(function):
    def forward(x, layer):
        with torch.autocast(x.device.type, torch.bfloat16):
            return function(x, layer).float()

    return forward


FORWARDS = {
    "autocast": under_autocast(lambda x, layer: functional.linear(x, layer.weight)),
    "autocast, transposed": under_autocast(lambda x, layer: x @ layer.weight.t()),
    "dequantised": lambda x, layer: x @ (layer.codes.view(-1, 64).float() * layer.scales).view(WIDTH, WIDTH),
    "dequantised in place": lambda x, layer: (
        x @ layer.codes.float().sub_(1).view(-1, 64).mul_(layer.scales).view(WIDTH, WIDTH)
    ),
    "folded": lambda x, layer: by_experts(x, torch.baddbmm(layer.experts, layer.up, layer.down, alpha=2)),
    "added": lambda x, layer: by_experts(x, layer.experts + layer.up.bmm(layer.down) * 2),
}


@pytest.mark.accelerators_take_turns
@pytest.mark.parametrize("forward", FORWARDS.values(), ids=FORWARDS)
def test_a_pass_has_the_same_bits_and_stores_nothing(any_engine, forward):
    engine, results = any_engine("512KiB"), []
    inputs = torch.randn(8, WIDTH).to(engine.device)
    for layers in twins(engine, nn.ModuleList(Layer() for _ in range(6))):
        engine.release()
        before, x = engine.stats(), inputs.clone().requires_grad_()
        hidden = x
        for layer in layers:
            hidden = forward(hidden, layer).tanh()
        after = engine.stats()
        hidden.sum().backward()
        results.append([hidden, x.grad, [w.grad for w in layers.parameters() if w.grad is not None]])
    assert_same(results[1], results[0])
    for name in ("paged_bytes", "bytes_written", "bytes_downloaded"):
        assert getattr(after, name) == getattr(before, name)


@pytest.fixture
def engine(any_engine):
    engine = any_engine("128KiB")
    engine.ballast = engine.offload(mlp())
    return engine


def update(weight):
    weight = nn.Parameter(weight)
    weight.grad = torch.ones_like(weight)
    offload_core.AdamW([weight], lr=1).step()


WRITES = {
    "add_": lambda weight: weight.add_(1),
    "zero_": lambda weight: weight.zero_(),
    "a row": lambda weight: weight[5].fill_(1),
    "storage": lambda weight: weight.untyped_storage().fill_(0),
    "its own double": lambda weight: weight.copy_(weight * 2),
    "AdamW": update,
}


@pytest.mark.accelerators_take_turns
@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_a_result_keeps_its_values_when_what_it_came_from_is_written(engine, write):
    values, results = torch.randn(300, WIDTH), []
    for weight in (values.to(engine.device, copy=True), paged(engine, values)):
        scales = torch.arange(float(WIDTH)).to(engine.device)
        cast, copy = weight.double(), weight.clone()
        scaled = cast * scales
        assert is_derived(scaled) == is_paged(weight)
        scales.zero_()
        write(weight)
        kept = plain([weight, cast, copy, scaled])
        write(cast)
        results.append([kept, cast, scaled, scaled[7], scaled.t() + 1, scaled.max(), cast + weight[0, 0]])
    assert_same(results[1], results[0], 1e-6)


def test_a_parameter_is_stored_and_lets_go_of_its_source(engine):
    model = engine.offload(mlp().requires_grad_(False))
    before, expected = engine.stats().paged_bytes, plain(model[0][0].weight).half()
    model.half()
    assert not is_derived(nn.Parameter(model[0][0].weight * 2))
    assert engine.stats().paged_bytes == before - 128 * KIB
    assert_same(model[0][0].weight, expected)


def test_a_checkpoint_restores_a_buffer_that_was_derived(engine, tmp_path):
    model = engine.offload(mlp(1).requires_grad_(False))
    model.register_buffer("twice", model[0][0].weight * 2)
    expected = plain(model.twice)
    engine.save_checkpoint(tmp_path / "saved", model)
    model.twice = model[0][0].weight * 3
    engine.load_checkpoint(tmp_path / "saved", model)
    assert_same(model.twice, expected)


def test_the_sources_are_prefetched_also_under_checkpointing(any_engine):
    engine = any_engine("4MiB")
    model = engine.offload(mlp(8, 512).requires_grad_(False))

    def step():
        hidden = torch.ones(2, 512).to(engine.device).requires_grad_()
        with torch.autocast(engine.device.type, torch.bfloat16):
            for layer in model:
                hidden = checkpoint(layer, hidden, use_reentrant=False)
        hidden.sum().backward()

    for _ in range(3):
        step()
    assert hit_rate(engine, step) > 0.85


def test_a_result_does_not_follow_the_default_type(engine):
    weight = torch.randn(WIDTH, WIDTH)
    result, expected = (paged(engine, weight) > 0) * 0.1, (weight > 0) * 0.1
    torch.set_default_dtype(torch.bfloat16)
    try:
        assert_same(result, expected)
    finally:
        torch.set_default_dtype(torch.float32)


def test_nothing_is_derived_while_everything_fits(any_engine):
    assert not is_derived(paged(any_engine("1MiB"), torch.randn(WIDTH, WIDTH)).half())
