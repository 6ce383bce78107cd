"""What all commands share: help, exit statuses, errors and progress."""

import contextlib
import fcntl
import io
import json
import os
import pty
import re
import shutil
import struct
import sys
import termios
from pathlib import Path

import pytest
import torch
import transformers

from offload_core._cli import doctor
from tests.cli.support import NUMBERS, in_a_process, write

COMMANDS = ["doctor", "plan", "tune", "finetune", "merge", "generate"]
MODEL_COMMANDS = [["plan"], ["finetune"], ["generate", "--prompt", "Hi"]]


def test_help_does_not_import_torch():
    result = in_a_process("finetune", "--help", env={**os.environ, "PYTHONPROFILEIMPORTTIME": "1"})
    assert result.status == 0 and "typer" in result.stderr and "torch" not in result.stderr


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_has_help_with_an_example(offload, command):
    assert command in offload().stdout
    result = offload(command, "-h")
    assert result.status == 0 and f"Example: offload {command}" in result.stdout and "--json" in result.stdout
    assert not [line for line in result.stdout.splitlines() if "<bool>" in line and "--help" not in line]


@pytest.mark.parametrize(
    ("arguments", "pattern"),
    [
        (["train"], "No such command 'train'"),
        (["docter"], r"No such command 'docter'\.( Did you mean 'doctor'\?)? See"),
        (["finetune"], "Missing argument 'MODEL'. See `offload finetune --help`"),
        (["finetune", "m", "--step", 3], "--steps"),
        (["finetune", "m", "--steps", 0], "--steps"),
        (["finetune", "m", "--learning-rate", "inf"], "not a finite number"),
        (["finetune", "m", "--dtype", "fp16"], "not one of auto, float32, bfloat16"),
        (["finetune", "m", "--lora-alpha", 3], "need --lora-rank"),
        (["finetune", "m", "--eval-every", 3], "needs --eval-data"),
        (["finetune", "m", "--steps", 3, "--epochs", 1], "either --steps or --epochs"),
        (["finetune", "m", "--epochs", 0], "above 0"),
        (["finetune", "m", "--warmup-steps", 1.5], "a whole number, or a share"),
        (["finetune", "m", "--lr-scheduler-type", "step"], "constant, linear, cosine"),
        (["finetune", "m", "--max-grad-norm", "inf"], "not a finite number"),
        (["finetune", "m", "--lora-dropout", 0.1], "need --lora-rank"),
        (["finetune", "m", "--lora-rank", 2, "--lora-dropout", 1], "below 1"),
        (["finetune", "m", "--lora-rank", 2, "--adapter", "a"], "either --adapter or --lora-rank"),
        (["finetune", "m", "--merge"], "needs --lora-rank or --adapter"),
        (["finetune", "m", "--data", "a", "--dataset-name", "b"], "either --data or --dataset-name"),
        (["finetune", "m", "--dataset-test-split", "test"], "need --dataset-name"),
        (["generate", "m", "--prompt", "x", "--top-p", 0.5], "needs a --temperature"),
        (["finetune", "m", "--host-memory", "2 gigs"], "'2 gigs' is not a size.*512MiB"),
        (["finetune", "m", "--io", "fast"], "not a list of settings"),
        (["finetune", "m", "--io", "depth=4"], "--io=.*depth.*the keys block_size, queue_depth"),
        (["generate", "m", "--prompt", "x", "--host-memory", 2], "--host-memory='2' is 2 B.*add a unit"),
        (["plan", "m", "--disk-speed", 0], "above 0"),
        (["merge", "a", "--output", "b", "--activation-memory", 0], "No such option"),
    ],
)
def test_wrong_usage(offload, arguments, pattern):
    offload(*arguments).assert_one_message(pattern, status=2)


@pytest.mark.parametrize("command", MODEL_COMMANDS)
def test_models_that_cannot_be_used(offload, monkeypatch, command):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    offload(*command, "nobody/nothing").assert_one_message("'nobody/nothing'.*Check the name")
    offload(*command, ".").assert_one_message("has no config.json")
    for config in (transformers.BertConfig(), transformers.BartConfig(), transformers.T5Config()):
        config.save_pretrained("other")
        offload(*command, "other").assert_one_message("takes only causal language models")
    write("other/config.json", '{"model_type": "gpt2",')
    offload(*command, "other").assert_one_message("Cannot load a model from other")


@pytest.mark.parametrize("command", MODEL_COMMANDS)
def test_a_file_in_place_of_the_models_folder(offload, gpt2, command):
    offload(*command, gpt2 / "model.safetensors").assert_one_message("is a file.*folder")
    if command == ["plan"]:
        assert offload("plan", gpt2 / "config.json", "--tflops", 1).status == 0
    else:
        offload(*command, gpt2 / "config.json").assert_one_message("is a file.*folder")


@pytest.mark.parametrize("command", MODEL_COMMANDS[1:])
@pytest.mark.parametrize(
    ("missing", "pattern"), [("tokenizer*", "tokenizer.*Save one"), ("*.safetensors", "no weights")]
)
def test_a_model_that_lacks_files(offload, gpt2, command, missing, pattern):
    shutil.copytree(gpt2, "model", ignore=shutil.ignore_patterns(missing))
    offload(*command, "model").assert_one_message(pattern)


@pytest.mark.parametrize("command", MODEL_COMMANDS[1:])
@pytest.mark.parametrize(
    ("change", "pattern"),
    [
        ({"n_layer": 2}, "lacks 12 of its weights.*transformer.h.1"),
        ({"n_inner": 512}, r"mlp.c_fc.bias with the shape \(256,\).*asks for \(512,\)"),
    ],
)
def test_a_model_that_lacks_weights_is_not_filled_up_at_random(offload, gpt2, command, change, pattern):
    shutil.copytree(gpt2, "model")
    config = json.loads(Path("model/config.json").read_text())
    write("model/config.json", json.dumps(config | change))
    offload(*command, "model").assert_one_message(pattern)


@pytest.mark.parametrize("command", MODEL_COMMANDS[1:])
def test_a_tokenizer_of_another_model(offload, tokenizer, command):
    config = transformers.GPT2Config(
        vocab_size=8, n_embd=8, n_layer=1, n_head=1, bos_token_id=0, eos_token_id=0
    )
    transformers.GPT2LMHeadModel(config).save_pretrained("model")
    tokenizer.save_pretrained("model")
    offload(*command, "model").assert_one_message("model knows only 8.*tokenizer")


def test_a_name_cannot_drive_the_terminal(offload, gpt2):
    result = offload("finetune", gpt2, "--data", "\x1b[2J[bold]a\nb")
    result.assert_one_message(r"\\x1b\[2J\[bold\]a")


def test_a_locale_that_lacks_a_character(offload, gpt2):
    with contextlib.redirect_stdout(io.TextIOWrapper(io.BytesIO(), encoding="ascii")) as stream:
        result = offload("finetune", gpt2, "--steps", 1, "--output", "Zoë")
    assert result.status == 0 and rb"Saved to Zo\xeb" in stream.buffer.getvalue()


def test_failures_that_are_not_ours(offload, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(doctor, "run", interrupt)
    assert offload("doctor") == (130, "", "")
    monkeypatch.setattr(doctor, "run", lambda *_: torch.empty(1 << 60, dtype=torch.uint8))
    offload("doctor").assert_one_message("Out of memory. Lower --host-memory")
    monkeypatch.setattr(doctor, "run", lambda *_: 1 / 0)
    offload("doctor").assert_one_message("ZeroDivisionError: division by zero.*OFFLOAD_TRACEBACK=1")
    monkeypatch.setenv("OFFLOAD_TRACEBACK", "1")
    with pytest.raises(ZeroDivisionError):
        offload("doctor")


def test_a_terminal_gets_a_bar(offload, gpt2, monkeypatch):
    screen, terminal = pty.openpty()
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "100")
    with open(terminal, "w", encoding="utf-8") as stream, contextlib.redirect_stdout(stream):
        assert offload("finetune", gpt2, "--steps", 2, "--data", write("data.txt", NUMBERS)).status == 0
        shown = os.read(screen, 1 << 16).decode(errors="replace")
    os.close(screen)
    assert "━" in shown and "tokens/s" in shown


def test_a_terminal_gets_the_bars_of_transformers_and_a_log_does_not(offload, gpt2):
    screen, terminal = pty.openpty()
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", 24, 100, 0, 0))
    transformers.logging.enable_progress_bar()
    with open(terminal, "w", encoding="utf-8") as stream, contextlib.redirect_stderr(stream):
        assert offload("generate", gpt2, "--prompt", "Hi", "--max-new-tokens", 1).status == 0
        print("the end", file=stream, flush=True)  # or reading could block
        shown = os.read(screen, 1 << 16).decode(errors="replace")
    os.close(screen)
    assert "Loading weights" in shown
    assert not offload("generate", gpt2, "--prompt", "Hi", "--max-new-tokens", 1).stderr


def test_a_log_names_each_long_stage(offload, gpt2):
    data = write("data.txt", NUMBERS)
    result = offload("finetune", gpt2, "--steps", 1, "--data", data, "--eval-data", data)
    starts = [line.split()[0] for line in result.stdout.splitlines()]
    assert starts[:7] == ["Checking", "Loading", "Fine-tuning", "Evaluating", "Held-out", "step", "Saving"]
    assert re.search(r"step 1/1  loss [\d.]+  \d+ tokens/s  RAM .* disk .*/s", result.stdout)
    assert re.search(r"[\d.]+ before, [\d.]+ after.\nPeak memory: .* Training state: ", result.stdout)
    assert not result.stderr and "\x1b" not in result.stdout


def test_a_log_names_the_data(offload, gpt2):
    assert "no --data, it is Python's language reference" in offload("finetune", gpt2, "--steps", 1).stdout
    assert "data: a.txt" in offload("finetune", gpt2, "--steps", 1, "--data", write("a.txt", NUMBERS)).stdout


@pytest.mark.parametrize("option", ["--data", "--eval-data"])
def test_a_second_file_is_not_dropped_in_silence(offload, gpt2, option):
    result = offload("finetune", gpt2, "--steps", 1, option, "absent.txt", option, write("b.txt", NUMBERS))
    assert result.status == 2 and f"{option} takes one file" in result.stderr
    assert "would damage Parquet" in result.stderr


@pytest.mark.usefixtures("uncollected_processes")
def test_what_other_libraries_print_goes_to_standard_error():
    # As DeepSpeed does, which peft and accelerate import wherever it is installed; and as gloo does.
    script = """if True:
        import logging, os, sys
        from offload_core._cli import main

        def on_import(event, arguments):
            if event == "import" and arguments[0] == "torch":
                logging.StreamHandler(sys.stdout).emit(logging.makeLogRecord({"msg": "from Python"}))
                os.write(1, b"from native code")

        sys.addaudithook(on_import)
        sys.exit(main())"""
    result = in_a_process("doctor", "--json", command=[sys.executable, "-c", script])
    assert result.json()["checks"] and "from Python\nfrom native code" in result.stderr
