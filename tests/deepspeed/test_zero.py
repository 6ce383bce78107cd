import gc
import weakref
from pathlib import Path

import pytest
import torch
import transformers

import offload_core
import offload_core.deepspeed as deepspeed
from tests.core.support import assert_same, is_paged
from tests.deepspeed.support import BF16, config, new_model, start, train, weights, zero


@pytest.mark.parametrize("precision", [{}, {"bf16": BF16}], ids=["fp32", "bf16"])
def test_parameters_are_paged_from_birth(precision):
    with deepspeed.zero.Init(config_dict_or_path=config(**precision)):
        model = new_model()
        assert is_paged(model[0].weight) and model[0].weight.itemsize == (2 if precision else 4)
    handle = model[0].weight._handle
    losses = train(start(model, **precision), [0, 0])
    assert losses[1] < losses[0] and model[0].weight._handle.pager is handle.pager


def test_a_block_casts_new_tensors_but_not_arithmetic_on_positions():
    def waves():
        return torch.sin(torch.arange(2000) * 0.37)

    with deepspeed.zero.Init(config=config(bf16=BF16)):
        inside, table, exact = waves(), torch.zeros(3), torch.zeros(3, dtype=torch.float32)
        weight = torch.nn.ParameterList([torch.nn.Parameter(torch.Tensor(64, 64))])[0]
    assert_same(inside, waves())
    assert (table.dtype, weight.dtype, exact.dtype) == (torch.bfloat16, torch.bfloat16, torch.float32)
    assert is_paged(weight) and torch.zeros(3).dtype is torch.float32


def test_a_model_that_is_paged_elsewhere_moves_to_the_configs_folder():
    old = offload_core.Engine("elsewhere", min_paged_bytes=0)
    engine, twin = start(old.offload(new_model())), start()
    old.close()
    assert train(engine, range(3)) == pytest.approx(train(twin, range(3)), abs=1e-6)


def test_the_engine_that_gave_up_a_model_keeps_its_others():
    with offload_core.Engine("elsewhere", min_paged_bytes=0) as old:
        kept = old.offload(new_model())
        engine = start(old.offload(new_model()))
        with pytest.raises(offload_core.ConfigError, match="already paged by another engine"):
            engine.offload_engine.offload(kept)


def test_parts_from_several_blocks_move_to_one_engine():
    parts = []
    for settings in config(), config(), None:
        with deepspeed.zero.Init(config=settings):
            parts.append(new_model())
    engine = start(torch.nn.Sequential(*parts))
    assert all(part[0].weight._handle.pager is engine.offload_engine._pager for part in parts)
    twin = start(torch.nn.Sequential(*(new_model() for _ in parts)))
    assert train(engine, range(3)) == pytest.approx(train(twin, range(3)), abs=1e-6)


def test_a_block_without_a_config_leaves_no_engine_behind():
    with deepspeed.zero.Init():
        model = torch.nn.Linear(400, 400)
    pager, expected = weakref.ref(model.weight._handle.pager), model.weight.tolist()
    start(model)
    gc.collect()
    assert pager() is None and model.weight.tolist() == expected and Path("swap").is_dir()


def test_a_disabled_block_does_nothing():
    with deepspeed.zero.Init(config_dict_or_path="missing.json", enabled=False):
        assert not is_paged(torch.nn.Linear(400, 400).weight)


def test_an_edit_of_gathered_weights_reaches_the_master():
    engine = start(bf16=BF16)
    train(engine, [0])
    with deepspeed.zero.GatheredParameters(engine.parameters(), modifier_rank=0):
        engine.module[0].weight.data.fill_(2)
    train(engine, [1])
    assert (engine.module[0].weight - 2).abs().max() < 0.05


@pytest.mark.parametrize("way", ["streamed", "in a block", "whole"])
def test_inference(way):
    sizes = {"n_embd": 64, "n_layer": 2, "n_head": 2, "vocab_size": 100, "bos_token_id": 0, "eos_token_id": 0}
    original = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes)).eval()
    original.save_pretrained("model")
    settings = {"train_batch_size": 1, "zero_optimization": zero()}
    if way == "streamed":
        model = deepspeed.zero.Init(config=settings).from_pretrained("model")
    else:
        with deepspeed.zero.Init(config=settings, enabled=way == "in a block"):
            model = transformers.AutoModelForCausalLM.from_pretrained("model")
    engine, optimizer, _, _ = deepspeed.initialize(model=model, config_params=settings)
    prompt, options = torch.tensor([[5, 6, 7]]), {"max_new_tokens": 5, "pad_token_id": 0}
    assert_same(engine.eval().generate(prompt, **options), original.generate(prompt, **options))
    assert_same(weights(engine), weights(original))
    assert optimizer is None and is_paged(model.lm_head.weight)
