"""The tools that people train with, unchanged, give the losses that they give without `offload run`.

Each takes several interpreters, so they run only if OFFLOAD_TEST_TOOLS is set. LLaMA-Factory needs other versions of
the libraries: OFFLOAD_TEST_LLAMA_FACTORY names the Python of an environment that has it, and offload-core.
"""

import json
import os
import sys
from pathlib import Path

import pytest

from tests.cli.support import NUMBERS, write, write_records
from tests.run.support import PROGRAMS, RUN, python, report_of

slow = pytest.mark.skipif(not os.environ.get("OFFLOAD_TEST_TOOLS"), reason="set OFFLOAD_TEST_TOOLS=1")
LLAMA_FACTORY = os.environ.get("OFFLOAD_TEST_LLAMA_FACTORY")
TEXTS = [NUMBERS[start : start + 30] for start in range(0, 480, 30)]
STEPS = {"max_steps": 4, "per_device_train_batch_size": 2, "learning_rate": 1e-3, "logging_steps": 1}


@pytest.fixture(autouse=True)
def own_caches(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")


def assert_same_losses():
    states = [Path(run, "checkpoint-4/trainer_state.json").read_text() for run in ("paged", "plain")]
    actual, expected = ([entry["loss"] for entry in json.loads(state)["log_history"]] for state in states)
    assert actual == pytest.approx(expected, rel=1e-5) and len(set(expected)) == 4


@slow
@pytest.mark.parametrize(
    ("command", "launcher"),
    [
        ("dpo", []),
        ("sft", []),
        ("sft", ["--num_processes", "1"]),  # through accelerate
        ("dpo", ["--nproc_per_node", "2", "--standalone"]),
    ],
    ids=str,
)
def test_trl(llama, command, launcher):
    pairs = [{"prompt": text[:10], "chosen": text[10:20], "rejected": text[20:]} for text in TEXTS]
    Path("data").mkdir()
    write_records("data/train.jsonl", *(pairs if command == "dpo" else [{"text": text} for text in TEXTS]))
    settings = {"model_name_or_path": llama, "dataset_name": "data", "use_cpu": True, "bf16": False, **STEPS}
    words = [f"--{name}={value}" for name, value in settings.items()]
    oracle = ["-m", "trl.cli.main", command, *launcher] if launcher else ["-m", f"trl.scripts.{command}"]
    assert (plain := python(*oracle, *words, "--output_dir=plain")).status == 0, plain.stderr
    line = report_of(python(*RUN, "trl", command, *launcher, *words, "--output_dir=paged"))
    assert ("(2 x LlamaForCausalLM)" if command == "dpo" else "(LlamaForCausalLM)") in line
    assert_same_losses()


@slow
def test_under_accelerate_launch(llama):
    launch = ["-m", "accelerate.commands.launch", "--cpu"]
    assert python(*launch, PROGRAMS / "trainers.py", llama, "plain").status == 0
    assert report_of(python(*launch, *RUN, PROGRAMS / "trainers.py", llama, "paged")).startswith("paged")
    actual, expected = (json.loads(Path(run).read_text()) for run in ("paged", "plain"))
    assert actual == pytest.approx(expected, rel=1e-5)


@pytest.mark.skipif(not LLAMA_FACTORY, reason="set OFFLOAD_TEST_LLAMA_FACTORY")
@pytest.mark.parametrize("kind", ["full", "lora"])
def test_llama_factory(llama, kind):
    write("dataset_info.json", json.dumps({"ours": {"file_name": "ours.jsonl"}}))
    write_records("ours.jsonl", *({"instruction": t[:15], "input": "", "output": t[15:]} for t in TEXTS))
    settings = {
        "model_name_or_path": str(llama),
        "dataset": "ours",
        "dataset_dir": ".",
        "template": "default",
    }
    settings |= {"stage": "sft", "do_train": True, "finetuning_type": kind, "use_cpu": True, **STEPS}
    for run, words in ("plain", ["-m", "llamafactory.cli"]), ("paged", [*RUN, "llamafactory-cli"]):
        write("run.yaml", json.dumps({**settings, "output_dir": run}))
        result = python(*words, "train", "run.yaml", executable=LLAMA_FACTORY or sys.executable)
        assert result.status == 0, result.stderr
    assert "(LlamaForCausalLM)" in report_of(result)
    assert_same_losses()
