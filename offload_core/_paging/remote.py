"""What the paging layer knows of other ranks: that they may keep a block's bytes, and want to hear of passes."""

from __future__ import annotations

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import torch

    from offload_core._paging.block import Span, Window
    from offload_core._paging.handle import Handle


class Remote(ABC):
    """Keeps a block's bytes in place of the caches. It needs the pager's lock, so its callers must not hold that."""

    @property
    @abstractmethod
    def is_changing(self) -> bool:
        """Whether the ranks are writing their shares, as in an optimizer's step."""

    @abstractmethod
    def dispatch(self, call: Any, rule: Callable[[Any], Any]) -> Any:
        """Run an op that has this block among its operands, by `rule` or in a better way."""

    @abstractmethod
    def pin(self, label: Hashable, span: Span) -> contextlib.AbstractContextManager[Window]: ...

    @abstractmethod
    def read(self, pieces: Iterable[tuple[int, torch.Tensor]]) -> None: ...

    @abstractmethod
    def whole_copy(self) -> Handle:
        """An ordinary block with the same bytes. Writes to it go nowhere."""


class Peers(ABC):
    @abstractmethod
    def begin_pass(self) -> None: ...

    @abstractmethod
    def settle(self, *, release: bool = False) -> None:
        """Finish what was fetched ahead and, with `release`, free all that was fetched. Never raises."""

    @abstractmethod
    def fail(self, reason: str) -> None:
        """This rank cannot go on, and the others must not wait for it."""
