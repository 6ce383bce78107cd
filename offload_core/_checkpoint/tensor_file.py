"""One safetensors file of a checkpoint, checked against what the manifest says of it."""

import os
import stat
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import xxhash

from aio_kernels import File
from offload_core._checkpoint.header import Entry, parse_header, read_header
from offload_core._checkpoint.manifest import damaged
from offload_core._checkpoint.stream import Observer, Stream
from offload_core._errors import CheckpointError, LoadError


class TensorFile:
    """It holds the file open, so another process may replace the checkpoint meanwhile."""

    def __init__(self, folder: Path, record: dict[str, Any], stream: Stream) -> None:
        self.path: Path = folder / record["name"]
        self.checksums: dict[str, str] = record["tensor_checksums"]
        self._nbytes, self._stream = record["bytes"], stream
        if not stat.S_ISREG(self.path.lstat().st_mode):
            raise CheckpointError(
                f"{self.path} is not a regular file, and may lead outside the checkpoint's folder. "
                "If it is a link, put a copy of the file in its place."
            )
        self._file = File.open(self.path)
        try:
            self.entries = self._read_entries(record["header_checksum"])
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._file.close()

    def read(
        self, entries: Mapping[str, Entry], checksums: Mapping[str, str], observe: Observer | None = None
    ) -> None:
        in_order = dict(sorted(entries.items(), key=lambda item: item[1].offset))
        for name, checksum in self._stream.read(self._file, self._nbytes, in_order, observe).items():
            if checksum != checksums[name]:
                raise damaged(self.path, f"tensor {name!r} does not match its checksum")

    def _read_entries(self, header_checksum: str) -> dict[str, Entry]:
        nbytes = os.fstat(self._file.fileno()).st_size
        try:
            if nbytes != self._nbytes:
                raise ValueError(f"it has {nbytes:,} bytes, and should have {self._nbytes:,}")
            header = read_header(self._file.fileno())
            if xxhash.xxh3_64_hexdigest(header) != header_checksum:
                raise ValueError("its header does not match its checksum")
            entries = parse_header(header, self.path, nbytes)
            if entries.keys() != self.checksums.keys():
                raise ValueError("it does not have the tensors that the manifest lists")
        except (ValueError, LoadError) as error:
            raise damaged(self.path, error) from error
        return entries
