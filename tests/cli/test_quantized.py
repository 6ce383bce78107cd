"""`--quantize` and quantized checkpoints, against transformers, PEFT and bitsandbytes without an engine."""

import functools
import json
import shutil
import sys
from pathlib import Path

import peft
import pytest
import torch
import transformers

import accelerators
from offload_core import Engine
from offload_core._cli import destination
from offload_core._cli.plan import weights as planned_weights
from tests.cli.support import NUMBERS, SLOW, in_a_process, weights, write
from tests.cli.test_finetune import PAIRS, SMALL, load, plain_loss, plain_training, write_pairs
from tests.formats import checkpoints

pytest.importorskip("bitsandbytes")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

LORA = ["--lora-rank", 4, "--learning-rate", 0.01]
QLORA = ["--quantize", "nf4", *LORA]
SPEEDS = ["--disk-speed", "1GB", "--tflops", 1]


@pytest.fixture(scope="module")
def saved(tmp_path_factory, tokenizer):
    @functools.cache
    def folder_of(name, width=128, layers=1):
        pytest.importorskip(checkpoints.LIBRARIES.get(name, "torch"))
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(checkpoints, "VOCABULARY", len(tokenizer))
            checkpoints.save(name, folder := tmp_path_factory.mktemp(name), width=width, layers=layers)
        tokenizer.save_pretrained(folder)
        return folder

    return folder_of


def load_nf4(folder, dtype):
    config = transformers.BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=dtype,
    )
    return load(folder, quantization_config=config, dtype=dtype, device_map="cpu")


def with_adapter(base):
    """In training mode, where bitsandbytes never repacks a weight."""
    torch.manual_seed(0)
    return peft.get_peft_model(base, peft.LoraConfig(r=4, lora_alpha=8, target_modules="all-linear")).train()


@pytest.mark.parametrize(
    ("accelerator", "dtype"), [("cpu", "float32"), ("cpu", "auto"), SLOW("sim", "float32")]
)
def test_qlora_gives_pefts_numbers_between_evaluations(
    offload, saved, tokenizer, monkeypatch, accelerator, dtype
):
    monkeypatch.setattr(
        "bitsandbytes.nn.modules.has_avx512bf16", lambda: True
    )  # where evaluating would repack
    base, data = saved("bf16", 256), write_pairs("data.jsonl")
    options = ["--data", data, "--eval-data", data, "--eval-every", 1, "--batch-size", 4, "--steps", 3]
    options += ["--dtype", dtype, "--device-memory", "512KiB", "--output", "out", "--json"]
    accelerators.set_accelerator(accelerator)
    try:
        with torch.compiler.set_stance("force_eager"):
            result = offload("finetune", base, *QLORA, *options, *SMALL)
    finally:
        accelerators.set_accelerator(None)
    dtype, tolerance = (torch.float32, 1e-4) if dtype == "float32" else (torch.bfloat16, 0.03)
    plain = with_adapter(load_nf4(base, dtype))
    assert result.losses() == pytest.approx(plain_training(plain, tokenizer, 3, 0.01), abs=tolerance)
    again = peft.PeftModel.from_pretrained(load_nf4(base, dtype), "out").train()
    after = [result.events("evaluation")[-1]["loss"], plain_loss(again, tokenizer).item()]
    assert after == pytest.approx([plain_loss(plain, tokenizer).item()] * 2, abs=tolerance)


def test_a_run_resumes_only_as_it_was_quantized(offload, llama):
    command = ["finetune", llama, *LORA, "--data", write("data.txt", NUMBERS), "--sequence-length", 8]
    command += ["--dtype", "bfloat16", "--save-every", 1, "--json"]
    whole = offload(*command, "--quantize", "nf4", "--steps", 2, "--output", "whole").losses()
    first = offload(*command, "--quantize", "nf4", "--steps", 1, "--output", "parts").losses()
    resuming = [*command, "--steps", 2, "--output", "parts", "--resume"]
    offload(*resuming).assert_one_message("pass --quantize nf4")
    assert first + offload(*resuming, "--quantize", "NF4").losses() == whole
    torch.testing.assert_close(weights("parts"), weights("whole"), rtol=0, atol=0)


def test_a_qlora_adapter_is_merged_into_the_original_weights(offload, gpt2, monkeypatch):
    needs, require_room = [], destination.require_room
    monkeypatch.setattr(
        destination, "require_room", lambda *args: needs.append(args[1]) or require_room(*args)
    )
    options = ["--dtype", "float32", "--steps", 1, "--sequence-length", 8, "--output", "out", "--merge"]
    assert offload("finetune", gpt2, *QLORA, *options, "--data", write("data.txt", NUMBERS)).status == 0
    plain = peft.PeftModel.from_pretrained(load(gpt2), "out").merge_and_unload()
    torch.testing.assert_close(load("out/merged").state_dict(), plain.state_dict())
    assert needs[0] > sum(weight.nbytes for weight in plain.parameters())


def test_a_qlora_step_reads_under_a_third_of_the_bytes_and_writes_none(offload, saved):
    options = [saved("bf16", 512, 2), "--lora-rank", 1, "--sequence-length", 8, "--dtype", "bfloat16"]
    options += ["--host-memory", "512KiB", "--steps", 2, "--data", write("data.txt", NUMBERS), "--json"]
    whole, packed = (
        offload("finetune", *options, *more).events("step")[-1] for more in ([], ["--quantize", "nf4"])
    )
    assert 0 < packed["bytes_read"] < 0.3 * whole["bytes_read"] and packed["bytes_written"] == 0


def test_generate_quantizes_as_transformers_does(offload, saved, tokenizer):
    base, options = saved("bf16", 256), ["--prompt", "Hello", "--no-chat", "--max-new-tokens", 6, "--json"]
    answer = offload("generate", base, "--quantize", "nf4", *options, *SMALL).json()["tokens"]
    prompt = torch.tensor([tokenizer.encode("Hello")])
    assert answer == load_nf4(base, torch.bfloat16).generate(prompt, max_new_tokens=6)[0, 5:].tolist()


def dequantized(name, folder):
    if name in ("nf4", "nf4-nested", "int8"):
        return load(folder, device_map="cpu").dequantize(torch.float32).float()
    model = load(folder, dtype=torch.float32)
    model(torch.zeros(1, 1).long())  # compressed-tensors unpacks now
    state = {k: w.dequantize() if hasattr(w, "qdata") else w for k, w in model.state_dict().items()}
    plain = type(model)(model.config)
    plain.load_state_dict(state, strict=False)
    return plain


@pytest.mark.parametrize(
    "name", [name if name in ("nf4", "W4A16", "FP8_DYNAMIC") else SLOW(name) for name in checkpoints.FORMATS]
)
def test_a_quantized_checkpoint_is_planned_trained_and_run(offload, saved, tokenizer, name):
    folder, data = saved(name), write_pairs("data.jsonl", PAIRS[1:2])
    options = ["--lora-rank", 4, "--dtype", "float32", *SMALL, "--json"]
    training = ["--data", data, "--steps", 2, "--learning-rate", 0.01, "--output", "out"]
    result = offload("finetune", folder, *options, *training)
    expected = plain_training(with_adapter(dequantized(name, folder)), tokenizer, 2, 0.01, PAIRS[1:2])
    assert result.losses() == pytest.approx(expected, abs=0.03 if name == "int8" else 0.005)
    Path("config").mkdir()
    shutil.copy(folder / "config.json", "config")
    planned = offload("plan", "config", *options, *SPEEDS).json()
    assert 0.97 < planned["weight_bytes"] / result.events("start")[0]["weight_bytes"] < 1.1
    for model in (folder, "out"):
        assert offload("generate", model, "--prompt", "a", "--max-new-tokens", 2, *SMALL).status == 0


def test_a_plan_counts_packed_bytes(offload):
    transformers.LlamaConfig(num_hidden_layers=1, vocab_size=64, dtype="bfloat16").save_pretrained("model")
    options = ["model", "--lora-rank", 1, "--host-memory", "16MiB", *SPEEDS, "--json"]
    whole, packed = (offload("plan", *options, *more).json() for more in (["--dtype", "bf16"], QLORA[:2]))
    assert packed["parameters"] == whole["parameters"]
    assert packed["weight_bytes"] / whole["weight_bytes"] == pytest.approx(4.5 / 16, rel=0.02)
    assert packed["bytes_read_per_step"] < 0.3 * whole["bytes_read_per_step"]
    assert packed["swap_bytes"] > 0.9 * packed["weight_bytes"] > whole["swap_bytes"]


@pytest.mark.parametrize(("method", "bits"), [("fp8", 8.5), ("mxfp4", 16), ("compressed-tensors", 16)])
def test_a_plan_for_a_device_with_kernels_for_the_format(offload, monkeypatch, method, bits):
    """MXFP4's have no gradient, and compressed-tensors without groups packs no weights."""
    monkeypatch.setattr(planned_weights, "_unpacks_fp8", lambda _: False)
    settings = {"quant_method": method, "weight_block_size": [128, 128]}
    transformers.MixtralConfig(
        num_hidden_layers=1, vocab_size=64, quantization_config=settings
    ).save_pretrained("m")
    planned = offload("plan", "m", "--lora-rank", 1, "--lora-targets", "q_proj", *SPEEDS, "--json").json()
    assert 8 * planned["weight_bytes"] / planned["parameters"] == pytest.approx(bits, rel=0.01)


def test_what_cannot_work_is_refused_before_the_weights_are_loaded(offload, saved, llama, monkeypatch):
    packed = saved("nf4")
    Path("adapter").mkdir()
    write("adapter/adapter_config.json", json.dumps({"base_model_name_or_path": str(packed)}))
    monkeypatch.delattr(Engine, "from_pretrained")
    for command in ("finetune", "plan"):
        offload(command, llama, "--quantize", "nf4").assert_one_message("needs --lora-rank", status=2)
        offload(command, llama, "--quantize", "int3").assert_one_message("nf4", status=2)
        offload(command, packed).assert_one_message("only an adapter can be trained. Add --lora-rank")
        offload(command, packed, *QLORA[:4]).assert_one_message("already quantized.*Leave out --quantize")
    offload("generate", packed, "--prompt", "a", *QLORA[:2]).assert_one_message("already quantized")
    offload("finetune", packed, *LORA, "--merge").assert_one_message("cannot be merged")
    offload("merge", "adapter", "--output", "out").assert_one_message("cannot be merged")
    monkeypatch.setitem(sys.modules, "bitsandbytes", None)
    offload("finetune", llama, *QLORA).assert_one_message("--quantize nf4 needs .*pip install bitsandbytes")
    offload("generate", packed, "--prompt", "a").assert_one_message("pip install bitsandbytes")


@pytest.mark.slow
def test_two_ranks_give_the_losses_of_one(offload, saved):
    command = ["finetune", saved("bf16", 256), *QLORA, "--dtype", "float32", "--steps", 3, *SMALL, "--json"]
    command += ["--data", write_pairs("data.jsonl"), "--save-every", 3]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node", "2"]
    shared = in_a_process(*command, command=[*torchrun, "-m", "offload_core"])
    assert shared.losses() == pytest.approx(offload(*command, "--batch-size", 2).losses(), abs=1e-4)
