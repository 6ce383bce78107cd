"""Epochs, AdamW's settings and the logs, against a plain loop with transformers' schedulers."""

import itertools
import math
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from offload_core._cli.data.dataset import Dataset
from offload_core._cli.data.tokens import Encoder
from offload_core._cli.jobs import DataFormat
from tests.cli.support import weights
from tests.cli.test_finetune import PAIRS, SMALL, load, plain_loss, write_pairs
from tests.disks import on_a_small_disk


def plain_run(model, tokenizer, steps, kind, warmup, weight_decay, norm):
    optimizer, seen = torch.optim.AdamW(model.parameters(), lr=1e-3, weight_decay=weight_decay), []
    scheduler = transformers.get_scheduler(kind, optimizer, warmup, len(steps))
    for pairs in steps:
        (loss := plain_loss(model, tokenizer, pairs)).backward()
        length = torch.nn.utils.clip_grad_norm_(model.parameters(), norm)
        seen += [loss.item(), length.item(), scheduler.get_last_lr()[0]]
        optimizer.step(), scheduler.step(), optimizer.zero_grad()
    return seen


def figures(result):
    return [step[key] for step in result.events("step") for key in ("loss", "gradient_norm", "learning_rate")]


@pytest.mark.parametrize(
    ("options", "plain"),
    [
        ("--warmup-steps 2 --max-grad-norm 0", ("constant_with_warmup", 2, 0.01, math.inf)),
        ("--lr-scheduler-type linear --weight-decay 0 --max-grad-norm 9", ("linear", 0, 0, 9)),
        (
            "--lr-scheduler-type cosine --warmup-steps 0.3 --weight-decay 5 --max-grad-norm 0.1",
            ("cosine", 2, 5, 0.1),
        ),
    ],
)
def test_epochs_and_schedules_give_plain_pytorchs_numbers(offload, llama, tokenizer, options, plain):
    data = write_pairs("data.jsonl")
    options = ["--data", data, "--epochs", 2.5, "--accumulate", 3, "--learning-rate", 1e-3, *options.split()]
    result = offload("finetune", llama, *options, *SMALL, "--output", "out", "--json")
    by_text = {f"{prompt}{answer}<end>": (prompt, answer) for prompt, answer in PAIRS}
    stream = Dataset(data, DataFormat.AUTO, Encoder(tokenizer), 128).shuffled(0)
    order = (by_text[tokenizer.decode(example.tokens.tolist())] for example in stream)
    steps = [list(itertools.islice(order, size)) for size in (3, 1, 3, 1, 3)]
    assert sorted(steps[0] + steps[1]) == sorted(steps[2] + steps[3]) == sorted(PAIRS)
    model = load(llama)
    assert figures(result) == pytest.approx(plain_run(model, tokenizer, steps, *plain), rel=1e-4)
    torch.testing.assert_close(weights("out"), dict(model.state_dict()), rtol=0, atol=5e-5)


def curves(folder):
    events = EventAccumulator(str(folder)).Reload()
    return {
        tag: [(each.step, each.value) for each in events.Scalars(tag)] for tag in events.Tags()["scalars"]
    }


def test_tensorboard_shows_each_step_once_after_a_kill(offload, llama):
    data = write_pairs("data.jsonl")
    command = ["finetune", llama, "--data", data, "--eval-data", data, "--warmup-steps", 3, "--json"]
    command += ["--logging-dir", "logs", "--output", "out"]
    first = offload(*command, "--steps", 2, "--save-every", 2)
    offload(*command, "--steps", 4, "--resume", "--learning-rate", 0.1)  # and saves no checkpoint
    second = offload(*command, "--steps", 3, "--resume")
    found, steps = curves("logs"), first.events("step") + second.events("step")
    for tag, key in {"loss": "loss", "grad_norm": "gradient_norm", "learning_rate": "learning_rate"}.items():
        assert found[f"train/{tag}"] == [(step["step"], pytest.approx(step[key])) for step in steps]
    evaluations = first.events("evaluation") + second.events("evaluation")
    assert found["eval/loss"] == [(each["step"], pytest.approx(each["loss"])) for each in evaluations]


@pytest.mark.trains_in_a_fork
@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
def test_a_log_that_fills_its_disk_does_not_cost_the_run(offload, gpt2):
    def body(disk):
        Path(disk, "other").write_bytes(bytes(shutil.disk_usage(disk).free - 4096))
        result = offload("finetune", gpt2, "--steps", 40, "--sequence-length", 4, "--logging-dir", disk)
        assert result.status == 0 and result.stderr.count("No space left on device. Training goes on") == 1
        assert weights("gpt2-finetuned")

    on_a_small_disk("disk", 1 << 16, body)
