"""Pages a weight's gradient as soon as autograd has completed it."""

import torch

from offload_core import _torch_private
from offload_core._paging.block import Kind
from offload_core._tensor import norms
from offload_core._tensor.layout import is_dense
from offload_core._tensor.paged import PagedTensor, is_ordinary, is_whole_block, paged_copy
from offload_core._tensor.passes import untraced
from offload_core._tensor.sharing import split_of


def page_gradient_of(tensor: PagedTensor) -> None:
    """Whenever the leaf comes to have one."""
    if tensor._pages_gradient or not (tensor.is_floating_point() or tensor.is_complex()):
        return
    required, tensor.requires_grad = tensor.requires_grad, True  # torch takes the hook only then
    _torch_private.prepend_post_accumulate_hook(tensor, _page_gradient)  # so that others see the paged one
    tensor.requires_grad, tensor._pages_gradient = required, True


@untraced
def _page_gradient(parameter: torch.Tensor) -> None:
    gradient = parameter.grad
    if not isinstance(parameter, PagedTensor) or gradient is None:
        return
    parameter._handle.has_had_gradient = True
    if split_of(parameter) is not None:
        return
    is_final = parameter._sharing is None  # or it has yet to be averaged
    if is_final and parameter._take_gradient is not None and parameter._take_gradient(parameter):
        return
    pager, stable_key = parameter._handle.pager, ("gradient", parameter._handle.block.key)
    if isinstance(gradient, PagedTensor):
        gradient._handle.block.kind = Kind.GRADIENTS
        # A sum of several batches. Taking its norm later could cost an upload.
        is_on_device = is_whole_block(gradient) and all(page.buffer for page in gradient._handle.block.pages)
        if is_on_device and gradient.nbytes <= pager.settings.device_bytes and not gradient.requires_grad:
            norms.remember(gradient._handle, gradient)
    elif is_ordinary(gradient) and not gradient.requires_grad and gradient.numel():
        # A copy: autograd may have given the same memory to another weight, or taken it from the program.
        paged = paged_copy(pager, gradient, gradient.device, kind=Kind.GRADIENTS, stable_key=stable_key)
        parameter.grad = paged
        if is_dense(gradient):
            norms.remember(paged._handle, gradient)
