"""Arithmetic on shapes and strides."""

import itertools
import math
from collections.abc import Iterator

import numpy as np
import torch
from numpy.typing import NDArray

CPU = torch.device("cpu")
# Row numbers stay on the host, and reach a device only as the bounds of slices, so nothing waits for it.
Rows = NDArray[np.int64]


def first_byte(tensor: torch.Tensor) -> int:
    """Where the tensor starts in its storage."""
    return int(tensor.storage_offset()) * tensor.itemsize


def byte_range(tensor: torch.Tensor) -> tuple[int, int]:
    """The bytes of its storage that a non-empty tensor can reach."""
    if tensor.is_contiguous():
        elements = tensor.numel()
    else:
        elements = 1 + sum(
            (size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True)
        )
    start = first_byte(tensor)
    return start, start + elements * tensor.itemsize


def distinct_elements(tensor: torch.Tensor) -> int:
    """Unlike `numel`, this does not count the repeats of an expanded tensor."""
    return math.prod(size for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride)


def is_dense(tensor: torch.Tensor) -> bool:
    """Whether the elements fill a run of memory, each once, in any order of dimensions."""
    if tensor.is_contiguous():
        return True
    expected = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride != expected:
            return False
        expected *= size
    return True


def have_same_layout(first: torch.Tensor, second: torch.Tensor) -> bool:
    return first.shape == second.shape and all(
        size == 1 or ours == theirs
        for size, ours, theirs in zip(first.shape, first.stride(), second.stride(), strict=True)
    )


def broadcasts_to(tensor: torch.Tensor, shape: torch.Size) -> bool:
    return tensor.dim() <= len(shape) and all(
        size in (1, wanted) for size, wanted in zip(reversed(tensor.shape), reversed(shape), strict=False)
    )


def outermost_dim(tensor: torch.Tensor) -> int:
    """The dimension whose slices lie apart in memory, counted from the end so that it broadcasts."""
    sizes, strides = tensor.shape, tensor.stride()
    return max(range(-tensor.dim(), 0), key=lambda dim: strides[dim] if sizes[dim] > 1 else -1)


def slices(start: int, stop: int, length: int) -> list[slice]:
    return [slice(first, min(first + length, stop)) for first in range(start, stop, length)]


def runs(rows: Rows) -> Iterator[tuple[slice, slice]]:
    """For each run of consecutive rows: where it is in the list, and which rows it has."""
    bounds = [0, *(np.flatnonzero(np.diff(rows) != 1) + 1).tolist(), len(rows)]
    for start, stop in itertools.pairwise(bounds):
        yield slice(start, stop), slice(int(rows[start]), int(rows[start]) + stop - start)


def flattened(tensor: torch.Tensor) -> torch.Tensor:
    """A dense tensor's elements in memory order."""
    return tensor.detach().as_strided((tensor.numel(),), (1,))


def flat_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """A plain tensor's `byte_range`, as a byte tensor."""
    start, stop = byte_range(tensor)
    memory = torch.empty(0, dtype=torch.uint8, device=tensor.device)
    return memory.set_(tensor.untyped_storage(), start, (stop - start,), (1,))
