"""Under `offload run`, a program's process is the one that `python` gives it."""

import shutil
from pathlib import Path

import pytest

from tests.cli.support import write
from tests.run.support import PROGRAMS, RUN, python, report_of


@pytest.mark.parametrize(
    ("flags", "program", "ending"),
    [
        ([], [PROGRAMS / "process.py"], "sys.exit(7)"),
        (["-u", "-O"], ["my folder/__main__.py"], "1 / 0"),
        ([], ["my folder"], "signal.raise_signal(signal.SIGINT)"),
        ([], ["-m", "tests.run.programs.process"], "signal.raise_signal(signal.SIGTERM)"),
    ],
)
def test_arguments_streams_and_the_end_are_pythons(flags, program, ending):
    Path("my folder").mkdir()
    shutil.copy(PROGRAMS / "process.py", "my folder/__main__.py")
    words = [*program, ending, "--help", "--host-memory", "--", "-m", "", "é"]
    expected = python(*flags, *words, input="typed")
    actual = python(*flags, *RUN, *words, input="typed")
    assert "typed" in expected.stdout and expected.status != 0
    stderr, _, line = actual.stderr.partition("offload: ")
    assert actual._replace(stderr=stderr) == expected
    assert line.startswith("nothing was paged") or "SIGTERM" in ending


def test_an_installed_command_is_found_by_its_name():
    assert python(*RUN, "pip", "--version").stdout.startswith("pip ")


def test_the_environments_own_sitecustomize_still_runs(tmp_path):
    write("sitecustomize.py", "MARK = 'its own'")
    result = python(*RUN, PROGRAMS / "process.py", "pass", input="", PYTHONPATH=str(tmp_path))
    assert "its own" in result.stdout and report_of(result).startswith("nothing")


@pytest.mark.parametrize(
    "methods", [["fork"], pytest.param(["spawn", "forkserver"], marks=pytest.mark.slow)], ids=str
)
def test_a_launched_script_is_paged_and_its_workers_and_exit_handlers_work(tmp_path, methods):
    write("launch.py", "import subprocess, sys; subprocess.run([sys.executable, *sys.argv[1:]], check=True)")
    expected = python(PROGRAMS / "workers.py", *methods)
    words = ["--nvme-path", "swap", "launch.py", PROGRAMS / "workers.py", *methods]
    actual = python(*RUN, *words, TMPDIR=str(tmp_path))
    assert not list(tmp_path.glob("offload-run-*"))
    assert actual.stdout == expected.stdout and len(actual.stdout.split()) == 1 + 2 * len(methods)
    assert (
        report_of(actual)
        == f"paged 64.0 KiB of weights (Linear) between 256.0 KiB of RAM and {tmp_path}/swap."
    )


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        (["train.py"], "no file or command 'train.py'"),
        (["python", "train.py"], "not a Python script"),
        (["--host-memory", "lots", "-m", "this"], "--host-memory"),
        ([], "Missing argument"),
    ],
)
def test_a_mistake_is_named_before_anything_runs(words, complaint):
    python("-m", "offload_core", "run", *words).assert_one_message(complaint, status=2)


def test_a_swap_folder_that_cannot_be_made_is_named_before_anything_runs():
    python(*RUN, "--nvme-path", write("file", ""), "-m", "this").assert_one_message("Cannot swap to .*file")
