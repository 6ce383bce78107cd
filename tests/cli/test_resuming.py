"""Stopping `offload finetune`, and going on."""

import itertools
import json
import re
import shutil
import signal
import subprocess
from pathlib import Path

import pytest
import torch
import transformers

from tests.cli.support import COMMAND, NUMBERS, weights, write


@pytest.fixture
def finetune(gpt2):
    data = write("data.txt", NUMBERS)
    return ["finetune", gpt2, "--data", data, "--sequence-length", 16, "--host-memory", "256KiB"]


def press_ctrl_c(module, _):
    if isinstance(module, transformers.GPT2LMHeadModel):
        signal.raise_signal(signal.SIGINT)


@pytest.mark.slow
def test_a_run_that_is_stopped_and_resumed_equals_an_unbroken_one(offload, finetune):
    command = [*COMMAND, *map(str, [*finetune, "--learning-rate", 0.01, "--steps", 100_000])]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        next(line for line in process.stdout if line.startswith("step"))
        process.terminate()
        shown = process.stdout.read()
    assert process.returncode == 143
    done = int(re.search(r"Stopped after step (\d+).*--resume --output gpt2-finetuned", shown)[1]) + 1

    with torch.nn.modules.module.register_module_forward_pre_hook(press_ctrl_c):
        stopped = offload(*finetune, "--resume", "--steps", 100_000, "--activation-memory", 0)
    assert stopped.status == 130 and f"Stopped after step {done}," in stopped.stdout

    finetune += ["--steps", done + 3]
    offload(*finetune, "--output", "gpt2-finetuned").assert_one_message("earlier run. Add --resume")
    resumed = offload(*finetune, "--resume")
    unbroken = offload(*finetune, "--learning-rate", 0.01, "--save-every", 2, "--output", "whole")
    assert resumed.status == unbroken.status == 0, resumed.stderr + unbroken.stderr
    assert re.findall("Loss on.*", resumed.stdout) == re.findall("Loss on.*", unbroken.stdout)
    torch.testing.assert_close(weights("gpt2-finetuned"), weights("whole"), rtol=0, atol=0)
    assert f'["step", {done + 3}]' in Path("whole/checkpoint/manifest.json").read_text()


@pytest.mark.parametrize("options", [["--lora-rank", 2], ["--dtype", "bfloat16", "--accumulate", 2]])
def test_other_recipes_resume_exactly_under_another_budget(offload, finetune, options):
    finetune += [*options, "--json"]
    whole = offload(*finetune, "--steps", 4, "--output", "whole")
    first = offload(*finetune, "--steps", 2, "--output", "parts", "--save-every", 5)
    second = offload(*finetune, "--steps", 4, "--output", "parts", "--resume", "--host-memory", "8MiB")
    assert first.losses() + second.losses() == whole.losses()
    torch.testing.assert_close(weights("parts"), weights("whole"), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("options", "pattern"),
    [
        (["--sequence-length", 8], "pass --sequence-length 16"),
        (["--lora-rank", 2], "leave out --lora-rank"),
        (["--steps", 1], "has done 2"),
        (["--epochs", 9], "pass --steps 2"),
        (["--warmup-steps", 1, "--weight-decay", 0], "pass --warmup-steps 0.* and pass --weight-decay 0.01"),
        (
            ["--lr-scheduler-type", "cosine", "--max-grad-norm", 2],
            "-type constant and pass --max-grad-norm 1",
        ),
    ],
)
def test_another_run_is_not_resumed(offload, finetune, options, pattern):
    assert offload(*finetune, "--steps", 2, "--save-every", 2).status == 0
    offload(*finetune, "--resume", *options).assert_one_message(pattern)


def stopping_in_pass(number):
    passes = itertools.count(1)

    def hook(module, inputs):
        is_for_words = isinstance(module, torch.nn.Embedding) and module.num_embeddings > 128
        if is_for_words and module.training and next(passes) == number:
            signal.raise_signal(signal.SIGINT)

    return torch.nn.modules.module.register_module_forward_pre_hook(hook)


SCHEDULE = [
    "--lr-scheduler-type",
    "cosine",
    "--warmup-steps",
    0.3,
    "--weight-decay",
    1,
    "--max-grad-norm",
    0.2,
]


@pytest.mark.parametrize("kind", ["model", "new adapter", "old adapter"])
def test_a_scheduled_run_resumes_exactly(offload, finetune, kind):
    options = [] if kind == "model" else ["--lora-rank", 2, "--lora-dropout", 0.3]
    if kind == "old adapter":
        assert offload(*finetune, *options, "--steps", 1, "--output", "old").status == 0
        options = ["--adapter", "old"]
    finetune += [*options, *SCHEDULE, "--epochs", 2, "--batch-size", 25, "--json"]
    whole = offload(*finetune, "--learning-rate", 0.01, "--output", "whole")
    with stopping_in_pass(4):
        first = offload(*finetune, "--learning-rate", 0.01)._replace(status=0)
    offload(*finetune, "--resume", "--epochs", 3).assert_one_message("pass --epochs 2")
    if kind == "new adapter":
        offload(*finetune, "--resume", "--lora-dropout", 0).assert_one_message("pass --lora-dropout 0.3")
    second = offload(*finetune, "--resume")
    assert first.losses() + second.losses() == whole.losses() and len(second.losses()) == 2
    torch.testing.assert_close(weights("gpt2-finetuned"), weights("whole"), rtol=0, atol=0)


def test_a_run_at_a_constant_rate_can_be_given_more_epochs(offload, finetune):
    finetune += ["--warmup-steps", 4, "--batch-size", 25, "--json"]
    first = offload(*finetune, "--epochs", 1, "--save-every", 9)
    offload(*finetune, "--resume", "--steps", 6).assert_one_message("pass --epochs 1")
    second = offload(*finetune, "--resume", "--epochs", 2)
    assert first.losses() + second.losses() == offload(*finetune, "--epochs", 2).losses()


@pytest.mark.parametrize(("run", "options"), [("full", []), ("lora", ["--lora-rank", 2])])
def test_a_released_run_goes_on_as_it_would_have(offload, run, options):
    """The fixture must never change. Commit 9a12d2c saved it after two steps, and gave the losses of eight."""
    shutil.copytree(Path(__file__).parents[1] / "fixtures/finetune-9a12d2c", ".", dirs_exist_ok=True)
    command = [
        "finetune",
        "model",
        "--data",
        "data.jsonl",
        "--sequence-length",
        24,
        "--batch-size",
        2,
        *options,
    ]
    result = offload(*command, "--steps", 8, "--output", run, "--resume", "--json")
    assert result.losses() == pytest.approx(json.loads(Path("losses.json").read_text())[run][2:], abs=1e-5)


def test_a_run_is_not_resumed_on_other_text(offload, finetune):
    assert offload(*finetune, "--steps", 2, "--save-every", 2).status == 0
    write("data.txt", "Other text")
    offload(*finetune, "--resume").assert_one_message("same --data")
