"""Opens a file of `torch.save` with its large tensors paged, and their bytes left in the file."""

import mmap
import re
import struct
import sys
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from offload_core._paging.block import Origin
from offload_core._paging.pager import Pager
from offload_core._settings import MIN_PAGED_BYTES
from offload_core._storage.source import SourceFile
from offload_core._tensor.layout import CPU, is_dense
from offload_core._tensor.paged import is_ordinary, new_paged

# torch's own `mmap=True` lacks this flag, so the kernel refuses it a file that is larger than memory.
_MAP_NORESERVE = 0x4000
_LOCAL_HEADER = struct.Struct("<26xHH")  # ends with the lengths of a record's name and padding


def open_pickled(pager: Pager, path: Path, load: Callable[..., Any] = torch.load, **options: Any) -> Any:
    """Like `torch.load` onto the host. The result can be read until the file is overwritten in place."""
    options.update(map_location=CPU, mmap=False)
    if not (records := _records(path)):
        return load(path, **options)
    source = SourceFile(path)
    flags, protection = mmap.MAP_PRIVATE | _MAP_NORESERVE, mmap.PROT_READ | mmap.PROT_WRITE
    mapping = mmap.mmap(source.file.fileno(), 0, flags, protection)
    start = torch.frombuffer(mapping, dtype=torch.uint8).data_ptr()

    def place(storage: torch.UntypedStorage, _: str) -> torch.UntypedStorage:
        if not storage.nbytes():
            return storage
        offset, nbytes = records.pop(0)
        assert nbytes == storage.nbytes()
        memory = torch.frombuffer(mapping, dtype=torch.uint8, count=nbytes, offset=offset)
        # A generator's state, for one, must be plain.
        return (memory if nbytes >= MIN_PAGED_BYTES else memory.clone()).untyped_storage()

    def page(tensor: torch.Tensor) -> torch.Tensor:
        if not is_ordinary(tensor) or not 0 < (offset := tensor.data_ptr() - start) < len(mapping):
            return tensor
        is_simple = type(tensor) is torch.Tensor and not (tensor.is_conj() or tensor.is_neg())
        if is_simple and is_dense(tensor) and tensor.numel() and not tensor.requires_grad:
            return new_paged(pager, tensor, CPU, origin=Origin(source, offset))
        tensor.data = tensor.data.clone()
        return tensor

    with torch.serialization.skip_data():
        saved = load(path, **{**options, "map_location": place})
    return replace_tensors(saved, page)


def replace_tensors(value: Any, replace: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    """In place, so that a state dict keeps its class and its metadata."""
    if isinstance(value, torch.Tensor):
        return replace(value)
    if type(value) is tuple:
        return tuple(replace_tensors(item, replace) for item in value)
    if isinstance(value, dict | list):
        for key, item in list(value.items() if isinstance(value, dict) else enumerate(value)):
            if (new := replace_tensors(item, replace)) is not item:
                value[key] = new
    return value


def _records(path: Path) -> list[tuple[int, int]]:
    """The offset and size of each storage, in the order of loading. None, unless torch 2 wrote the file here."""
    if not zipfile.is_zipfile(path):
        return []
    with zipfile.ZipFile(path) as archive, path.open("rb") as file:
        entries = {entry.filename.partition("/")[2]: entry for entry in archive.infolist()}
        if "byteorder" not in entries or archive.read(entries["byteorder"]).decode() != sys.byteorder:
            return []
        records = []
        for number in range(sum(bool(re.fullmatch(r"data/\w+", name)) for name in entries)):
            entry = entries.get(f"data/{number}")
            if entry is None or entry.compress_type != zipfile.ZIP_STORED:
                return []
            file.seek(entry.header_offset)
            lengths = _LOCAL_HEADER.unpack(file.read(_LOCAL_HEADER.size))
            if entry.file_size:
                records.append((file.tell() + sum(lengths), entry.file_size))
        return records
