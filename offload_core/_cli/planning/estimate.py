"""Makes a plan: sizes from the shapes of a model, and the rest from a dry run and formulas."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from offload_core._cli import models, quantization
from offload_core._cli.footprint import Footprint
from offload_core._cli.jobs import Planning
from offload_core._cli.planning import formulas
from offload_core._cli.planning.dry_run import count_batch
from offload_core._cli.planning.formulas import State
from offload_core._cli.planning.speeds import Speeds
from offload_core._heap import heap_slack_bytes
from offload_core._paging.budgets import RESERVE_SHARE, default_room
from offload_core._process import resident
from offload_core._ranks.budget import divide
from offload_core._settings import MIN_PAGED_BYTES
from offload_core._sizes import GIB, MIB
from offload_core._tensor.matmul import matrix_tile_bytes
from offload_core._tensor.placing import Placing

# The tokenizer, the buffers for I/O, and code that only a real step touches.
_RUNTIME_BYTES = 176 * MIB
_LEAST_LAZY_BYTES = 64 * MIB


@dataclass(frozen=True, kw_only=True)
class Plan:
    """The fields are the keys of `--json`. Those from `swap_bytes` on are for each rank."""

    model: str
    device: str
    ranks: int
    parameters: int
    trained_parameters: int
    weight_bytes: int
    training_state_bytes: int
    output_bytes: int
    checkpoint_bytes: int
    swap_bytes: int
    ram_bytes: int
    device_bytes: int
    cache_bytes: int
    activation_bytes: int
    paged_activation_bytes: int
    bytes_written_per_step: int
    bytes_read_per_step: int
    flops_per_step: int
    compute_seconds: float
    disk_seconds: float
    step_seconds: float


class Machine(NamedTuple):
    device: str
    host_budget: int
    device_budget: int  # 0 if the host computes
    free_bytes: int  # where the ops run
    speeds: Speeds


class _Weights:
    """A model without bytes, and its weights as they would be stored."""

    def __init__(self, job: Planning, config: Any) -> None:
        with torch.device("meta"):
            base = models.build_without_weights(config, job.recipe.dtype)
            packed = quantization.packed_sizes(base, job.recipe.quantize)
            self.model = models.prepare(base, job.recipe)
            stored = {
                w: torch.empty(packed[w], dtype=torch.uint8) if w in packed else w
                for w in self.model.parameters()
            }
        self.table = self.model.get_input_embeddings().weight
        self.is_tied = self.table is getattr(self.model.get_output_embeddings(), "weight", None)
        paged = {weight: kept for weight, kept in stored.items() if kept.nbytes >= MIN_PAGED_BYTES}
        self.all, self.paged = Footprint.of(stored.values()), Footprint.of(paged.values())
        self.largest_bytes = max(
            (w.numel() * (4 if w.requires_grad else w.itemsize) for w in paged.values()), default=0
        )
        # A layer's weight is unpacked for each use, by way of a copy.
        self.unpacked_bytes = 2 * max((weight.nbytes for weight in packed), default=0)

        is_as_saved = base.dtype == (config.dtype or torch.float32) and not quantization.saved_method(config)
        # transformers makes a stack of experts out of many saved tensors.
        converted = [kept for w, kept in paged.items() if not is_as_saved or w in packed or w.dim() > 2]
        self.converted = Footprint.of(converted)


def make_plan(job: Planning, config: Any, machine: Machine) -> Plan:
    weights, recipe, is_on_host = _Weights(job, config), job.recipe, not machine.device_budget
    budget = machine.device_budget or machine.host_budget
    cache = budget if job.ranks == 1 else divide(budget, shards_weights=job.partition_weights)[0]
    placing = Placing(cache, is_on_host, is_short_of_cache=True)

    lazy_bytes = _lazy_logits_bytes(job, weights, cache)
    batch = count_batch(weights.model, recipe, has_lazy_logits=lazy_bytes > 0)
    paged_bytes = max(batch.saved_bytes - _room_for_activations(job, machine, budget), 0)
    activation_bytes = batch.peak_bytes
    if paged_bytes:
        activation_bytes = min(activation_bytes, batch.saved_bytes - paged_bytes + batch.working_bytes)
    activation_bytes += lazy_bytes + weights.unpacked_bytes
    state = _state(job, weights, placing, paged_bytes)
    if weights.table.requires_grad and not placing.is_never_plain(weights.table.nbytes):
        activation_bytes += weights.table.nbytes * (2 if weights.is_tied and sum(state) <= cache else 1)
    if not is_on_host and job.resources.device_memory is None:  # it takes what a step leaves free
        borrowed = max(_room(machine, 0) - activation_bytes * 5 // 4 - budget, 0)
        budget, cache = budget + borrowed, cache + borrowed

    plain_bytes = activation_bytes + weights.all.training_state - weights.paged.training_state
    if job.ranks > 1:
        plain_bytes += _transit_bytes(job, weights, cache, budget - min(cache, sum(state)))
    host_cache = cache if is_on_host else machine.host_budget
    ram_bytes = sum(resident()) + _RUNTIME_BYTES + min(host_cache, sum(state))  # with what a run would import
    if is_on_host:
        ram_bytes += plain_bytes + min(heap_slack_bytes(cache), max(plain_bytes // 8, state.gradients // 2))

    traffic = formulas.Traffic(0, 0)
    if sum(state) > max(cache, host_cache):
        # About half of what a device holds is in RAM too.
        traffic = _traffic(job, weights, state, host_cache + (0 if is_on_host else cache // 2))
    speeds = machine.speeds
    compute_seconds = formulas.compute_seconds(batch, state, recipe.accumulate, speeds)
    disk_seconds = sum(traffic) and sum(traffic) / speeds.disk_bytes
    step_seconds = compute_seconds + disk_seconds
    if not is_on_host and sum(state) > cache:
        device_seconds = formulas.device_seconds(batch, state, cache, recipe.accumulate, speeds)
        step_seconds = max(device_seconds, disk_seconds)
    return Plan(
        model=job.model,
        device=machine.device,
        ranks=job.ranks,
        parameters=sum(weight.numel() for weight in weights.model.parameters()),
        trained_parameters=sum(
            weight.numel() for weight in weights.model.parameters() if weight.requires_grad
        ),
        weight_bytes=weights.all.weights,
        training_state_bytes=weights.all.training_state,
        output_bytes=weights.all.trained,
        checkpoint_bytes=weights.all.checkpoint,
        swap_bytes=_swap_bytes(job, weights, state, host_cache),
        ram_bytes=ram_bytes,
        device_bytes=0 if is_on_host else min(cache, sum(state)) + _with_gaps(plain_bytes),
        cache_bytes=min(host_cache, sum(state)),
        activation_bytes=activation_bytes,
        paged_activation_bytes=paged_bytes,
        bytes_written_per_step=traffic.written,
        bytes_read_per_step=traffic.read,
        flops_per_step=(batch.forward.flops + batch.backward.flops) * recipe.accumulate,
        compute_seconds=compute_seconds,
        disk_seconds=disk_seconds,
        step_seconds=step_seconds,
    )


def _weight_ranks(job: Planning) -> int:
    return job.ranks if job.partition_weights else 1


def _state(job: Planning, weights: _Weights, placing: Placing, activation_bytes: int) -> State:
    whole, table, parts = weights.paged, weights.table, 0
    if table.requires_grad and placing.is_never_plain(table.nbytes):
        parts = 2 * weights.is_tied + (job.recipe.accumulate > 1 or job.ranks > 1)
    return State(
        frozen=whole.frozen // _weight_ranks(job),
        trained=whole.trained // _weight_ranks(job),
        gradients=whole.trained // job.ranks,
        optimizer=whole.optimizer // job.ranks,
        activations=activation_bytes,
        partial_gradients=parts * table.nbytes,
    )


def _transit_bytes(job: Planning, weights: _Weights, cache_bytes: int, room_bytes: int) -> int:
    """Gathered weights stay in the room that the cache leaves, and a collective copies its tensor."""
    largest = (
        weights.largest_bytes if weights.largest_bytes <= cache_bytes else matrix_tile_bytes(cache_bytes)
    )
    return (
        min(weights.paged.weights * job.partition_weights + weights.paged.trained, room_bytes) + 2 * largest
    )


def _traffic(job: Planning, weights: _Weights, state: State, cache_bytes: int) -> formulas.Traffic:
    if not (weights.table.requires_grad or weights.is_tied):  # only a few of its rows are read
        state = state._replace(frozen=max(state.frozen - weights.table.nbytes // _weight_ranks(job), 0))
    return formulas.traffic(state, cache_bytes, weights.largest_bytes // job.ranks, job.recipe.accumulate)


def _swap_bytes(job: Planning, weights: _Weights, state: State, cache_bytes: int) -> int:
    whole, converted, shares = weights.paged, weights.converted, _weight_ranks(job)
    in_place_bytes = (whole.frozen - converted.frozen) // shares
    if job.recipe.accumulate > 1 and sum(state) > cache_bytes:  # a gradient has pages before it is added
        state = state._replace(partial_gradients=max(state.partial_gradients, weights.largest_bytes))
    nbytes = formulas.swap_bytes(state, cache_bytes, weights.largest_bytes // job.ranks, in_place_bytes)
    if shares > 1:
        # Every rank converts the weights before it gives them away, and rank 0 gathers the result to save it.
        nbytes = max(nbytes - state.gradients + whole.trained, converted.weights)
    return _with_gaps(max(nbytes, whole.trained))


def _with_gaps(nbytes: int) -> int:
    """Blocks of different sizes leave some, in the swap file and in a device's allocator."""
    return nbytes * 33 // 32


def _lazy_logits_bytes(job: Planning, weights: _Weights, cache_bytes: int) -> int:
    """What the logits take at once if the engine computes them in parts, and otherwise 0."""
    words = len(weights.table)
    widest = max(weight.size(-1) for weight in weights.model.parameters() if weight.dim() > 1)
    whole_bytes = 4 * job.recipe.batch_size * job.recipe.sequence_length * words
    room_bytes = max(cache_bytes // 2, _LEAST_LAZY_BYTES)
    if job.resources.activation_memory is not None:
        room_bytes = min(room_bytes, max(job.resources.activation_memory, _LEAST_LAZY_BYTES // 4))
    if whole_bytes <= room_bytes or words <= max(2 * widest, 4 * weights.table.size(1)):
        return 0
    return min(room_bytes, whole_bytes // 2, 2 * GIB)


def _room_for_activations(job: Planning, machine: Machine, budget_bytes: int) -> int:
    given = job.resources.activation_memory
    return _room(machine, budget_bytes) if given is None else given


def _room(machine: Machine, cache_bytes: int) -> int:
    return default_room(machine.free_bytes, cache_bytes, machine.free_bytes // RESERVE_SHARE)
