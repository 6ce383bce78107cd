"""Text files, read as people save them."""

import contextlib
import gzip
import io
import json
import re
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TextIO

from offload_core._errors import ConfigError
from offload_core._folders import advice_for

MAX_LINE_CHARACTERS = 100_000_000
CHUNK_CHARACTERS = 1 << 16

_GZIP = b"\x1f\x8b"
_OTHER_ARCHIVES = re.compile(rb"PK\x03\x04|\x28\xb5\x2f\xfd|\xfd7zXZ|BZh\d1AY")
_LEADING_BLANK_LINES = re.compile(r"\A\s*\n")
_SAVE_AS_UTF8 = "Save the file as UTF-8 text."


def read_text(path: Path | None) -> Iterator[str]:
    """The file, or else Python's language reference, in pieces that end with a line where they can."""
    if path is None:
        from pydoc_data.topics import topics

        yield from topics.values()
        return
    for _, text in _read(path, lambda file: file.read(CHUNK_CHARACTERS) + file.readline(CHUNK_CHARACTERS)):
        yield text


def read_trimmed(path: Path | None) -> Iterator[str]:
    """`read_text`, without the blank lines at either end, which editors add and drop unasked."""
    held = ""
    for text in read_text(path):
        if not held:
            held = _LEADING_BLANK_LINES.sub("", text)
        elif text.isspace():
            held += text
        else:
            yield held
            held = text
    yield held.rstrip()


def read_lines(path: Path) -> Iterator[tuple[int, str]]:
    """Each line, with its number and its line feed."""
    for number, line in _read(path, lambda file: file.readline(MAX_LINE_CHARACTERS + 1)):
        if len(line) - line.endswith("\n") > MAX_LINE_CHARACTERS:
            raise ConfigError(
                f"{path}, line {number}, is longer than {MAX_LINE_CHARACTERS:,} characters. "
                "Split it into several records, or pass --data-format text."
            )
        # Files that were joined with `cat` have a byte-order mark at each seam.
        yield number, line.removeprefix("\ufeff")


def find_non_text(text: str) -> int:
    """The position of a null character or a lone surrogate, or -1."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        return error.start
    return text.find("\0")


def suffix_of(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


@contextlib.contextmanager
def opening(path: Path) -> Iterator[io.BufferedReader | gzip.GzipFile]:
    """The bytes of a file, or those that gzip has packed in it."""
    try:
        if path.exists() and not path.is_file():
            raise ConfigError(
                f"{path} is not a regular file. Give one file, which can be read many times."
                + " `finetune` takes a folder as --dataset-name." * path.is_dir()
            )
        with path.open("rb") as raw:
            if _OTHER_ARCHIVES.match(raw.peek()):
                raise ConfigError(
                    f"{path} is an archive other than gzip, or a spreadsheet. Unpack it, or save it as CSV."
                )
            yield gzip.GzipFile(fileobj=raw) if raw.peek().startswith(_GZIP) else raw
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise ConfigError(f"{path} is gzip that is damaged or cut short. Copy it again.") from error
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}. {advice_for(error)}".rstrip()) from error


def _read(path: Path, read_piece: Callable[[TextIO], str]) -> Iterator[tuple[int, str]]:
    """Each piece, with the number of the line that it starts on."""
    with opening(path) as raw:
        # Escaped bytes are refused below, where their line is known.
        file, line = io.TextIOWrapper(raw, json.detect_encoding(raw.peek(4)), "surrogateescape"), 1
        name = file.encoding.upper().removesuffix("-SIG")
        if name.endswith(("-LE", "-BE")):
            raise ConfigError(
                f"{path}, line 1, is not text, or is {name} with no byte-order mark. {_SAVE_AS_UTF8}"
            )
        try:
            while text := read_piece(file):
                if (position := find_non_text(text)) >= 0:
                    line += text.count("\n", 0, position)
                    problem = "has a null character" if text[position] == "\0" else f"is not {name}"
                    raise ConfigError(f"{path}, line {line}, {problem}. {_SAVE_AS_UTF8}")
                yield line, text
                line += text.count("\n")
        except UnicodeError as error:
            raise ConfigError(f"{path} is {name} that is damaged or cut short. {_SAVE_AS_UTF8}") from error
