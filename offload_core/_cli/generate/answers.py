"""Where `offload generate` writes its JSON Lines. A run that fails keeps its own answers, and any earlier ones."""

import contextlib
import functools
import io
import itertools
import json
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from offload_core._atomic.files import make_folder, sync
from offload_core._atomic.permissions import copy_permissions, creation_mode
from offload_core._cli.display import complain, say_json
from offload_core._cli.paths import explaining
from offload_core._errors import ConfigError

Write = Callable[[dict[str, Any]], None]


@contextlib.contextmanager
def writing_answers(output: Path | None, inputs: Sequence[Path]) -> Iterator[Write]:
    """A file that is already there is replaced at the end. Until then the answers are beside it."""
    if output is None:
        yield say_json
        return
    with _explaining(output):
        if output.exists() and not output.is_file():
            raise ConfigError(f"--output {output} is not a regular file. Name one, or leave --output out.")
        if output.exists() and any(map(output.samefile, inputs)):
            raise ConfigError(f"--output {output} is the file of prompts. Name another file.")
        path = Path(os.path.realpath(output))
        make_folder(path.parent)
        draft, file = _create(path)
    try:
        with file:
            yield functools.partial(_append, file, draft)
        with _explaining(output):
            sync(draft)
            if draft != path:
                copy_permissions(path, draft)
                draft.replace(path)
            sync(path.parent)
    except BaseException:
        with contextlib.suppress(OSError):
            if draft.stat().st_size:
                complain("note", f"The answers so far are in {draft}.")
            else:
                draft.unlink()
        raise


def _create(path: Path) -> tuple[Path, io.FileIO]:
    opener = functools.partial(os.open, mode=creation_mode(path))
    for attempt in itertools.count():
        draft = path.with_name(f"{path.name}.partial-{attempt}") if attempt else path
        with contextlib.suppress(FileExistsError):
            return draft, io.FileIO(draft, "x", opener=opener)
    raise AssertionError


def _append(file: io.FileIO, path: Path, answer: dict[str, Any]) -> None:
    line, start = f"{json.dumps(answer)}\n".encode(), file.tell()
    with _explaining(path):
        try:
            while line:
                line = line[file.write(line) :]
        except BaseException:
            file.truncate(start)  # half a line would spoil the file for its readers
            raise


def _explaining(path: Path) -> contextlib.AbstractContextManager[None]:
    return explaining(f"Cannot write {path}", "Give --output another place.")
