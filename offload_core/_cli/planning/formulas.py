"""The swap space, traffic and time of one rank of `offload finetune`, from the sizes of its tensors."""

from typing import NamedTuple

from offload_core._cli.planning.dry_run import Batch, Work
from offload_core._cli.planning.speeds import Speeds
from offload_core._paging.caches import rest_of
from offload_core._paging.host import write_ahead_bytes


class State(NamedTuple):
    """The bytes that a rank pages, in the order in which a cache keeps them: what is used most comes first."""

    frozen: int
    trained: int
    gradients: int
    optimizer: int
    activations: int
    partial_gradients: int  # those of an embedding table and a head, until they are added up

    def beyond(self, cache_bytes: int) -> "State":
        rest = []
        for nbytes in self:
            rest.append(max(nbytes - cache_bytes, 0))
            cache_bytes = max(cache_bytes - nbytes, 0)
        return State(*rest)


class Traffic(NamedTuple):
    read: int
    written: int


def swap_bytes(state: State, cache_bytes: int, largest_bytes: int, in_place_bytes: int) -> int:
    """Frozen weights that are read in place need none. The result is saved by way of the swap file."""
    total = sum(state)
    if total <= cache_bytes:
        return state.gradients
    wanted = rest_of(total, cache_bytes, largest_bytes) + write_ahead_bytes(cache_bytes) + state.gradients
    wanted = max(wanted, state.frozen - in_place_bytes)  # all that were converted while loading
    return min(wanted, total - in_place_bytes)


def traffic(state: State, cache_bytes: int, largest_bytes: int, batches: int) -> Traffic:
    """Of a step, to and from the disk. A weight's update shares the read of its next forward pass."""
    cache_bytes -= min(largest_bytes, cache_bytes // 2)  # an op needs room for a whole tensor
    ahead_bytes = write_ahead_bytes(
        cache_bytes
    )  # are written before their room is needed, and about half stay
    absent, saved = state.beyond(cache_bytes - ahead_bytes // 2), state.beyond(cache_bytes - ahead_bytes)
    each_batch = 2 * (absent.frozen + absent.trained) + absent.gradients
    read = batches * (each_batch + absent.activations + absent.partial_gradients) + absent.optimizer
    if batches > 1:
        read += absent.gradients  # for the norm of their sum
    written = batches * (saved.gradients + saved.activations + saved.partial_gradients)
    return Traffic(read, written + saved.trained + saved.optimizer)


def compute_seconds(batch: Batch, state: State, batches: int, speeds: Speeds) -> float:
    both_passes = _seconds(batch.forward, speeds) + _seconds(batch.backward, speeds)
    return batches * both_passes + _update_seconds(state, speeds)


def device_seconds(batch: Batch, state: State, cache_bytes: int, batches: int, speeds: Speeds) -> float:
    """Each pass takes the longer of its kernels and its copies. The update is part of the first forward pass."""
    absent = state.beyond(cache_bytes * 7 // 8)  # the rest holds what is on its way
    weights = absent.frozen + absent.trained

    def of_pass(seconds: float, copied_bytes: int) -> float:
        return max(seconds, copied_bytes / speeds.link_bytes)

    forward, backward = _seconds(batch.forward, speeds), _seconds(batch.backward, speeds)
    first = of_pass(forward + _update_seconds(state, speeds), weights + absent.gradients + absent.optimizer)
    first += of_pass(backward, max(weights + absent.activations, absent.gradients))
    further = of_pass(forward, max(weights, absent.activations))
    further += of_pass(backward, weights + absent.activations + absent.gradients)
    return first + (batches - 1) * further


def _seconds(work: Work, speeds: Speeds) -> float:
    return work.flops / speeds.flops + work.touched_bytes / speeds.memory_bytes


def _update_seconds(state: State, speeds: Speeds) -> float:
    """The norm reads the gradients. AdamW reads them again, and reads and writes the rest."""
    return 2 * (state.trained + state.gradients + state.optimizer) / speeds.memory_bytes
