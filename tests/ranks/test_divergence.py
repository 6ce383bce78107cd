"""Ranks that go different ways get right results, or an error that says what happened. They never hang."""

import os
import resource
import signal
import time
from unittest import mock

import pytest
import safetensors.torch
import torch
import torch.distributed as dist
from torch import nn

import offload_core
from offload_core import ConfigError, DistributedError, StorageError
from offload_core._ranks import schedule, step
from tests.aio.faults import Faults, inject
from tests.core import models
from tests.core.support import assert_same, is_paged, plain
from tests.ranks.launch import launch, on_ranks, slow
from tests.ranks.oracle import (
    WIDTH,
    Branches,
    adamw,
    assert_models_train_alike,
    assert_trains_alike,
    built_on_each_rank,
    odd_mlp,
    squared_error,
    train,
    transformer,
)


@on_ranks(3)
def test_one_rank_saves_while_the_others_wait_or_leave(rank):
    with rank.engine() as engine:
        reference, model = built_on_each_rank(rank, engine, odd_mlp)
        if rank.number == 0:
            torch.save(model.state_dict(), rank.folder / "torch")
        dist.barrier()
        assert_same(torch.load(rank.folder / "torch"), reference.state_dict())
        assert_models_train_alike(rank, reference, model, steps=range(1))
        if rank.number == 1:
            safetensors.torch.save_file(model.state_dict(), rank.folder / "safe")
            assert_same(safetensors.torch.load_file(rank.folder / "safe"), reference.state_dict(), 1e-5)


@on_ranks(2)
@pytest.mark.parametrize("partition_weights", [True, False])
def test_generation_of_different_lengths(rank, partition_weights):
    with rank.engine(partition_weights=partition_weights) as engine:
        reference, model = built_on_each_rank(rank, engine, transformer)
        received = engine.stats().bytes_received
        tokens = 1 + 2 * rank.number
        assert torch.equal(models.greedy(model, tokens), models.greedy(reference, tokens))
        assert (engine.stats().bytes_received > received) == partition_weights


@on_ranks(2)
def test_a_slow_rank_is_waited_for(rank):
    def loss_of(model, step, number):
        if is_paged(model[0][0].weight) and number == 1:
            time.sleep(schedule.STUCK_SECONDS + 1)
        return squared_error(model, step, number)

    with rank.engine() as engine:
        assert_trains_alike(rank, engine, loss_of=loss_of, steps=range(1))


@on_ranks(2)
def test_a_change_that_all_ranks_make_takes_rank_0s_values(rank):
    with rank.engine() as engine:
        weight = engine.offload(odd_mlp(1))[0][0].weight
        torch.manual_seed(rank.number)
        nn.init.normal_(weight)
        with torch.no_grad():
            weight[30:40] *= 2
        expected = torch.empty(WIDTH, WIDTH).normal_(generator=torch.Generator().manual_seed(0))
        expected[30:40] *= 2
        assert_same(weight, expected)


@on_ranks(2)
def test_small_weights_that_came_to_differ_take_rank_0s_values_at_the_next_step(rank):
    with rank.engine() as engine:
        model = engine.offload(odd_mlp(1))
        model[0][0].bias.data.fill_(rank.number)
        with mock.patch.object(step.logger, "warning") as warning:
            train(model, torch.optim.SGD(model.parameters(), lr=0), [rank.number])
        assert_same(model[0][0].bias, torch.zeros(WIDTH))
        assert [call.args[-1] for call in warning.call_args_list] == ["'0.0.bias'"] * rank.number


@on_ranks(2)
def test_save_pretrained_on_one_rank_after_the_group_is_destroyed(rank):
    with rank.engine() as engine:
        reference, model = built_on_each_rank(rank, engine, lambda: transformer("gpt2"))
        dist.destroy_process_group()
        if rank.number == 0:
            model.save_pretrained(rank.folder / "saved")
            assert_same(
                type(model).from_pretrained(rank.folder / "saved").state_dict(), reference.state_dict()
            )


@pytest.mark.slow
@on_ranks(2)
def test_a_closing_rank_serves_for_longer_than_the_timeout(rank):
    with rank.engine() as engine:
        reference, model = built_on_each_rank(rank, engine, lambda: odd_mlp(1))
        engine._group._context.collectives.timeout_seconds = 3
        dist.barrier()
        for row in range(8 * (rank.number == 0)):
            time.sleep(0.5)
            assert_same(model[0][0].weight[row], reference[0][0].weight[row])


@on_ranks(2)
@pytest.mark.parametrize("other_rank", ["waits in a barrier", "closes", "changes it otherwise"])
def test_a_change_on_one_rank_alone_is_refused(rank, other_rank):
    with rank.engine() as engine, torch.no_grad():
        weight = engine.offload(odd_mlp(1))[0][0].weight
        if rank.number == 0 or other_rank == "changes it otherwise":
            with pytest.raises(DistributedError, match=r"'0\.0\.weight'.*partition_weights=False"):
                weight.mul_(2 + rank.number)
        if other_rank == "waits in a barrier":
            dist.barrier()


@on_ranks(2)
@pytest.mark.parametrize(
    "difference", ["learning rate", "backward passes", "zero_grad", "no parameter reached"]
)
def test_ranks_that_would_drift_apart_are_stopped(rank, difference):
    with rank.engine() as engine, pytest.raises(DistributedError, match="different ways"):
        model = engine.offload(odd_mlp(2))
        optimizer = adamw(model.parameters())
        is_empty = difference == "no parameter reached" and rank.number == 1
        (torch.zeros((), requires_grad=True) if is_empty else squared_error(model, 0, 0)).backward()
        if rank.number == 1:
            match difference:
                case "learning rate":
                    optimizer.param_groups[0]["lr"] *= 2
                case "backward passes":
                    squared_error(model, 0, 0).backward()
                case "zero_grad":
                    optimizer.zero_grad()
        optimizer.step()


@on_ranks(2)
def test_different_models_or_settings_are_refused(rank):
    with pytest.raises(ConfigError, match="partition_weights differs"):
        rank.engine(partition_weights=rank.number == 0)
    with pytest.raises(offload_core.OffloadError, match="/proc/nowhere"):
        rank.engine(nvme_path="/proc/nowhere" if rank.number else rank.folder)
    with rank.engine() as engine, pytest.raises(ConfigError, match=r"rank 1 has '1\.0\.weight'"):
        engine.offload(odd_mlp(1 + rank.number))


def train_until_the_last_rank_is_killed(rank):
    with rank.engine("128KiB") as engine:
        model = engine.offload(odd_mlp())
        if rank.number == rank.count - 1:
            model[2][0].weight.register_hook(lambda _: os.kill(os.getpid(), signal.SIGKILL))
        with pytest.raises(DistributedError, match="lost contact"):
            train(model, adamw(model.parameters()), [rank.number])
    return "told"


def test_a_dead_rank_ends_the_others(tmp_path):
    assert launch(3, tmp_path, train_until_the_last_rank_is_killed, killed=[2]) == ["told", "told", None]


@on_ranks(2)
def test_a_disk_error_ends_the_others(rank):
    with rank.engine("128KiB") as engine:
        model = engine.offload(odd_mlp())
        engine.release()
        faults = Faults(fail=rank.number, only="read")
        with (
            inject(faults, engine._pager.caches.disk._queue),
            pytest.raises((DistributedError, StorageError), match="Input/output error"),
        ):
            train(model, adamw(model.parameters()), [rank.number])
        dist.barrier()  # the failing rank lives on


@on_ranks(2)
def test_an_exception_on_one_rank_ends_the_others(rank):
    with pytest.raises((DistributedError, KeyError), match="no such batch"), rank.engine() as engine:
        model = engine.offload(odd_mlp())
        if rank.number == 1:
            raise KeyError("no such batch")
        train(model, adamw(model.parameters()), [rank.number])


@on_ranks(2)
def test_a_backward_pass_that_raises_on_one_rank_ends_the_others(rank):
    with rank.engine() as engine:
        model = engine.offload(odd_mlp())
        if rank.number == 1:
            hook = model[0][0].weight.register_hook(lambda _: 1 / 0)
            with pytest.raises(ZeroDivisionError):
                squared_error(model, 0, 0).backward()
            hook.remove()
        with pytest.raises(DistributedError, match="backward pass raised"):
            squared_error(model, 0, 0).backward()


@on_ranks(2)
def test_distributed_data_parallel_works_over_engines_that_work_alone(rank):
    with rank.engine(distributed=False) as engine:
        reference, model = built_on_each_rank(rank, engine, odd_mlp)
        wrapped = nn.parallel.DistributedDataParallel(model)
        train(wrapped, adamw(model.parameters()), [rank.number], clip=0.1, passes=2)
        train(reference, adamw(reference.parameters()), range(rank.count), clip=0.1, passes=2)
        assert_same(model.state_dict(), reference.state_dict(), 1e-5)


@on_ranks(2)
def test_an_engine_may_work_alone(rank):
    if rank.number == 1:
        with rank.engine(distributed=False) as engine:
            reference = odd_mlp()
            expected = plain(reference.state_dict())
            assert_same(engine.offload(reference).state_dict(), expected)
            assert engine.stats().bytes_sent == 0


@on_ranks(2)
def test_a_rank_takes_part_in_the_gathers_that_it_skips(rank):
    schedule.PATIENCE_SECONDS = 60  # or a busy machine would part them
    with rank.engine("128KiB") as engine, torch.no_grad():
        reference, model = built_on_each_rank(rank, engine, Branches)
        x, path = torch.randn(5, WIDTH), [[0, 2, 3, 5], [0, 1, 4, 5]][rank.number]
        all_gather = engine._group._all_gather
        with mock.patch.object(all_gather, "read", wraps=all_gather.read) as read_alone:
            assert_same(model(x, path), reference(x, path))
        assert not read_alone.called


@on_ranks(2)
@pytest.mark.parametrize("other_rank", ["trains on", slow("waits in a barrier"), slow("closes")])
def test_a_full_swap_disk_under_save_pretrained_is_named_and_hangs_no_rank(rank, other_rank):
    # safetensors tries again after the first error, and then finds that the ranks have been ended.
    is_refused = pytest.raises((DistributedError, StorageError), match=r"swap file .* cannot grow")
    with rank.engine("128KiB") as engine:
        model = engine.offload(transformer("gpt2"))
        dist.barrier()
        if rank.number == 0:
            limits = resource.getrlimit(resource.RLIMIT_FSIZE)
            resource.setrlimit(resource.RLIMIT_FSIZE, (engine.stats().swap_bytes, limits[1]))
            with is_refused:
                model.save_pretrained(rank.folder / "saved")
        elif other_rank == "trains on":
            with is_refused:
                models.model_loss(model, 0).backward()
        if other_rank == "waits in a barrier":
            dist.barrier()
