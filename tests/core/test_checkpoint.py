"""Checkpoints: what goes in comes out, and a resumed run is the unbroken one."""

import collections
import functools
import json
import math
import random
import shutil
import struct

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import offload_core
from accelerators import CpuAccelerator
from offload_core import CheckpointError
from offload_core._checkpoint.stream import _row_major_views
from offload_core._checkpoint.values import Encoder, decode
from offload_core._paging.block import Kind
from tests.core import models
from tests.core.support import (
    MIB,
    ROOT,
    advance,
    assert_same,
    file_of,
    is_paged,
    mlp,
    noisy_loss,
    paged,
    peak_memory,
    plain,
    regression_loss,
    reset_peak_memory,
    sample_and_whole,
    train,
)
from tests.fixtures import make_checkpoint
from tests.ranks.launch import launch, slow

OPTIMIZERS = {
    "ours": offload_core.AdamW,
    "ours in backward": functools.partial(offload_core.AdamW, step_in_backward=True, amsgrad=True),
    "AdamW": torch.optim.AdamW,
    "SGD": functools.partial(torch.optim.SGD, lr=0.1, momentum=0.9),
    "NAdam": torch.optim.NAdam,
    "Adagrad": torch.optim.Adagrad,
    "Adafactor": torch.optim.Adafactor,
}


@pytest.mark.accelerators_take_turns
@pytest.mark.parametrize(
    ("kind", "dtype"),
    [
        ("ours", torch.float32),
        *((kind, torch.bfloat16) for kind in OPTIMIZERS),
        *(slow(kind, torch.float32) for kind in OPTIMIZERS if kind != "ours"),
    ],
    ids=str,
)
def test_a_resumed_run_is_the_unbroken_one(any_engine, tmp_path, kind, dtype):
    def start(engine):
        model = engine.offload(mlp(layers=2).to(dtype))
        optimizer = OPTIMIZERS[kind](model.parameters())
        return model, optimizer, torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 3])

    engine = any_engine(min_paged_bytes="4KiB")
    model, optimizer, scheduler = start(engine)
    advance(model, optimizer, 2, scheduler)
    engine.save_checkpoint(tmp_path / "c", model=model, optimizer=optimizer, extra=scheduler.state_dict())
    expected = advance(model, optimizer, 2, scheduler)

    other = any_engine("1MiB", nvme_path=tmp_path / "other")
    for loader, run in ((other, start(other)), (engine, (model, optimizer, scheduler))):
        run[2].load_state_dict(loader.load_checkpoint(tmp_path / "c", model=run[0], optimizer=run[1]))
        assert loader.stats().in_flight == 0
        assert_same(advance(run[0], run[1], 2, run[2]), expected)


def resume_and_advance(rank, backend):
    with rank.engine("2MiB", backend) as engine:
        model = engine.offload(mlp())
        optimizer = offload_core.AdamW(model.parameters())
        engine.load_checkpoint(rank.folder / "c", model, optimizer)
        return advance(model, optimizer, 2)


@pytest.mark.parametrize(("first", "second"), [("cpu", "sim"), ("sim", "cpu")])
def test_resuming_in_a_new_process_on_another_backend(cpu_engine, tmp_path, first, second):
    engine = cpu_engine(accelerator=first, device_memory="1MiB", min_paged_bytes="4KiB")
    model = engine.offload(mlp())
    optimizer = offload_core.AdamW(model.parameters())
    advance(model, optimizer, 2)
    engine.save_checkpoint(tmp_path / "c", model, optimizer)
    (resumed,) = launch(1, tmp_path, resume_and_advance, backend=second)
    assert_same(resumed, advance(model, optimizer, 2))


def test_state_goes_by_name_and_stays_paged_and_exact(cpu_engine, tmp_path):
    def start(order):
        model = engine.offload(mlp().bfloat16())
        groups = [{"params": [p for p in order(list(model.parameters())) if p.dim() == n]} for n in (1, 2)]
        return model, offload_core.AdamW(list(order(groups)))

    engine = cpu_engine()
    model, optimizer = start(list)
    optimizer.param_groups[0].update(lr=np.float64(0.25), label="biases")
    advance(model, optimizer, 2)
    engine.save_checkpoint(tmp_path / "c", model, optimizer)
    twin, twin_optimizer = start(reversed)
    engine.load_checkpoint(tmp_path / "c", twin, twin_optimizer)
    shutil.rmtree(tmp_path / "c")
    engine.release()
    assert [(g["lr"], g.get("label")) for g in twin_optimizer.param_groups] == [
        (1e-3, None),
        (0.25, "biases"),
    ]
    for old, new in zip(model.parameters(), twin.parameters(), strict=True):
        assert_same(twin_optimizer.state[new], optimizer.state[old])
        master = twin_optimizer.state[new]["master"]
        assert master.dtype is torch.float32 and master._handle.block.kind is Kind.OPTIMIZER


def test_groups_whose_scheduled_rates_would_be_swapped_are_refused(cpu_engine, tmp_path):
    def scheduled(order):
        groups = [{"params": [p for p in model.parameters() if p.dim() == n], "lr": n / 10} for n in order]
        return torch.optim.lr_scheduler.LambdaLR(offload_core.AdamW(groups), lambda _: 0.5).optimizer

    engine = cpu_engine()
    model = engine.offload(mlp())
    engine.save_checkpoint(tmp_path / "c", model, scheduled([1, 2]))
    engine.load_checkpoint(tmp_path / "c", model, scheduled([1, 2]))
    with pytest.raises(CheckpointError, match="groups are in another order"):
        engine.load_checkpoint(tmp_path / "c", model, scheduled([2, 1]))


@pytest.mark.parametrize("kinds", [("ours", "AdamW"), ("AdamW", "ours")])
def test_our_adamw_and_torchs_take_each_others_state(cpu_engine, tmp_path, kinds):
    engine = cpu_engine()
    model, twin = (engine.offload(mlp(2).bfloat16()) for _ in kinds)
    optimizer, other = (
        OPTIMIZERS[kind](m.parameters()) for kind, m in zip(kinds, (model, twin), strict=True)
    )
    advance(model, optimizer, 2)
    engine.save_checkpoint(tmp_path, model, optimizer)
    expected = advance(model, optimizer, 1)["weights"]
    engine.load_checkpoint(tmp_path, twin, other)
    assert_same(advance(twin, other, 1)["weights"], expected, tolerance=2e-3)


def test_sparse_momentum_and_state_in_lists(cpu_engine, tmp_path):
    def run(model, optimizer):
        def closure():
            optimizer.zero_grad()
            loss = model(torch.tensor([1, 1, 3])).sin().sum()
            loss.backward()
            return loss

        optimizer.step(closure)
        optimizer.step(closure)
        return plain(dict(model.state_dict()))

    engine = cpu_engine()
    for sparse, kind in (
        (True, OPTIMIZERS["SGD"]),
        (False, functools.partial(torch.optim.LBFGS, max_iter=2)),
    ):
        model, twin = nn.Embedding(5, 4, sparse=sparse), nn.Embedding(5, 4, sparse=sparse)
        optimizer, other = kind(model.parameters()), kind(twin.parameters())
        run(model, optimizer)
        engine.save_checkpoint(tmp_path, model, optimizer)
        engine.load_checkpoint(tmp_path, twin, other)
        assert_same(run(twin, other), run(model, optimizer))


class Awkward(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(301, 67), nn.Linear(67, 301)
        self.head.weight = self.embedding.weight
        self.transposed = nn.Parameter(torch.randn(333, 517).t())
        self.convolution = nn.Conv2d(33, 65, 7).to(memory_format=torch.channels_last)
        shared = torch.randn(50, 40)
        self.left, self.right = nn.Parameter(shared[:, :30]), nn.Parameter(shared[:, 20:])
        self.frozen = nn.Parameter(torch.randn(100_003).half(), requires_grad=False)
        self.scalar, self.empty = (
            nn.Parameter(torch.randn((), dtype=torch.float64)),
            nn.Parameter(torch.ones(0, 3)),
        )
        self.norm = nn.BatchNorm1d(3)
        self.norm(torch.randn(4, 3))
        self.register_buffer("mask", torch.rand(7) > 0.5)
        self.note = {"drawn": random.random(), "history": torch.randn(random.randrange(1, 99))}

    def get_extra_state(self):
        return self.note

    def set_extra_state(self, state):
        self.note = state


@pytest.mark.accelerators_take_turns
@pytest.mark.parametrize("min_paged_bytes", [0, "1GiB"])
def test_every_kind_of_entry_in_a_state_dict(any_engine, tmp_path, min_paged_bytes):
    engine, original = any_engine(min_paged_bytes=min_paged_bytes), Awkward()
    expected = plain(dict(original.state_dict()))
    engine.save_checkpoint(tmp_path / "c", engine.offload(original))
    stored = safetensors.torch.load_file(file_of(tmp_path / "c", "model"))
    assert expected.keys() - stored.keys() == {"head.weight", "_extra_state"}
    assert_same(*({name: each[name] for name in stored.keys() & expected} for each in (stored, expected)))

    model, untied = engine.offload(Awkward()), Awkward()
    untied.head = nn.Linear(67, 301)
    for target in (model, untied):
        with torch.inference_mode():
            engine.load_checkpoint(tmp_path / "c", target)
        assert_same(dict(target.state_dict()), expected)
    assert model.head.weight is model.embedding.weight and model.transposed.stride() == (1, 517)


def test_state_gets_its_weights_strides(cpu_engine, tmp_path):
    def start():
        model = mlp(1)
        model[0][0].weight = nn.Parameter(torch.randn(128, 128).t())
        return engine.offload(model), torch.optim.AdamW(model.parameters(), fused=True)

    engine = cpu_engine()
    first, second = start(), start()
    advance(*first, 1)
    engine.save_checkpoint(tmp_path, *first)
    expected = advance(*first, 1)
    engine.load_checkpoint(tmp_path, *second)
    assert_same(advance(*second, 1), expected)


def test_a_frozen_pretrained_weight_is_written_only_if_it_differs(cpu_engine, tmp_path):
    models.build("gpt2").save_pretrained(tmp_path / "base")
    engine, other = cpu_engine(), cpu_engine()
    model, twin = (
        each.from_pretrained(tmp_path / "base", transformers.GPT2LMHeadModel).requires_grad_(False)
        for each in (engine, other)
    )
    changed = model.transformer.h[0].mlp.c_fc.weight.add_(1)
    engine.save_checkpoint(tmp_path / "c", model)
    other.release()
    before = other.stats().bytes_written
    other.load_checkpoint(tmp_path / "c", twin)
    other.release()
    assert other.stats().bytes_written - before == changed.nbytes
    assert_same(dict(twin.state_dict()), dict(model.state_dict()))


def test_only_the_model_can_be_loaded_and_gradients_go(cpu_engine, tmp_path):
    engine = cpu_engine()
    model, twin = engine.offload(mlp()), engine.offload(mlp())
    optimizer = torch.optim.AdamW(model.parameters())
    expected = train(model, optimizer)["weights"]
    engine.save_checkpoint(tmp_path, torch.compile(model, backend="eager"), optimizer)
    file_of(tmp_path, "optimizer").unlink()
    noisy_loss(twin).backward()
    assert engine.load_checkpoint(tmp_path, twin) is None
    assert_same(dict(twin.state_dict()), expected)
    assert all(parameter.grad is None for parameter in twin.parameters())


def test_a_step_begun_in_backward_is_not_saved_and_a_load_ends_it(cpu_engine, tmp_path):
    engine = cpu_engine()
    model = engine.offload(mlp())
    optimizer = offload_core.AdamW(model.parameters(), step_in_backward=True)
    engine.save_checkpoint(tmp_path, model, optimizer)
    expected = advance(model, optimizer, 2)
    noisy_loss(model).backward()
    with pytest.raises(offload_core.OffloadError, match="already updated"):
        engine.save_checkpoint(tmp_path, model, optimizer)
    engine.load_checkpoint(tmp_path, model, optimizer)
    assert_same(advance(model, optimizer, 2), expected)


def save_and_load(rank):
    def start():
        with engine.init():
            model = mlp(layers=1, width=4096)
        return model, offload_core.AdamW(model.parameters())

    with rank.engine("16MiB", min_paged_bytes="64KiB") as engine:
        first, second = start(), start()
        regression_loss(first[0], 0, 4096).backward()
        first[1].step()
        engine.release()
        resting, before = reset_peak_memory(), engine.stats()
        engine.save_checkpoint(rank.folder, *first)
        engine.load_checkpoint(rank.folder, *second)
        traffic = (engine.stats()[name] - before[name] for name in ("bytes_read", "bytes_written"))
        return peak_memory() - resting, *traffic


def test_saving_and_loading_stay_inside_the_budget(tmp_path):
    ((growth, read, written),) = launch(1, tmp_path, save_and_load)
    assert growth < 32 * MIB and read < 194 * MIB and written < 194 * MIB  # the state is 192 MiB


LEAVES = st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.binary()
KEYS = st.integers() | st.text() | st.tuples(st.integers(), st.binary()) | st.none()
VALUES = st.recursive(
    LEAVES,
    lambda inner: (
        st.lists(inner)
        | st.lists(inner).map(tuple)
        | st.dictionaries(KEYS, inner)
        | st.dictionaries(KEYS, inner).map(collections.OrderedDict)
        | st.dictionaries(KEYS, st.integers()).map(collections.Counter)
    ),
    max_leaves=10,
)


@sample_and_whole("examples", 30, 300)
def test_plain_values_survive_strict_json(examples):
    @settings(derandomize=True, deadline=None, max_examples=examples)
    @given(VALUES)
    def check(value):
        text = json.dumps(Encoder().encode(value, "extra", "extra"), allow_nan=False)
        assert repr(decode(json.loads(text), None)) == repr(value)

    check()


@settings(derandomize=True, deadline=None, max_examples=100)
@given(st.lists(st.integers(1, 4), min_size=1, max_size=4), st.data())
def test_any_run_of_elements_is_found_whatever_the_strides(shape, data):
    tensor = torch.arange(math.prod(shape) * 2).view(*shape, 2)[..., 0]
    tensor = tensor.permute(data.draw(st.permutations(range(len(shape)))))
    start = data.draw(st.integers(0, tensor.numel() - 1))
    stop = data.draw(st.integers(start + 1, tensor.numel()))
    found = torch.cat([view.flatten() for view in _row_major_views(tensor, start, stop)])
    assert found.equal(tensor.flatten()[start:stop])


def test_extra_comes_back_exactly(any_engine, tmp_path):
    engine = any_engine()
    tensors = {
        "a.b": torch.randn(3, 5).t(),
        "a": {"b": torch.arange(3).to(engine.device)},
        "conjugate": torch.randn(4, dtype=torch.complex64).conj(),
        "average": paged(engine, torch.randn(300, 300))[100:],
    }
    numbers = [-math.nan, -0.0, math.inf, 10**5000, np.float32(0.1), {"tensor": 1, (1, 2): b"\xff"}]
    engine.save_checkpoint(tmp_path, nn.Identity(), extra=(tensors, numbers))
    loaded_tensors, loaded = engine.load_checkpoint(tmp_path, nn.Identity())
    assert_same(loaded_tensors, tensors)
    assert is_paged(loaded_tensors["average"]) and loaded_tensors["a"]["b"].device == engine.device
    assert struct.pack("2d", *loaded[:2]) == struct.pack("2d", *numbers[:2]) and loaded[2:] == numbers[2:]
    assert list(map(type, loaded)) == list(map(type, numbers))


def circular():
    items = []
    items.append(items)
    return items


@pytest.mark.parametrize(
    ("extra", "pattern"),
    [
        ({"a": [0, len]}, r"extra\['a'\]\[1\] .* builtin_function"),
        ({frozenset(): 1}, "a key of extra .* frozenset"),
        ([torch.empty(2, device="meta")], r"extra\[0\] .* on meta"),
        (torch.zeros(2, dtype=torch.complex128), "complex128"),
        (collections.defaultdict(int), "defaultdict"),
        (circular(), "contains itself"),
    ],
)
def test_other_values_are_refused_before_anything_is_written(cpu_engine, tmp_path, extra, pattern):
    with pytest.raises(CheckpointError, match=pattern):
        cpu_engine().save_checkpoint(tmp_path / "c", mlp(1), extra=extra)
    assert not (tmp_path / "c").exists()


def test_a_version_1_checkpoint_still_loads(cpu_engine):
    engine = cpu_engine()
    model, optimizer = make_checkpoint.build(engine)
    extra = engine.load_checkpoint(ROOT / "tests/fixtures/checkpoint-v1", model, optimizer)
    assert_same(extra.pop("tensor"), torch.arange(3))
    assert repr(extra) == repr(make_checkpoint.PLAIN_EXTRA)
    assert_same(model.head.weight, make_checkpoint.ramp(model.head.weight, 0).bfloat16())
    for offset, name in enumerate(make_checkpoint.STATE_NAMES, 1):
        assert_same(optimizer.state[model.head.weight][name], make_checkpoint.ramp(model.head.weight, offset))
    assert optimizer.param_groups[0]["lr"] == 0.125
    assert (random.random(), np.random.random()) == (
        random.Random(7).random(),
        np.random.RandomState(7).random(),
    )
    assert torch.rand(3).equal(torch.rand(3, generator=torch.Generator().manual_seed(7)))


def test_checkpoints_use_the_engines_io_settings(cpu_engine, tmp_path, monkeypatch):
    io, given, make = {"queue_depth": 3, "block_size": 4096}, [], CpuAccelerator.aio_handle
    engine = cpu_engine(io=io)
    model = engine.offload(mlp(2))
    monkeypatch.setattr(CpuAccelerator, "aio_handle", lambda cpu, **io: given.append(io) or make(cpu, **io))
    engine.save_checkpoint(tmp_path / "saved", model)
    engine.load_checkpoint(tmp_path / "saved", model)
    assert given == [io, io]
