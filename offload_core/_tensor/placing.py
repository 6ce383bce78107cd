"""Where the gradient of a large matrix is made. It needs only sizes, so a plan can follow the same rule."""

import enum
from typing import NamedTuple

from offload_core._heap import HEAP_LIMIT_BYTES
from offload_core._sizes import MIB

# Between these, a gradient is paged from birth if it exceeds the budget.
_NEVER_PAGED_BYTES, _ALWAYS_PAGED_BYTES = 16 * MIB, 256 * MIB


class Place(enum.Enum):
    MAPPING = enum.auto()  # plain zeros, which take no memory until they are written
    CACHE = enum.auto()  # in one piece, so a head's adds nothing to the peak of the activations
    TILES = enum.auto()  # paged, and never whole in memory


class Placing(NamedTuple):
    budget_bytes: int  # of the cache that ops run in
    is_on_host: bool
    lacks_room: bool  # for this gradient, beside all that is paged

    def is_large(self, nbytes: int) -> bool:
        """Autograd makes the other gradients as it always does."""
        return (self.is_on_host and nbytes > HEAP_LIMIT_BYTES) or self.is_never_plain(nbytes)

    def is_never_plain(self, nbytes: int) -> bool:
        return nbytes > max(_NEVER_PAGED_BYTES, min(self.budget_bytes, _ALWAYS_PAGED_BYTES))

    def of_rows(self, nbytes: int) -> Place:
        """A large embedding's."""
        if not self.is_on_host:
            return Place.CACHE if nbytes <= self.budget_bytes else Place.TILES
        return Place.TILES if self.is_never_plain(nbytes) else Place.MAPPING

    def of_product(self, nbytes: int) -> Place:
        """A large linear layer's."""
        fits = self.is_on_host and self.lacks_room and nbytes <= self.budget_bytes // 2
        return Place.CACHE if fits else self.of_rows(nbytes)
