"""The `offload` command.

`jobs.py` declares each command's options, and the module of its name does its work. Shared parts are beside them.
torch is imported only once a command runs, so that `--help` is quick.
"""

import contextlib
import io
import os
import re
import sys
from collections.abc import Sequence

import typer

from offload_core._cli.app import app
from offload_core._cli.display import complain, logging_to_stderr
from offload_core._cli.stdout import reserving_stdout
from offload_core._errors import OffloadError

# click's UsageError, which lives in another package in each version of typer.
_UsageError: type[Exception] = typer.BadParameter.__mro__[1]


def main(arguments: Sequence[str] | None = None) -> int:
    """Returns the exit status."""
    words = list(sys.argv[1:] if arguments is None else arguments) or ["--help"]
    if isinstance(sys.stdout, io.TextIOWrapper):  # a locale may lack the characters of a name or an answer
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        is_command = not {"-h", "--help", "--version"} & set(words)  # typer prints those itself
        is_command &= words[0] != "run"  # whose program gets the standard output as it is
        with logging_to_stderr(), reserving_stdout() if is_command else contextlib.nullcontext():
            return app(words, prog_name="offload", standalone_mode=False) or 0
    except OffloadError as error:
        complain("error", str(error))
        return 1
    except _UsageError as error:
        command = getattr(getattr(error, "ctx", None), "command_path", "offload")
        problem = error.format_message().rstrip(".")  # type: ignore[attr-defined]
        stop = "" if problem.endswith("?") else "."
        complain("error", f"{problem}{stop} See `{command} --help`.")
        return 2
    except Exception as error:
        if os.environ.get("OFFLOAD_TRACEBACK"):
            raise
        complain("error", _explain(error))
        return 1


def _explain(error: Exception) -> str:
    # By its words, because the CPU's allocator raises a plain RuntimeError.
    if isinstance(error, MemoryError) or re.search("out of memory|can't allocate memory", str(error)):
        return (
            "Out of memory. Lower --host-memory, --device-memory, --batch-size or --sequence-length, or add "
            "--activation-checkpointing. `offload plan` says how much a run needs."
        )
    cause = f"{type(error).__name__}: {error}".strip().rstrip(".")
    return f"{cause}. This was not foreseen: set OFFLOAD_TRACEBACK=1 to see where it came from."
