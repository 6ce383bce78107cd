"""The space that one rank of `offload finetune` needs, from the shapes of the weights.

The rules for the heap's waste are fitted to runs. benchmarks/plan_check.py checks them.
"""

from dataclasses import dataclass
from typing import Any

import torch

from offload_core._cli.footprint import Footprint
from offload_core._cli.jobs import Planning
from offload_core._heap import heap_slack_bytes
from offload_core._paging.caches import rest_of
from offload_core._paging.host import write_ahead_bytes
from offload_core._ranks import budget
from offload_core._settings import MIN_PAGED_BYTES
from offload_core._sizes import MIB
from offload_core._tensor.matmul import matrix_tile_bytes
from offload_core._tensor.placing import Place, Placing

_TOKENIZER_BYTES_PER_WORD = 600
# Code that only a real step touches, and the buffers of the libraries that it calls.
_RUNTIME_BYTES = 22 * MIB
_IO_RING_BYTES = 24 * MIB
# The process groups and the rendezvous: threads, each with a heap whose top is never trimmed.
_RANK_BYTES = 40 * MIB
# What glibc keeps of freed activations, or else of freed gradients, between two trims.
_ACTIVATION_WASTE, _MAX_ACTIVATION_WASTE_BYTES = 0.4, 128 * MIB
_GRADIENT_WASTE, _LEAST_GRADIENT_ROOM_BYTES = 0.75, 96 * MIB


@dataclass(frozen=True, kw_only=True)
class Needs:
    swap_bytes: int
    exceeds_cache: bool
    host_cache_bytes: int
    device_cache_bytes: int
    spilled_activation_bytes: int  # those of a batch that go on to the disk
    unpaged_bytes: int  # small weights with their gradients and state, and buffers


def cache_bytes(job: Planning, budget_bytes: int, *, computes_there: bool) -> int:
    is_divided = computes_there and job.ranks > 1
    return (
        budget.divide(budget_bytes, shards_weights=job.partition_weights)[0] if is_divided else budget_bytes
    )


def transit_bytes(model: Any, job: Planning, budget_bytes: int, cached_bytes: int) -> int:
    """The plain memory of gathered weights, which stay while there is room, and of gradients on their way."""
    if job.ranks == 1:
        return 0
    cache, transit = budget.divide(budget_bytes, shards_weights=job.partition_weights)
    sizes = [(name, w.nbytes) for name, w in model.named_parameters() if w.nbytes >= MIN_PAGED_BYTES]
    largest = max(sum(bucket.values()) for bucket in budget.buckets(sizes, transit))
    moving = (budget.BUCKETS_IN_TRANSIT - 2) * min(largest, transit // budget.BUCKETS_IN_TRANSIT)
    kept = (
        min(sum(nbytes for _, nbytes in sizes), budget_bytes - cached_bytes - moving) * job.partition_weights
    )
    # A weight that exceeds a bucket travels alone, and one that exceeds the cache in tiles. gloo copies each.
    alone = max((n if n <= cache else matrix_tile_bytes(cache) for _, n in sizes), default=0)
    return max(kept, alone) + max(moving, alone)


def process_bytes(
    imported_bytes: int,
    config: Any,
    *,
    activation_bytes: int,
    gradient_bytes: int,
    transit_bytes: int,
    cache_bytes: int,
) -> int:
    """What the process holds besides tensors."""
    tokenizer = _TOKENIZER_BYTES_PER_WORD * int(getattr(config.get_text_config(), "vocab_size", 0))
    slack = heap_slack_bytes(cache_bytes)
    waste = max(
        min(int(_ACTIVATION_WASTE * activation_bytes), _MAX_ACTIVATION_WASTE_BYTES),
        min(int(_GRADIENT_WASTE * gradient_bytes), max(slack, _LEAST_GRADIENT_ROOM_BYTES)),
    )
    if transit_bytes:  # buffers that one thread makes and another frees fill all the slack that there is
        waste = max(waste, min(slack, transit_bytes)) + _RANK_BYTES
    return imported_bytes + tokenizer + _RUNTIME_BYTES + _IO_RING_BYTES + waste


def estimate(
    model: Any,
    stored: list[torch.Tensor],
    job: Planning,
    saved_dtype: torch.dtype,
    host_bytes: int,
    device_bytes: int,
    activation_bytes: int = 0,
) -> Needs:
    """`device_bytes` is 0 if the host computes. `activation_bytes` are those that are paged."""
    batches, weight_ranks = job.recipe.accumulate, job.ranks if job.partition_weights else 1
    host_cache = cache_bytes(job, host_bytes, computes_there=not device_bytes)
    paged = [weight for weight in stored if weight.nbytes >= MIN_PAGED_BYTES]
    whole = Footprint.of(paged)
    weights, gradients = whole.weights // weight_ranks, whole.trained // job.ranks
    optimizer = whole.optimizer // job.ranks
    # transformers makes a stack of experts out of many saved tensors.
    in_place = sum(w.nbytes for w in paged if not w.requires_grad and w.dtype == saved_dtype and w.dim() < 3)

    table, head = model.get_input_embeddings().weight, getattr(model.get_output_embeddings(), "weight", None)
    # A gradient that is paged from birth has pages of its own until it is added to the weight's.
    spare, placing = (
        0,
        Placing(device_bytes or host_cache, is_on_host=not device_bytes, is_short_of_cache=True),
    )
    if table.requires_grad and placing.is_never_plain(table.nbytes):
        spare = table.nbytes * (2 * (table is head) + (batches > 1 or job.ranks > 1))

    state = weights + gradients + optimizer + spare
    with_activations = state + activation_bytes

    # One that is computed in the cache has pages of its own too.
    product = 0
    if state > host_cache and batches > 1 and not spare and head is not None and head.requires_grad:
        is_in_cache = placing.is_large(head.nbytes) and placing.of_product(head.nbytes) is Place.CACHE
        product = head.nbytes * is_in_cache

    largest = max((w.numel() * (4 if w.requires_grad else w.itemsize) for w in paged), default=0) // job.ranks
    # Beside the rest: the result, which is saved by way of the swap file, and the pages that are written ahead.
    swap = (
        rest_of(with_activations + product, host_cache, largest)
        + gradients
        + write_ahead_bytes(host_cache) * (with_activations > host_cache)
    )
    swap = min(swap, with_activations + product - in_place // weight_ranks)
    if weight_ranks > 1:
        # Every rank converts the weights before it gives them away, and rank 0 gathers the result to save it.
        converted = sum(w.nbytes for w in paged if w.dtype != saved_dtype or w.dim() >= 3)
        swapped = whole.weights - in_place if state > host_cache else converted
        swap = max(swap, converted, swapped // weight_ranks + optimizer + whole.trained)

    everything = Footprint.of(stored).training_state + sum(b.nbytes for b in model.buffers())
    return Needs(
        swap_bytes=max(swap, whole.trained),  # saving maps the result from the swap file
        exceeds_cache=state > host_cache,
        host_cache_bytes=min(host_cache, with_activations),
        device_cache_bytes=min(cache_bytes(job, device_bytes, computes_there=True), with_activations),
        spilled_activation_bytes=min(activation_bytes, max(with_activations - host_cache, 0)),
        unpaged_bytes=everything - whole.training_state,
    )
