"""What has to happen above autograd for the gradients of lazy tensors to be lazy too."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.nn import functional

from offload_core import _torch_private
from offload_core._tensor.call import Call, op_name
from offload_core._tensor.lazy.recipes import Tiling
from offload_core._tensor.lazy.rowwise import zeros
from offload_core._tensor.lazy.tensor import LazyTensor, is_lazy
from offload_core._tensor.paged import is_ordinary
from offload_core._torch_private import Op

# These make a gradient of the input's size from the result's alone, so no lazy tensor would take part.
_WIDENING_NODES = ("GatherBackward", "MeanBackward", "SumBackward")


def call_function(function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if function in (functional.cross_entropy, functional.nll_loss) and _has_classes_inside(*args[:2]):
        # torch would copy the classes into the second dimension, where rows are no longer rows.
        source, target, *rest = args
        rows = source.movedim(1, -1).reshape(-1, source.size(1))
        loss = call_function(function, (rows, target.reshape(-1), *rest), kwargs)
        return loss.view(target.shape) if loss.dim() else loss
    result = function(*args, **kwargs)
    if type(result) is torch.Tensor and result.grad_fn is not None:
        given = [*args, *kwargs.values()]
        given += [item for value in given if isinstance(value, list | tuple) for item in value]
        _seed_gradients(result, [value for value in given if isinstance(value, torch.Tensor)])
    return result


def _has_classes_inside(source: Any = None, target: Any = None) -> bool:
    return (
        is_lazy(source)
        and source.dim() > 2
        and source.stride(1) == 1
        and isinstance(target, torch.Tensor)
        and target.shape == (len(source), *source.shape[2:])
    )


def _seed_gradients(result: torch.Tensor, inputs: list[torch.Tensor]) -> None:
    lead = next((tensor for tensor in inputs if isinstance(tensor, LazyTensor)), None)
    if lead is None or lead.recipe is None or lead.dim() == 0 or 2 * lead.size(-1) <= lead.recipe.width:
        return
    hook = functools.partial(_seed, lead.size(-1), lead.recipe.tiling)
    seen, unvisited = {None, *(tensor.grad_fn for tensor in inputs)}, [result.grad_fn]
    while unvisited:
        if (node := unvisited.pop()) is not None and node not in seen:
            seen.add(node)
            unvisited += [earlier for earlier, _ in node.next_functions]
            if node.name().startswith(_WIDENING_NODES):
                node.register_prehook(hook)


def _seed(width: int, tiling: Tiling, gradients: tuple[Any, ...]) -> tuple[torch.Tensor] | None:
    (gradient,) = gradients
    if gradient is None or torch.is_grad_enabled() or _torch_private.is_batched(gradient):
        return None
    return (Seed.of(gradient, width, tiling),) if is_ordinary(gradient) else None


class Seed(torch.Tensor):
    """A small gradient on its way into one node of the graph. What that spreads it over is lazy."""

    _plain: torch.Tensor
    _width: int
    _tiling: Tiling

    __torch_function__ = _torch_private.NO_TORCH_FUNCTION

    @staticmethod
    def of(plain: torch.Tensor, width: int, tiling: Tiling) -> Seed:
        seed = _torch_private.make_wrapper(Seed, plain, plain.device, plain.untyped_storage().nbytes())
        seed._plain, seed._width, seed._tiling = plain, width, tiling
        return seed

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: Op, types: object, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        call, seed, name = Call(op, args, kwargs or {}), args[0], op_name(op)
        if isinstance(seed, Seed) and name in ("expand", "new_zeros") and seed.device == seed._tiling.device:
            shape = args[1]
            if len(shape) > 1 and shape[-1] == seed._width and min(shape) > 0:
                result = zeros(shape, seed._width, call.kwargs.get("dtype") or seed.dtype, seed._tiling)
                return result.copy_(seed._plain) if name == "expand" else result
        result = call.invoke([t._plain if isinstance(t, Seed) else t for t in call.tensors])
        # Newer torch divides the gradient of a mean before it expands it.
        return Seed.of(result, seed._width, seed._tiling) if name in ("unsqueeze", "div") else result
