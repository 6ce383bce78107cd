"""Reads a checkpoint: everything is checked first, and only then does anything change."""

import contextlib
import dataclasses
import logging
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import nn

from accelerators import Accelerator
from offload_core._checkpoint import generators, manifest
from offload_core._checkpoint.coordinator import Coordinator
from offload_core._checkpoint.half_loaded import all_or_refused
from offload_core._checkpoint.model import ModelLoad, unwrapped
from offload_core._checkpoint.optimizer import OptimizerLoad, innermost
from offload_core._checkpoint.reader import Reader
from offload_core._checkpoint.stream import Stream
from offload_core._errors import CheckpointError, OffloadError, StorageError
from offload_core._paging.pager import Pager
from offload_core._tensor.paged import block_of, handle_of, pager_of

logger = logging.getLogger(__name__)


_ShareChecksums = dict[str, dict[str, list[str]]]  # by part and tensor


def load(
    pager: Pager,
    accelerator: Accelerator,
    coordinator: Coordinator,
    folder: Path,
    model: nn.Module,
    optimizer: torch.optim.Optimizer | None,
    strict: bool = True,
) -> Any:
    with contextlib.suppress(StorageError):  # loading is the way out of a damaged swap space
        pager.finish_pending()
    pager.settle()
    with torch.inference_mode(False), torch.no_grad(), contextlib.ExitStack() as resources:
        resources.callback(pager.settle)
        stream = resources.enter_context(contextlib.closing(Stream(accelerator, pager.settings)))
        job = _Load(pager, coordinator, folder, unwrapped(model), optimizer)
        notes = coordinator.run_on_all("load a checkpoint", lambda: job.check(stream, resources, strict))
        if any(names != notes[0][0] for names, _ in notes):
            raise CheckpointError(
                f"The ranks have found different checkpoints in {folder}, or differ in passing optimizer=. "
                "Give all the same arguments, and a folder that all can read."
            )
        try:
            job.apply([checksums for _, checksums in notes])
        except BaseException as error:
            coordinator.fail(f"It could not load a checkpoint: {error}")
            raise
        coordinator.all_gather("finish loading a checkpoint", None)
    if optimizer is not None:
        _forget_interrupted_steps(pager, optimizer)
    return job.extra


@dataclasses.dataclass
class _Load:
    pager: Pager
    coordinator: Coordinator
    folder: Path
    model: nn.Module
    optimizer: torch.optim.Optimizer | None

    def check(
        self, stream: Stream, resources: contextlib.ExitStack, strict: bool
    ) -> tuple[list[str], _ShareChecksums]:
        """Changes nothing. Returns what the other ranks need to know."""
        with _refusing(self.folder):
            saved, self._readers = self._open(stream, resources)
            self._model_load = ModelLoad(self.model, saved, self._readers["model"], strict)
            self._loads: list[ModelLoad | OptimizerLoad] = [self._model_load]
            if self.optimizer is not None:
                self._loads.append(
                    OptimizerLoad(self.optimizer, self.model, saved, self._readers["optimizer"])
                )
            self._saver_count = len(savers := _savers(saved))
            own = savers[self._own_saver(saved)]
            self.extra, self._rng = self._readers["extra"].value([own["extra"], own["rng"]])
            generators.check(self._rng)
            shared = [part for part in self._readers if part != "extra" and self.coordinator.size > 1]
            checksums = {part: self._readers[part].verify_some() for part in shared}
            return [*manifest.file_names(saved), *shared], checksums

    def apply(self, checksums_by_rank: list[_ShareChecksums]) -> None:
        for checksums in checksums_by_rank:
            for part, by_name in checksums.items():
                self._readers[part].share_checksums.update(by_name)
        with _refusing(self.folder):
            for each in self._loads:
                each.prepare()
        pager, targets = self.pager, self._model_load.paged_targets
        pager.reserve({block_of(tensor) for tensor in targets if pager_of(tensor) is pager})
        with all_or_refused(self.model, self.optimizer and innermost(self.optimizer), targets):
            for tensor in targets:
                handle_of(tensor).abandon_pending()
            for each in self._loads:
                each.apply()
            if self.coordinator.rank < self._saver_count:  # a new rank would repeat rank 0's dropout
                generators.restore(self._rng, pager.device)
        if self._saver_count != self.coordinator.size and self.coordinator.rank == 0:
            logger.warning(
                "The checkpoint was saved by %d ranks and is loaded by %d. Ranks that were there get their own "
                "`extra` and random state; any others get rank 0's `extra`, and keep their random state.",
                self._saver_count,
                self.coordinator.size,
            )

    def _open(
        self, stream: Stream, resources: contextlib.ExitStack
    ) -> tuple[manifest.Manifest, dict[str, Reader]]:
        folder = self.folder
        try:
            saved = manifest.read(folder)
        except (FileNotFoundError, NotADirectoryError) as error:
            raise CheckpointError(
                f"There is no checkpoint in {folder}: it has no {manifest.NAME}. Give the folder that was saved to."
            ) from error
        if self.optimizer is not None and saved["optimizer"] is None:
            raise CheckpointError(
                f"The checkpoint in {folder} has no optimizer state. Leave out optimizer= to load only the model."
            )
        parts = ["model", "extra"] if self.optimizer is None else ["model", "extra", "optimizer"]
        readers = {part: Reader(self.pager, folder, stream, self.coordinator) for part in parts}
        try:
            for part, reader in readers.items():
                for rank in [self._own_saver(saved)] if part == "extra" else range(len(_savers(saved))):
                    reader.open(saved["files"][manifest.file_key(part, rank)], resources)
        except FileNotFoundError:
            if manifest.read(folder)["files"] == saved["files"]:
                raise
            return self._open(stream, resources)  # another process has just saved
        return saved, readers

    def _own_saver(self, saved: manifest.Manifest) -> int:
        """The rank whose `extra` this one gets."""
        return self.coordinator.rank if self.coordinator.rank < len(_savers(saved)) else 0


def _savers(saved: manifest.Manifest) -> list[dict[str, Any]]:
    """The `extra` and `rng` of each rank that saved."""
    return [saved, *saved.get("other_ranks", [])]


@contextlib.contextmanager
def _refusing(folder: Path) -> Iterator[None]:
    try:
        yield
    except OffloadError:
        raise
    except OSError as error:
        raise CheckpointError(
            f"Cannot read the checkpoint in {folder}: {error}. Nothing was loaded."
        ) from error
    except (LookupError, TypeError, ValueError, AttributeError, RecursionError, struct.error) as error:
        raise manifest.damaged(folder / manifest.NAME, f"it is malformed ({error!r})") from error


def _forget_interrupted_steps(pager: Pager, optimizer: torch.optim.Optimizer) -> None:
    """An optimizer that this one replaces may live on, in a traceback, and must not block later saves."""
    loaded = _parameters_of(optimizer)
    for other in list(pager.passes.open_steps):
        if isinstance(other, torch.optim.Optimizer) and _parameters_of(other) <= loaded:
            del pager.passes.open_steps[other]


def _parameters_of(optimizer: torch.optim.Optimizer) -> set[torch.Tensor]:
    return {parameter for group in optimizer.param_groups for parameter in group["params"]}
