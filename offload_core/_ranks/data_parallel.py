"""The package's face: one engine's part in a process group, as it and its pager see it."""

import atexit
import contextlib
import dataclasses
import functools
import os
import socket
import sys
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from torch import nn
from torch.optim import Optimizer

from accelerators import Accelerator
from offload_core._checkpoint.load import Load
from offload_core._checkpoint.save import Save
from offload_core._errors import ConfigError, DistributedError, OffloadError
from offload_core._paging.pager import Pager
from offload_core._paging.peers import Peers
from offload_core._paging.settings import Settings
from offload_core._paging.stats import Stats
from offload_core._ranks import budget, ops
from offload_core._ranks.all_gather import AllGather
from offload_core._ranks.checkpoint import LoadTogether, run_on_all, save_together
from offload_core._ranks.collectives import Collectives
from offload_core._ranks.group import Group
from offload_core._ranks.launcher import local_ranks
from offload_core._ranks.process_group import has_other_ranks, refuse_late_process_group
from offload_core._ranks.reduce import Reducer
from offload_core._ranks.registry import Registry
from offload_core._ranks.rendezvous import Rendezvous
from offload_core._ranks.step import Steps
from offload_core._ranks.storage import Context
from offload_core._settings import MIN_BUDGET_BYTES
from offload_core._sizes import round_up
from offload_core._storage.swap import SwapSpace


def join(
    accelerator: Accelerator,
    folders: Sequence[Path],
    settings: Settings,
    *,
    alone: bool,
    shards_weights: bool,
) -> Group:
    if not alone and has_other_ranks():
        return DataParallel(accelerator, folders, settings, shards_weights=shards_weights)
    return Group(
        Pager(accelerator, SwapSpace(folders), settings), None if alone else refuse_late_process_group
    )


class DataParallel(Peers, Group):
    def __init__(
        self, accelerator: Accelerator, folders: Sequence[Path], settings: Settings, *, shards_weights: bool
    ) -> None:
        collectives = Collectives(accelerator)
        try:
            settings, swap = _agree(collectives, folders, settings, shards_weights)
            self._side = side = "host_bytes" if accelerator.device.type == "cpu" else "device_bytes"
            cache_bytes, transit_bytes = budget.divide(getattr(settings, side), shards_weights=shards_weights)
            settings = dataclasses.replace(settings, **{side: cache_bytes})  # type: ignore[arg-type]
            super().__init__(Pager(accelerator, swap, settings))
        except BaseException:
            collectives.close(on_device=True)
            raise
        self.size, self._process = collectives.size, os.getpid()
        self._rendezvous = rendezvous = Rendezvous(collectives, self.pager)
        self._all_gather = AllGather(collectives, rendezvous, self.pager, transit_bytes)
        self._context = context = Context(self.pager, collectives, rendezvous, self._all_gather, ops.dispatch)
        rendezvous.joiners["norms"] = functools.partial(ops.gather_norms, context)
        self._reducer = Reducer(context)
        self._registry = Registry(context, self._reducer, shards_weights=shards_weights)
        self._steps = Steps(context, self._registry, self._reducer)
        self.on_birth = self._registry.on_birth
        self.pager.guard.peers = self
        atexit.register(self._close_at_exit)

    def offload(self, module: nn.Module) -> None:
        self._registry.offload(module)

    def begin_pass(self) -> None:
        self._steps.end_abandoned_step()
        self.settle()

    def settle(self, *, release: bool = False) -> None:
        self._context.whole_copies.clear()
        with contextlib.suppress(OffloadError):  # the next collective raises it
            self._rendezvous.catch_up()
            self._all_gather.settle(release=release)

    def fail(self, reason: str) -> None:
        self._rendezvous.fail(reason)

    def save(self, describe: Callable[[], Save]) -> None:
        self._steps.end_abandoned_step()
        save_together(self._context, describe)

    def on_first_rank(self, activity: str, write: Callable[[], None]) -> None:
        self._steps.end_abandoned_step()
        run_on_all(self._context, activity, lambda: None if self._context.collectives.rank else write())

    def stats(self) -> Stats:
        stats, own = super().stats(), self._context.collectives.stats
        own.in_flight = (self._all_gather.in_flight is not None) + (self._reducer.in_flight is not None)
        setattr(own, self._side, self._all_gather.kept_bytes)
        totals: dict[str, Any] = {name: stats[name] + own[name] for name in stats}
        return Stats(**totals)

    def close(self, error: BaseException | None = None) -> None:
        if self._process != os.getpid():
            return
        atexit.unregister(self._close_at_exit)
        for hook in self._steps.hooks:
            hook.remove()
        self._registry.close()
        if error is not None and not (isinstance(error, SystemExit) and not error.code):
            self.fail(f"It has ended with {error!r}.")
        self.pager.release_dependents()
        self.settle(release=True)
        self._rendezvous.close()

    def _new_load(self, folder: Path, model: nn.Module, optimizer: Optimizer | None, strict: bool) -> Load:
        self._steps.end_abandoned_step()
        return LoadTogether(self._context, folder, model, optimizer, strict)

    def _close_at_exit(self) -> None:
        self.close(getattr(sys, "last_value", None))


def _agree(
    collectives: Collectives, folders: Sequence[Path], settings: Settings, shards_weights: bool
) -> tuple[Settings, SwapSpace]:
    """The ranks must cut large tensors alike, so all take the smallest budgets."""
    try:
        swap = SwapSpace(folders)
    except OffloadError as error:
        collectives.host_all_gather_object(str(error))
        raise
    notes: list[Any] = collectives.host_all_gather_object((settings, shards_weights, socket.gethostname()))
    for rank, note in enumerate(notes):
        if isinstance(note, str):
            raise DistributedError(f"Rank {rank} cannot make its engine: {note}")
        if (note[0].min_paged_bytes, note[1]) != (settings.min_paged_bytes, shards_weights):
            raise ConfigError(
                "min_paged_bytes or partition_weights differs between the ranks. Give all the same."
            )
    # Not every launcher says how many ranks share a machine's memory.
    sharers = max(max(Counter(machine for *_, machine in notes).values()) // local_ranks(), 1)
    host_bytes = min(
        round_up(each.host_bytes // sharers, MIN_BUDGET_BYTES) if each.spare_host_bytes else each.host_bytes
        for each, *_ in notes
    )
    return dataclasses.replace(
        settings,
        host_bytes=host_bytes,
        host_sharers=sharers * local_ranks(),
        spare_host_bytes=settings.spare_host_bytes // settings.host_bytes * host_bytes,
        device_bytes=min(each.device_bytes for each, *_ in notes),
    ), swap
