"""Where a tensor's bytes are, and whether the native code may touch them."""

from collections.abc import Iterator

import torch

_PLAIN_DISPATCH = torch.Tensor.__torch_dispatch__


def check_dense(tensor: torch.Tensor) -> None:
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"expected a torch.Tensor, not {type(tensor).__name__}")
    if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized:
        raise ValueError(
            "a sparse, nested or quantized tensor is more than an array of bytes; "
            "transfer its dense parts, such as values(), indices() or int_repr()"
        )
    if tensor.is_meta:
        raise ValueError("a meta tensor has no bytes; pass a tensor on a real device")


def has_address(tensor: torch.Tensor) -> bool:
    """False for subclasses that may keep their bytes elsewhere."""
    return type(tensor).__torch_dispatch__ is _PLAIN_DISPATCH


def in_host_memory(tensor: torch.Tensor) -> bool:
    return tensor.is_cpu and has_address(tensor)


def is_lazy(tensor: torch.Tensor) -> bool:
    """Whether its values are the conjugates or negations of what its memory holds."""
    return tensor.is_neg() or (tensor.dtype.is_complex and tensor.is_conj())


def extent_bytes(tensor: torch.Tensor) -> int:
    """The distance from the tensor's first byte to just past its last."""
    if tensor.is_contiguous() or tensor.numel() == 0:
        return tensor.nbytes
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.element_size()


def check_no_overlap(tensor: torch.Tensor) -> None:
    """Refuse a destination in which two elements may be the same memory."""
    if tensor.numel() == 0:
        return
    reach = 0
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride <= reach:
            raise ValueError(
                f"cannot read into a tensor whose elements may share memory (shape {tuple(tensor.shape)}, "
                f"strides {tensor.stride()}); read into tensor.contiguous() instead"
            )
        reach += (size - 1) * stride


def chunks(tensor: torch.Tensor, max_bytes: int) -> Iterator[torch.Tensor]:
    """Views of at most ``max_bytes`` that cover the tensor in row-major order."""
    if tensor.nbytes <= max_bytes:
        yield tensor
        return
    if tensor.is_contiguous():
        tensor = tensor.view(-1)
    rows = max_bytes // (tensor.nbytes // len(tensor))
    for start in range(0, len(tensor), max(rows, 1)):
        if rows:
            yield tensor[start : start + rows]
        else:
            yield from chunks(tensor[start], max_bytes)
