"""What a steady step asks of the device's communicator, counted on sim, which is as strict as NCCL."""

import contextlib
import pickle
import time
from collections import Counter
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import transformers
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from accelerators import resolve_accelerator
from offload_core._ranks import budget, schedule
from offload_core._ranks.param import set_requires_gradient_sync
from offload_core._tensor.lazy.tensor import is_lazy
from offload_core._torch_private import TorchDispatchMode
from tests.core.support import KIB, MIB, assert_same, mlp, outcome, plain
from tests.ranks.launch import on_ranks, slow
from tests.ranks.oracle import (
    TOLERANCE,
    WIDTH,
    Branches,
    adamw,
    assert_trains_alike,
    built_on_each_rank,
    ours,
    random_path_loss,
    squared_error,
    train,
)

LAYERS = 3


def llama(vocabulary=256):
    config = transformers.LlamaConfig(
        vocab_size=vocabulary,
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=LAYERS,
        num_attention_heads=2,
        use_cache=False,
    )
    return transformers.LlamaForCausalLM(config)


def language_loss(model, step, rank, length=8):
    tokens = torch.randint(256, (1, length)).to(model.device)
    return model(tokens, labels=tokens).loss


def wide_loss(model, step=0, rank=0):
    weight = next(model.parameters())
    return model(torch.ones(2, weight.size(1), device=weight.device, dtype=weight.dtype)).square().mean()


def steady(rank):
    """A bucket for each layer, however small, and no slow path because the machine is busy."""
    budget.MIN_BUCKET_BYTES, schedule.PATIENCE_SECONDS = 0, 60
    return resolve_accelerator("sim")


@contextlib.contextmanager
def launches(sim):
    launched, before = [], len(sim.collectives())
    yield launched
    launched += sim.collectives()[before:]


def ops_in(launched):
    return Counter(
        each.op.replace("_single", "").replace("_into", "").removesuffix("_tensor") for each in launched
    )


class CollectiveCount(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if any(kind is torch.distributed.tensor.DTensor for kind in types):
            return NotImplemented
        self.count += "c10d" in op.namespace and "wait" not in op.name() and "wrap" not in op.name()
        return op(*args, **(kwargs or {}))


def collectives_of_fsdp2(model, reshard_after_forward):
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh, reshard_after_forward=reshard_after_forward)
    optimizer = adamw(model.parameters())
    for _ in range(2):
        with CollectiveCount() as counter:
            train(model, optimizer, [0], language_loss, steps=[0], clip=1.0)
    return counter.count


@on_ranks(2)
@pytest.mark.parametrize("partition_weights", [True, False])
def test_a_steady_step_makes_no_more_collectives_than_fsdp2(rank, partition_weights):
    sim = steady(rank)
    with rank.engine("64MiB", "sim", partition_weights=partition_weights) as engine:
        model = engine.offload(llama())
        optimizer = ours(model.parameters())
        train(model, optimizer, [rank.number], language_loss, clip=1.0)
        with launches(sim) as launched:
            train(model, optimizer, [rank.number], language_loss, steps=[2], clip=1.0)
        assert engine.stats().bytes_downloaded == 0  # shards and their updates never leave the device
    once = {"all_reduce": 1, "broadcast": 1}
    assert ops_in(launched) == {"all_gather": LAYERS + 1, "reduce_scatter": LAYERS, **once}
    assert len(launched) <= collectives_of_fsdp2(llama(), reshard_after_forward=False)
    assert not any(each.thread.name.startswith("offload") for each in launched)


@on_ranks(2)
@pytest.mark.parametrize(("device_memory", "make"), [("64MiB", "torch"), ("1MiB", "ours")])
def test_a_steady_step_pickles_nothing_and_never_waits_for_the_device(rank, device_memory, make):
    sim = steady(rank)
    with rank.engine("64MiB", "sim", device_memory=device_memory) as engine:
        model = engine.offload(mlp(layers=12))
        optimizer = {"torch": adamw, "ours": ours}[make](model.parameters())
        train(model, optimizer, [rank.number], wide_loss, steps=range(3), clip=1.0, passes=2)
        waits = sim.host_waits()
        with mock.patch.object(dist, "all_gather_object", side_effect=pickle.PicklingError):
            train(model, optimizer, [rank.number], wide_loss, clip=1.0, passes=2)
            engine._group._rendezvous.barrier("stop", "stop counting")
        assert sim.host_waits() == waits


@on_ranks(2)
def test_the_next_layer_is_on_its_way_while_one_computes(rank):
    sim = steady(rank)
    with rank.engine("64MiB", "sim", device_memory="1MiB") as engine:
        model, seen = engine.offload(mlp(layers=12)), []
        optimizer = ours(model.parameters())
        train(model, optimizer, [rank.number], wide_loss)
        before = len(sim.collectives())
        for layer in model:
            layer.register_forward_hook(lambda *_: seen.append(len(sim.collectives()) - before))
        model[5][0].weight.register_hook(lambda _: seen.append(engine._group._reducer.in_flight is not None))
        wide_loss(model).backward()
        assert seen == [*range(2, 13), 12, True]


@on_ranks(2)
@pytest.mark.parametrize("device_memory", ["16MiB", "1MiB"])
def test_gathered_weights_stay_while_there_is_room(rank, device_memory):
    sim = steady(rank)
    with rank.engine("64MiB", "sim", device_memory=device_memory) as engine, torch.no_grad():
        model = engine.offload(mlp(layers=24))
        wide_loss(model)
        with launches(sim) as launched:
            wide_loss(model)
        assert not launched if device_memory == "16MiB" else 18 < len(launched) < 24
        engine.release()
        assert engine.stats().device_bytes == 0


@on_ranks(2)
@pytest.mark.parametrize("dtype", [slow("float32"), "bfloat16"])
def test_the_device_budget_holds(rank, dtype):
    sim = steady(rank)
    with rank.engine("64MiB", "sim", device_memory="2MiB") as engine:
        model = engine.offload(mlp(layers=48).to(getattr(torch, dtype)))
        optimizer = ours(model.parameters())
        sim.reset_peak()
        with torch.autocast("sim"):
            train(model, optimizer, [rank.number], wide_loss, steps=[0], clip=1.0)
        train(model, optimizer, [rank.number], wide_loss, clip=1.0)
        assert sim.peak_bytes() < 2 * MIB + 256 * KIB  # the biases and their state are not paged


@on_ranks(2)
@pytest.mark.parametrize(("memory", "reductions"), [("64MiB", 1), ("256KiB", 3)])
def test_no_sync_is_honoured_where_gradients_fit(rank, memory, reductions):
    sim = steady(rank)

    def loss_of(model, step, number, passes=iter(range(1000))):  # noqa: B008
        if model is not reference:
            set_requires_gradient_sync(model, next(passes) % 3 == 2)
        return random_path_loss(model, step, number)

    with rank.engine(memory, "sim") as engine:
        reference, model = built_on_each_rank(rank, engine, Branches)
        optimizers = ours(model.parameters()), adamw(reference.parameters())
        with launches(sim) as launched:
            train(model, optimizers[0], [rank.number], loss_of, clip=0.1, passes=3)
        train(reference, optimizers[1], range(rank.count), loss_of, clip=0.1, passes=3)
        assert_same(outcome(model, optimizers[0]), outcome(reference, optimizers[1]), TOLERANCE)
        assert ops_in(launched)["all_reduce"] == 2 * reductions


def start_sim_as_the_default_group(rank):
    resolve_accelerator("sim")
    dist.barrier()
    dist.destroy_process_group()
    store = dist.FileStore(str(rank.folder / "store"))
    dist.init_process_group("sim", store=store, rank=rank.number, world_size=rank.count)


@on_ranks(3)
def test_the_program_makes_collectives_in_both_passes_while_ranks_take_different_paths(rank):
    start_sim_as_the_default_group(rank)
    totals = []

    def total(values):
        dist.all_reduce(ones := torch.ones((), device=values.device))
        totals.append(ones)

    def loss_of(model, step, number):
        x, path = torch.randn(5, WIDTH).to("sim"), torch.randperm(5).tolist()
        x = model(x, path[: 1 + number])
        if next(model.parameters()).__class__ is not nn.Parameter:
            total(x), x.register_hook(total)
        return (model(x, path[1 + number : 4 - step]) - 0.3).square().mean()

    with rank.engine("256KiB", "sim") as engine:
        assert_trains_alike(rank, engine, Branches, ours, adamw, loss_of=loss_of, clip=0.1)
    assert plain(totals) == [rank.count] * 4


@on_ranks(2)
@pytest.mark.parametrize("other_rank", ["waits in a barrier", "goes on"])
def test_one_rank_reads_updates_that_are_due_on_a_device_that_waits_for_it(rank, other_rank):
    start_sim_as_the_default_group(rank)
    with rank.engine("256KiB", "sim") as engine:
        reference, model = built_on_each_rank(rank, engine, lambda: mlp(4, WIDTH))
        optimizers = ours(model.parameters()), adamw(reference.parameters())
        train(reference, optimizers[1], range(rank.count), clip=0.1)
        expected = plain(outcome(reference, optimizers[1]))
        train(model, optimizers[0], [rank.number], clip=0.1)
        if rank.number == 0:
            time.sleep(0.3)
            assert_same(plain(outcome(model, optimizers[0])), expected, TOLERANCE)
        if other_rank == "goes on":
            work = dist.all_reduce(torch.ones(1, device="sim"), async_op=True)
            squared_error(model, 0, 0).backward()
            work.wait()
        dist.barrier()


@on_ranks(2)
def test_weights_load_though_only_one_ranks_cache_is_full(rank):
    with rank.engine("16MiB", "sim", device_memory="1MiB") as engine:
        reference, model = built_on_each_rank(rank, engine, lambda: nn.Linear(128, 128))
        _clones = [model.weight.detach().clone() for _ in range(12 * rank.number)]
        model.load_state_dict(reference.state_dict())
        assert_same(model.state_dict(), reference.state_dict())


@on_ranks(2)
def test_logits_are_lazy_and_outlive_a_step_and_the_engine(rank):
    def loss_of(model, step, number):
        tokens = torch.randint(256, (1, 600))
        outputs.append(model(tokens, labels=tokens))
        return outputs[-1].loss

    outputs = []
    with rank.engine("16MiB", activation_memory="16MiB") as engine:
        assert_trains_alike(rank, engine, lambda: llama(8192), ours, adamw, loss_of=loss_of, steps=[0])
        assert is_lazy(outputs[0].logits)
    assert_same(outputs[0].logits, outputs[1 + rank.number].logits, TOLERANCE)


@on_ranks(2)
def test_autocasts_copies_of_sharded_weights_are_not_stored(rank):
    with rank.engine("512KiB") as engine:
        model = engine.offload(mlp(layers=12))
        stored = engine.stats().paged_bytes
        with torch.autocast("cpu"):
            loss = wide_loss(model)
        assert engine.stats().paged_bytes == stored
        loss.backward()
