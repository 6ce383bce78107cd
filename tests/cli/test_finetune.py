"""`offload finetune`, against an ordinary loop in plain PyTorch."""

import os
import re
import resource
import shutil
from pathlib import Path

import peft
import pytest
import torch
import transformers

import accelerators
from tests.cli.support import NUMBERS, SLOW, weights, write, write_records

SMALL = ["--host-memory", "256KiB", "--nvme-path", "swap"]
PAIRS = [("2+2=", "4"), ("The sky is ", "blue today"), ("a", "bc"), ("Name: ", "Zoë")]


def load(folder, **options):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **options)


def write_pairs(name, pairs=PAIRS):
    return write_records(name, *({"prompt": prompt, "completion": answer} for prompt, answer in pairs))


def plain_loss(model, tokenizer, pairs=PAIRS):
    """The mean over the answers' tokens, with no batching and no padding."""
    losses = []
    for prompt, answer in pairs:
        tokens = torch.tensor(tokenizer.encode(f"{prompt}{answer}<end>"))
        each = torch.nn.functional.cross_entropy(
            model(tokens[None]).logits[0, :-1], tokens[1:], reduction="none"
        )
        losses.append(each[len(prompt) - 1 :])
    return torch.cat(losses).mean()


def plain_training(model, tokenizer, steps, learning_rate, pairs=PAIRS):
    optimizer, losses = torch.optim.AdamW(model.parameters(), lr=learning_rate), []
    for _ in range(steps):
        (loss := plain_loss(model, tokenizer, pairs)).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


@pytest.mark.slow
def test_the_demo_learns_and_loads_in_plain_transformers(offload):
    name = "distilbert/distilgpt2"
    options = ["--steps", 2, "--sequence-length", 16, "--host-memory", "128MiB", "--nvme-path", "swap"]
    result = offload("finetune", name, *options, "--output", "out")
    assert result.status == 0, result.stderr
    assert re.search(r"step 2/2  loss [\d.]+  \d+ tokens/s  RAM .* disk .*/s", result.stdout)
    assert re.search(r"Peak memory: .* Training state: 1\.2 GiB", result.stdout)
    before, after = map(float, re.search(r"([\d.]+) before, ([\d.]+) after", result.stdout).groups())
    assert after < before
    assert not any(map(torch.equal, load("out").parameters(), load(name).parameters()))
    assert transformers.AutoTokenizer.from_pretrained("out").encode("Hello") == [15496]
    assert not os.listdir("swap")
    shutil.rmtree("out")


@pytest.mark.parametrize(
    "options",
    [
        SLOW(["--batch-size", 4]),
        SLOW(["--accumulate", 4]),
        ["--batch-size", 2, "--accumulate", 2, "--activation-checkpointing", "--io", "block_size=8KiB"],
    ],
)
def test_any_split_of_a_step_gives_plain_pytorchs_numbers(offload, llama, tokenizer, options):
    held_out = [("3+3=", "6"), ("b", "cdef"), ("Hello", " there")]
    data = ["--data", write_pairs("data.jsonl"), "--eval-data", write_pairs("eval.jsonl", held_out)]
    schedule = ["--steps", 4, "--eval-every", 2, "--learning-rate", 1e-3]
    result = offload("finetune", llama, *data, *schedule, *options, *SMALL, "--output", "out", "--json")
    plain = load(llama)
    before = plain_loss(plain, tokenizer, held_out).item()
    assert result.losses() == pytest.approx(plain_training(plain, tokenizer, 4, 1e-3), abs=1e-5)
    after = plain_loss(plain, tokenizer, held_out).item()
    evaluations = {event["step"]: event["loss"] for event in result.events("evaluation")}
    assert list(evaluations) == [0, 2, 4]
    assert [evaluations[0], evaluations[4]] == pytest.approx([before, after], abs=1e-5)
    assert plain_loss(load("out"), tokenizer, held_out).item() == pytest.approx(after, abs=1e-5)
    assert result.events("done")[0]["bytes_written"] > 0 and not result.stderr


@pytest.mark.parametrize("options", [[], ["--activation-checkpointing"]])
def test_lora_gives_pefts_numbers_and_an_adapter_that_peft_loads(offload, llama, tokenizer, options):
    lora = ["--lora-rank", 4, "--lora-targets", "q_proj,up_proj", "--learning-rate", 0.01, "--batch-size", 4]
    data = write_pairs("data.jsonl")
    result = offload("finetune", llama, "--data", data, "--steps", 3, *lora, *options, *SMALL, "--json")
    base = load(llama)
    torch.manual_seed(0)
    plain = peft.get_peft_model(
        base, peft.LoraConfig(r=4, lora_alpha=8, target_modules=["q_proj", "up_proj"])
    )
    assert result.losses() == pytest.approx(plain_training(plain, tokenizer, 3, 0.01), abs=1e-5)
    saved = peft.PeftModel.from_pretrained(load(llama), "llama-finetuned")
    torch.testing.assert_close(plain_loss(saved, tokenizer), plain_loss(plain, tokenizer))


def test_bfloat16_follows_float32(offload, llama, tokenizer):
    options = ["--data", write_pairs("data.jsonl"), "--batch-size", 4, "--steps", 3, "--learning-rate", 1e-3]
    result = offload("finetune", llama, *options, "--dtype", "bf16", *SMALL, "--output", "out", "--json")
    assert result.losses() == pytest.approx(plain_training(load(llama), tokenizer, 3, 1e-3), abs=0.02)
    assert {weight.dtype for weight in weights("out").values()} == {torch.bfloat16}


def test_a_model_can_be_saved_over_itself(offload, gpt2):
    shutil.copytree(gpt2, "model")
    options = ["--data", write("data.txt", NUMBERS), "--steps", 2, *SMALL]
    assert offload("finetune", "model", *options, "--output", "apart").status == 0
    assert offload("finetune", "model", *options, "--output", "model").status == 0
    torch.testing.assert_close(weights("model"), weights("apart"), rtol=0, atol=0)


def test_an_earlier_result_is_kept(offload, gpt2):
    os.mkdir("gpt2-finetuned")
    assert "Saved to gpt2-finetuned-2" in offload("finetune", gpt2, "--steps", 1).stdout
    assert weights("gpt2-finetuned-2") and not os.listdir("gpt2-finetuned")


def test_divergence_stops_the_run(offload, llama):
    result = offload("finetune", llama, "--learning-rate", 1e30, "--output", "out")
    assert result.status == 1 and re.search("became (nan|inf).*lower --learning-rate", result.stderr)
    assert not Path("out").exists()


def test_weights_that_the_last_step_ruined_are_not_saved(offload, gpt2):
    result = offload("finetune", gpt2, "--learning-rate", 1e30, "--steps", 1, "--output", "out")
    assert result.status == 1 and re.search("loss became (nan|inf) at step 1", result.stderr)
    assert not Path("out").exists()


@pytest.mark.parametrize(
    ("options", "pattern"),
    [
        (["--nvme-path", "/proc/nowhere"], "swap file in /proc/nowhere.*writable folder"),
        (["--io", "queue_depth=0"], "queue_depth"),
        (["--data", "absent.txt"], "absent.txt: No such file"),
        (["--data", "."], "not a regular file"),
        (["--output", "/proc/nowhere"], "Give --output a writable folder"),
        (["--logging-dir", "/proc/nowhere"], "Cannot write to /proc/nowhere.*--logging-dir"),
        (["--sequence-length", 200], "at most 128 tokens"),
        (["--resume"], "gpt2-finetuned has none"),
        (["--lora-rank", 2, "--lora-targets", "c_attn,q_proj"], "no layer 'q_proj'. It has c_attn"),
    ],
)
def test_bad_input_gives_one_message_before_training(offload, gpt2, options, pattern):
    offload("finetune", gpt2, *options).assert_one_message(pattern)
    assert not os.listdir()


def test_training_through_a_device_gives_the_hosts_weights(offload, gpt2):
    options = [gpt2, *SMALL, "--device-memory", "512KiB", "--steps", 3, "--sequence-length", 8]
    assert offload("finetune", *options, "--output", "host").status == 0
    accelerators.set_accelerator("sim")
    try:
        result = offload("finetune", *options, "--output", "device")
    finally:
        accelerators.set_accelerator(None)
    assert result.status == 0 and "on sim:0" in result.stdout, result.stderr
    torch.testing.assert_close(weights("device"), weights("host"), rtol=0, atol=1e-4)


def test_too_little_swap_space(offload, llama):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, limits[1]))
    try:
        result = offload("finetune", llama, "--nvme-path", ".", "--host-memory", "256KiB")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    result.assert_one_message("swap file .* cannot grow.*ulimit -f")
