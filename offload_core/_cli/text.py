"""Training text, read as people save it, and cut into sequences of tokens."""

import codecs
import itertools
import random
from collections.abc import Callable, Iterator
from pathlib import Path

import xxhash

from offload_core._errors import ConfigError

_CHUNK_CHARACTERS = 1 << 16
_SHUFFLED_SEQUENCES = 4096
# UTF-32's little-endian mark begins with UTF-16's, so it comes first.
_ENCODING_BY_MARK = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def read_text(path: Path | None) -> Iterator[str]:
    """The file, or else Python's language reference, in pieces that end with a line where they can."""
    if path is None:
        from pydoc_data.topics import topics

        yield from topics.values()
        return
    try:
        if path.exists() and not path.is_file():
            raise ConfigError(
                f"--data {path} is not a regular file. Give a text file, which can be read many times."
            )
        with path.open("rb") as file:
            start = file.read(4)
        encoding = next(
            (name for mark, name in _ENCODING_BY_MARK.items() if start.startswith(mark)), "utf-8-sig"
        )
        with path.open(encoding=encoding, errors="surrogateescape") as file:
            line = 1
            while text := file.read(_CHUNK_CHARACTERS) + file.readline(_CHUNK_CHARACTERS):
                _check_is_text(text, path, line)
                line += text.count("\n")
                yield text
    except UnicodeError as error:
        raise ConfigError(
            f"--data {path} is damaged or cut short ({error}). Save it again as UTF-8."
        ) from error
    except OSError as error:
        raise ConfigError(f"Cannot read --data {path}: {error.strerror}.") from error


def check_text(path: Path | None) -> str:
    """Read it all once, so that a bad line is reported before training, not hours in. Returns a checksum."""
    checksum, is_blank = xxhash.xxh3_64(), True
    for text in read_text(path):
        checksum.update(text.encode())
        is_blank = is_blank and text.isspace()
    if is_blank:
        raise ConfigError(f"--data {path} has no text in it.")
    return checksum.hexdigest()


def sequences(path: Path | None, encode: Callable[[str], list[int]], length: int) -> Iterator[list[int]]:
    """Sequences of up to `length` tokens, for ever, in an order that is shuffled but the same in every run."""
    shuffler = random.Random(0)
    while True:
        epoch = _one_epoch(path, encode, length)
        batch = list(itertools.islice(epoch, _SHUFFLED_SEQUENCES))
        if not batch:
            raise ConfigError(f"--data {path} is too short to learn from: it has fewer than two tokens.")
        while batch:
            shuffler.shuffle(batch)
            yield from batch
            batch = list(itertools.islice(epoch, _SHUFFLED_SEQUENCES))


def _one_epoch(path: Path | None, encode: Callable[[str], list[int]], length: int) -> Iterator[list[int]]:
    tokens: list[int] = []
    for text in read_text(path):
        tokens += encode(text)
        whole = len(tokens) - len(tokens) % length
        yield from (tokens[start : start + length] for start in range(0, whole, length))
        del tokens[:whole]
    if len(tokens) > 1:
        yield tokens


def _check_is_text(text: str, path: Path, first_line: int) -> None:
    position = text.find("\0")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        position = error.start
    if position >= 0:
        line = first_line + text.count("\n", 0, position)
        raise ConfigError(f"--data {path}, line {line}, is not UTF-8 text. Save the file as UTF-8.")
