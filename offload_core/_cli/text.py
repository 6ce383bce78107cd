"""Text files, read as people save them."""

import codecs
import re
from collections.abc import Iterator
from pathlib import Path
from typing import cast

from offload_core._errors import ConfigError

_CHUNK_CHARACTERS = 1 << 16
_LEADING_BLANK_LINES = re.compile(r"\A\s*\n")
# UTF-32's little-endian mark begins with UTF-16's, so it comes first.
_ENCODING_BY_MARK = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
# For bytes that are not text. surrogateescape cannot stand in for all of them in UTF-16.
_MARK_DAMAGE = "offload_core.mark_damage"
codecs.register_error(_MARK_DAMAGE, lambda error: ("\udcff", cast(UnicodeDecodeError, error).end))


def read_text(path: Path | None) -> Iterator[str]:
    """The file, or else Python's language reference, in pieces that end with a line where they can."""
    if path is None:
        from pydoc_data.topics import topics

        yield from topics.values()
        return
    try:
        if path.exists() and not path.is_file():
            raise ConfigError(
                f"{path} is not a regular file. Give a text file, which can be read many times."
            )
        with path.open("rb") as file:
            start = file.read(4)
        encoding = next(
            (name for mark, name in _ENCODING_BY_MARK.items() if start.startswith(mark)), "utf-8-sig"
        )
        with path.open(encoding=encoding, errors=_MARK_DAMAGE) as file:
            line = 1
            while text := file.read(_CHUNK_CHARACTERS) + file.readline(_CHUNK_CHARACTERS):
                if (position := find_non_text(text)) >= 0:
                    line += text.count("\n", 0, position)
                    damage = "is not UTF-8" if encoding == "utf-8-sig" else "is damaged or cut short"
                    problem = "has a null character" if text[position] == "\0" else damage
                    raise ConfigError(f"{path}, line {line}, {problem}. Save the file as UTF-8 text.")
                line += text.count("\n")
                yield text
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}.") from error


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
    """The lines that are not blank, with their numbers."""
    number, unfinished = 0, ""
    for text in read_text(path):
        # Not splitlines(), which also cuts at characters that a JSON string may hold.
        *lines, unfinished = (unfinished + text).split("\n")
        yield from ((number + index, line) for index, line in enumerate(lines, 1) if line.strip())
        number += len(lines)
    if unfinished.strip():
        yield number + 1, unfinished


def find_non_text(text: str) -> int:
    """The position of a null character or a lone surrogate, or -1."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        return error.start
    return text.find("\0")
