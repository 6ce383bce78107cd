"""The tools that people train with, unchanged, give the losses that they give without `offload run`.

LLaMA-Factory needs other versions of the libraries: OFFLOAD_TEST_LLAMA_FACTORY names the Python of an environment that
has it, and offload-core.
"""

import json
import os
import socket
import sys
from pathlib import Path

import datasets
import pytest

from tests.cli.support import NUMBERS, write, write_records
from tests.run.programs.trainers import as_main, with_a_trainer, with_accelerate
from tests.run.server import SMALL, offloaded
from tests.run.support import PROGRAMS, RUN, TORCHRUN, python, report_of
from tests.trainers.support import fresh_accelerate  # noqa: F401

LLAMA_FACTORY = os.environ.get("OFFLOAD_TEST_LLAMA_FACTORY")
TEXTS = [NUMBERS[start : start + 30] for start in range(0, 480, 30)]
STEPS = {"max_steps": 4, "per_device_train_batch_size": 2, "learning_rate": 1e-3, "logging_steps": 1}


@pytest.fixture(autouse=True)
def own_caches(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(sys, "argv", sys.argv)


def assert_same_losses():
    states = [Path(run, "checkpoint-4/trainer_state.json").read_text() for run in ("paged", "plain")]
    actual, expected = ([entry["loss"] for entry in json.loads(state)["log_history"]] for state in states)
    assert actual == pytest.approx(expected, rel=1e-5) and len(set(expected)) == 4


@pytest.mark.parametrize("script", [with_accelerate, with_a_trainer])
def test_an_ordinary_script(llama, script):
    (losses,), log = offloaded(script, llama, options=SMALL)
    assert losses == pytest.approx(script(llama), rel=1e-5) and report_of(log).startswith("paged")


def trl_arguments(llama, command):
    pairs = [{"prompt": text[:10], "chosen": text[10:20], "rejected": text[20:]} for text in TEXTS]
    Path("data").mkdir()
    write_records("data/train.jsonl", *(pairs if command == "dpo" else [{"text": text} for text in TEXTS]))
    settings = {"model_name_or_path": llama, "dataset_name": "data", "use_cpu": True, "bf16": False, **STEPS}
    return [f"--{name}={value}" for name, value in settings.items()]


@pytest.mark.parametrize(
    ("command", "models"), [pytest.param("sft", "(Llama", marks=pytest.mark.slow), ("dpo", "(2 x Llama")]
)
def test_the_scripts_of_trls_command(llama, command, models):
    script, words = f"trl.scripts.{command}", trl_arguments(llama, command)
    as_main(script, *words, "--output_dir=plain")
    assert models in report_of(offloaded(as_main, script, *words, "--output_dir=paged", options=SMALL)[1])
    assert_same_losses()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "launcher"),
    [
        ("sft", []),
        ("sft", ["--num_processes", "1"]),  # through accelerate
        ("dpo", ["--nproc_per_node", "2", "--standalone"]),
    ],
    ids=str,
)
def test_trls_command_and_its_launchers(llama, command, launcher):
    words = trl_arguments(llama, command)
    if "--standalone" in launcher:
        assert python(*TORCHRUN, "-m", f"trl.scripts.{command}", *words, "--output_dir=plain").status == 0
    else:
        as_main(f"trl.scripts.{command}", *words, "--output_dir=plain")
    assert "Llama" in report_of(python(*RUN, "trl", command, *launcher, *words, "--output_dir=paged"))
    assert_same_losses()


@pytest.mark.slow
@pytest.mark.parametrize(
    "launch", [["-m", "accelerate.commands.launch", "--cpu"], TORCHRUN], ids=["accelerate", "torchrun"]
)
def test_under_a_launcher(llama, launch):
    assert python(*launch, PROGRAMS / "trainers.py", llama, "plain").status == 0
    assert report_of(python(*launch, *RUN, PROGRAMS / "trainers.py", llama, "paged")).startswith("paged")
    actual, expected = (json.loads(Path(run).read_text()) for run in ("paged", "plain"))
    assert actual == pytest.approx(expected, rel=1e-5)


@pytest.mark.slow
def test_accelerate_launch_with_a_deepspeed_setup(llama):
    words = ["-m", "trl.scripts.sft", *trl_arguments(llama, "sft"), "--per_device_train_batch_size=1"]
    as_main(*words[1:], "--per_device_train_batch_size=2", "--output_dir=plain")
    zero = {"zero_stage": 3, "zero3_init_flag": True, "offload_param_device": "cpu"}
    write("zero3.yaml", json.dumps({"distributed_type": "DEEPSPEED", "deepspeed_config": zero}))
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    launch = ["launch", "--config_file=zero3.yaml", "--num_processes=2", f"--main_process_port={port}"]
    assert "on rank 0 of 2" in report_of(python(*RUN, "accelerate", *launch, *words, "--output_dir=paged"))
    assert Path("paged/checkpoint-4/global_step4").is_dir()
    assert_same_losses()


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
        result = python(*words, "train", "run.yaml", executable=LLAMA_FACTORY)
        assert result.status == 0, result.stderr
    assert "(LlamaForCausalLM)" in report_of(result)
    assert_same_losses()
