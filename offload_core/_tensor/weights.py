"""Finds the tensors that hold a module's weights, by rules that know no quantization library."""

import logging
import weakref
from collections.abc import Iterable, Iterator, Mapping
from types import ModuleType
from typing import Any

import torch
from torch import nn

from offload_core._settings import MIN_PAGED_BYTES
from offload_core._sizes import format_size
from offload_core._tensor.paged import PagedTensor, has_plain_bytes, is_ordinary, own_class, user_attributes

logger = logging.getLogger(__name__)

Named = Iterator[tuple[str, torch.Tensor]]

# Enough for `layer.precision_config.weight_scale.storage.data`.
_STATE_DEPTH = 4
_NAMES_SHOWN = 5
_MODULES_OWN = frozenset(vars(nn.Module()))
_reported: weakref.WeakKeyDictionary[nn.Module, set[str]] = weakref.WeakKeyDictionary()


def is_wrapper(tensor: torch.Tensor) -> bool:
    """A subclass whose bytes are in inner tensors. Those of a DTensor belong to its collectives."""
    return hasattr(tensor, "__tensor_flatten__") and not (tensor.is_nested or hasattr(tensor, "device_mesh"))


def carries_state(tensor: torch.Tensor) -> bool:
    """A frozen parameter of a class of its own, as bitsandbytes makes. Its scales are among its attributes."""
    kind = own_class(tensor)
    return kind is not nn.Parameter and issubclass(kind, nn.Parameter) and not tensor.requires_grad


def is_pageable(tensor: torch.Tensor) -> bool:
    return is_ordinary(tensor) or (carries_state(tensor) and has_plain_bytes(tensor))


def inner_tensors(wrapper: Any) -> dict[str, torch.Tensor]:
    return {name: getattr(wrapper, name) for name in wrapper.__tensor_flatten__()[0]}


def rewrap(wrapper: Any, inner: Mapping[str, torch.Tensor]) -> torch.Tensor:
    """A wrapper like this one around other tensors."""
    context = wrapper.__tensor_flatten__()[1]
    new: torch.Tensor = type(wrapper).__tensor_unflatten__(inner, context, wrapper.shape, wrapper.stride())
    return new


def with_parts(named: Iterable[tuple[str, torch.Tensor]]) -> Named:
    """Each tensor, after its inner tensors or before its quantization state."""
    for name, tensor in named:
        if is_wrapper(tensor):
            yield from with_parts((f"{name}.{key}", inner) for key, inner in inner_tensors(tensor).items())
        yield name, tensor
        if carries_state(tensor):
            yield from _tensors_in(user_attributes(tensor), f"{name}.", _STATE_DEPTH)


def layer_state(layer: nn.Module, prefix: str = "", depth: int = _STATE_DEPTH) -> Named:
    """What a layer keeps in attributes that are neither parameters nor buffers."""
    return _tensors_in({k: v for k, v in vars(layer).items() if k not in _MODULES_OWN}, prefix, depth)


def named_weights(module: nn.Module) -> dict[str, torch.Tensor]:
    """Parameters with their parts, and whatever else the layers of a quantized model hold. Each comes once."""
    named = list(with_parts(module.named_parameters()))
    is_quantized = any(vars(part).get("is_quantized") is True for part in module.modules())
    for name, layer in module.named_modules():
        is_leaf = next(layer.children(), None) is None
        if is_leaf and (is_quantized or any(map(carries_state, layer.parameters()))):
            named += layer_state(layer, name and f"{name}.")
    first = {id(tensor): name for name, tensor in reversed(named)}
    return {name: tensor for name, tensor in named if first[id(tensor)] == name}


def named_buffers(module: nn.Module) -> dict[str, torch.Tensor]:
    return dict(with_parts(module.named_buffers()))


def report_unpaged(module: nn.Module, min_paged_bytes: int) -> None:
    """Name each large tensor that stays in memory, the first time that it is seen."""
    sizes, seen = {}, set()
    for prefix, layer in module.named_modules():
        own = [*layer.named_parameters(recurse=False), *layer.named_buffers(recurse=False)]
        held = [*with_parts(own), *layer_state(layer, depth=2)]
        if any(isinstance(value, torch.ScriptObject) for value in vars(layer).values()):  # a packed weight
            held += _tensors_in(layer.state_dict(), "", depth=2)
        for name, tensor in held:
            nbytes = _plain_bytes(tensor)
            if nbytes >= max(min_paged_bytes, MIN_PAGED_BYTES) and tensor not in seen:
                seen.add(tensor)
                if name not in _reported.setdefault(layer, set()):
                    _reported[layer].add(name)
                    sizes[f"{prefix}.{name}".lstrip(".")] = nbytes
    if sizes:
        names = sorted(sizes, key=sizes.__getitem__, reverse=True)
        logger.warning(
            "%s stays in memory, outside the budgets: %s%s. Only dense parameters and buffers can be paged.",
            format_size(sum(sizes.values())),
            ", ".join(f"{name} ({format_size(sizes[name])})" for name in names[:_NAMES_SHOWN]),
            f" and {len(names) - _NAMES_SHOWN} smaller tensors" if len(names) > _NAMES_SHOWN else "",
        )


def _plain_bytes(tensor: torch.Tensor) -> int:
    if isinstance(tensor, PagedTensor) or is_wrapper(tensor) or nn.parameter.is_lazy(tensor):
        return 0
    if tensor.is_meta or tensor.grad_fn is not None:  # the latter is made anew in each pass
        return 0
    if tensor.layout in (torch.sparse_coo, torch.sparse_csr, torch.sparse_csc):
        return (tensor.coalesce() if tensor.is_sparse else tensor).values().nbytes
    return tensor.numel() * tensor.element_size()


def _tensors_in(attributes: Mapping[Any, object], prefix: str, depth: int) -> Named:
    for key, value in attributes.items():
        if isinstance(value, torch.Tensor):
            yield f"{prefix}{key}", value
        elif depth > 1 and not (callable(value) or isinstance(value, ModuleType)):
            inner = dict(enumerate(value)) if isinstance(value, list | tuple) else value
            inner = inner if isinstance(inner, dict) else getattr(value, "__dict__", {})
            yield from _tensors_in(inner, f"{prefix}{key}.", depth - 1)
