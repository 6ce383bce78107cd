"""A hand-written DistributedDataParallel over an engine's model."""

import contextlib
import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import offload_core
from tests.core.support import assert_same, mlp, plain
from tests.ranks.launch import on_ranks, slow
from tests.trainers.support import as_under_torchrun


class WithValueHead(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.body, self.norm, self.head = body, nn.BatchNorm1d(128), nn.Linear(128, 1)

    def forward(self, batch):
        return self.head(self.norm(self.body(batch["x"]))).square().mean()


class Counting(DistributedDataParallel):
    def __init__(self, module, **options):
        super().__init__(module, **options)
        self.calls = 0

    def forward(self, *args):
        self.calls += 1
        return super().forward(*args)


def train(wrapper, rank):
    optimizer = torch.optim.SGD(wrapper.parameters(), lr=0.1, momentum=0.9)
    torch.manual_seed(rank.number)
    for _ in range(3):
        optimizer.zero_grad()
        with wrapper.no_sync():
            wrapper({"x": torch.randn(8, 128)}).backward()
        wrapper({"x": torch.randn(8, 128)}).backward()
        optimizer.step()
    with torch.no_grad():
        return plain([wrapper.eval()({"x": torch.randn(8, 128)}), wrapper.state_dict()])


@pytest.mark.parametrize("accelerator", [slow("cpu"), "sim"])
@on_ranks(2)
def test_it_trains_as_torchs_does_with_parameters_that_no_engine_knows(rank, accelerator):
    torch.manual_seed(rank.number)
    model = WithValueHead(mlp())
    expected = train(DistributedDataParallel(copy.deepcopy(model)), rank)
    as_under_torchrun(rank, leaves_group=True)
    with rank.engine("256KiB", accelerator) as engine:
        engine.offload(model.body)
        wrapper = Counting(
            model.to(engine.device), device_ids=None if accelerator == "cpu" else [engine.device]
        )
        assert_same(train(wrapper, rank), expected, 1e-5)
        assert wrapper.calls == 7 and wrapper.module is model and not hasattr(wrapper, "reducer")
        assert_same(copy.deepcopy(wrapper).state_dict(), expected[1], 1e-5)


@on_ranks(2)
def test_what_needs_a_reducer_is_refused(rank):
    alone, _ = dist.new_subgroups(1)
    init = DistributedDataParallel.__init__
    with rank.engine() as engine:
        model = engine.offload(mlp())
        wrapper = DistributedDataParallel(model)
        with pytest.raises(offload_core.UnsupportedError, match="same number of batches"):
            wrapper.join()
        with pytest.raises(offload_core.UnsupportedError, match="communication hook"):
            wrapper.register_comm_hook(None, print)
        with pytest.raises(offload_core.UnsupportedError, match="only some ranks"):
            DistributedDataParallel(model, process_group=alone)
        model._ddp_params_and_buffers_to_ignore = ["0.0.bias"]
        with pytest.raises(offload_core.UnsupportedError, match=r"0\.0\.bias"):
            DistributedDataParallel(model)
        with rank.engine(distributed=False) as other:
            for module in (mlp(), other.offload(mlp())):
                assert type(DistributedDataParallel(module)) is DistributedDataParallel
    assert DistributedDataParallel.__init__ is init


@on_ranks(2)
def test_no_sync_sends_no_gradients(rank):
    with rank.engine("16MiB", partition_weights=False) as engine:
        wrapper, sent = DistributedDataParallel(engine.offload(mlp())), []
        for context in (wrapper.no_sync, contextlib.nullcontext):
            before = engine.stats().bytes_sent
            with context():
                wrapper(torch.randn(8, 128)).sum().backward()
            sent.append(engine.stats().bytes_sent - before)
        half = sum(weight.nbytes for weight in wrapper.parameters()) / 2
        assert sent[0] < half / 10 and sent[1] > 0.9 * half
