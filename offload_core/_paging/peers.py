"""What the paging layer tells the other ranks."""

from abc import ABC, abstractmethod


class Peers(ABC):
    @abstractmethod
    def begin_pass(self) -> None: ...

    @abstractmethod
    def settle(self, *, release: bool = False) -> None:
        """Finish what was fetched ahead and, with `release`, free all that was fetched. Never raises."""

    @abstractmethod
    def fail(self, reason: str) -> None:
        """This rank cannot go on, and the others must not wait for it."""
