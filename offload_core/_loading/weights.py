"""Opens a weights file as a dictionary of paged tensors."""

import json
import math
import pickle
import zipfile
from pathlib import Path
from typing import Any

import torch

from offload_core._errors import LoadError
from offload_core._paging.block import Origin
from offload_core._paging.pager import Pager
from offload_core._process import drop_mapped_pages
from offload_core._storage.source import SourceFile
from offload_core._tensor.layout import CPU
from offload_core._tensor.paged import is_ordinary, new_paged
from offload_core._tensor.tiles import cuts

_LENGTH_BYTES = 8
_MAX_HEADER_BYTES = 100_000_000  # the safetensors format's own limit
_DTYPES = {
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "I8": torch.int8,
    "U16": torch.uint16,
    "I16": torch.int16,
    "U32": torch.uint32,
    "I32": torch.int32,
    "U64": torch.uint64,
    "I64": torch.int64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F32": torch.float32,
    "F64": torch.float64,
    "C64": torch.complex64,
}


def open_weights(pager: Pager, path: Path, *, is_safetensors: bool) -> dict[str, torch.Tensor]:
    try:
        return _open_safetensors(pager, path) if is_safetensors else _copy_pickled(pager, path)
    except OSError as error:
        raise LoadError(f"Cannot read {path}: {error.strerror or error}.") from error


def _open_safetensors(pager: Pager, path: Path) -> dict[str, torch.Tensor]:
    """Reads only the header. The safetensors package would map the file, and tells no offsets."""
    source = SourceFile(path)
    try:
        entries = _read_header(path)
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise LoadError(
            f"{path} is not a whole safetensors file ({error}). Download or copy it again."
        ) from error
    return {
        name: new_paged(pager, layout, CPU, origin=Origin(source, offset))
        if layout.numel()
        else torch.empty_like(layout, device=CPU)
        for name, (layout, offset) in entries.items()
    }


def _read_header(path: Path) -> dict[str, tuple[torch.Tensor, int]]:
    file_bytes = path.stat().st_size
    with path.open("rb") as file:
        data_start = _LENGTH_BYTES + int.from_bytes(file.read(_LENGTH_BYTES), "little")
        if data_start > min(file_bytes, _MAX_HEADER_BYTES):
            raise ValueError("it does not start with a header")
        header: dict[str, Any] = json.loads(file.read(data_start - _LENGTH_BYTES))
    header.pop("__metadata__", None)
    entries = {}
    for name, entry in header.items():
        if entry["dtype"] not in _DTYPES:
            raise LoadError(f"Tensor {name!r} in {path} has dtype {entry['dtype']!r}, which cannot be paged.")
        dtype, shape, (start, stop) = _DTYPES[entry["dtype"]], entry["shape"], entry["data_offsets"]
        if not all(type(count) is int and 0 <= count < 1 << 62 for count in (*shape, start, stop)):
            raise ValueError(f"tensor {name!r} has an impossible shape or place")
        if stop - start != math.prod(shape) * dtype.itemsize:
            raise ValueError(f"tensor {name!r} has {stop - start} bytes, which does not suit its shape")
        if data_start + stop > file_bytes:
            raise ValueError(f"it ends before tensor {name!r} does")
        entries[name] = torch.empty(shape, dtype=dtype, device="meta"), data_start + start
    return entries


def _copy_pickled(pager: Pager, path: Path) -> dict[str, torch.Tensor]:
    """These are copied rather than read in place, because `torch.save` overwrites its file in place."""
    is_mapped = zipfile.is_zipfile(path)  # the format before torch 1.6 can only be read whole
    try:
        saved = torch.load(path, map_location=CPU, weights_only=True, mmap=is_mapped)
    except pickle.UnpicklingError as error:
        raise LoadError(
            f"{path} holds something other than weights, and loading that could run code. Convert it to safetensors."
        ) from error
    except (RuntimeError, EOFError, KeyError, IndexError, ValueError) as error:
        raise LoadError(f"{path} is not a whole PyTorch weights file. Download or copy it again.") from error
    if not isinstance(saved, dict):
        raise LoadError(f"{path} holds a {type(saved).__name__}, not a dictionary of weights.")
    copies: dict[tuple[object, ...], torch.Tensor] = {}
    for name, plain in saved.items():
        if isinstance(plain, torch.Tensor) and is_ordinary(plain) and plain.numel():
            identity = (plain.data_ptr(), plain.dtype, plain.shape, plain.stride())  # tied weights, once
            if identity not in copies:
                copies[identity] = _copy(pager, plain.detach(), is_mapped)
            saved[name] = copies[identity]
    return saved


def _copy(pager: Pager, plain: torch.Tensor, is_mapped: bool) -> torch.Tensor:
    paged = new_paged(pager, torch.empty_like(plain, device="meta"), CPU)
    for cut in cuts(paged, [paged, plain], on_host=True):
        cut(paged).copy_(cut(plain))
        if is_mapped:
            drop_mapped_pages(plain.untyped_storage().data_ptr(), plain.untyped_storage().nbytes())
    return paged
