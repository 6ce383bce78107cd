import contextlib

import pytest
import torch
import torch.distributed as dist

import offload_core.deepspeed as deepspeed
from offload_core import CheckpointError, ConfigError, DistributedError
from offload_core._ranks.storage import storage_of
from offload_core.deepspeed import utils
from offload_core.deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint
from tests.core.support import assert_same, plain
from tests.deepspeed.support import (
    ADAM,
    BF16,
    FP16,
    SGD,
    WIDTH,
    config,
    loss_of,
    new_model,
    start,
    train,
    train_plainly,
    weights,
    zero,
)
from tests.ranks.launch import on_ranks

slow = pytest.mark.slow


def assert_alike_on_all_ranks(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, plain(value))
    assert_same(values[1], values[0])


def assert_trains_like_one_process(rank, engine, model):
    train(engine, range(rank.number, 8, 2))
    train_plainly(model, torch.optim.SGD(model.parameters(), **SGD["params"]), [range(4), range(4, 8)])
    assert_same(weights(engine), weights(model), 1e-6)


@on_ranks(2)
def test_each_stage_equals_one_process_with_all_the_data(rank):
    for stage in range(4):
        settings = {"optimizer": SGD, "train_batch_size": 16, "zero_optimization": zero(stage, rank.folder)}
        engine = start(new_model(seed=rank.number), **settings)
        assert (storage_of(engine.module[0].weight) is not None) == (stage == 3)
        assert_trains_like_one_process(rank, engine, new_model())


@on_ranks(2)
@pytest.mark.parametrize(
    "block_config", ["none", *(pytest.param(each, marks=slow) for each in ("same", "other"))]
)
def test_a_model_that_was_built_in_a_block(rank, block_config):
    def build():
        return new_model().append(torch.nn.Linear(WIDTH, 2000))

    settings = {"optimizer": SGD, "train_batch_size": 16, "zero_optimization": zero(folder=rank.folder / "a")}
    given = {
        "same": settings,
        "none": None,
        "other": config(zero_optimization=zero(folder=rank.folder / "b")),
    }
    with deepspeed.zero.Init(config_dict_or_path=given[block_config]):
        model = build()
    engine = start(model, **settings)
    assert storage_of(model[0].weight) and storage_of(model[3].weight)
    assert_trains_like_one_process(rank, engine, build())


@on_ranks(2)
def test_the_parts_of_a_model_must_come_from_one_init(rank):
    settings = {"optimizer": SGD, "train_batch_size": 16, "zero_optimization": zero(folder=rank.folder)}

    def joined(*blocks):
        parts = []
        for block in blocks:
            with block:
                parts.append(new_model())
        return torch.nn.Sequential(*parts)

    first, second = (deepspeed.zero.Init(config=config(**settings)) for _ in range(2))
    with pytest.raises(ConfigError, match="enter it again"):
        start(joined(first, second), **settings)
    engine = start(joined(first, first), **settings)
    assert_trains_like_one_process(rank, engine, torch.nn.Sequential(new_model(), new_model()))


@on_ranks(2)
def test_one_ranks_edits_reach_all(rank):
    for stage in (2, 3):
        engine = start(bf16=BF16, zero_optimization=zero(stage, rank.folder))
        layer = engine.module[0]
        train(engine, [rank.number])
        with deepspeed.zero.GatheredParameters(layer.parameters(), modifier_rank=1):
            if rank.number == 1:
                layer.weight.data.fill_(2)
                layer.bias.data.fill_(3)
        assert (layer.weight == 2).all() and (layer.bias == 3).all()
        train(engine, [rank.number])
        assert (utils.safe_get_full_fp32_param(layer.weight) - 2).abs().max() < 0.05
        utils.safe_set_full_fp32_param(layer.weight, torch.full((WIDTH, WIDTH), 1.001))
        assert (utils.safe_get_full_fp32_param(layer.weight) == 1.001).all()
        assert_alike_on_all_ranks(weights(engine))


@on_ranks(2)
def test_an_overflow_on_one_rank_skips_the_step_on_all(rank):
    engine = start(fp16=FP16, zero_optimization=zero(folder=rank.folder))
    engine.backward(loss_of(engine, 0) * (1e30 if rank.number else 1))
    engine.step()
    assert engine.skipped_steps == 1
    assert_same(weights(engine), weights(new_model().half()))


@on_ranks(2)
@pytest.mark.parametrize(
    ("stage", "optimizer"),
    [(3, ADAM), pytest.param(3, SGD, marks=slow), pytest.param(2, SGD, marks=slow)],
    ids=["adam", "sgd", "whole"],
)
def test_saving_and_resuming(rank, stage, optimizer):
    settings = {"bf16": BF16, "optimizer": optimizer, "zero_optimization": zero(stage, rank.folder / "swap")}
    settings |= {"gradient_accumulation_steps": 2, "data_types": {"grad_accum_dtype": "fp32"}}
    first, second = start(**settings), start(new_model(seed=1), **settings)
    losses = train(first, [rank.number] * 4)
    assert losses[-1] < losses[0]
    first.save_checkpoint(rank.folder / "run", client_state={"rank": rank.number})
    assert second.load_checkpoint(rank.folder / "run")[1] == {"rank": rank.number}
    assert train(second, [rank.number] * 4) == train(first, [rank.number] * 4)
    second.save_16bit_model(rank.folder)
    assert_same(torch.load(rank.folder / "pytorch_model.bin"), first.module.state_dict())


@on_ranks(2)
def test_a_16bit_save_that_fails_or_that_one_rank_skips_raises(rank):
    engine = start(zero_optimization=zero(folder=rank.folder / "swap"))
    (rank.folder / "file").touch()
    with pytest.raises(CheckpointError, match="Cannot write"):
        engine.save_16bit_model(rank.folder / "file")
    if rank.number == 0:
        with pytest.raises(DistributedError, match="rank 0 is waiting to save the 16-bit model"):
            engine.save_16bit_model(rank.folder)
    dist.barrier()


@on_ranks(2)
def test_the_habits_of_zero3_scripts(rank):
    engine = start(zero_optimization=zero(folder=rank.folder / "swap"))
    layer, waiting = engine.module[0], deepspeed.zero.ZeroParamStatus.NOT_AVAILABLE
    hidden = [each for each in layer.parameters() if hasattr(each, "ds_id") and each.ds_status == waiting]
    with deepspeed.zero.GatheredParameters(hidden, modifier_rank=0, enabled=bool(hidden)):
        if rank.number == 0:
            layer.weight.data.fill_(0.5)
    assert (layer.weight == 0.5).all()

    train(engine, [rank.number])
    engine.backward(loss_of(engine, rank.number))
    for kind, *key in [("fp32_param",), ("grad",), ("optimizer_state", "exp_avg")]:
        get, put, get_whole = (
            getattr(utils, f"safe_{name}_{kind}") for name in ("get_local", "set_local", "get_full")
        )
        for weight in layer.parameters():
            halves = get_whole(weight, *key).view(2, -1)
            assert_same(share := get(weight, *key), halves[rank.number])
            put(weight, share + rank.number, *key)
            assert_same(get_whole(weight, *key).view(2, -1), halves + torch.tensor([[0], [1]]))

    engine.step()
    engine.save_checkpoint(rank.folder / "run")
    assert_same(
        get_fp32_state_dict_from_zero_checkpoint(rank.folder / "run"), dict(engine.module.state_dict())
    )


@on_ranks(2)
def test_gradients_that_were_not_averaged_yet_are_before_clipping(rank):
    engine = start(optimizer=SGD, gradient_clipping=0.1, zero_optimization=zero(1, rank.folder))
    for numbers, last_syncs in (range(4), True), (range(4, 8), False):
        with engine.no_sync():
            engine.backward(loss_of(engine, numbers[rank.number]) / 2)
        with contextlib.nullcontext() if last_syncs else engine.no_sync():
            engine.backward(loss_of(engine, numbers[2 + rank.number]) / 2)
        engine.step()
    model = new_model()
    train_plainly(model, torch.optim.SGD(model.parameters(), **SGD["params"]), [range(4), range(4, 8)], 0.1)
    assert_same(weights(engine), weights(model), 1e-6)
