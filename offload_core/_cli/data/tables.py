"""CSV files, whose first row names the columns."""

import csv
import itertools
import re
from collections.abc import Collection, Iterator
from pathlib import Path

from offload_core._cli.data.text import MAX_LINE_CHARACTERS, read_lines, suffix_of
from offload_core._errors import ConfigError

_DELIMITERS = ",;\t|"
# An empty row, or Excel's `sep=;`.
_BEFORE_HEADER = re.compile(rf'("?sep=)?[{_DELIMITERS}"\s]*')
_QUOTING = 'Put a cell that holds a delimiter, a quote or a line break in quotes, and write its quotes as "".'


def delimiter_of(header: str, wanted: Collection[str]) -> str:
    """The one that sets off most of the wanted names."""
    return max(_DELIMITERS, key=lambda delimiter: len(set(column_names(header, delimiter)) & set(wanted)))


def column_names(header: str, delimiter: str) -> list[str]:
    return _names(header.replace('"', "").split(delimiter))


def read_rows(path: Path, wanted: Collection[str]) -> Iterator[tuple[int, dict[str, str]]]:
    """The wanted cells of each row that is not empty, with the number of its first line."""
    numbered = itertools.dropwhile(lambda pair: _BEFORE_HEADER.fullmatch(pair[1]), read_lines(path))
    first, header = next(numbered, (0, ""))
    if not header:
        return
    is_one_column = not set(header) & set(_DELIMITERS)
    delimiter = "\t" if is_one_column and suffix_of(path) == ".tsv" else delimiter_of(header, wanted)
    csv.field_size_limit(MAX_LINE_CHARACTERS)
    reader = csv.reader(
        itertools.chain([header], (line for _, line in numbered)),
        delimiter=delimiter,
        # A completion may well begin with a space, so only a header that has them makes spaces padding.
        skipinitialspace=f"{delimiter} " in header,
        strict=True,
    )
    number = first
    try:
        names = _checked(_names(next(reader)), wanted)
        number = first + reader.line_num
        for cells in reader:
            if any(map(str.strip, cells)) and _names(cells) != names:  # `cat` repeats the header
                yield number, _row(names, cells, wanted)
            number = first + reader.line_num
    except csv.Error as error:
        raise ConfigError(f"{path}, line {number}, is not CSV ({error}). {_QUOTING}") from error
    except _TableError as error:
        raise ConfigError(f"{path}, line {number}, {error}") from error


class _TableError(Exception):
    pass


def _names(cells: list[str]) -> list[str]:
    return [cell.strip().lower() for cell in cells]


def _checked(names: list[str], wanted: Collection[str]) -> list[str]:
    if not set(names) & set(wanted):
        raise _TableError(
            f"names none of the columns {', '.join(wanted)}. Begin the file with a header that does, "
            "or pass --data-format text."
        )
    if repeated := [name for name in wanted if names.count(name) > 1]:
        raise _TableError(f"names the column {repeated[0]} twice. Keep one.")
    return names


def _row(names: list[str], cells: list[str], wanted: Collection[str]) -> dict[str, str]:
    # Spreadsheets pad rows, and the header too, with empty cells.
    width = max(index for index, name in enumerate(names, 1) if name)
    if len(cells) < width or any(map(str.strip, cells[width:])):
        raise _TableError(f"has {len(cells)} cell(s), and the header names {width}. {_QUOTING}")
    return {name: cell for name, cell in zip(names, cells, strict=False) if name in wanted}
