"""The memory, swap space, traffic and time of one rank of `offload finetune`, from the sizes of its tensors."""

from typing import NamedTuple

from offload_core._cli.jobs import Plan
from offload_core._cli.plan.dry_run import Batch, count_batch
from offload_core._cli.plan.machine import Machine
from offload_core._cli.plan.weights import Weights
from offload_core._heap import heap_slack_bytes
from offload_core._paging.budgets import RESERVE_SHARE, default_room
from offload_core._paging.caches import rest_of
from offload_core._paging.host import write_ahead_bytes
from offload_core._process import resident
from offload_core._ranks.budget import divide
from offload_core._sizes import KIB
from offload_core._tensor.lazy import head
from offload_core._tensor.placing import Placing

_MARGIN = 1.1  # keeps what depends on timing on the safe side
_GAPS = 33 / 32  # blocks of different sizes leave some, in the swap file and in a device's allocator
_TOKENIZER_BYTES_PER_WORD = KIB


class State(NamedTuple):
    """The bytes that a rank pages, in the order in which a cache keeps them: what is used most comes first."""

    frozen: int
    trained: int
    gradients: int
    optimizer: int
    activations: int
    partial_gradients: int  # those of an embedding table and a head, until they are added up

    def beyond(self, cache_bytes: int) -> "State":
        return State(*(min(max(sum(self[: n + 1]) - cache_bytes, 0), own) for n, own in enumerate(self)))


class Estimate(NamedTuple):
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


def make_estimate(job: Plan, weights: Weights, machine: Machine) -> Estimate:
    is_on_host, table, whole = not machine.device_budget, weights.table, weights.paged
    budget = machine.device_budget or machine.host_budget
    cache = budget if job.ranks == 1 else divide(budget, shards_weights=not job.whole_weights)[0]
    shards = 1 if job.whole_weights else job.ranks

    reserve_bytes = machine.free_bytes // RESERVE_SHARE
    lazy_bytes = _lazy_logits_bytes(job, weights, cache, reserve_bytes)
    batch = count_batch(weights.model, job, has_lazy_logits=lazy_bytes > 0)
    room = default_room(machine.free_bytes, budget, reserve_bytes)
    activation_budget = room if job.activation_memory is None else job.activation_memory
    paged_bytes = max(batch.saved_bytes - activation_budget, 0)
    pages_table = Placing(cache, is_on_host, True).is_never_plain(table.nbytes) and table.requires_grad
    parts = 2 * weights.is_tied + (job.accumulate > 1 or job.ranks > 1)
    state = State(
        frozen=whole.frozen // shards,
        trained=whole.trained // shards,
        gradients=whole.trained // job.ranks,
        optimizer=whole.optimizer // job.ranks,
        activations=paged_bytes,
        partial_gradients=pages_table * parts * table.nbytes,
    )
    activation_bytes = batch.peak_bytes
    if paged_bytes:
        activation_bytes = min(activation_bytes, batch.saved_bytes - paged_bytes + batch.working_bytes)
    activation_bytes += lazy_bytes + weights.unpacked_bytes
    if table.requires_grad:
        # Its gradient, or the tiles of a large one. On a device, a tied head's is beside it.
        copies = 2 if weights.is_tied and not is_on_host else 1
        activation_bytes += copies * min(table.nbytes, heap_slack_bytes(cache))
    plain_bytes = activation_bytes + weights.all.training_state - whole.training_state
    if not is_on_host and job.device_memory is None:  # it takes what a step leaves free
        borrowed = max(room - plain_bytes, 0)
        budget, cache = budget + borrowed, cache + borrowed
    cached = min(cache, sum(state))
    if job.ranks > 1:
        # Gathered weights stay in the room that the cache leaves, and a collective copies its tensor.
        plain_bytes += min(whole.weights * (shards > 1) + whole.trained, budget - cached)
        plain_bytes += weights.largest_bytes * (weights.largest_bytes <= cache)

    host_cache = cache if is_on_host else machine.host_budget
    host_cached = min(host_cache, max(sum(state), state.frozen + state.trained + weights.source_bytes))
    # This process has imported what a run would, but has no tokenizer.
    uncached_ram_bytes = sum(resident()) + _TOKENIZER_BYTES_PER_WORD * len(table)
    if is_on_host:  # the heap keeps some of what is freed
        uncached_ram_bytes += plain_bytes + min(heap_slack_bytes(cache), plain_bytes + state.gradients)

    read, written = _traffic(job, weights, state, max(cache, host_cache), shards)
    disk_seconds = read + written and (read + written) / machine.disk_speed
    compute_seconds = _step_seconds(batch, state, sum(state), job.accumulate, machine)
    step_seconds = compute_seconds + disk_seconds
    if not is_on_host:
        step_seconds = max(_step_seconds(batch, state, cache, job.accumulate, machine), disk_seconds)
    return Estimate(
        model=job.model,
        device=machine.device,
        ranks=job.ranks,
        parameters=sum(weight.numel() for weight in weights.model.parameters()),
        trained_parameters=sum(w.numel() for w in weights.model.parameters() if w.requires_grad),
        weight_bytes=weights.all.weights,
        training_state_bytes=weights.all.training_state,
        output_bytes=weights.all.trained,
        checkpoint_bytes=weights.all.checkpoint,
        swap_bytes=int(_GAPS * _swap_bytes(job, weights, state, host_cache, shards)),
        ram_bytes=host_cached + int(_MARGIN * uncached_ram_bytes),
        device_bytes=0 if is_on_host else cached + int(_GAPS * plain_bytes),
        cache_bytes=host_cached,
        activation_bytes=activation_bytes,
        paged_activation_bytes=paged_bytes,
        bytes_written_per_step=written,
        bytes_read_per_step=read,
        flops_per_step=job.accumulate * sum(kernel.flops for kernel in batch.forward + batch.backward),
        compute_seconds=compute_seconds,
        disk_seconds=disk_seconds,
        step_seconds=step_seconds,
    )


def _lazy_logits_bytes(job: Plan, weights: Weights, cache_bytes: int, reserve_bytes: int) -> int:
    """What the logits take at once if they are lazy, and otherwise 0."""
    widest = max(weight.size(-1) for weight in weights.model.parameters() if weight.dim() > 1)
    whole_bytes = 4 * job.batch_size * job.sequence_length * len(weights.table)
    room_bytes = max(
        head.room_for_logits(cache_bytes, reserve_bytes, job.activation_memory), head.MIN_LAZY_BYTES
    )
    is_lazy = whole_bytes > room_bytes and head.is_head(len(weights.table), weights.table.size(1), widest)
    return is_lazy * min(room_bytes, whole_bytes // 2, head.MAX_BATCH_BYTES)


def _swap_bytes(job: Plan, weights: Weights, state: State, cache_bytes: int, shards: int) -> int:
    """Frozen weights that are read in place need none. The result is saved by way of the swap file."""
    nbytes, total, converted = state.gradients, sum(state), weights.converted
    if total > cache_bytes:
        if job.accumulate > 1:  # a gradient has pages before it is added
            total += max(weights.largest_trained_bytes - state.partial_gradients, 0)
        nbytes += rest_of(total, cache_bytes, weights.largest_bytes // job.ranks)
        nbytes += write_ahead_bytes(cache_bytes)
        in_place_bytes = state.frozen - converted.frozen // shards
        nbytes = min(max(int(_MARGIN * nbytes), converted.frozen // shards), total - in_place_bytes)
    if shards > 1:
        # Every rank converts the weights before it gives them away, and rank 0 gathers the result to save it.
        nbytes = max(nbytes - state.gradients + weights.paged.trained, converted.weights)
    return max(nbytes, weights.paged.trained)


def _traffic(job: Plan, weights: Weights, state: State, cache_bytes: int, shards: int) -> tuple[int, int]:
    """What a step reads from the disk, and writes. A weight's update shares the read of its next forward pass."""
    if sum(state) <= cache_bytes:
        return 0, 0
    if not (weights.table.requires_grad or weights.is_tied):  # only a few of its rows are read
        state = state._replace(frozen=max(state.frozen - weights.table.nbytes // shards, 0))
    # An op needs room for a whole tensor.
    cache_bytes -= min(weights.largest_bytes // job.ranks, cache_bytes // 2)
    cache_bytes -= write_ahead_bytes(cache_bytes)
    if job.trains_adapter and state.gradients <= cache_bytes:  # they stay, in place of some frozen weights
        state, cache_bytes = state._replace(gradients=0), cache_bytes - state.gradients
    absent = state.beyond(cache_bytes)
    each_batch = absent.gradients + absent.activations + absent.partial_gradients
    read = job.accumulate * (2 * (absent.frozen + absent.trained) + each_batch) + absent.optimizer
    if job.accumulate > 1:
        read += absent.gradients  # for the norm of their sum
    return read, job.accumulate * each_batch + absent.trained + absent.optimizer


def _step_seconds(batch: Batch, state: State, cache_bytes: int, batches: int, machine: Machine) -> float:
    """Each pass takes the longer of its kernels and its copies. The update is part of the first forward pass."""
    absent = state.beyond(cache_bytes)
    weights = absent.frozen + absent.trained
    forward, backward = (
        sum(max(flops / machine.flops, nbytes / machine.memory_speed) for flops, nbytes in kernels)
        for kernels in (batch.forward, batch.backward)
    )
    # The norm reads the gradients. AdamW reads them again, and reads and writes the rest.
    update = 2 * (state.trained + state.gradients + state.optimizer) / machine.memory_speed

    def of_pass(seconds: float, copied_bytes: int) -> float:
        return max(seconds, copied_bytes and copied_bytes / machine.link_speed)

    first = of_pass(forward + update, weights + absent.gradients + absent.optimizer)
    first += of_pass(backward, max(weights + absent.activations, absent.gradients))
    further = of_pass(forward, max(weights, absent.activations))
    further += of_pass(backward, weights + absent.activations + absent.gradients)
    return first + (batches - 1) * further
