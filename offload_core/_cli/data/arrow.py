"""Parquet and Arrow files, whose columns have types of their own."""

import json
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from offload_core._cli.data.text import opening
from offload_core._cli.jobs import DataFormat
from offload_core._cli.libraries import require
from offload_core._errors import ConfigError

_BATCH_ROWS = 64
_BUFFER_BYTES = 1 << 20  # without one, a row group is read whole


def read_arrow(path: Path, data_format: DataFormat, wanted: Collection[str]) -> Iterator[dict[str, Any]]:
    """The wanted cells of each row."""
    require("pyarrow", f"Reading {path}")
    import pyarrow.parquet

    with opening(path) as file:
        try:
            if data_format is DataFormat.PARQUET:
                table = pyarrow.parquet.ParquetFile(
                    file, buffer_size=_BUFFER_BYTES, pre_buffer=False, page_checksum_verification=True
                )
                columns = _columns(path, table.schema_arrow.names, wanted)
                batches = table.iter_batches(_BATCH_ROWS, columns=[*columns], use_threads=False)
            else:
                batches = pyarrow.ipc.open_stream(file)
                columns = _columns(path, batches.schema.names, wanted)
            for batch in batches:
                types = dict(zip(batch.schema.names, batch.schema.types, strict=True))
                for row in batch.select([*columns]).to_pylist():
                    yield {key: _as_json(row[name], types[name]) for name, key in columns.items()}
        except ConfigError:
            raise
        except (pyarrow.ArrowException, OSError, ValueError) as error:
            raise ConfigError(
                f"{path} cannot be read as {data_format.value.title()}. Copy or export it again: {error}"
            ) from error


def _columns(path: Path, names: list[str], wanted: Collection[str]) -> dict[str, str]:
    """The wanted key that each column's name spells."""
    keys = [name.strip().lower() for name in names]
    if repeated := [key for key in wanted if keys.count(key) > 1]:
        raise ConfigError(f"{path} names the column {repeated[0]} twice. Keep one.")
    if columns := {name: key for name, key in zip(names, keys, strict=True) if key in wanted}:
        return columns
    raise ConfigError(f"{path} has none of the columns {', '.join(wanted)}. It has {', '.join(names)}.")


def _as_json(value: Any, kind: Any) -> Any:
    """A column gives each of its objects the keys of all others, as nulls, which a chat template would print."""
    if isinstance(value, dict):
        return {f.name: _as_json(value[f.name], f.type) for f in kind if value[f.name] is not None}
    if isinstance(value, list) and hasattr(kind, "key_type"):
        return {key: _as_json(item, kind.item_type) for key, item in value}
    if isinstance(value, list):
        return [_as_json(item, kind.value_type) for item in value]
    is_json = isinstance(value, str) and getattr(kind, "extension_name", None) == "arrow.json"
    return json.loads(value) if is_json else value
