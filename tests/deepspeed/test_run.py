"""Unchanged programs with a DeepSpeed config under `offload run`, against themselves in plain PyTorch."""

import json
from pathlib import Path

import pytest
import safetensors.torch
import tokenizers
import torch
import transformers

from tests.core.support import MIB
from tests.deepspeed import programs
from tests.deepspeed.support import zero
from tests.deepspeed.test_trainer import CONFIG as EVERYTHING_AUTO
from tests.deepspeed.test_trainer import auto
from tests.run import server
from tests.trainers.support import fresh_accelerate  # noqa: F401

CONFIG = {key: value for key, value in EVERYTHING_AUTO.items() if key not in ("optimizer", "scheduler")}
CONFIG["zero_optimization"] = {**CONFIG["zero_optimization"], **auto("stage3_param_persistence_threshold")}
WITH_OPTIMIZER = {**CONFIG, "optimizer": EVERYTHING_AUTO["optimizer"]}
slow = pytest.mark.slow


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = tmp_path_factory.mktemp("run")
    torch.manual_seed(0)
    sizes = {"hidden_size": 128, "intermediate_size": 512, "num_hidden_layers": 1, "num_attention_heads": 2}
    transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=256, **sizes)).save_pretrained(
        home / "model"
    )
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{n}": n for n in range(256)}, "w0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    special = {"pad_token": "w0", "bos_token": "w1", "eos_token": "w2", "split_special_tokens": True}
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, **special).save_pretrained(home / "model")
    return home


@pytest.fixture
def offloaded(home, tmp_path, monkeypatch):
    (folder := home / tmp_path.name).mkdir()
    monkeypatch.chdir(folder)

    def run(program, config, ranks=1, **options):
        result, stats = server.offloaded(programs.measured, program, config, ranks=ranks, **options)[0][0]
        assert stats.host_bytes <= MIB < stats.bytes_read * ranks
        assert Path("swap").is_dir()
        return result

    return run


@pytest.fixture
def plainly(home, tmp_path, monkeypatch):
    def run(program, **options):
        (folder := home / f"{tmp_path.name}-plain").mkdir(exist_ok=True)
        with monkeypatch.context() as patch:
            patch.chdir(folder)
            return getattr(programs, program)(None, **options), folder

    return run


def assert_close(ours, theirs, tolerance=2e-5):
    torch.testing.assert_close(ours, theirs, rtol=tolerance, atol=tolerance)


def saved(folder):
    (file,) = Path(folder).glob("*.safetensors")
    return safetensors.torch.load_file(file)


@pytest.mark.parametrize(
    ("ranks", "lora"), [(2, False), pytest.param(1, False, marks=slow), pytest.param(2, True, marks=slow)]
)
def test_a_trainer_trains_evaluates_saves_and_resumes(offloaded, plainly, ranks, lora):
    Path("ds_config.json").write_text(json.dumps(CONFIG if lora else WITH_OPTIMIZER))
    expected, folder = plainly("trainer", lora=lora)
    assert_close(whole := offloaded("trainer", "ds_config.json", ranks, lora=lora), expected)
    assert_close(weights := saved("tuned"), saved(folder / "tuned"))
    nbytes = sum(file.stat().st_size for file in Path("out/checkpoint-2/global_step2").iterdir())
    assert nbytes < 4 * sum(weight.nbytes for weight in weights.values())
    assert offloaded("trainer", "ds_config.json", ranks, lora=lora, resume="out/checkpoint-2") == whole
    assert_close(saved("tuned"), weights, 0)


@pytest.mark.parametrize(("ranks", "loads_first"), [(1, False), pytest.param(2, True, marks=slow)])
def test_bf16(offloaded, plainly, ranks, loads_first):
    ours = offloaded("trainer", CONFIG, ranks, bf16=True, loads_first=loads_first)
    assert_close(ours, plainly("trainer")[0], 1e-2)
    assert {weight.dtype for weight in saved("tuned").values()} == {torch.bfloat16}


@slow
def test_stage_2_and_the_best_model(offloaded, plainly):
    options = {
        "eval_strategy": "steps",
        "eval_steps": 2,
        "load_best_model_at_end": True,
        "greater_is_better": True,
    }
    ours = offloaded("trainer", {**CONFIG, "zero_optimization": zero(2)}, 2, **options)
    expected, folder = plainly("trainer", **options)
    assert_close((ours, saved("tuned")), (expected, saved(folder / "tuned")))


@slow
@pytest.mark.parametrize(("program", "ranks"), [("sft", 1), ("dpo", 2), ("from_scratch", 1)])
def test_other_trainers(offloaded, plainly, program, ranks):
    assert_close(offloaded(program, CONFIG, ranks), plainly(program)[0])


def test_evaluation_alone(offloaded, plainly):
    config = {**WITH_OPTIMIZER, "scheduler": EVERYTHING_AUTO["scheduler"]}
    Path("mine.json").write_text(f"// As an editor saves it.\r\n{json.dumps(config)}", encoding="utf-8-sig")
    assert_close(offloaded("evaluation", "mine.json"), plainly("evaluation")[0])


def test_inference_with_a_bare_config(offloaded, plainly):
    assert (
        offloaded("inference", {"train_batch_size": 1, "zero_optimization": zero()})
        == plainly("inference")[0]
    )


@pytest.mark.parametrize(
    ("optimizer", "ranks"), [pytest.param("AdamW", 2, marks=slow), ("SGD", 1), ("the config's", 1)]
)
def test_an_accelerate_loop(offloaded, plainly, optimizer, ranks):
    config, options = CONFIG, {"optimizer_class": optimizer}
    if optimizer == "the config's":
        config, options = {**CONFIG, "optimizer": {"type": "AdamW", "params": auto("lr weight_decay")}}, {}
    assert_close(offloaded("loop", config, ranks, resume=True, **options), plainly("loop", **options)[0])


def test_a_script_for_deepspeed_itself(offloaded, plainly):
    config = {"train_batch_size": 8, "gradient_clipping": 0, "zero_optimization": zero()}
    assert_close(offloaded("native", config, 2), plainly("native")[0])
