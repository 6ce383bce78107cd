"""Ops on paged tensors, against the same ops on plain ones."""

import json
import logging
import subprocess
import sys

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional

from tests.core.support import KIB, ROOT, assert_same, is_paged, paged, plain, sample_and_whole


@pytest.mark.usefixtures("uncollected_processes")
@sample_and_whole("stride", 11, 1)
def test_torchs_own_samples_of_its_ops(tmp_path, stride):
    command = [sys.executable, "-m", "tests.core.op_sweep", tmp_path, "2", str(stride)]
    report = json.loads(subprocess.check_output(command, cwd=ROOT).splitlines()[-1])
    # These two raise: one resizes its target in place, and one reads its indices by address.
    assert set(report["failures"]) <= {"addbmm.", "tensor_split."}, report["failures"]
    assert report["compared"] > 1000 / stride


# Each gets a paged 300 x 200 matrix, which is larger than the budget, and a way to make plain operands.
OVERSIZE = {
    "scale": lambda w, new: w * 2 + w,
    "promote": lambda w, new: w.double() * torch.tensor(3) > 1,
    "broadcast row": lambda w, new: w * new(200),
    "broadcast column": lambda w, new: w.t() / new(200, 1),
    "with a plain twin": lambda w, new: torch.where(w > 0, w, new(300, 200)),
    "strided": lambda w, new: w[::2, 5:].mul_(3),
    "convert": lambda w, new: w.t().to(torch.bfloat16),
    "stack": lambda w, new: torch.stack([w, w]),
    "cat": lambda w, new: torch.cat([w, w[:, :50]], dim=1),
    "full_like": lambda w, new: torch.full_like(w, 3, dtype=torch.int16),
    "masked": lambda w, new: w.index_put_((w < 0,), torch.tensor(2.0)),
    "foreach": lambda w, new: torch._foreach_add([w, new(3)], [1.0, 2.0]),
    "norm": lambda w, new: [w.norm(), w.norm(dim=0), w.sum(), w.max(dim=1).indices, torch._foreach_norm([w])],
    "equal": lambda w, new: [torch.equal(w, w.clone()), torch.equal(w, w + 1)],
    "linear": lambda w, new: functional.linear(new(2, 5, 200), w, new(300)),
    "inner split": lambda w, new: torch.addmm(new(200), new(5, 300), w, beta=2, alpha=0.5),
    "on the left": lambda w, new: [w @ new(200, 5), w.t() @ new(300, 5), w @ new(200)],
    "with itself": lambda w, new: w.t() @ w,
    "batched": lambda w, new: torch.bmm(new(3, 4, 100), w.view(3, 100, 200)),
    "embedding": lambda w, new: functional.embedding(new(4, 9).mul(50).long().abs(), w),
    "bag": lambda w, new: functional.embedding_bag(new(4, 9).mul(50).long().abs(), w),
    "index": lambda w, new: [w[new(20).mul(50).long()], w[100:].index_select(0, new(20).mul(30).int().abs())],
}


@pytest.mark.accelerators_take_turns
@pytest.mark.parametrize("name", OVERSIZE)
def test_ops_larger_than_the_budget_need_no_more_memory(any_engine, caplog, name):
    engine, values = any_engine("128KiB"), torch.randn(300, 200)
    results = []
    for matrix in (values.clone().to(engine.device), paged(engine, values)):
        torch.manual_seed(2)
        results.append([OVERSIZE[name](matrix, lambda *shape: torch.randn(shape).to(engine.device)), matrix])
    assert not caplog.records
    assert_same(*results, tolerance=1e-4)


def test_half_precision_tiles_add_up_in_fp32(cpu_engine):
    matrix, rows = torch.randn(4000, 64).bfloat16(), torch.randn(4, 4000).bfloat16()
    actual = rows @ paged(cpu_engine("128KiB"), matrix)
    assert_same(actual, (rows.float() @ matrix.float()).bfloat16(), tolerance=2**-7)


def test_any_other_oversize_op_warns_once_with_the_size(any_engine, caplog):
    engine, values = any_engine("128KiB"), torch.randn(256, 256)
    tensor = paged(engine, values)
    with caplog.at_level(logging.WARNING):
        assert_same(tensor.sort().values, values.sort().values)
        tensor.tril_()
    assert_same(tensor, values.tril())
    (record,) = caplog.records
    assert "256.0 KiB" in record.message and "128.0 KiB" in record.message


def test_a_lookup_reads_only_its_rows(cpu_engine):
    engine = cpu_engine("16MiB")
    table = engine.offload(nn.Embedding(10_000, 256))
    engine.release()
    table(torch.tensor([[7, 8, 9000, 7]]))
    assert engine.stats().bytes_read == 3 * 4 * KIB  # each with the rest of the bytes under its checksum
    engine.release()
    with pytest.raises(IndexError):
        table(torch.tensor([10_000]))


def test_a_table_that_fits_stops_being_read(cpu_engine):
    engine = cpu_engine("16MiB")
    table = engine.offload(nn.Embedding(10_000, 256))
    engine.release()
    readings = [(table(torch.randint(10_000, (9,))), engine.stats().bytes_read)[1] for _ in range(4)]
    assert readings[1] == readings[3]


def test_only_routed_experts_are_read(cpu_engine):
    engine, values = cpu_engine("16MiB"), torch.randn(8, 128, 64)
    experts, rows = paged(engine, values), torch.randn(5, 64)
    offsets = torch.tensor([0, 0, 2, 2, 2, 2, 5, 5], dtype=torch.int32)
    engine.release()
    actual = torch._grouped_mm(rows, experts.transpose(1, 2), offsets)
    assert engine.stats().bytes_read == 2 * values[0].nbytes
    assert_same(actual, torch.cat([rows[:2] @ values[2].t(), rows[2:] @ values[6].t()]))


def test_an_op_that_fails_leaves_the_tensor_as_it_was(any_engine):
    engine, values = any_engine(), torch.randn(64, 64)
    tensor = paged(engine, values)
    engine.release()
    with pytest.raises(RuntimeError):
        tensor.uniform_(1, 0)
    with pytest.raises(RuntimeError):
        tensor.copy_(torch.ones(3))
    assert_same(tensor, values)


def test_tensors_of_two_engines_meet_in_one_op(cpu_engine):
    first, second = torch.randn(2, 300, 200)
    assert_same(paged(cpu_engine(), first).add_(paged(cpu_engine("64KiB"), second)), first + second)


def middle_of(tensor, choice):
    dim = choice % tensor.dim()
    start = choice % tensor.size(dim)
    return tensor.narrow(dim, start // 2, tensor.size(dim) - start)


ACTIONS = {
    "narrow": lambda t, other, choice: middle_of(t, choice),
    "step": lambda t, other, choice: t[..., :: 1 + choice % 3],
    "select": lambda t, other, choice: t[choice % len(t)] if t.dim() > 1 else t,
    "transpose": lambda t, other, choice: t.transpose(0, -1),
    "reshape": lambda t, other, choice: t.reshape(-1),
    "clone": lambda t, other, choice: t.clone(),
    "cast": lambda t, other, choice: t.to([torch.float64, torch.float32][choice % 2]),
    "negate": lambda t, other, choice: -t,
    "add": lambda t, other, choice: t.add_(choice),
    "fill": lambda t, other, choice: t.fill_(choice),
    "zero": lambda t, other, choice: t.zero_(),
    "copy": lambda t, other, choice: t.copy_(torch.arange(t.numel()).view(t.shape) % 1000),
    "mix": lambda t, other, choice: t.sub_(other.clone()) if t.shape == other.shape else t,
    "reverse": lambda t, other, choice: t.copy_(t.flip(0)),
    "address": lambda t, other, choice: t if t.untyped_storage().data_ptr() else None,
}
STEPS = st.tuples(st.sampled_from([*ACTIONS, "release", "forget"]), *[st.integers(0, 999)] * 3)


@sample_and_whole("examples", 15, 100)
def test_any_sequence_of_views_writes_and_evictions(any_engine, examples):
    @settings(max_examples=examples, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
    @given(st.lists(STEPS, min_size=10, max_size=40), st.sampled_from(["64KiB", "200KiB", "4MiB"]))
    def check(steps, budget):
        follow_steps(any_engine, steps, budget)

    check()


def follow_steps(any_engine, steps, budget):
    with any_engine(budget) as engine:
        seeds = [torch.arange(float(rows * 130)).view(rows, 130) for rows in (7, 150, 150)]
        pairs = [(seed.clone().to(engine.device), paged(engine, seed)) for seed in seeds]
        for action, first, second, choice in steps:
            target, other = pairs[first % len(pairs)], pairs[second % len(pairs)]
            if action == "release":
                engine.release()
            elif action == "forget":
                pairs = [pair for pair in pairs if pair is not target] or pairs
            else:
                pairs.append(tuple(ACTIONS[action](t, o, choice) for t, o in zip(target, other, strict=True)))
            assert engine.stats().host_bytes <= engine._pager.settings.host_bytes
        assert any(is_paged(tensor) for _, tensor in pairs) or len(pairs) < 3
        for expected, actual in pairs:
            assert torch.equal(plain(actual), plain(expected))
