"""Gives a tensor other contents and another class in place, so that ties, optimizers and hooks carry over."""

import functools
from typing import Any, NoReturn

import torch
from torch import nn

from offload_core import _torch_private
from offload_core._errors import OffloadError
from offload_core._paging.block import Kind
from offload_core._paging.pager import Pager
from offload_core._tensor.gradients import page_gradient_of
from offload_core._tensor.large import LargeTensor, is_large
from offload_core._tensor.paged import PagedTensor, adopt, is_worth_paging, own_class, user_attributes
from offload_core._tensor.weights import is_pageable, with_parts

# Whatever `min_paged_bytes` says, code books and statistics that are smaller than a block of the disk stay plain.
_MIN_FROZEN_BYTES = 4096


def should_page(pager: Pager, tensor: torch.Tensor) -> bool:
    is_large_and_frozen = not tensor.requires_grad and tensor.nbytes >= _MIN_FROZEN_BYTES
    return (isinstance(tensor, nn.Parameter) or is_large_and_frozen) and is_worth_paging(pager, tensor)


def page_in_place(pager: Pager, tensor: torch.Tensor, kind: Kind = Kind.PARAMETERS) -> None:
    """With its parts. Their maker may still hold their data and write to it, so they are taken in only later."""
    with torch.inference_mode(False), torch.no_grad(), _torch_private.without_torch_function():
        parts = [part for _, part in with_parts([("", tensor)]) if is_pageable(part)]
        for part in (parts := [part for part in parts if should_page(pager, part)]):
            if not isinstance(part, PagedTensor):  # it may be listed twice
                become(part, adopt(pager, part.detach(), kind))
        if parts:
            pager.collect_aliases()


def become(tensor: torch.Tensor, value: torch.Tensor) -> None:
    """Give `tensor` the bytes and the nature of `value`, keeping its identity, attributes and hooks."""
    is_parameter, gradient = isinstance(tensor, nn.Parameter), tensor.grad if tensor.is_leaf else None
    if tensor.requires_grad and tensor.is_leaf and _torch_private.has_other_owners(tensor):
        with torch.enable_grad():
            torch.autograd.graph.get_gradient_edge(tensor).node.register_prehook(_refuse_stale_graph)
    new_class = own_class(tensor)
    value.requires_grad = tensor.requires_grad
    attributes = user_attributes(tensor)
    had_hook = vars(tensor).get("_pages_gradient", False)
    _torch_private.swap_contents(tensor, value)
    if isinstance(value, PagedTensor):
        is_large_weight = is_parameter and is_large(value._handle.pager, tensor)
        new_class = _blend(LargeTensor if is_large_weight else PagedTensor, new_class)
        attributes.update(_handle=value._handle, _is_param=is_parameter, _pages_gradient=had_hook)
    # `value` now has the old contents, which a view or an old graph may keep alive.
    tensor.__class__, value.__class__ = new_class, type(tensor)
    tensor.__dict__, value.__dict__ = attributes, dict(vars(tensor))
    _torch_private.reinstall_hooks(tensor)
    if gradient is not None:
        tensor.grad = gradient.to(tensor.device)
    if isinstance(tensor, PagedTensor) and is_parameter:
        page_gradient_of(tensor)


@functools.cache
def allow_parameters_of_paged_tensors() -> None:
    """So that `Params4bit(paged)`, for one, is a paged tensor of that class. torch would raise."""

    def make(cls: type[torch.Tensor], data: PagedTensor, requires_grad: bool) -> torch.Tensor:
        with _torch_private.without_torch_function():
            parameter = data.detach()
        assert isinstance(parameter, PagedTensor)
        parameter.__class__, parameter._is_param = _blend(PagedTensor, cls), True
        return parameter.requires_grad_(requires_grad)

    _torch_private.make_parameters_of(PagedTensor, make)


@functools.cache
def _blend(paged_class: type[PagedTensor], own: type[torch.Tensor]) -> type[PagedTensor]:
    """A subclass of Parameter keeps its name and its methods."""
    if own in (torch.Tensor, nn.Parameter):
        return paged_class

    def set_attribute(self: PagedTensor, name: str, value: Any) -> None:
        own.__setattr__(self, name, value)
        if name == "data":  # a weight that is repacked gets new scales too
            page_in_place(self._handle.pager, self)

    members: dict[str, object] = {"_own_class": own, "__setattr__": set_attribute}
    if own.__torch_function__ is not _torch_private.NO_TORCH_FUNCTION:
        members["__torch_function__"] = classmethod(own.__torch_function__.__func__)  # type: ignore[attr-defined]
    return type(own.__name__, (paged_class, own), members)


def _refuse_stale_graph(_: object) -> NoReturn:
    raise OffloadError(
        "This graph was built before engine.offload(), so its gradients would miss the paged parameters. "
        "Run the forward pass again."
    )
