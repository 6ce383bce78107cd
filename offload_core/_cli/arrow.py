"""Parquet and Arrow files, whose columns have types of their own."""

import json
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from offload_core._cli.jobs import DataFormat
from offload_core._cli.libraries import require
from offload_core._cli.text import opening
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
                schema = table.schema_arrow
                columns = [name for name in schema.names if name.strip().lower() in wanted]
                batches = table.iter_batches(_BATCH_ROWS, columns=columns, use_threads=False)
            else:
                batches = pyarrow.ipc.open_stream(file)
                schema = batches.schema
            if fields := {
                field.name.strip().lower(): field for field in schema if field.name.strip().lower() in wanted
            }:
                for batch in batches:
                    for row in batch.select([field.name for field in fields.values()]).to_pylist():
                        yield {name: _as_json(row[field.name], field.type) for name, field in fields.items()}
        except (pyarrow.ArrowException, OSError, ValueError) as error:
            raise ConfigError(
                f"{path} cannot be read as {data_format.value.title()}. Copy or export it again: {error}"
            ) from error
    if not fields:
        raise ConfigError(
            f"{path} has none of the columns {', '.join(wanted)}. It has {', '.join(schema.names)}."
        )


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
