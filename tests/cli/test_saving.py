"""What `offload finetune` leaves in a folder that already holds a model."""

import copy
import functools
import itertools
import json
import os
import re
import shutil
import signal
import stat
from pathlib import Path

import pytest
import safetensors.torch
import torch
import transformers

from offload_core._cli import finetune as command
from tests.cli.support import NUMBERS, SLOW, write
from tests.cli.test_resuming import press_ctrl_c
from tests.core.test_loading import MULTIMODAL
from tests.disks import on_a_small_disk

SINGLE, SHARDED = "1GB", "100KB"
LAYOUTS = pytest.mark.parametrize(
    ("old", "new"), [(SINGLE, SHARDED), (SHARDED, SINGLE), SLOW(SINGLE, SINGLE), SLOW(SHARDED, SHARDED)]
)


def load(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder)


def digest(folder):
    return tuple(weight.sum().item() for weight in load(folder).parameters())


def names(folder):
    return sorted(os.listdir(folder))


@pytest.fixture
def finetune(offload):
    data = write("data.txt", NUMBERS).absolute()
    options = ["--data", data, "--sequence-length", 8, "--steps", 1, "--host-memory", "4MiB"]
    return lambda model, output, *more: offload("finetune", model, "--output", output, *options, *more)


@pytest.fixture
def prepare(gpt2, monkeypatch):
    """Copies the model in shards of one size, and has later saves use another."""

    def copy(folder, old, new):
        shutil.copytree(gpt2, folder, ignore=shutil.ignore_patterns("*.safetensors"))
        load(gpt2).save_pretrained(folder, max_shard_size=old)
        saving = functools.partialmethod(transformers.PreTrainedModel.save_pretrained, max_shard_size=new)
        monkeypatch.setattr(transformers.PreTrainedModel, "save_pretrained", saving)

    return copy


@LAYOUTS
def test_the_folder_loads_as_the_old_model_and_then_as_the_new(finetune, prepare, monkeypatch, old, new):
    prepare("model", old, new)
    assert finetune("model", "apart").status == 0
    before, after, seen, replace = digest("model"), digest("apart"), [], os.replace
    write("model/README.md", "Mine")
    with monkeypatch.context() as patches:
        patches.setattr(os, "replace", lambda *paths: (replace(*paths), seen.append(digest("model"))))
        assert finetune("model", "model").status == 0
    assert [key for key, _ in itertools.groupby(seen)] == [before, after]
    assert names("model") == sorted([*names("apart"), "README.md"]) and digest("model") == after


@LAYOUTS
@pytest.mark.trains_in_a_fork
def test_a_kill_leaves_a_whole_model_and_a_run_that_resumes(finetune, prepare, old, new):
    def killed_at(place, count):
        def replace(source, target, real=os.replace):
            real(source, target)
            if Path(target).name == place and next(calls) == count:
                os.kill(os.getpid(), signal.SIGKILL)

        if not (child := os.fork()):
            try:
                calls, os.replace = itertools.count(1), replace
                finetune("model", "model", "--save-every", 1, *(["--resume"] if seen else []))
            finally:
                os._exit(1)
        assert os.waitpid(child, 0)[1] == signal.SIGKILL
        return digest("model")

    prepare("model", old, new)
    assert finetune("model", "apart").status == 0
    before, after, seen = digest("model"), digest("apart"), []
    # While the names become links, and while the links become the new files.
    for place, count in (("generation_config.json", 1), ("tokenizer.json", 2)):
        seen.append(killed_at(place, count))
    assert seen == [before, after]
    assert finetune("model", "model", "--resume").status == 0
    assert digest("model") == after and names("model") == sorted([*names("apart"), "checkpoint"])


@LAYOUTS
@pytest.mark.trains_in_a_fork
def test_a_disk_that_fills_during_training_keeps_the_old_model(finetune, prepare, monkeypatch, old, new):
    def body(disk):
        def fill_and_save(*args, real=command.save_result, **kwargs):
            (disk / "other").write_bytes(bytes(shutil.disk_usage(disk).free - 150_000))
            real(*args, **kwargs)

        prepare(folder := disk / "model", old, new)
        before = digest(folder), names(folder)
        monkeypatch.setattr(command, "save_result", fill_and_save)
        result = finetune(folder, folder)
        assert result.status == 1 and re.search("Cannot save to .*No space left.*Free some", result.stderr)
        assert (digest(folder), names(folder)) == before

    on_a_small_disk("disk", 4 << 20, body)


def test_nothing_of_another_model_is_read_with_the_result(finetune, gpt2, llama):
    shutil.copytree(llama, "out")
    weights = safetensors.torch.load_file("out/model.safetensors")
    torch.save(weights, "out/pytorch_model.bin")
    os.rename("out/model.safetensors", "out/oddly-named.safetensors")
    files = dict.fromkeys(weights, "oddly-named.safetensors") | {"a": "../data.txt", "b": "notes.txt"}
    write("out/model.safetensors.index.json", json.dumps({"metadata": {}, "weight_map": files}))
    write("out/notes.txt", "Mine")
    assert finetune(gpt2, "out").status == finetune(gpt2, "apart").status == 0
    assert names("out") == sorted([*names("apart"), "notes.txt"]) and Path("data.txt").exists()
    assert transformers.AutoTokenizer.from_pretrained("out").chat_template is None


@pytest.mark.parametrize("options", [[], ["--lora-rank", 2]], ids=["model", "adapter"])
def test_a_private_result_stays_private(finetune, gpt2, prepare, options):
    assert finetune(gpt2, "out", "--save-every", 1, *options).status == 0
    write("out/README.md", "Mine")
    for path in Path("out").rglob("*.*"):
        path.chmod(0o640)
    prepare("unused", SINGLE, SHARDED)
    assert finetune(gpt2, "out", "--save-every", 1, "--resume", "--steps", 2, *options).status == 0
    assert {stat.S_IMODE(path.stat().st_mode) for path in Path("out").rglob("*.*")} == {0o640}
    assert Path("out/README.md").read_text() == "Mine"


def test_a_model_is_not_replaced_by_a_part_of_itself(finetune, gpt2):
    shutil.copytree(gpt2, "model")
    weights = safetensors.torch.load_file("model/model.safetensors") | {"value_head": torch.ones(2)}
    safetensors.torch.save_file(weights, "model/model.safetensors")
    finetune("model", "./model").assert_one_message("would lose them. Give --output another")


def test_a_config_that_loads_but_cannot_be_saved_is_refused_before_training(finetune, llama):
    config = shutil.copytree(llama, Path("model")) / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"output_attentions": True}))
    finetune("model", "out").assert_one_message("Correct the config.json of model.*output_attentions")


def test_parts_that_transformers_leaves_out_in_silence_are_not_lost(finetune, tokenizer):
    parts = copy.deepcopy(MULTIMODAL["qwen3_5"])
    parts["text_config"]["vocab_size"] = len(tokenizer)
    config = transformers.AutoConfig.for_model("qwen3_5", **parts)
    transformers.AutoModelForImageTextToText.from_config(config).save_pretrained("model")
    tokenizer.save_pretrained("model")
    finetune("model", "model").assert_one_message("would lose them")
    assert finetune("model", "text").status == 0 and digest("text") != digest("model")
    weights = safetensors.torch.load_file("text/model.safetensors") | {"mtp.fc.weight": torch.ones(2)}
    safetensors.torch.save_file(weights, "text/model.safetensors")
    finetune("text", "text").assert_one_message("would lose them")


def test_an_adapter_that_came_since_the_checkpoint_is_not_mixed_in(finetune, gpt2):
    assert finetune(gpt2, "out", "--save-every", 1).status == 0
    write("out/adapter_config.json", "{}")
    finetune(gpt2, "out", "--resume").assert_one_message("holds an adapter")


@pytest.mark.trains_in_a_fork
def test_with_no_room_for_a_checkpoint_a_signal_saves_the_weights(finetune, gpt2):
    def body(disk):
        with torch.nn.modules.module.register_module_forward_pre_hook(press_ctrl_c_in_training):
            result = finetune(gpt2, disk, "--steps", 100, "--json")
        first, *_ = result.stderr.splitlines()
        assert result.status == 130 and "room for the result, but not for a checkpoint" in first
        stopped = json.loads(result.stdout.splitlines()[-1])
        assert not stopped["resumable"] and digest(stopped["output"]) == digest("whole")

    def press_ctrl_c_in_training(module, inputs):
        if module.training:
            press_ctrl_c(module, inputs)

    assert finetune(gpt2, "whole").status == 0
    on_a_small_disk("disk", 2 * (gpt2 / "model.safetensors").stat().st_size, body)


def test_with_no_room_for_the_result_nothing_is_trained(finetune, gpt2):
    on_a_small_disk("disk", 100_000, lambda disk: finetune(gpt2, disk).assert_one_message("needs .* is free"))


def test_a_closed_terminal_saves_a_checkpoint(finetune, gpt2):
    def hang_up(module, _):
        if module.training:
            signal.raise_signal(signal.SIGHUP)

    before = signal.signal(signal.SIGHUP, signal.SIG_DFL)  # the tests may run under nohup
    try:
        with torch.nn.modules.module.register_module_forward_pre_hook(hang_up):
            assert finetune(gpt2, "out", "--steps", 100).status == 129
    finally:
        signal.signal(signal.SIGHUP, before)
    assert finetune(gpt2, "out", "--resume").status == 0
