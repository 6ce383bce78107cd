"""Default budgets: beyond a quarter of each memory, the caches borrow what the program leaves free."""

import contextlib
import math
import sys
import time

import torch

from accelerators import Accelerator, AcceleratorError, CpuAccelerator
from aio_kernels import ALIGNMENT
from offload_core._errors import StorageError
from offload_core._interrupts import interrupts_held
from offload_core._paging.caches import Caches
from offload_core._paging.device import DeviceCache
from offload_core._paging.host import HostCache
from offload_core._paging.settings import Settings
from offload_core._paging.stats import Stats
from offload_core._paging.trace import Pass
from offload_core._torch_private import in_backward

# Room for the allocator's fragments, and for what other libraries take from the driver.
_USABLE_SHARE, _NEED_MARGIN = 0.9, 1.25
# Training makes this much state of each byte of a half-precision weight.
_STATE_PER_WEIGHT = 8
# A change below this share of the cache's own is not worth a look at the allocator's counters. Likewise, an input
# below this share of the largest that any weight has seen says nothing of the batch.
_TELLING_SHARE = 1 / 16
# So few elements reach weights between two looks that what is made of them fits the margin.
_OWN_BYTES_PER_INPUT = 256
_POLL_SECONDS = 0.05
RESERVE_SHARE = 8  # of the memory that is free at the start, for what ops make and nobody saves


class DeviceBudget:
    """torch has no hook for an allocation that is about to fail.

    So the program's need is measured over a step, forecast from the size of each batch, and given room before it
    arises. Not thread-safe: the pager serialises calls.
    """

    def __init__(self, accelerator: Accelerator, cache: DeviceCache, stats: Stats) -> None:
        self._accelerator = accelerator
        self._cache = cache
        self._stats = stats
        self._own_bytes = cache.capacity
        self._need_bytes = 0  # the most that the program has held beside the cache
        self._resting_bytes: int | None = None  # what it holds between passes
        self._forecast_bytes: float | None = None  # its need for the batch that is being measured, if one is
        self._awaits_backward = False
        self._depth = 0  # of forward passes, when a paged module contains another
        self._sampled_bytes = self._unwatched_inputs = self._longest = 0
        # The largest input of each weight and of all (None), with and without gradients.
        self._largest: dict[tuple[int | None, bool], int] = {}

    def before_op(self, key: int, input_numel: int) -> None:
        """An op is about to apply a weight to an activation."""
        if self._stats.paged_bytes * _STATE_PER_WEIGHT <= self._own_bytes:
            return
        if self._forecast_bytes is not None and self._is_telling(
            self._cache.used_bytes - self._sampled_bytes
        ):
            self._sample()
        self._unwatched_inputs -= input_numel
        if self._unwatched_inputs < 0:
            self._watch()
        trains = torch.is_grad_enabled()
        is_larger = input_numel > self._largest.get((key, trains), 0)
        if (is_larger or (trains and not self._awaits_backward)) and not in_backward():
            self._awaits_backward = self._awaits_backward or trains
            if is_larger:
                self._note_larger_input(key, input_numel, trains)

    def begin_forward(self, length: int) -> None:
        """`length` is the second dimension of its inputs."""
        self._depth += 1
        if self._depth > 1 or self._stats.paged_bytes * _STATE_PER_WEIGHT <= self._own_bytes:
            return
        if not self._awaits_backward:
            self._end_measuring()  # only now, since what the program does with a result counts too
        # It may have kept more since the last pass: another model, a longer KV cache, or a graph.
        resting_bytes = self._allocated_bytes() - self._cache.used_bytes
        growth_bytes = 0 if self._resting_bytes is None else resting_bytes - self._resting_bytes
        if self._resting_bytes is None or (growth_bytes > 0 and self._is_telling(growth_bytes)):
            self._resting_bytes = resting_bytes
            if self._cache.capacity > self._own_bytes:
                self._need_bytes += growth_bytes
                self._resize(self._need_bytes)
        if length > _NEED_MARGIN * self._longest:  # as many tokens can need more in fewer rows
            if self._longest:
                self._measure(self._need_bytes * length / self._longest)
            self._longest = length

    def end_pass(self, label: Pass) -> None:
        if self._forecast_bytes is not None:
            self._sample()  # before the program can reset the peak
        if label.kind == "forward":
            self._depth = max(self._depth - 1, 0)
            return
        self._awaits_backward, self._depth = False, 0  # a pass that Ctrl-C cuts short has no end
        if label.kind == "step":
            self._end_measuring()

    def give_back(self) -> bool:
        """The forecast has failed, so measure afresh. Says whether that freed any memory."""
        used_bytes = self._cache.used_bytes
        self._measure(math.inf)
        return self._cache.used_bytes < used_bytes

    def _watch(self) -> None:
        """A pass may also save more of the same batch than any before it, as when checkpointing is turned off."""
        self._unwatched_inputs = self._own_bytes // _OWN_BYTES_PER_INPUT
        if self._cache.capacity > self._own_bytes:
            held_bytes = self._allocated_bytes() - self._cache.used_bytes
            if held_bytes > max(self._need_bytes, self._forecast_bytes or 0):
                self._measure(2 * held_bytes)

    def _note_larger_input(self, key: int, numel: int, trains: bool) -> None:
        largest = self._largest
        overall = max(largest.get((None, trains), 0), largest.get((None, True), 0))
        known = max(largest.get((key, trains), 0), largest.get((key, True), 0)) or overall
        largest[key, trains], largest[None, trains] = numel, max(numel, overall)
        if numel > known and numel >= _TELLING_SHARE * overall:
            # Attention can grow with the square of a sequence.
            self._measure(self._need_bytes * (numel / known) ** 2 if known else math.inf)

    def _measure(self, forecast_bytes: float) -> None:
        if self._forecast_bytes is None:
            self._restart_peak()
        elif forecast_bytes <= self._forecast_bytes:
            return
        self._forecast_bytes = forecast_bytes
        if self._cache.capacity > self._own_bytes:
            self._resize(forecast_bytes)

    def _end_measuring(self) -> None:
        if self._forecast_bytes is not None:
            self._sample()
            self._forecast_bytes = None
            self._resize(self._need_bytes)

    def _sample(self) -> None:
        peak_bytes = self._accelerator.peak_bytes() or 0
        self._need_bytes = max(self._need_bytes, peak_bytes - self._cache.least_used_bytes)
        self._restart_peak()

    def _restart_peak(self) -> None:
        self._accelerator.reset_peak()
        self._sampled_bytes = self._cache.least_used_bytes = self._cache.used_bytes

    def _resize(self, need_bytes: float) -> None:
        cache, is_measuring = self._cache, self._forecast_bytes is not None
        reachable_bytes = self._accelerator.memory_info().free_bytes + self._allocated_bytes()
        spare_bytes = _USABLE_SHARE * reachable_bytes - _NEED_MARGIN * max(
            need_bytes, self._forecast_bytes or 0
        )
        cache.capacity = int(max(spare_bytes, self._own_bytes))
        if cache.used_bytes > cache.capacity:
            if is_measuring:
                self._sample()
            with interrupts_held:
                cache.link.join()
                cache.make_room(0)
            if is_measuring:
                self._restart_peak()

    def _allocated_bytes(self) -> int:
        return self._accelerator.allocated_bytes() or 0

    def _is_telling(self, change_bytes: int) -> bool:
        return abs(change_bytes) > _TELLING_SHARE * self._own_bytes


class HostBudget:
    """Keeps as much RAM available as the cache's own share, and shrinks the cache once half of that is gone."""

    def __init__(self, cache: HostCache, own_bytes: int, sharers: int, stats: Stats) -> None:
        self._cache = cache
        self._own_bytes = own_bytes
        self._sharers = sharers  # the processes that share this machine's RAM, and all do the same
        self._stats = stats
        self._next_poll = 0.0

    def poll(self) -> None:
        arena, own_bytes = self._cache.arena, self._own_bytes
        if self._stats.paged_bytes <= own_bytes or arena.capacity <= own_bytes:
            return
        if (now := time.monotonic()) < self._next_poll:
            return
        self._next_poll = now + _POLL_SECONDS
        available_bytes = CpuAccelerator().memory_info().free_bytes // self._sharers
        coming_bytes = max(min(arena.capacity, self._stats.paged_bytes) - arena.used_bytes, 0)
        if available_bytes - coming_bytes < own_bytes // 2:
            capacity = min(max(arena.used_bytes + available_bytes - own_bytes, own_bytes), arena.capacity)
            with (
                interrupts_held,
                contextlib.suppress(StorageError),
            ):  # RAM that is only scarce must not end the run
                self._cache.shrink(capacity - capacity % ALIGNMENT)


class ActivationBudget:
    def __init__(self, accelerator: Accelerator, caches: Caches, settings: Settings) -> None:
        self._accelerator = accelerator
        self._caches = caches
        self._settings = settings
        self.reserve_bytes = self._free_bytes() // RESERVE_SHARE

    def room(self) -> int:
        """How many more bytes of activations may stay plain: the setting, or what is free now. It is slow."""
        caches, settings = self._caches, self._settings
        if settings.activation_bytes is not None:
            return settings.activation_bytes
        # The cache has yet to fill its own share, or will give back what it holds beyond that.
        if caches.device is None:
            coming_bytes = settings.host_bytes - caches.host.arena.used_bytes
        else:
            own_bytes = min(settings.device_bytes, _STATE_PER_WEIGHT * caches.tensor_bytes)
            coming_bytes = own_bytes - caches.device.used_bytes
        return default_room(self._free_bytes(), coming_bytes, self.reserve_bytes)

    def _free_bytes(self) -> int:
        try:
            return self._accelerator.memory_info().free_bytes
        except AcceleratorError:  # a backend need not know its memory
            return sys.maxsize


def default_room(free_bytes: int, coming_bytes: int, reserve_bytes: int) -> int:
    """A cache that was given more than half of the memory is not expected to fill."""
    return max(free_bytes - min(coming_bytes, RESERVE_SHARE // 2 * reserve_bytes) - reserve_bytes, 0)
