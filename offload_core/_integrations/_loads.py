"""Says which engine, if any, takes the weights that a library's `from_pretrained` reads."""

import contextlib
import dataclasses
import functools
import sys
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import torch

from offload_core._errors import LoadError
from offload_core._integrations._patching import Function
from offload_core._paging.pager import Pager


@dataclasses.dataclass(frozen=True)
class Request:
    pager: Pager
    refuses_quantized: bool
    may_move_to: torch.device | None = None
    is_unplaced: bool = False  # whether the program has left the choice of device to the library


class PlacedElsewhere(Exception):
    """The library has chosen another device than the engine's. The argument is its `device_map`."""


current_request: ContextVar[Request | None] = ContextVar("request", default=None)
# `offload run` takes the loads that no engine has asked for. It gets the function and its arguments.
otherwise: Callable[[Function, tuple[Any, ...], dict[str, Any]], Any] | None = None


@contextlib.contextmanager
def requesting(request: Request | None) -> Iterator[None]:
    token = current_request.set(request)
    try:
        yield
    finally:
        current_request.reset(token)


def when_requested(load: Callable[[Request, Function, dict[str, Any]], Any]) -> Function:
    """A hook for a `from_pretrained`. `load` is given it with the positional arguments bound, and the others."""

    def hook(from_pretrained: Function, /, *args: Any, **kwargs: Any) -> Any:
        if (request := current_request.get()) is not None:
            return load(request, functools.partial(from_pretrained, *args), kwargs)
        return from_pretrained(*args, **kwargs)

    def hook_or_otherwise(from_pretrained: Function, /, *args: Any, **kwargs: Any) -> Any:
        if otherwise is None or current_request.get() is not None:
            return hook(from_pretrained, *args, **kwargs)
        return otherwise(functools.partial(hook, from_pretrained), args, kwargs)

    return hook_or_otherwise


def refusing_version(library: str, known: str) -> Function:
    """Building a model needs no hook, so only loading one fails."""

    def refuse(*_: object) -> None:
        raise LoadError(
            f"{library} {sys.modules[library].__version__} reads weights in a way that this version of "
            f"offload-core does not know. Upgrade offload-core, or pip install '{library}{known}'."
        )

    return when_requested(refuse)
