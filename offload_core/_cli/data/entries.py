"""Finds the format of a data file, and reads the value of each line, row or item.

JSON and CSV go through Python's own parsers. Those of `datasets` guess types, so that "007" becomes 7 and
"NA" null, hold a whole JSON list in memory, and do not say where an error is.
"""

import contextlib
import itertools
import json
import re
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from offload_core._cli.data.arrow import read_arrow
from offload_core._cli.data.tables import column_names, delimiter_of, read_rows
from offload_core._cli.data.text import (
    CHUNK_CHARACTERS,
    MAX_LINE_CHARACTERS,
    opening,
    read_lines,
    read_text,
    suffix_of,
)
from offload_core._cli.jobs import DataFormat
from offload_core._errors import ConfigError

_FORMAT_BY_SUFFIX = {
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), DataFormat.JSONL),
    **dict.fromkeys((".csv", ".tsv"), DataFormat.CSV),
    ".arrow": DataFormat.ARROW,
}
_STARTS_PARQUET = b"PAR1\x15"
# Python's way of printing objects is refused rather than learned as text.
_STARTS_AN_OBJECT = re.compile(r"""(\[\s*)?\{\s*["']""")
_HEADERS = ({"prompt", "completion"}, {"instruction", "output"})
# Also between lists that were joined with `cat`.
_BETWEEN_ITEMS = re.compile(r"[\s\[\],\ufeff]*")
_LONGEST_WORD = len("-Infinity")

T = TypeVar("T")


class Place(NamedTuple):
    path: Path
    line: int | None = None
    record: int | None = None

    def __str__(self) -> str:
        numbers = {"line": self.line, "record": self.record}
        return ", ".join([str(self.path), *(f"{unit} {n}" for unit, n in numbers.items() if n)])

    @contextlib.contextmanager
    def blamed(self) -> Iterator[None]:
        try:
            yield
        except ValueError as error:
            raise ConfigError(f"{self}: {error}") from error


def format_of(path: Path, chosen: DataFormat) -> DataFormat:
    """Unless one was chosen, by the file's name, or else by how it begins."""
    if chosen is not DataFormat.AUTO:
        return chosen
    with opening(path) as file:
        if file.read(len(_STARTS_PARQUET)) == _STARTS_PARQUET or path.suffix.lower() == ".parquet":
            return DataFormat.PARQUET
    if (named := _FORMAT_BY_SUFFIX.get(suffix_of(path))) is not None:
        return named
    beginning = _beginning(path)
    if _STARTS_AN_OBJECT.match(beginning):
        return DataFormat.JSONL
    header = beginning.partition("\n")[0]
    is_header = any(names <= {*column_names(header, delimiter_of(header, names))} for names in _HEADERS)
    return DataFormat.CSV if is_header else DataFormat.TEXT


def read_entries(
    path: Path, data_format: DataFormat, columns: Collection[str], convert: Callable[[Any], T]
) -> Iterator[tuple[Place, T]]:
    """`convert` takes the value of an entry, and raises `ValueError` for a bad one."""
    entries: Iterator[tuple[Place, Any]]
    if data_format is DataFormat.CSV:
        entries = ((Place(path, line), _from_row(cells)) for line, cells in read_rows(path, columns))
    elif data_format is DataFormat.JSONL:
        entries = _json_list(path) if _beginning(path).startswith("[") else _json_lines(path)
    else:
        rows = enumerate(read_arrow(path, data_format, columns), 1)
        entries = ((Place(path, record=number), row) for number, row in rows)
    for place, value in entries:
        with place.blamed():
            entry = convert(value)
        yield place, entry


def parse_json(text: str, subject: str, advice: str) -> Any:
    try:
        return _DECODER.decode(text)
    except (json.JSONDecodeError, RecursionError) as error:
        raise _not_json(error, subject, advice) from error


def _not_json(error: Exception, subject: str, advice: str, *, has_column: bool = True) -> ValueError:
    if not isinstance(error, json.JSONDecodeError):
        return ValueError(f"{subject} is not JSON that can be read: it is nested too deeply.")
    column = f", column {error.colno}" if has_column else ""
    return ValueError(f"{subject} is not JSON ({error.msg.removesuffix(' at')}{column}). {advice}")


def _beginning(path: Path) -> str:
    return next(read_text(path), "").lstrip()


def _from_row(cells: dict[str, str]) -> dict[str, Any]:
    """An empty cell is a value that is missing, except that a document may be blank."""
    if "text" in cells and not any(cells.values()):
        return {"text": ""}
    return {name: cell or None for name, cell in cells.items()}


def _json_lines(path: Path) -> Iterator[tuple[Place, Any]]:
    advice = "Write one whole object on each line, or one list of them, or pass --data-format text."
    for number, line in read_lines(path):
        if line := line.strip():
            with (place := Place(path, number)).blamed():
                value = parse_json(line, "this", advice)
            yield place, value


def _json_list(path: Path) -> Iterator[tuple[Place, Any]]:
    """Holds one item at a time. What is held doubles until the item is whole, so the time stays linear."""
    pieces, text, end, line = read_text(path), "", 0, 1
    for number in itertools.count(1):
        while True:
            start = _BETWEEN_ITEMS.match(text, end).end()  # type: ignore[union-attr]
            place = Place(path, line + text.count("\n", end, start), number)
            with place.blamed():
                if (item := _item_at(text, start)) is not None:
                    break
                if len(text) - end > MAX_LINE_CHARACTERS:
                    raise ValueError(f"this is longer than {MAX_LINE_CHARACTERS:,} characters. Split it.")
            more = list(itertools.islice(pieces, 1 + (len(text) - end) // CHUNK_CHARACTERS))
            if not more:
                if start == len(text) and text[end:].rstrip().endswith("]"):
                    return
                raise ConfigError(f"{place}: the file ends inside its JSON list. Is it cut short?")
            text, end = "".join([text[end:], *more]), 0
        line, end = line + text.count("\n", end, item[1]), item[1]
        yield place, item[0]


def _item_at(text: str, start: int) -> tuple[Any, int] | None:
    """The value and where it ends, or None if it goes on after the text."""
    try:
        return _DECODER.raw_decode(text, start)
    except (json.JSONDecodeError, RecursionError) as error:
        if isinstance(error, json.JSONDecodeError) and (
            error.pos >= len(text) - _LONGEST_WORD or error.msg.startswith("Unterminated")
        ):
            return None
        raise _not_json(error, "this", "Correct it, or pass --data-format text.", has_column=False) from error


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        for name, value in pairs:
            if value != fields[name]:
                raise ValueError(f"the key {json.dumps(name)[:40]} has two values. Keep one.")
    return fields


_DECODER = json.JSONDecoder(strict=False, object_pairs_hook=_without_repeats)
