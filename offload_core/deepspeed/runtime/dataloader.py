"""A loader without an end."""

from collections.abc import Iterable, Iterator
from typing import Any


class RepeatingLoader:
    """Starts a loader again whenever it ends."""

    def __init__(self, loader: Iterable[Any]) -> None:
        self.loader = loader
        self._batches = self._repeat()

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        return next(self._batches)

    def _repeat(self) -> Iterator[Any]:
        has_batches = True
        while has_batches:
            has_batches = False
            for batch in self.loader:
                has_batches = True
                yield batch
