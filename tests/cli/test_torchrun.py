"""`torchrun -m offload_core finetune`, against one process on the joined batch."""

import contextlib
import io
import os
import signal
import subprocess
import sys
from unittest import mock

import pytest
import torch

from offload_core._cli import main
from tests.cli.support import NUMBERS, Result, in_a_process, weights, write
from tests.cli.test_resuming import SCHEDULE, stopping_in_pass
from tests.ranks.launch import launch

TORCHRUN = [
    *(sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"),
    *("--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0", "--local-addr", "127.0.0.1"),
    *("-m", "offload_core"),
]


@pytest.fixture
def finetune(llama, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    data = ["--data", write("data.txt", NUMBERS), "--eval-data", write("eval.txt", NUMBERS[:40])]
    return ["finetune", llama, *data, "--sequence-length", 16, "--host-memory", "512KiB", "--json"]


def assert_same_run(parts, whole):
    assert [loss for part in parts for loss in part.losses()] == pytest.approx(whole.losses(), abs=1e-5)
    for name in ("loss_before", "loss_after", "eval_loss_before", "eval_loss_after"):
        assert parts[-1].events("done")[0][name] == pytest.approx(whole.events("done")[0][name], abs=1e-5)
    torch.testing.assert_close(weights("ranks"), weights("one"), rtol=0, atol=1e-5)


@pytest.mark.slow
def test_two_ranks_train_an_adapter_as_one_process_does(offload, finetune):
    # An epoch ends with a step of one sequence, which leaves a rank with none.
    write("data.txt", NUMBERS[:70])
    finetune += ["--epochs", 1.5, *SCHEDULE, "--merge"]
    finetune += ["--lora-rank", 64, "--accumulate", 2, "--activation-checkpointing"]
    ranks = in_a_process(
        *finetune, "--whole-weights", "--logging-dir", "logs", "--output", "ranks", command=TORCHRUN
    )
    assert_same_run([ranks], offload(*finetune, "--batch-size", 2, "--output", "one"))
    torch.testing.assert_close(weights("ranks/merged"), weights("one/merged"), rtol=0, atol=1e-5)
    assert len(os.listdir("logs")) == 1


def run_on_a_rank(rank, words):
    def run(*more, stop_in=None):
        with stopping_in_pass(stop_in), contextlib.redirect_stdout(io.StringIO()) as stdout:
            return Result(main([*map(str, words), *more]), stdout.getvalue(), "")

    os.chdir(rank.folder)
    os.environ.update(WORLD_SIZE=str(rank.count), RANK=str(rank.number))
    with mock.patch("torch.distributed.destroy_process_group"):  # one group serves all three
        return (
            run("--output", "whole"),
            run("--output", "parts", stop_in=2),
            run("--output", "parts", "--resume"),
        )


@pytest.mark.slow
def test_two_ranks_resume_a_scheduled_run_exactly(finetune, tmp_path):
    write("data.txt", NUMBERS[:70])
    finetune += ["--epochs", 2, *SCHEDULE, "--lora-rank", 64, "--lora-dropout", 0.3, "--nvme-path", "swap"]
    (whole, first, second), _ = launch(2, tmp_path, run_on_a_rank, words=finetune)
    assert whole.events("start")[0]["ranks"] == 2 and len(second.losses()) == 4
    assert first.status == 130 and first._replace(status=0).losses() + second.losses() == whole.losses()
    torch.testing.assert_close(weights("parts"), weights("whole"), rtol=0, atol=0)


@pytest.mark.usefixtures("uncollected_processes")
def test_a_signal_to_one_rank_saves_a_checkpoint_that_one_process_resumes(offload, finetune):
    command = [*TORCHRUN, *map(str, [*finetune, "--steps", 100_000, "--output", "ranks"])]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as launcher:
        first = next(line for line in launcher.stdout if '"event": "step"' in line)
        with open(f"/proc/{launcher.pid}/task/{launcher.pid}/children") as children:
            os.kill(int(children.read().split()[-1]), signal.SIGTERM)
        stopped = Result(0, first + launcher.stdout.read(), "")
    finetune += ["--steps", stopped.events("stopped")[0]["step"] + 2, "--batch-size", 2]
    resumed = offload(*finetune, "--output", "ranks", "--resume")
    assert_same_run([stopped, resumed], offload(*finetune, "--output", "one"))


def test_world_size_without_torchrun(offload, finetune, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    offload(*finetune).assert_one_message("Start them with torchrun")
