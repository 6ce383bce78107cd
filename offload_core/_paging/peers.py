"""What the paging layer tells whoever keeps its `Remote` blocks."""

from abc import ABC, abstractmethod


class Peers(ABC):
    @abstractmethod
    def begin_pass(self) -> None: ...

    @abstractmethod
    def settle(self, *, release: bool = False) -> None:
        """Finish what was fetched ahead and, with `release`, free all that was fetched. Never raises."""

    @abstractmethod
    def fail(self, reason: str) -> None:
        """This process cannot go on, and others must not wait for it."""
