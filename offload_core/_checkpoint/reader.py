"""The tensors of one part of a checkpoint, which may lie in several files."""

import contextlib
import stat
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import torch

from aio_kernels import File
from offload_core._checkpoint.header import Entry
from offload_core._checkpoint.manifest import checked_entries, damaged
from offload_core._checkpoint.stream import Observer, Stream
from offload_core._checkpoint.values import TensorReference, decode
from offload_core._errors import CheckpointError, OffloadError
from offload_core._paging.pager import Pager
from offload_core._tensor.layout import CPU
from offload_core._tensor.paged import PagedTensor, block_of, new_paged

# Makes the empty tensor that a saved one is read into, given that one's layout.
Allocator = Callable[[TensorReference, torch.Tensor], torch.Tensor]


class Reader:
    def __init__(self, pager: Pager, folder: Path, stream: Stream) -> None:
        self._pager, self.folder, self._stream = pager, folder, stream
        self._files: dict[str, File] = {}  # by tensor name, like all that follow
        self._entries: dict[str, Entry] = {}
        self._allocated: dict[str, torch.Tensor] = {}
        self._unread: dict[str, torch.Tensor] = {}
        self.checksums: dict[str, str] = {}

    def open(self, record: dict[str, Any], resources: contextlib.ExitStack) -> None:
        """Add a file of the manifest. It stays open, so another process may replace the checkpoint meanwhile."""
        path = self.folder / record["name"]
        if not stat.S_ISREG(path.lstat().st_mode):
            raise CheckpointError(
                f"{path} is not a regular file, and may lead outside the checkpoint's folder. "
                "If it is a link, put a copy of the file in its place."
            )
        file = resources.enter_context(File.open(path))
        self._entries |= checked_entries(path, file.fileno(), record)
        self._files |= dict.fromkeys(record["tensor_checksums"], file)
        self.checksums |= record["tensor_checksums"]

    def layout(self, name: str) -> torch.Tensor:
        return self._entries[name].tensor

    def verify(self, names: Iterable[str] | None = None) -> None:
        self._read_whole({name: self.layout(name) for name in (self._files if names is None else names)})

    def read(self, targets: Mapping[str, torch.Tensor]) -> None:
        self._read_whole(targets)

    def is_unchanged_original(self, tensor: torch.Tensor, checksum: str) -> bool:
        """A frozen weight that is still read in place from a pretrained model need not move to the swap space."""
        if not isinstance(tensor, PagedTensor) or block_of(tensor).origin is None:
            return False
        try:
            return self._stream.checksum(tensor) == checksum
        except OffloadError:  # unreadable, so it is overwritten
            return False

    def outline(self, encoded: Any) -> Any:
        """The value, with meta tensors."""
        return decode(encoded, lambda reference: self.layout(reference.name))

    def allocate(self, encoded: Any, allocator: Allocator) -> None:
        """Place the value's tensors, unless that has been done. The next `value` reads them."""

        def place(reference: TensorReference) -> torch.Tensor:
            layout = self.layout(name := reference.name)
            if name not in self._allocated:
                self._allocated[name] = self._unread[name] = allocator(reference, layout)
            return layout

        decode(encoded, place)

    def value(self, encoded: Any) -> Any:
        """Its tensors are kept as they were when they were saved, unless `allocate` has placed them."""
        self.allocate(encoded, self._as_it_was)
        self.read(self._unread)
        self._unread.clear()
        return decode(encoded, lambda reference: self._allocated[reference.name])

    def _as_it_was(self, reference: TensorReference, layout: torch.Tensor) -> torch.Tensor:
        if reference.paged and layout.numel():
            return new_paged(self._pager, layout, self._pager.device)
        return torch.empty_like(layout, device=CPU if reference.on_host else self._pager.device)

    def _read_whole(self, targets: Mapping[str, torch.Tensor], observe: Observer | None = None) -> None:
        by_file: dict[File, dict[str, Entry]] = {}
        for name in sorted(targets, key=lambda name: self._entries[name].offset):
            by_file.setdefault(self._files[name], {})[name] = Entry(targets[name], self._entries[name].offset)
        for file, entries in by_file.items():
            self._check(self._stream.read(file, entries, observe), self.checksums)

    def _check(self, found: Mapping[str, str], expected: Mapping[str, str]) -> None:
        for name, checksum in found.items():
            if checksum != expected[name]:
                raise damaged(Path(self._files[name].path), f"tensor {name!r} does not match its checksum")
