import argparse
import subprocess
import sys

import pytest
import torch

import offload_core.deepspeed as deepspeed
from offload_core import ConfigError, OffloadError
from offload_core.deepspeed import utils
from offload_core.deepspeed.runtime.zero.offload_config import OffloadDeviceEnum, OffloadStateTypeEnum
from tests.core.support import assert_same, is_paged, plain
from tests.deepspeed.support import (
    ADAM,
    BF16,
    FP16,
    SAMPLE,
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


def plain_sgd(batches, **options):
    model = new_model()
    return train_plainly(model, torch.optim.SGD(model.parameters(), **SGD["params"]), batches, **options)


@pytest.mark.parametrize("stage", [1, 3])
@pytest.mark.parametrize("backward", ["engine", "loss"])
def test_accumulation_and_clipping_equal_plain_pytorch(stage, backward):
    engine = start(
        optimizer=SGD, gradient_accumulation_steps=3, gradient_clipping=0.1, zero_optimization=zero(stage)
    )
    boundaries = []
    for number in range(6):
        if stage >= 2:
            engine.optimizer.zero_grad()
        loss = loss_of(engine, number)
        engine.backward(loss) if backward == "engine" else loss.backward()
        boundaries.append(engine.is_gradient_accumulation_boundary())
        engine.step()
    assert boundaries == [False, False, True] * 2
    assert (engine.global_steps, engine.global_samples, engine.micro_steps) == (2, 24, 6)
    assert is_paged(engine.module[0].weight) and engine.get_global_grad_norm() > 0.1
    assert_same(weights(engine), weights(plain_sgd([range(3), range(3, 6)], clipping=0.1)), 1e-6)


def test_a_weight_that_is_unfrozen_later_accumulates_like_the_others():
    model = new_model().requires_grad_(False)
    engine = start(model, optimizer=SGD, gradient_accumulation_steps=2, gradient_clipping=0)
    model.requires_grad_(True)
    for number in range(2):
        loss_of(engine, number).backward()
        engine.step()
    assert_same(weights(engine), weights(plain_sgd([range(2)], clipping=1e9)), 1e-6)


@pytest.mark.parametrize("backward", ["engine", "loss"])
def test_a_group_that_is_added_later_accumulates_like_the_others(backward):
    model = new_model()
    last = model.pop(2)
    engine = start(model, optimizer=SGD, gradient_accumulation_steps=2, gradient_clipping=0)
    engine.offload_engine.offload(model.append(last))
    engine.optimizer.add_param_group({"params": last.parameters()})
    for number in range(2):
        engine.optimizer.zero_grad()
        loss = loss_of(engine, number)
        engine.backward(loss) if backward == "engine" else loss.backward()
        engine.step()
    assert_same(weights(engine), weights(plain_sgd([range(2)], clipping=1e9)), 1e-6)


def test_a_script_may_choose_the_boundaries():
    engine = start(optimizer=SGD, gradient_accumulation_steps=4)
    for number in range(2):
        engine.set_gradient_accumulation_boundary(number == 1)
        engine.backward(loss_of(engine, number) / 2, scale_wrt_gas=False)
        engine.step()
    assert_same(weights(engine), weights(plain_sgd([range(2)])), 1e-6)


@pytest.mark.parametrize(
    ("kind", "params", "oracle", "decay"),
    [
        ("Adam", {}, torch.optim.AdamW, 0),
        ("adam", {"weight_decay": 0.5}, torch.optim.AdamW, 0.5),
        ("Adam", {"weight_decay": 0.5, "adam_w_mode": False}, torch.optim.Adam, 0.5),
        ("AdamW", {"weight_decay": 0.5, "adam_w_mode": False}, torch.optim.AdamW, 0.5),
        ("AdamW", {"torch_adam": True}, torch.optim.AdamW, 0.01),
        ("RMSprop", {}, torch.optim.RMSprop, 0),
    ],
)
def test_the_optimizer_that_a_config_names(kind, params, oracle, decay):
    engine, model = start(optimizer={"type": kind, "params": {"lr": 0.01, **params}}), new_model()
    train(engine, range(3))
    train_plainly(model, oracle(model.parameters(), lr=0.01, weight_decay=decay), [[0], [1], [2]])
    assert_same(weights(engine), weights(model), 1e-5)


def test_functions_that_make_the_optimizer_and_scheduler_beat_the_config():
    engine, optimizer, loader, scheduler = deepspeed.initialize(
        model=new_model(),
        optimizer=lambda parameters: torch.optim.SGD(parameters, lr=1),
        lr_scheduler=lambda optimizer: torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5),
        config=config(scheduler={"type": "WarmupLR"}),
    )
    train(engine, range(2))
    assert type(optimizer) is torch.optim.SGD and loader is None
    assert engine.get_lr() == scheduler.get_last_lr() == [0.25]


@pytest.mark.parametrize(
    ("optimizer", "precision"), [(ADAM, {"fp16": FP16}), (SGD, {"bf16": BF16})], ids=["adam", "sgd"]
)
@pytest.mark.usefixtures("on_each_accelerator")
def test_updates_too_small_for_half_precision_add_up_in_the_master(optimizer, precision):
    engine = start(optimizer={**optimizer, "params": {"lr": 1e-6}}, gradient_clipping=0, **precision)
    for weight in engine.parameters():
        weight.data.fill_(1)
    for _ in range(4):
        engine.backward(sum(weight.float().sum() for weight in engine.parameters()))
        engine.step()
    for weight in engine.parameters():
        assert weight.itemsize == 2 and (weight == 1).all()
        assert_same(utils.safe_get_full_fp32_param(weight), torch.full(weight.shape, 1 - 4e-6), 1e-7)


@pytest.mark.parametrize(("dtype", "total"), [("fp32", 1 + 4 * 2**-9), ("bf16", 1)])
def test_gradients_add_up_in_the_dtype_asked_for(dtype, total):
    engine = start(bf16=BF16, gradient_accumulation_steps=5, data_types={"grad_accum_dtype": dtype})
    weight = engine.module[0].weight
    for factor in (1, 2**-9, 2**-9, 2**-9):
        engine.backward(weight.float().sum() * factor, scale_wrt_gas=False)
        engine.step()
    engine.backward(weight.float().sum() * 2**-9, scale_wrt_gas=False)
    assert (weight.grad.float() == total).all()


def scales_after(engine, overflows):
    scales = []
    for overflow in overflows:
        engine.backward(loss_of(engine, 0) * (1e30 if overflow else 1))
        engine.step()
        assert engine.was_step_applied() != overflow == engine.optimizer.overflow
        scales.append(engine.optimizer.cur_scale)
    return scales


def test_an_overflow_skips_the_step_and_moves_the_scale():
    engine = start(fp16={**FP16, "loss_scale_window": 2}, scheduler={"type": "WarmupLR"})
    before = plain(weights(engine))
    assert scales_after(engine, [True] * 3) == [256, 128, 64]
    assert_same(weights(engine), before)
    assert (engine.skipped_steps, engine.lr_scheduler.last_batch_iteration) == (3, -1)
    assert scales_after(engine, [False, False, False, True, True]) == [64, 64, 128, 128, 64]


def test_an_overflow_at_the_least_scale_raises():
    engine = start(fp16={**FP16, "min_loss_scale": 128, "hysteresis": 1})
    with pytest.raises(OffloadError, match="least loss scale, 128"):
        scales_after(engine, [True] * 2)


def test_a_step_that_is_skipped_without_a_dynamic_scale_warns_once(caplog):
    engine = start(fp16={"enabled": True, "loss_scale": 4})
    assert scales_after(engine, [True, True, False]) == [4] * 3
    assert sum("was skipped" in message for message in caplog.messages) == 1


def test_fp16_refuses_a_loss_that_was_not_scaled():
    engine, twin = start(fp16={**FP16, "auto_cast": True}), start(fp16=FP16)
    with pytest.raises(OffloadError, match=r"engine\.scale"):
        engine(torch.ones(1, WIDTH, device=engine.device)).sum().backward()
    engine.scale(loss_of(engine, 0)).backward()
    engine.step()
    train(twin, [0])
    assert_same(weights(engine), weights(twin))


@pytest.mark.parametrize("steps", [1, 2])
def test_fp16_refuses_an_unscaled_loss_of_the_bare_model(steps):
    engine, twin = (start(fp16=FP16, optimizer=SGD, gradient_accumulation_steps=steps) for _ in range(2))
    loss_of(engine.module, 0).backward()
    with pytest.raises(OffloadError, match=r"engine\.scale"):
        engine.step()
    engine.zero_grad()
    for number in range(2):
        engine.scale(loss_of(engine.module, number)).backward()
        engine.step()
    train(twin, range(2))
    assert_same(weights(engine), weights(twin), 1e-3)
    assert_same(engine.get_global_grad_norm(), twin.get_global_grad_norm(), 1e-3)


def test_an_earlier_engine_of_the_same_model_leaves_the_gradients_alone():
    earlier = start(optimizer=SGD, gradient_accumulation_steps=2)
    train(earlier, [7])
    loss_of(earlier, 8)
    engine = start(earlier.module, optimizer=SGD, gradient_accumulation_steps=2)
    for number in range(2):
        loss_of(engine, number).backward()
        engine.step()
    assert_same(weights(engine), weights(plain_sgd([range(2)])), 1e-6)


def test_batch_norm_trains_in_half_precision():
    model = new_model().append(torch.nn.BatchNorm1d(WIDTH))
    model.register_buffer("frequencies", torch.ones(3))
    first, second = train(start(model, bf16=BF16), [0, 0])
    assert second < first and model.frequencies.dtype is torch.float32


def test_a_loader_needs_a_batch_size_and_can_be_reshuffled():
    engine = start(train_micro_batch_size_per_gpu="auto", gradient_accumulation_steps=1)
    with pytest.raises(ConfigError, match=r"train_micro_batch_size_per_gpu.*must be a number"):
        engine.deepspeed_io(range(20))
    loader = engine.deepspeed_io(range(20), 20, pin_memory=True, collate_fn=list)
    first = list(loader)
    loader.data_sampler.set_epoch(1)
    assert list(loader) != first


def test_a_schedulers_switch_may_be_text():
    params = {"lr_range_test_min_lr": 1, "lr_range_test_step_size": 4, "lr_range_test_staircase": "no"}
    engine = start(scheduler={"type": "LRRangeTest", "params": params})
    train(engine, [0])
    assert engine.get_lr() == [1.25]


def test_the_optimizers_own_step_cannot_bypass_clipping():
    engine = start(optimizer=SGD)
    engine.backward(loss_of(engine, 0))
    with pytest.raises(OffloadError, match=r"Call engine\.step"):
        engine.optimizer.step()
    engine.step()
    assert_same(weights(engine), weights(plain_sgd([[0]])), 1e-6)


@pytest.mark.usefixtures("on_each_accelerator")
def test_giving_memory_back_at_any_point_changes_no_number():
    engine, twin = start(gradient_accumulation_steps=2), start(gradient_accumulation_steps=2)
    for number in range(4):
        loss = loss_of(engine, number)
        engine.empty_partition_cache()
        assert engine.offload_engine.stats().host_bytes == 0
        engine.backward(loss)
        engine.offload_states(list(OffloadStateTypeEnum), OffloadDeviceEnum.nvme)
        engine.reload_states()
        engine.step()
        engine.offload_states()
    train(twin, range(4))
    assert_same(weights(engine), weights(twin))


def test_a_destroyed_engine_leaves_a_usable_model():
    engine = start()
    train(engine, [0])
    expected, paged_bytes = loss_of(engine, 1).item(), engine.offload_engine.stats().paged_bytes
    engine.destroy()
    assert loss_of(engine.module, 1).item() == expected
    assert engine.offload_engine.stats().paged_bytes < paged_bytes
    with pytest.raises(OffloadError, match="needs an optimizer"):
        engine.step()


@pytest.mark.parametrize("precision", [{}, {"bf16": BF16}], ids=["fp32", "bf16"])
def test_reading_and_writing_full_values(precision):
    engine = start(gradient_accumulation_steps=2, gradient_clipping=0, **precision)
    weight, full = engine.module[0].weight, lambda value: torch.full((WIDTH, WIDTH), value)
    assert utils.safe_get_full_grad(weight) is None
    utils.safe_set_full_fp32_param(weight, full(1.001))
    assert_same(utils.safe_get_full_fp32_param(weight), full(1.001))
    engine.backward(weight.sum())
    engine.step()
    assert_same(utils.safe_get_full_grad(weight), full(0.5))
    utils.safe_set_full_grad(weight, full(1.5))
    utils.safe_set_full_optimizer_state(weight, full(1.0), "exp_avg")
    engine.backward(weight.sum())
    engine.step()
    assert_same(utils.safe_get_full_optimizer_state(weight, "exp_avg"), full(0.9 + 0.1 * 2), 1e-6)
    with pytest.raises(ConfigError, match="must have"):
        utils.safe_set_full_fp32_param(weight, torch.ones(3))
    with pytest.raises(ConfigError, match="exp_avg_sq"):
        utils.safe_get_full_optimizer_state(weight, "momentum")


def test_the_config_may_come_from_the_command_line():
    parser = deepspeed.add_config_arguments(argparse.ArgumentParser())
    parser.add_argument("--local_rank", type=int, default=-1)
    args = parser.parse_args(["--deepspeed", "--deepspeed_config", str(SAMPLE)])
    engine, _, loader, _ = deepspeed.initialize(args, new_model(), training_data=range(8), collate_fn=sorted)
    assert (args.local_rank, engine.train_micro_batch_size_per_gpu(), deepspeed.comm.get_rank()) == (0, 4, 0)
    batches = utils.RepeatingLoader(loader)
    first, second, third = (next(batches) for _ in range(3))
    assert sorted(first + second) == list(range(8)) and third == first
    with pytest.raises(ConfigError, match="one DeepSpeed config"):
        deepspeed.initialize(args, new_model(), config=config())


def test_objects_that_deepspeed_itself_made_are_refused():
    model = new_model()
    foreign = type("FusedAdam", (torch.optim.Adam,), {"__module__": "deepspeed.ops.adam.fused_adam"})
    with pytest.raises(ConfigError, match=r"offload_core\.deepspeed\.ops\.adam"):
        deepspeed.initialize(model=model, optimizer=foreign(model.parameters()), config=config())
    model[0].weight.ds_tensor = torch.empty(0)
    with pytest.raises(ConfigError, match="offload run"):
        start(model)


@pytest.mark.usefixtures("on_each_accelerator")
def test_the_io_handle_and_the_accelerator():
    handle = deepspeed.ops.op_builder.AsyncIOBuilder().load().aio_handle()
    accelerator = deepspeed.get_accelerator()
    source, target = accelerator.pin_memory(torch.arange(1024.0)), torch.empty(1024)
    assert handle.sync_pwrite(source, "bytes") == handle.sync_pread(target, "bytes") == 1
    assert torch.equal(source, target) and accelerator.max_memory_allocated() > 0
    assert 0 < accelerator.available_memory() <= accelerator.total_memory()
    assert source.to(accelerator.current_device()).device == start().device


@pytest.mark.slow
def test_deepspeed_is_never_imported(tmp_path):
    (tmp_path / "deepspeed.py").write_text("raise SystemExit('imported')")
    script = (
        "import torch, offload_core.deepspeed as deepspeed\n"
        f"engine = deepspeed.initialize(model=torch.nn.Linear(40, 40), config={str(SAMPLE)!r})[0]\n"
        "engine.backward(engine(torch.ones(40).bfloat16().to(engine.device)).sum())\n"
        "torch.distributed.barrier()\n"
    )
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=200)
    assert (result.returncode, result.stderr) == (0, "")


def test_a_weight_that_the_last_micro_step_leaves_out_keeps_its_fp32_sum():
    def step(engine, parts):
        for number, part in enumerate(parts):
            engine.backward(loss_of(part, number))
            engine.step()
        return engine.module[2].weight

    options = {"bf16": BF16, "optimizer": SGD, "gradient_accumulation_steps": 2, "gradient_clipping": 0}
    summed, usual = start(**options, data_types={"grad_accum_dtype": "fp32"}), start(**options)
    actual, expected = (step(each, [each, each.module[0]]) for each in (summed, usual))
    assert_same(actual, expected)
    assert not torch.equal(actual.cpu(), new_model()[2].weight.bfloat16())


def test_state_that_an_optimizer_made_in_bf16_is_widened():
    engine = start(bf16=BF16, optimizer={"type": "Adagrad", "params": {"lr": 0.01}}, gradient_clipping=0)
    train(engine, [0])
    loss_of(reference := new_model().bfloat16(), 0).backward()
    sums = [engine.optimizer.state[weight]["sum"] for weight in weights(engine)]
    assert_same(sums, [weight.grad.float().square() for weight in weights(reference)])
