"""Replays the script of benchmarks/deepspeed_parity.py against what DeepSpeed 0.20.3 gave for it.

That command's `--record` writes the recordings.
"""

import json
from pathlib import Path

import pytest
import torch

import offload_core.deepspeed as deepspeed
from benchmarks import deepspeed_parity as parity
from tests.ranks.launch import on_ranks, slow


def recording(ranks):
    return json.loads(Path(__file__).with_name(f"recorded_on_{ranks}.json").read_text())


def assert_agrees(case, folder, theirs):
    gaps = parity.differences(parity.train(deepspeed, case, str(folder)), theirs[case])
    assert parity.agrees(case, gaps), gaps


# test_training.py checks the same features against plain PyTorch.
SLOW = ("torch-scheduler", "l2-no-clipping", "sgd", "bf16-torch-adam", "bf16-fp32-sums")


@pytest.mark.parametrize("case", [slow(case) if case in SLOW else case for case in recording(1)[0]])
def test_one_rank_gives_deepspeeds_numbers(case, tmp_path):
    if case == "bf16" and torch.__version__ < "2.13":
        pytest.skip(
            "zero.Init draws bf16 weights, and older versions of torch draw others than were recorded"
        )
    assert_agrees(case, tmp_path, recording(1)[0])


@on_ranks(2)
@pytest.mark.parametrize("case", ["unused-block", slow("decay")])
def test_two_ranks_give_deepspeeds_numbers(rank, case):
    assert_agrees(case, rank.folder, recording(2)[rank.number])
