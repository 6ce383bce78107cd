"""Weights that are packed, shared with the program, or used in an order that never recurs."""

import pytest
import torch
from torch import nn

import offload_core
from offload_core._paging import trace
from offload_core._tensor.unpacked import unpacked
from tests.core.support import adamw, assert_same, mlp, paged, plain, regression_loss, twins


@pytest.mark.parametrize("transposed", [False, True])
def test_a_packed_weight_is_stored_once_it_is_written(any_engine, transposed):
    def unpack(parts):
        values = parts["packed"].float() * parts["scale"]
        return {"weight": values.t() if transposed else values}

    engine = any_engine("64KiB")
    parts = {"packed": torch.randint(-8, 8, (256, 128), dtype=torch.int8), "scale": torch.rand(256, 1)}
    expected, stored = unpack(parts)["weight"], {name: paged(engine, part) for name, part in parts.items()}
    weight = unpacked(unpack, stored, "weight")["weight"]
    assert weight._handle.pending.is_lasting
    weight[3:50].add_(1), expected[3:50].add_(1)
    stored["scale"].zero_()
    assert weight._handle.pending is None
    assert_same(weight, expected)


def test_a_weight_whose_memory_is_shared_is_not_updated_in_backward(any_engine):
    reference, model = twins(any_engine(), mlp(2))
    storage, before = model[0][0].weight.untyped_storage(), plain(reference[0][0].weight)
    shared = torch.empty(0, device=storage.device).set_(storage).view(128, 128)
    optimizers = torch.optim.AdamW(reference.parameters()), adamw(model.parameters(), step_in_backward=True)
    for each, optimizer in zip((reference, model), optimizers, strict=True):
        torch.manual_seed(1)
        regression_loss(each, 0).backward()
        assert_same(shared, before)
        optimizer.step()
    assert_same([shared, model.state_dict()], [reference[0][0].weight, reference.state_dict()])


def test_a_gradient_that_replaces_a_spent_one_cannot_update_twice(cpu_engine):
    model = cpu_engine().offload(nn.Linear(128, 128, bias=False))
    optimizer = adamw(model.parameters(), step_in_backward=True)
    loss = model.weight.sum()  # its backward pass does not read the weight
    loss.backward(retain_graph=True)
    optimizer.zero_grad(), model.zero_grad()
    with pytest.raises(offload_core.OffloadError, match="already updated"):
        loss.backward()


def test_slices_that_never_recur_do_not_fill_the_trace(any_engine, monkeypatch):
    monkeypatch.setattr(trace, "_MAX_USES", 16)
    engine, values = any_engine("64KiB"), torch.randn(256, 128)
    model = engine.offload(nn.Linear(128, 256, bias=False))
    model.forward = lambda row: model.weight[:40].cumsum(0)[-1] + model.weight[row : row + 40].cumsum(0)[-1]
    with torch.no_grad():
        model.weight.copy_(values)
        for row in range(40):
            assert_same(model(row), values[:40].cumsum(0)[-1] + values[row : row + 40].cumsum(0)[-1])
    uses = set(engine._pager.caches.trace._uses.values())
    assert len(uses) <= 17 and all(uses >= set(after) for use in uses for after in use.successors.values())
