"""Reads single tensors of a checkpoint into ordinary memory, with no engine."""

from pathlib import Path

import torch
import xxhash

from offload_core._checkpoint.header import Entry
from offload_core._checkpoint.manifest import Manifest, checked_entries, damaged


class PlainReader:
    def __init__(self, folder: Path, saved: Manifest) -> None:
        self._folder, self._entries = folder, dict[str, dict[str, Entry]]()
        self._records = {
            (key.rstrip("0123456789"), name): record
            for key, record in saved["files"].items()
            for name in record["tensor_checksums"]
        }

    def layout(self, part: str, name: str) -> torch.Tensor:
        return self._entry(part, name).tensor

    def read(self, part: str, name: str) -> torch.Tensor:
        record, (layout, offset) = self._records[part, name], self._entry(part, name)
        tensor = torch.empty_like(layout, device="cpu")
        data = tensor.reshape(-1).view(torch.uint8).numpy().data
        with open(path := self._folder / record["name"], "rb") as file:
            file.seek(offset)
            file.readinto(data)
        if xxhash.xxh3_64_hexdigest(data) != record["tensor_checksums"][name]:
            raise damaged(path, f"tensor {name!r} does not match its checksum")
        return tensor

    def _entry(self, part: str, name: str) -> Entry:
        record = self._records[part, name]
        if record["name"] not in self._entries:
            try:
                with open(path := self._folder / record["name"], "rb") as file:
                    self._entries[record["name"]] = checked_entries(path, file.fileno(), record)
            except OSError as error:
                raise damaged(path, error) from error
        return self._entries[record["name"]][name]
