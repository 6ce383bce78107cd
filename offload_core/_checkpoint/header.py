"""The header of a safetensors file. The safetensors package would map the file, and tells no offsets."""

import json
import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch

from aio_kernels import ALIGNMENT
from offload_core._errors import LoadError
from offload_core._sizes import round_up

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
    "F8_E8M0": torch.float8_e8m0fnu,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F32": torch.float32,
    "F64": torch.float64,
    "C64": torch.complex64,
}
DTYPE_NAMES = {dtype: name for name, dtype in _DTYPES.items()}


class Entry(NamedTuple):
    """A tensor, or just its layout, and where in the file its bytes start."""

    tensor: torch.Tensor
    offset: int


def read_header(descriptor: int) -> bytes:
    """Everything before the data. Raises ValueError if there is no such thing."""
    data_start = _LENGTH_BYTES + int.from_bytes(os.pread(descriptor, _LENGTH_BYTES, 0), "little")
    if data_start > min(os.fstat(descriptor).st_size, _MAX_HEADER_BYTES):
        raise ValueError("it does not start with a header")
    return os.pread(descriptor, data_start, 0)


def parse_header(header: bytes, path: Path, file_bytes: int) -> dict[str, Entry]:
    """Meta tensors and their places. Raises ValueError if the header is unsound."""
    try:
        described = json.loads(header[_LENGTH_BYTES:])
        described.pop("__metadata__", None)
        return {name: _entry(name, each, len(header), path, file_bytes) for name, each in described.items()}
    except (KeyError, TypeError, AttributeError, RecursionError) as error:
        raise ValueError(f"its header is malformed: {error}") from error


def lay_out(tensors: Mapping[str, torch.Tensor]) -> tuple[bytes, dict[str, Entry]]:
    """A header padded for direct I/O, and the tensors' places in file order."""
    # The format allows no gaps, so only the order can keep tensors aligned: to blocks, or else to elements.
    names = sorted(tensors, key=lambda name: (tensors[name].nbytes % ALIGNMENT > 0, -tensors[name].itemsize))
    described: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    position = 0
    for name in names:
        tensor = tensors[name]
        described[name] = {
            "dtype": DTYPE_NAMES[tensor.dtype],
            "shape": list(tensor.shape),
            "data_offsets": [position, position + tensor.nbytes],
        }
        position += tensor.nbytes
    text = json.dumps(described, separators=(",", ":")).encode()
    data_start = round_up(_LENGTH_BYTES + len(text), ALIGNMENT)
    text = text.ljust(data_start - _LENGTH_BYTES)
    entries = {name: Entry(tensors[name], data_start + described[name]["data_offsets"][0]) for name in names}
    return len(text).to_bytes(_LENGTH_BYTES, "little") + text, entries


def _entry(name: str, described: dict[str, Any], data_start: int, path: Path, file_bytes: int) -> Entry:
    if described["dtype"] not in _DTYPES:
        raise LoadError(f"Tensor {name!r} in {path} has dtype {described['dtype']!r}, which cannot be paged.")
    dtype, shape, (start, stop) = _DTYPES[described["dtype"]], described["shape"], described["data_offsets"]
    if not all(type(count) is int and 0 <= count < 1 << 62 for count in (*shape, start, stop)):
        raise ValueError(f"tensor {name!r} has an impossible shape or place")
    if stop - start != math.prod(shape) * dtype.itemsize:
        raise ValueError(f"tensor {name!r} has {stop - start} bytes, which does not suit its shape")
    if data_start + stop > file_bytes:
        raise ValueError(f"it ends before tensor {name!r} does")
    return Entry(torch.empty(shape, dtype=dtype, device="meta"), data_start + start)
