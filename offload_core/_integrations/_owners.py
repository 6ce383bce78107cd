"""Finds the engine that a model is from, for hooks that are handed only the model."""

import contextlib
import weakref
from typing import Any, Protocol

from torch import nn

from offload_core._paging.pager import Pager


class Owner(Protocol):
    """An engine, which the layers under it cannot import."""

    _pager: Pager

    def offload(self, module: Any) -> Any: ...

    def init(self) -> contextlib.AbstractContextManager[None]: ...


_owners: weakref.WeakKeyDictionary[nn.Module, Owner] = weakref.WeakKeyDictionary()


def note_owner(engine: Owner, model: nn.Module) -> None:
    _owners.update(dict.fromkeys(model.modules(), engine))


def owner_of(*models: object) -> Owner | None:
    """The open engine that has offloaded any part of these models."""
    parts = (part for model in models if isinstance(model, nn.Module) for part in model.modules())
    return next((each for each in map(_owners.get, parts) if each and each._pager.is_usable), None)
