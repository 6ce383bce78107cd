"""`offload run`: becomes a Python that runs the program, with hooks that it installs as it starts."""

import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

import typer

from offload_core._cli.jobs import Run
from offload_core._errors import ConfigError
from offload_core._run.job import Job

# With these, Python would not install the hooks.
_ISOLATING_FLAGS = ("-E", "-I", "-S")


def run(job: Run) -> None:
    given = {
        **job.engine_options(),
        "nvme_path": list(map(_swap_folder, job.nvme_path)) if job.nvme_path else None,
        "partition_weights": False if job.whole_weights else None,
    }
    environment = Job({name: value for name, value in given.items() if value is not None}).environment()
    words = [*(["-m", job.script] if job.is_module else ["--", _find(job.script)]), *(job.arguments or ())]
    os.execve(sys.executable, [sys.executable, *_interpreter_flags(), *words], environment)


def _swap_folder(path: Path) -> str:
    """Checked now, since the engine may come much later. Absolute, since the program may change its directory."""
    folder = os.path.abspath(path)
    try:
        os.makedirs(folder, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise ConfigError(
            f"Cannot swap to {folder}: {error.strerror}. Give --nvme-path a folder that you can write to."
        ) from error
    return folder


def _find(script: str) -> str:
    if script == "-" or os.path.isfile(script) or os.path.isfile(os.path.join(script, "__main__.py")):
        return script
    command = shutil.which(script, path=os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()]))
    if command is None:
        raise typer.BadParameter(f"there is no file or command {script!r}. For a module, put -m before it")
    with open(command, "rb") as file:
        start = file.read(1024)
    if not (start.startswith(b"#!") and b"python" in start):
        raise typer.BadParameter(
            f"{command} is not a Python script. Name the script itself: offload run train.py"
        )
    return command


def _interpreter_flags() -> list[str]:
    flags: list[str] = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
    if getattr(sys.__stdout__, "write_through", False):  # as torchrun asks
        flags.append("-u")
    return [flag for flag in flags if flag not in _ISOLATING_FLAGS]
