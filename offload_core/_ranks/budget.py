"""How a rank divides its budget, and a model into buckets. It needs only sizes, so a plan can follow it."""

import re
from collections.abc import Iterable, Iterator

from offload_core._settings import MIN_BUDGET_BYTES
from offload_core._sizes import MIB, round_up

# Two hold weights. The others are gradients, their copy and its sum, and a gathered bucket before it is split up.
BUCKETS_IN_TRANSIT = 6
MIN_BUCKET_BYTES = 8 * MIB  # a smaller collective costs mostly its latency
_LAYER = re.compile(r"(.*?\.)?\d+\.")


def divide(nbytes: int, *, shards_weights: bool) -> tuple[int, int]:
    """On the side that computes: bytes for the cache, and for weights and gradients in transit."""
    transit_bytes = nbytes // (2 if shards_weights else 4)
    return round_up(nbytes - transit_bytes, MIN_BUDGET_BYTES), transit_bytes


def buckets(sizes: Iterable[tuple[str, int]], transit_bytes: int) -> Iterator[dict[str, int]]:
    """A layer is a numbered child. What comes before the first, and after the last, goes with that."""
    bucket: dict[str, int] = {}
    total, layer = 0, None
    for name, nbytes in sizes:
        own_layer = (match := _LAYER.match(name)) and match[0]
        is_next_layer = layer and own_layer and own_layer != layer and total >= MIN_BUCKET_BYTES
        if is_next_layer or (total and nbytes and total + nbytes > transit_bytes // BUCKETS_IN_TRANSIT):
            yield bucket
            bucket, total = {}, 0
        bucket[name], total, layer = nbytes, total + nbytes, own_layer or layer
    yield bucket
