"""The tensors of one part of a checkpoint, whichever ranks wrote them and whichever now read them."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import xxhash

from offload_core._checkpoint.coordinator import Coordinator, is_partitioned
from offload_core._checkpoint.header import Entry
from offload_core._checkpoint.stream import Observer, Stream
from offload_core._checkpoint.tensor_file import TensorFile
from offload_core._checkpoint.values import TensorReference, decode
from offload_core._errors import OffloadError
from offload_core._tensor.layout import CPU, flattened
from offload_core._tensor.paged import PagedTensor, block_of, meta_like, new_paged, pager_of

# Makes the empty tensor that a saved one is read into, given that one's layout.
Allocator = Callable[[TensorReference, torch.Tensor], torch.Tensor]


class Reader:
    def __init__(
        self, folder: Path, files: Sequence[TensorFile], stream: Stream, coordinator: Coordinator
    ) -> None:
        self.folder, self._stream, self._coordinator = folder, stream, coordinator
        self._files = {name: file for file in files for name in file.entries}
        self.checksums = {name: file.checksums[name] for name, file in self._files.items()}
        # For tensors that the ranks have verified between them: the checksum of each rank's share.
        self.share_checksums: dict[str, list[str]] = {}

    def layout(self, name: str) -> torch.Tensor:
        return self._files[name].entries[name].tensor

    def verify(self, names: Iterable[str] | None = None) -> None:
        unverified = (self._files.keys() if names is None else set(names)) - self.share_checksums.keys()
        self._read_whole({name: self.layout(name) for name in unverified})

    def verify_some(self) -> dict[str, list[str]]:
        """Verify this rank's lot of the tensors, and return their `share_checksums`."""
        ranks = self._coordinator.assign({name: self.layout(name).nbytes for name in self._files})
        layouts = {name: self.layout(name) for name, rank in ranks.items() if rank == self._coordinator.rank}
        hashes = {name: [xxhash.xxh3_64() for _ in range(self._coordinator.size)] for name in layouts}

        def observe(name: str, start: int, data: memoryview) -> None:
            itemsize = layouts[name].itemsize
            for state, share in zip(
                hashes[name], self._coordinator.shares(layouts[name].numel()), strict=True
            ):
                low, high = (max(index * itemsize - start, 0) for index in (share.start, share.stop))
                state.update(data[low:high])

        self._read_whole(layouts, observe)
        return {name: [state.hexdigest() for state in states] for name, states in hashes.items()}

    def read(self, targets: Mapping[str, torch.Tensor]) -> None:
        partitioned = {name: target for name, target in targets.items() if is_partitioned(target)}
        self._read_whole({name: target for name, target in targets.items() if name not in partitioned})
        if partitioned:
            with self._coordinator.overwriting(list(partitioned.values())) as shares:
                for (name, target), share in zip(partitioned.items(), shares, strict=True):
                    self._read_share(name, target, share)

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

    def _read_whole(self, targets: Mapping[str, torch.Tensor], observe: Observer | None = None) -> None:
        by_file: dict[TensorFile, dict[str, Entry]] = defaultdict(dict)
        for name, target in targets.items():
            file = self._files[name]
            by_file[file][name] = Entry(target, file.entries[name].offset)
        for file, entries in by_file.items():
            file.read(entries, self.checksums, observe)

    def _read_share(self, name: str, target: torch.Tensor, values: torch.Tensor) -> None:
        assert isinstance(target, PagedTensor)
        file, rank = self._files[name], self._coordinator.rank
        share = self._coordinator.shares(target.numel())[rank]
        if not target.is_contiguous():  # a share goes by memory order, and the file by rows
            whole = new_paged(pager_of(target), meta_like(target), CPU)
            self._read_whole({name: whole})
            values.copy_(flattened(whole)[share])
            return
        checksum = self.share_checksums[name][rank]
        if target.requires_grad or not self.is_unchanged_original(values, checksum):
            offset = file.entries[name].offset + share.start * target.itemsize
            file.read({name: Entry(values, offset)}, {name: checksum})
