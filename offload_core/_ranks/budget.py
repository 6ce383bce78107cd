"""How a rank divides its budget on the side that computes. It needs only sizes, so a plan can follow it."""

from offload_core._settings import MIN_BUDGET_BYTES
from offload_core._sizes import KIB, MIB, round_up

MAX_GATHERS_AHEAD = 8
_MAX_GATHERED_BYTES = 1024 * MIB
_MIN_CHUNK_BYTES, _MAX_CHUNK_BYTES = 256 * KIB, 64 * MIB


def cache_share(budget_bytes: int) -> int:
    """With partitioned weights, the other half is for gathered ones, and for gradients on their way."""
    return round_up(budget_bytes // 2, MIN_BUDGET_BYTES)


def gathering_bytes(cache_bytes: int) -> int:
    return min(cache_bytes * 3 // 4, _MAX_GATHERED_BYTES)


def backlog_bytes(cache_bytes: int) -> int:
    """Gradients that wait to be sent."""
    return cache_bytes // 4


def chunk_bytes(cache_bytes: int) -> int:
    """How much of a large tensor travels at once: a power of two, so a multiple of any element's size."""
    return min(max(1 << (cache_bytes // 8).bit_length(), _MIN_CHUNK_BYTES), _MAX_CHUNK_BYTES)
