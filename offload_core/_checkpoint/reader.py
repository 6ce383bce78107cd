"""One safetensors file of a checkpoint, checked against what the manifest says of it."""

import os
import stat
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
import xxhash

from aio_kernels import File
from offload_core._checkpoint.header import Entry, parse_header, read_header
from offload_core._checkpoint.manifest import damaged
from offload_core._checkpoint.stream import Stream
from offload_core._checkpoint.values import TensorReference, decode
from offload_core._errors import CheckpointError, LoadError

# Makes the empty tensor that a saved one is read into, given that one's layout.
Allocator = Callable[[TensorReference, torch.Tensor], torch.Tensor]


class Reader:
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
            self._entries = self._read_entries(record["header_checksum"])
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._file.close()

    def layout(self, name: str) -> torch.Tensor:
        return self._entries[name].tensor

    def verify(self, names: Iterable[str] | None = None) -> None:
        self.read({name: self.layout(name) for name in (self._entries if names is None else names)})

    def read(self, targets: Mapping[str, torch.Tensor]) -> None:
        entries = [(name, Entry(target, self._entries[name].offset)) for name, target in targets.items()]
        entries.sort(key=lambda item: item[1].offset)
        for name, checksum in self._stream.read(self._file, self._nbytes, dict(entries)).items():
            if checksum != self.checksums[name]:
                raise damaged(self.path, f"tensor {name!r} does not match its checksum")

    def outline(self, encoded: Any) -> Any:
        """The value, with meta tensors."""
        return decode(encoded, lambda reference: self.layout(reference.name))

    def values(self, wanted: Iterable[tuple[Any, Allocator]]) -> list[Any]:
        """Decode the values, and read all their tensors in one pass."""
        wanted = list(wanted)
        tensors: dict[str, torch.Tensor] = {}
        for encoded, allocate in wanted:

            def prepare(reference: TensorReference, allocate: Allocator = allocate) -> torch.Tensor:
                layout = self.layout(reference.name)
                if reference.name not in tensors:
                    tensors[reference.name] = allocate(reference, layout)
                return layout

            decode(encoded, prepare)
        self.read(tensors)
        return [decode(encoded, lambda reference: tensors[reference.name]) for encoded, _ in wanted]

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
