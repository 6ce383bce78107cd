"""Cheap memory for the gradients of the largest weights: embeddings and heads.

Autograd computes a weight's gradient from activations alone, so no op on a paged tensor takes
part. These two layers get a backward function that writes it straight into pages, if it must
never be whole in memory, or else into memory of which only the rows that are written count.
"""

import contextlib
import mmap
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.nn import functional

from offload_core import _torch_private
from offload_core._paging.block import Access, Kind
from offload_core._paging.pager import Pager
from offload_core._tensor.call import resident
from offload_core._tensor.lazy.products import add_product
from offload_core._tensor.lazy.tensor import as_matrix, is_lazy
from offload_core._tensor.matmul import row_tiles
from offload_core._tensor.paged import PagedTensor, new_paged, paged_copy
from offload_core._tensor.passes import untraced
from offload_core._tensor.placing import Place, Placing


def is_large(pager: Pager, weight: torch.Tensor) -> bool:
    return weight.dim() == 2 and _placing(pager, pager.device, weight.nbytes).is_large(weight.nbytes)


def _placing(pager: Pager, device: torch.device, nbytes: int) -> Placing:
    is_on_host, settings = device.type == "cpu", pager.settings
    budget_bytes = settings.host_bytes if is_on_host else settings.device_bytes
    return Placing(budget_bytes, is_on_host, lacks_room=not pager.admission.has_room(nbytes))


class LargeTensor(PagedTensor):
    """Only these pay for `__torch_function__`, which runs for every method and attribute."""

    @classmethod
    @untraced
    def __torch_function__(
        cls,
        function: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        with _torch_private.without_torch_function():
            return _OVERRIDES.get(function, function)(*args, **(kwargs or {}))


LargeTensor._view_class = LargeTensor


def _wants_paged_gradient(weight: torch.Tensor) -> bool:
    return (
        isinstance(weight, LargeTensor)
        and weight.dim() == 2
        and weight.is_contiguous()
        and weight.is_floating_point()
        and weight.requires_grad
        and torch.is_grad_enabled()
        and not _torch_private.is_transform_active()
    )


def _zero_gradient(weight: PagedTensor, role: str, place: Place) -> torch.Tensor:
    handle = weight._handle
    if place is Place.MAPPING:
        memory = mmap.mmap(-1, weight.nbytes, flags=mmap.MAP_PRIVATE)
        with contextlib.suppress(OSError):  # a kernel without huge pages
            memory.madvise(mmap.MADV_NOHUGEPAGE)  # or each row of an embedding's would take one
        # Not a view, which autograd would not add to in place.
        return torch.frombuffer(memory, dtype=weight.dtype).resize_(weight.shape)
    return new_paged(
        handle.pager, weight, weight.device, kind=Kind.GRADIENTS, stable_key=(role, handle.block.key)
    )


def _linear(input: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    is_usual = input.layout is torch.strided and not input.is_nested and input.dim() > 0 and input.numel() > 0
    if not (_wants_paged_gradient(weight) and is_usual and (bias is None or bias.shape == weight.shape[:1])):
        return functional.linear(input, weight, bias)
    device_type = weight.device.type
    if torch.amp.is_autocast_available(device_type) and torch.is_autocast_enabled(device_type):
        dtype = torch.get_autocast_dtype(device_type) if weight.dtype != torch.float64 else weight.dtype
        input, weight, bias = input.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype)
    # Reshaped outside, because autograd forbids in-place edits of a view that a custom function made.
    flat: torch.Tensor = _Linear.apply(input.reshape(-1, input.size(-1)), weight, bias)
    return flat.view(*input.shape[:-1], len(weight))


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, inputs: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None
    ) -> torch.Tensor:
        ctx.save_for_backward(inputs, weight)
        return functional.linear(inputs, weight, bias)

    @staticmethod
    def backward(ctx: Any, upstream: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        inputs, weight = ctx.saved_tensors
        # Of a lazy gradient, the sweep for the weight's product takes this one too.
        for_inputs = upstream.mm(weight) if ctx.needs_input_grad[0] and not is_lazy(upstream) else None
        # A second derivative needs a graph, and saved-tensor hooks may have made the weight plain.
        if (
            torch.is_grad_enabled()
            or _torch_private.is_batched(upstream)
            or not isinstance(weight, PagedTensor)
        ):
            for_weight = upstream.t().mm(inputs)
        else:
            for_weight = _weight_gradient(weight, upstream.t(), inputs)
        if ctx.needs_input_grad[0] and for_inputs is None:
            for_inputs = upstream.mm(weight)
        return for_inputs, for_weight, upstream.sum(0) if ctx.needs_input_grad[2] else None


def _weight_gradient(weight: PagedTensor, left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    place = _placing(weight._handle.pager, weight.device, weight.nbytes).of_product(weight.nbytes)
    result = _zero_gradient(weight, "linear", place)
    if as_matrix(left.t()) is not None:
        return add_product(result, left, right)
    if isinstance(result, PagedTensor) and place is Place.TILES:
        for rows in row_tiles(result):
            result[rows] = left[rows].mm(right)
        return result
    with resident("gradient", [result, left, right], [Access.OVERWRITE, Access.READ, Access.READ]) as plain:
        torch.mm(plain[1], plain[2], out=plain[0])
    return result


def _embedding(input: torch.Tensor, weight: torch.Tensor, *args: Any, **options: Any) -> torch.Tensor:
    is_usual = (
        not args and options.get("max_norm") is None and not options.get("sparse") and input.numel() > 0
    )
    if not (_wants_paged_gradient(weight) and is_usual):
        return functional.embedding(input, weight, *args, **options)
    flat: torch.Tensor = _Embedding.apply(input.reshape(-1), weight, options)
    return flat.view(*input.shape, weight.size(1))


class _Embedding(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, indices: torch.Tensor, weight: PagedTensor, options: dict[str, Any]
    ) -> torch.Tensor:
        ctx.save_for_backward(indices)
        ctx.weight, ctx.options = weight.detach(), options  # only its layout matters, so edits are harmless
        return functional.embedding(indices, weight, **options)

    @staticmethod
    def backward(ctx: Any, upstream: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        (indices,), row_count = ctx.saved_tensors, len(ctx.weight)
        padding, by_frequency = ctx.options.get("padding_idx"), bool(ctx.options.get("scale_grad_by_freq"))
        padding = -1 if padding is None else padding % row_count
        sum_by_row = torch.ops.aten.embedding_dense_backward
        if torch.is_grad_enabled() or _torch_private.is_batched(upstream):
            return None, sum_by_row(upstream, indices, row_count, padding, by_frequency), None
        pager, key, nbytes = ctx.weight._handle.pager, ctx.weight._handle.block.key, ctx.weight.nbytes
        place = _placing(pager, ctx.weight.device, nbytes).of_rows(nbytes)
        if place is Place.CACHE:
            pager.make_room_on_device(nbytes)
            whole = sum_by_row(upstream, indices, row_count, padding, by_frequency)
            paged = paged_copy(
                pager, whole, whole.device, kind=Kind.GRADIENTS, stable_key=("embedding", key), is_ours=True
            )
            return None, paged, None
        rows, positions = indices.long().unique(return_inverse=True)
        sums = sum_by_row(upstream, positions, len(rows), -1, by_frequency)
        gradient = _zero_gradient(ctx.weight, "embedding", place)
        for tile in row_tiles(gradient) if isinstance(gradient, PagedTensor) else [slice(0, row_count)]:
            inside = (rows >= tile.start) & (rows < tile.stop) & (rows != padding)
            if inside.any():
                gradient[tile].index_copy_(0, rows[inside] - tile.start, sums[inside])
        return None, gradient, None


_OVERRIDES: dict[Callable[..., Any], Callable[..., Any]] = {
    functional.linear: _linear,
    functional.embedding: _embedding,
}
