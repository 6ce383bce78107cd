"""Python values as JSON and back, exactly and without pickle. Tensors are set aside under names."""

import base64
import math
import struct
import sys
from collections import Counter, OrderedDict
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn, cast

import numpy as np
import torch

from offload_core._checkpoint.header import DTYPE_NAMES
from offload_core._errors import CheckpointError
from offload_core._tensor.paged import PagedTensor
from offload_core._tensor.weights import inner_tensors, is_pageable, is_wrapper
from offload_core._torch_private import sparse_parts

_MAPPINGS: dict[str, type[dict[Any, Any]]] = {"dict": dict, "OrderedDict": OrderedDict, "Counter": Counter}
_MAX_DEPTH = 64
_MAX_PLAIN_INTEGER = 1 << 63


class TensorReference(NamedTuple):
    """A tensor's name in its file, and how it was kept when it was saved."""

    name: str
    on_host: bool
    paged: bool


class Encoder:
    """Encodes the values of one file, and collects their tensors, each once."""

    def __init__(self) -> None:
        self.tensors: dict[str, torch.Tensor] = {}
        self._names: dict[int, str] = {}

    def encode(self, value: Any, where: str, name: str, depth: int = 0) -> Any:
        """`where` is the value's place as an error gives it, and `name` what it is called if it is a tensor."""
        kind = type(value)
        if value is None or kind in (bool, str):
            return value
        if kind is int:
            return value if abs(value) < _MAX_PLAIN_INTEGER else {"int": hex(value)}
        if kind is float:
            return value if math.isfinite(value) else {"float": struct.pack(">d", value).hex()}
        if kind is bytes:
            return {"bytes": base64.b64encode(value).decode()}
        if kind is torch.dtype:
            return {"dtype": str(value).removeprefix("torch.")}
        if isinstance(value, torch.Tensor):
            return self._encode_tensor(value, where, name)
        # A schedule that calls NumPy leaves these in the optimizer's settings.
        if isinstance(value, np.generic) and value.dtype.kind in "biuf" and value.itemsize <= 8:
            return {"numpy": [value.dtype.name, self.encode(value.item(), where, name)]}
        if depth == _MAX_DEPTH:
            _refuse(where[:100], f"contains itself, or is nested more than {_MAX_DEPTH} deep")

        def inner(item: Any, key: Any) -> Any:
            return self.encode(item, f"{where}[{key!r}]", f"{name}.{key}", depth + 1)

        if kind in (list, tuple):
            items = [inner(item, index) for index, item in enumerate(value)]
            return items if kind is list else {"tuple": items}
        if kind in _MAPPINGS.values():
            pairs = [
                [self.encode(key, f"a key of {where}", name, depth + 1), inner(item, key)]
                for key, item in value.items()
            ]
            return {kind.__name__: pairs}
        _refuse(
            where,
            f"is a {kind.__name__}. A checkpoint holds only None, bool, int, float, str, bytes, NumPy "
            "numbers, tensors, and lists, tuples and dicts of these. Convert it, or save its state_dict()",
        )

    def _encode_tensor(self, tensor: torch.Tensor, where: str, name: str) -> Any:
        if tensor.layout is torch.sparse_coo:  # SGD's momentum, for a sparse embedding
            # Not coalesced first, which would change the order of later sums.
            parts = [*sparse_parts(tensor), list(tensor.shape), tensor.is_coalesced()]
            return {"sparse": self.encode(parts, where, name)}
        if is_wrapper(tensor):  # such as an optimizer's 8-bit state
            kind, context = type(tensor), tensor.__tensor_flatten__()[1]  # type: ignore[attr-defined]
            layout = list(tensor.shape), list(tensor.stride())
            parts = [kind.__module__, kind.__name__, inner_tensors(tensor), context, *layout]
            return {"wrapper": self.encode(parts, where, name)}
        check_storable(tensor, where)
        if id(tensor) not in self._names:
            name = name.encode(errors="replace").decode()
            while name in self.tensors or name == "__metadata__":
                name += "'"
            self.tensors[name], self._names[id(tensor)] = tensor, name
        reference = TensorReference(self._names[id(tensor)], tensor.is_cpu, isinstance(tensor, PagedTensor))
        return {"tensor": reference._asdict()}


def decode(encoded: Any, tensor_for: Callable[[TensorReference], torch.Tensor]) -> Any:
    """Raises ValueError, TypeError or the like if `encoded` did not come from an encoder."""
    if isinstance(encoded, list):
        return [decode(item, tensor_for) for item in encoded]
    if not isinstance(encoded, dict):
        return encoded
    ((tag, content),) = encoded.items()
    if tag in _MAPPINGS:
        return _MAPPINGS[tag](dict(decode(content, tensor_for)))
    match tag:
        case "tensor":
            return tensor_for(TensorReference(**content))
        case "tuple":
            return tuple(decode(content, tensor_for))
        case "int":
            return int(content, 16)
        case "float":
            return struct.unpack(">d", bytes.fromhex(content))[0]
        case "bytes":
            return base64.b64decode(content)
        case "numpy":
            return np.dtype(content[0]).type(decode(content[1], tensor_for))
        case "dtype" if isinstance(dtype := getattr(torch, content, None), torch.dtype):
            return dtype
        case "wrapper":
            module, name, *parts = decode(content, tensor_for)
            kind = getattr(sys.modules.get(module), name, None)  # a file must not cause an import
            if not (isinstance(kind, type) and issubclass(kind, torch.Tensor)):
                raise CheckpointError(f"The checkpoint has a {name}. Import {module} before loading it.")
            return cast(Any, kind).__tensor_unflatten__(*parts)
        case "sparse":
            indices, values, shape, is_coalesced = decode(content, tensor_for)
            return torch.sparse_coo_tensor(
                indices, values, shape, is_coalesced=is_coalesced, check_invariants=not values.is_meta
            )
    raise ValueError(f"{tag!r} is no kind of value")


def reference_in(encoded: Any) -> TensorReference | None:
    """The reference, if the encoded value is a dense tensor."""
    return TensorReference(**encoded["tensor"]) if isinstance(encoded, dict) and "tensor" in encoded else None


def check_storable(tensor: torch.Tensor, where: str) -> None:
    if not (isinstance(tensor, PagedTensor) or is_pageable(tensor)) or torch.nn.parameter.is_lazy(tensor):
        _refuse(
            where,
            f"is a {type(tensor).__name__} with layout {tensor.layout} on {tensor.device}, "
            "and has no plain values. Make it an ordinary tensor",
        )
    if tensor.dtype not in DTYPE_NAMES:
        _refuse(where, f"has dtype {tensor.dtype}, which safetensors lacks. View it as another dtype")


def _refuse(where: str, reason: str) -> NoReturn:
    raise CheckpointError(f"{where} cannot be in a checkpoint: it {reason}.")
