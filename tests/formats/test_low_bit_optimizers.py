"""The 8-bit optimizers of bitsandbytes and torchao give their own numbers, from paged state."""

import copy

import pytest
import torch
from torch import nn

from offload_core._integrations import low_bit_optimizers
from offload_core._tensor.weights import is_wrapper, with_parts
from tests.core.support import assert_same, is_paged, mlp, plain, regression_loss, twins
from tests.ranks.launch import launch


def optimizer_of(library, model):
    return pytest.importorskip(f"{library}.optim").AdamW8bit(model.parameters(), lr=1e-2)


def state_of(optimizer):
    named = [
        (f"{n} {key}", value)
        for n, state in optimizer.state_dict()["state"].items()
        for key, value in state.items()
    ]
    named += [
        (f"{name} {key}", inner)
        for name, value in named
        if isinstance(value, dict)
        for key, inner in value.items()
    ]
    parts = with_parts((name, value) for name, value in named if isinstance(value, torch.Tensor))
    return {name: part for name, part in parts if not is_wrapper(part)}


def train(model, optimizer, steps=3, width=256):
    torch.manual_seed(1)
    for step in range(steps):
        optimizer.zero_grad()
        regression_loss(model, step, width).backward()
        optimizer.step()
    return plain([model.state_dict(), state_of(optimizer)])


libraries = pytest.mark.parametrize("library", ["bitsandbytes", "torchao"])


@libraries
@pytest.mark.parametrize("in_tiles", [False, True])
def test_the_numbers_are_the_librarys_own(any_engine, library, in_tiles, monkeypatch):
    if in_tiles:
        monkeypatch.setattr(low_bit_optimizers, "_MIN_TILE_ELEMENTS", 1)
    model = nn.Sequential(mlp(2, 256), nn.Linear(256, 50), nn.Linear(50, 101))
    expected, actual = twins(any_engine("2MiB" if not in_tiles else "1MiB"), model)
    optimizer = optimizer_of(library, actual)
    assert_same(train(actual, optimizer), train(expected, optimizer_of(library, expected)))
    large = [part for part in state_of(optimizer).values() if part.nbytes >= 8192]
    assert large and all(map(is_paged, large))


@pytest.mark.parametrize("name", ["PagedAdamW8bit", "PagedAdamW32bit"])
def test_the_engine_stands_in_for_unified_memory(any_engine, name, monkeypatch):
    optimizers, engine = pytest.importorskip("bitsandbytes.optim"), any_engine("8MiB")
    monkeypatch.setattr(optimizers.optimizer, "_PAGED_DEVICE_TYPES", {engine.device.type}, raising=False)
    expected, actual = twins(engine, mlp(1, 512))
    optimizer = getattr(optimizers, name)(actual.parameters())
    reference = getattr(optimizers, name.removeprefix("Paged"))(expected.parameters())
    assert_same(train(actual, optimizer, width=512), train(expected, reference, width=512))
    assert is_paged(optimizer.state[actual[0][0].weight]["state1"])


def test_a_convolution_with_its_channels_last(cpu_engine):
    models = twins(cpu_engine(), nn.Conv2d(32, 32, 3).to(memory_format=torch.channels_last))
    for model in models:
        optimizer = optimizer_of("bitsandbytes", model)
        model(torch.ones(1, 32, 4, 4)).square().sum().backward()
        optimizer.step()
    assert_same(*(model.weight for model in models))


@pytest.mark.slow
def test_torchao_compiles_its_update(cpu_engine):
    expected, actual = twins(cpu_engine("2MiB"), mlp(1, 256))
    assert_same(*(train(model, optimizer_of("torchao", model)) for model in (actual, expected)))


@libraries
def test_resuming(cpu_engine, library, tmp_path):
    engine = cpu_engine("2MiB")
    model, resumed = (engine.offload(mlp(2, 256)) for _ in range(2))
    optimizer, fresh = optimizer_of(library, model), optimizer_of(library, resumed)
    train(model, optimizer)
    engine.save_checkpoint(tmp_path / "saved", model, optimizer)
    engine.load_checkpoint(tmp_path / "saved", resumed, fresh)
    assert_same(train(resumed, fresh), train(model, optimizer))
    assert all(is_paged(part) for part in state_of(fresh).values() if part.nbytes >= 8192)


def on_a_rank(rank, library):
    with rank.engine("2MiB") as engine, torch.compiler.set_stance("force_eager"):
        expected = mlp(2, 256)
        actual = engine.offload(copy.deepcopy(expected))
        assert_same(*(train(model, optimizer_of(library, model))[0] for model in (actual, expected)), 1e-6)


@pytest.mark.slow
@libraries
def test_on_two_ranks(library, tmp_path):
    pytest.importorskip(library)
    launch(2, tmp_path, on_a_rank, library=library)
