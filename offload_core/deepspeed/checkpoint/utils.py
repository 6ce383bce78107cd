"""A copy of a state dict that is fit to save."""

from collections.abc import Mapping
from typing import Any

import torch

from offload_core._tensor.paged import PagedTensor

__all__ = ["clone_tensors_for_torch_save"]


def clone_tensors_for_torch_save(item: Any, device: str | torch.device = "cpu") -> Any:
    """Copies of paged tensors stay paged, and are saved as host tensors."""
    if isinstance(item, torch.Tensor):
        return item.detach().clone() if isinstance(item, PagedTensor) else item.detach().to(device, copy=True)
    kind: Any = type(item)
    if isinstance(item, Mapping):
        return kind({key: clone_tensors_for_torch_save(value, device) for key, value in item.items()})
    return (
        kind(clone_tensors_for_torch_save(each, device) for each in item) if kind in (list, tuple) else item
    )
