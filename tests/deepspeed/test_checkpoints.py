from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

from offload_core import CheckpointError
from offload_core.deepspeed.utils import safe_get_full_fp32_param, zero_to_fp32
from tests.core.models import build
from tests.core.support import assert_same, is_paged, plain
from tests.deepspeed.support import BF16, FP16, SGD, new_model, start, train, weights
from tests.disks import on_a_small_disk

WARMUP = {"type": "WarmupLR", "params": {"warmup_num_steps": 6}}
STAIRS = {"type": "MultiStepLR", "params": {"milestones": [1, 3]}}


@pytest.mark.parametrize(
    "changes",
    [
        {"scheduler": WARMUP, "gradient_accumulation_steps": 2},
        {"scheduler": STAIRS, "bf16": BF16, "optimizer": SGD},
        {"fp16": {**FP16, "loss_scale_window": 3}},
    ],
    ids=["fp32", "bf16-sgd", "fp16"],
)
def test_a_resumed_run_equals_the_unbroken_one(changes):
    first, second = start(**changes), start(new_model(seed=1), **changes)
    train(first, range(4))
    first.save_checkpoint("run", client_state={"epoch": 3})
    tag = f"global_step{first.global_steps}"
    assert Path("run/latest").read_text() == tag
    assert second.load_checkpoint("run") == (f"run/{tag}", {"epoch": 3})
    assert train(second, range(4, 10)) == train(first, range(4, 10))
    assert_same(weights(second), weights(first))
    assert (second.global_steps, second.get_lr()) == (first.global_steps, first.get_lr())
    assert second.optimizer.cur_scale == first.optimizer.cur_scale


def test_tags_and_latest():
    engine = start()
    assert engine.load_checkpoint("run") == (None, None)
    engine.save_checkpoint("run", 1)
    train(engine, [0])
    engine.save_checkpoint("run", "best", save_latest=False)
    for tag, steps in ((None, 0), ("best", 1), (1, 0)):
        engine.load_checkpoint("run", tag)
        assert engine.global_steps == steps
    Path("run/latest").write_text("best\r\n", encoding="utf-8-sig")
    assert engine.load_checkpoint("run")[0] == "run/best"
    with pytest.raises(CheckpointError, match="worst"):
        engine.load_checkpoint("run", "worst")
    with pytest.raises(CheckpointError, match="tag='best'"):
        engine.load_checkpoint("run/best")


@pytest.mark.parametrize("tag", ["", ".", "latest", "../out", "a\nb"])
def test_a_tag_stays_inside_the_folder(tag):
    engine = start()
    with pytest.raises(CheckpointError, match="cannot be a checkpoint's tag"):
        engine.save_checkpoint("run", tag)
    assert not Path("run").exists() and not Path("out").exists()


def test_a_failed_save_leaves_latest_alone():
    engine = start()
    engine.save_checkpoint("run", "good")
    with pytest.raises(CheckpointError):
        engine.save_checkpoint("run", "bad", client_state={"what": object()})
    assert engine.load_checkpoint("run")[0] == "run/good"


def test_loading_only_the_module():
    first, second = start(scheduler=WARMUP), start(scheduler=WARMUP)
    train(first, range(3))
    first.save_checkpoint("run")
    second.load_checkpoint("run", load_module_only=True)
    assert_same(weights(second), weights(first))
    assert (second.global_steps, second.get_lr(), len(second.optimizer.state)) == (0, [0], 0)


@pytest.mark.parametrize("name", ["mp_rank_00_model_states.pt", "zero_pp_rank_0_mp_rank_00_model_states.pt"])
@pytest.mark.parametrize("arguments", [("run",), ("run", "global_step6"), ("run/global_step6",)])
def test_a_checkpoint_that_deepspeed_wrote_is_recognised(name, arguments):
    Path("run/global_step6").mkdir(parents=True)
    Path("run/latest").write_text("global_step6")
    torch.save({}, f"run/global_step6/{name}")
    with pytest.raises(CheckpointError, match=r"written by DeepSpeed.*go to run .*zero_to_fp32\.py"):
        start().load_checkpoint(*arguments)


def test_the_16bit_model_loads_in_plain_pytorch():
    engine = start(bf16=BF16)
    train(engine, range(2))
    engine.module[2].bias.requires_grad_(False)
    engine.save_16bit_model("out", exclude_frozen_parameters=True)
    saved, expected = torch.load("out/pytorch_model.bin"), plain(engine.module.state_dict())
    del expected["2.bias"]
    assert_same(saved, expected)
    assert not any(map(is_paged, saved.values()))


@pytest.mark.parametrize("shard_size", ["1GB", "100KB"])
def test_the_16bit_model_is_what_transformers_then_loads(shard_size):
    build("llama").save_pretrained("out", max_shard_size=shard_size)
    engine = start(build("llama"))
    engine.save_16bit_model("out")
    assert_same(AutoModelForCausalLM.from_pretrained("out").state_dict(), engine.module.state_dict())
    assert len(list(Path("out").glob("model.safetensors*.old1"))) == 1


def test_files_that_are_saved_again_stay_private():
    engine, paths = start(), [Path("run/latest"), Path("run/pytorch_model.bin")]
    for _ in range(2):
        engine.save_checkpoint("run")
        engine.save_16bit_model("run")
        modes = [path.stat().st_mode & 0o777 for path in paths]
        for path in paths:
            path.chmod(0o600)
    assert modes == [0o600, 0o600]


def test_a_full_disk_keeps_the_old_16bit_model():
    def body(disk):
        (engine := start()).save_16bit_model(disk)
        with pytest.raises(CheckpointError, match=r"No space left.*Free some space"):
            engine.save_16bit_model(disk)
        assert [path.name for path in disk.iterdir()] == ["pytorch_model.bin"]
        assert_same(torch.load(disk / "pytorch_model.bin"), engine.module.state_dict())

    on_a_small_disk("disk", 50_000, body)


def adapted(seed=0, **changes):
    model = new_model(seed)
    model[0].requires_grad_(False)
    model[2].weight.requires_grad = False
    return start(model, **changes)


def test_a_checkpoint_without_frozen_weights_is_small_and_resumes(caplog):
    first, second = adapted(), adapted()
    train(first, range(2))
    first.save_checkpoint("run", exclude_frozen_parameters=True)
    assert sum(file.stat().st_size for file in Path("run").glob("*/model*")) < first.module[0].weight.nbytes
    with pytest.raises(CheckpointError, match=r"without its frozen parameters.*load_module_strict=False"):
        second.load_checkpoint("run")
    assert_same(weights(second), weights(new_model()))
    second.load_checkpoint("run", load_module_strict=False)
    assert train(second, range(2)) == train(first, range(2)) and not caplog.messages
    start().load_checkpoint("run", load_module_strict=False, load_module_only=True)  # which would train them
    assert "loaded in part: it lacks '0.bias', '0.weight', '2.weight'" in caplog.text


def test_a_load_that_is_not_strict_names_what_differs(caplog):
    start().save_checkpoint("run")
    model = new_model(seed=1)[:2].append(torch.nn.Tanh()).append(torch.nn.Linear(2, 2))
    own, options = plain(model[3].weight), {"load_module_strict": False, "load_module_only": True}
    start(model).load_checkpoint("run", **options)
    assert_same([model[0].weight, model[3].weight], [new_model()[0].weight, own])
    assert "it lacks '3.bias', '3.weight'; it has '2.bias', '2.weight'" in caplog.text
    with pytest.raises(CheckpointError, match="does not suit"):  # nothing at all would be loaded
        start(torch.nn.Linear(2, 2)).load_checkpoint("run", **options)
    with pytest.raises(CheckpointError, match="shape"):
        start(torch.nn.Sequential(torch.nn.Linear(2, 2))).load_checkpoint("run", **options)


@pytest.mark.parametrize(("size", "is_safe"), [("5GB", False), ("100KB", False), ("100KB", True)])
def test_zero_to_fp32_gives_transformers_the_masters(size, is_safe):
    engine, row = start(build("gpt2"), bf16=BF16), torch.arange(8)[None]
    engine.backward(engine(row, labels=row).loss)
    engine.step()
    engine.save_checkpoint("run")
    zero_to_fp32.convert_zero_checkpoint_to_fp32_state_dict("run", "out", size, is_safe)
    assert (len(list(Path("out").iterdir())) > 2) == (size == "100KB")
    engine.module.config.save_pretrained("out")
    masters = [safe_get_full_fp32_param(weight) for weight in engine.parameters()]
    assert not torch.equal(masters[0], masters[0].bfloat16().float())
    assert_same(weights(AutoModelForCausalLM.from_pretrained("out", dtype=torch.float32)), masters)
    assert_same(weights(zero_to_fp32.load_state_dict_from_zero_checkpoint(build("gpt2"), "run")), masters)
    with pytest.raises(CheckpointError, match="Give another folder"):
        zero_to_fp32.convert_zero_checkpoint_to_fp32_state_dict("run", "out")


def test_zero_to_fp32_says_what_is_missing_or_damaged(caplog):
    read, engine = zero_to_fp32.get_fp32_state_dict_from_zero_checkpoint, adapted()
    engine.save_checkpoint("run", "whole")
    engine.save_checkpoint("run", "part", exclude_frozen_parameters=True)
    assert list(read("run", "whole", exclude_frozen_parameters=True)) == ["2.bias"] and not caplog.messages
    assert list(read("run")) == ["2.bias"] and "without its frozen parameters" in caplog.text
    (file,) = Path("run/whole").glob("model*")
    file.write_bytes(file.read_bytes()[:-1] + b"?")
    with pytest.raises(CheckpointError, match="damaged"):
        read("run", "whole")
    with pytest.raises(CheckpointError, match="no checkpoint"):
        read("run", "other")
