"""The `offload` command, as a user runs it."""

import codecs
import itertools
import os
import pty
import re
import resource
import signal
import subprocess
import sys

import pytest
import transformers

import offload_core
from offload_core._cli.resuming import Checkpoints, Position
from offload_core._cli.text import check_text, read_text, sequences
from tests.core.support import MIB, mlp

MODEL = "distilbert/distilgpt2"
COMMAND = [sys.executable, "-m", "offload_core"]


def offload(*arguments, cwd, **options):
    command = [*COMMAND, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, cwd=cwd, check=False, **options)


@pytest.fixture(scope="module")
def tiny_model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models") / "tiny"
    config = transformers.GPT2Config(n_embd=32, n_layer=1, n_head=2, n_positions=128)
    transformers.GPT2LMHeadModel(config).save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(MODEL).save_pretrained(folder)
    return folder


def test_a_real_model_learns_and_loads_in_plain_transformers(tmp_path):
    options = ["--steps", 3, "--host-memory", "128MiB", "--nvme-path", "swap", "--output", "out"]
    result = offload("finetune", MODEL, *options, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert re.search(r"step 3/3  loss [\d.]+  \d+ tokens/s  RAM .* disk .*/s", result.stdout)
    assert re.search(r"Peak memory: .* Training state: 1\.2 GiB", result.stdout)
    before, after = map(float, re.search(r"([\d.]+) before, ([\d.]+) after", result.stdout).groups())
    assert after < before
    tuned, original = (
        transformers.AutoModelForCausalLM.from_pretrained(name) for name in (tmp_path / "out", MODEL)
    )
    assert not any(new.equal(old) for new, old in zip(tuned.parameters(), original.parameters(), strict=True))
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "out").encode("Hello") == [15496]
    assert not list((tmp_path / "swap").iterdir())


def test_a_terminal_gets_a_bar_and_an_earlier_result_is_kept(tiny_model, tmp_path):
    (tmp_path / "tiny-finetuned").mkdir()
    (tmp_path / "data.txt").write_text("To be, or not to be.\n")
    screen, terminal = pty.openpty()
    command = [*COMMAND, "finetune", tiny_model, "--steps", "2", "--data", "data.txt", "--nvme-path", "."]
    environment = {**os.environ, "TERM": "xterm", "COLUMNS": "100"}
    subprocess.run(command, stdout=terminal, cwd=tmp_path, env=environment, check=True)
    shown = os.read(screen, 1 << 16).decode()
    os.close(screen), os.close(terminal)
    assert "━" in shown and "tokens/s" in shown
    assert (tmp_path / "tiny-finetuned-2/model.safetensors").exists() and not list(
        (tmp_path / "tiny-finetuned").iterdir()
    )


def test_a_run_that_is_stopped_and_resumed_equals_an_unbroken_one(tiny_model, tmp_path):
    (tmp_path / "data.txt").write_text(" ".join(map(str, range(300))))
    arguments = ["finetune", tiny_model, "--data", "data.txt", "--sequence-length", 16, "--nvme-path", "."]
    done = 0
    for number, options in ((signal.SIGTERM, ["--learning-rate", 0.01]), (signal.SIGINT, ["--resume"])):
        command = [*COMMAND, *map(str, [*arguments, *options, "--steps", 100_000])]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, cwd=tmp_path) as process:
            first = next(line for line in process.stdout if line.startswith("step"))
            process.send_signal(number)
            shown = process.stdout.read()
        assert process.returncode == 128 + number and first.startswith(f"step {done + 1}/")
        done = int(re.search(r"Stopped after step (\d+).*--resume --output tiny-finetuned", shown)[1])

    arguments += ["--steps", done + 3]
    refused = offload(*arguments, "--output", "tiny-finetuned", cwd=tmp_path)
    assert_one_message(refused, "earlier run. Add --resume")
    resumed = offload(*arguments, "--resume", cwd=tmp_path)
    unbroken = offload(
        *arguments, "--learning-rate", 0.01, "--save-every", 2, "--output", "whole", cwd=tmp_path
    )
    assert resumed.returncode == unbroken.returncode == 0, resumed.stderr + unbroken.stderr
    assert re.findall("Loss on.*", resumed.stdout) == re.findall("Loss on.*", unbroken.stdout)
    first, second = (tmp_path / name / "model.safetensors" for name in ("tiny-finetuned", "whole"))
    assert first.read_bytes() == second.read_bytes()
    assert f'["step", {done + 3}]' in (tmp_path / "whole/checkpoint/manifest.json").read_text()


@pytest.mark.parametrize(
    ("text", "length", "steps", "pattern"),
    [("other", 16, 9, "same --data"), ("text", 8, 9, "--sequence-length 16"), ("text", 16, 4, "has done 5")],
)
def test_another_run_is_not_resumed(cpu_engine, tmp_path, text, length, steps, pattern):
    model = mlp(1)
    run = cpu_engine(), model, offload_core.AdamW(model.parameters()), tmp_path
    Checkpoints(*run, "text", 16).save(Position(step=5, loss_before=1.0))
    with pytest.raises(offload_core.ConfigError, match=pattern):
        Checkpoints(*run, text, length).load(steps)


def assert_one_message(result, pattern):
    assert result.returncode == 1 and "step" not in result.stdout
    assert re.fullmatch(f"offload: error: .*{pattern}.*\n", result.stderr), result.stderr


@pytest.mark.parametrize(
    ("options", "pattern"),
    [
        (["--nvme-path", "/proc/nowhere"], "swap file in /proc/nowhere.*writable folder"),
        (["--host-memory", "2 gigs"], "'2 gigs' is not a size.*512MiB"),
        (["--data", "absent.txt"], "absent.txt: No such file"),
        (["--output", "/proc/nowhere"], "Give --output a writable folder"),
        (["--sequence-length", "200"], "at most 128 tokens"),
        (["--resume"], "tiny-finetuned has none"),
    ],
)
def test_bad_input_gives_one_message_before_training(tiny_model, tmp_path, options, pattern):
    assert_one_message(offload("finetune", tiny_model, *options, cwd=tmp_path), pattern)
    assert not list(tmp_path.iterdir())


def test_an_unknown_model(tmp_path):
    result = offload("finetune", "nobody/nothing", cwd=tmp_path, env={**os.environ, "HF_HUB_OFFLINE": "1"})
    assert_one_message(result, "'nobody/nothing'.*Check the name")


def test_too_little_swap_space(tiny_model, tmp_path):
    def limit_files():
        resource.setrlimit(resource.RLIMIT_FSIZE, (10 * MIB, 10 * MIB))

    result = offload("finetune", tiny_model, "--nvme-path", ".", cwd=tmp_path, preexec_fn=limit_files)
    assert_one_message(result, "Not enough swap space.*MiB more is needed")


def test_help_does_not_import_torch(tmp_path):
    result = offload("finetune", "--help", cwd=tmp_path, env={**os.environ, "PYTHONPROFILEIMPORTTIME": "1"})
    assert result.returncode == 0 and "typer" in result.stderr and "torch" not in result.stderr


TEXT = "Grüße, 世界\n\nsecond line\n"


@pytest.mark.parametrize(
    "data",
    [
        TEXT.encode(),
        TEXT.encode("utf-8-sig"),
        TEXT.replace("\n", "\r\n").encode("utf-16"),
        codecs.BOM_UTF16_BE + TEXT.encode("utf-16-be"),
        TEXT.replace("\n", "\r").encode("utf-32"),
    ],
)
def test_text_as_people_save_it(tmp_path, data):
    (tmp_path / "data").write_bytes(data)
    assert "".join(read_text(tmp_path / "data")) == TEXT


@pytest.mark.parametrize(
    ("data", "pattern"),
    [
        (b"fine\n" * 50_000 + "Grüße".encode("cp1252"), "line 50001"),
        ("text".encode("utf-16-le"), "line 1"),
        ("text".encode("utf-16")[:-1], "cut short"),
        (b" \n", "no text"),
    ],
    ids=["legacy encoding", "no mark", "truncated", "blank"],
)
def test_text_that_cannot_be_read_is_refused(tmp_path, data, pattern):
    (tmp_path / "data").write_bytes(data)
    with pytest.raises(offload_core.ConfigError, match=pattern):
        check_text(tmp_path / "data")


def test_every_token_is_used_once_in_each_epoch(tmp_path):
    (tmp_path / "data").write_text("\n".join(map(str, range(50_003))))
    epoch = itertools.islice(
        sequences(tmp_path / "data", lambda text: list(map(int, text.split())), 10), 5001
    )
    assert sorted(itertools.chain.from_iterable(epoch)) == list(range(50_003))
