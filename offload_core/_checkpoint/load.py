"""Reads a checkpoint: everything is checked first, and only then does anything change."""

import contextlib
import functools
import logging
import struct
from collections.abc import Iterator, Sequence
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
from offload_core._checkpoint.tensor_file import TensorFile
from offload_core._checkpoint.values import TensorReference
from offload_core._errors import CheckpointError, OffloadError, StorageError
from offload_core._paging.pager import Pager
from offload_core._tensor.layout import CPU
from offload_core._tensor.paged import block_of, handle_of, new_paged, pager_of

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
        notes = coordinator.run_on_all(
            "load a checkpoint", functools.partial(job.check, stream, resources, strict)
        )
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


class _Load:
    def __init__(
        self,
        pager: Pager,
        coordinator: Coordinator,
        folder: Path,
        model: nn.Module,
        optimizer: torch.optim.Optimizer | None,
    ) -> None:
        self._pager, self._coordinator, self._folder = pager, coordinator, folder
        self._model, self._optimizer = model, optimizer
        self._allocate = functools.partial(_as_it_was, pager)

    def check(
        self, stream: Stream, resources: contextlib.ExitStack, strict: bool
    ) -> tuple[list[str], _ShareChecksums]:
        """Changes nothing. Returns what the other ranks need to know."""
        coordinator, optimizer, allocate = self._coordinator, self._optimizer, self._allocate
        with _refusing(self._folder):
            saved, self._readers = self._open(stream, resources)
            self._model_load = ModelLoad(self._model, saved, self._readers["model"], strict)
            self._optimizer_load = None
            if optimizer is not None:
                self._optimizer_load = OptimizerLoad(
                    optimizer,
                    self._model,
                    saved["optimizer"],
                    self._readers["optimizer"],
                    saved["device"] == "cpu",
                )
            savers = _savers(saved)
            own = savers[coordinator.rank if coordinator.rank < len(savers) else 0]
            self.extra, rng = self._readers["extra"].values(
                [(own["extra"], allocate), (own["rng"], allocate)]
            )
            generators.check(rng)
            # A rank that is new keeps its generators, or it would repeat rank 0's dropout.
            self._rng = rng if coordinator.rank < len(savers) else None
            self._saver_count = len(savers)
            shared = [part for part in self._readers if part != "extra" and coordinator.size > 1]
            return [*manifest.file_names(saved), *shared], {
                part: self._readers[part].verify_some() for part in shared
            }

    def apply(self, checksums_by_rank: list[_ShareChecksums]) -> None:
        pager, model_load, optimizer_load = self._pager, self._model_load, self._optimizer_load
        for checksums in checksums_by_rank:
            for part, by_name in checksums.items():
                self._readers[part].share_checksums.update(by_name)
        with _refusing(self._folder):
            model_load.prepare(self._allocate)
            if optimizer_load is not None:
                optimizer_load.prepare(self._allocate)
        targets = model_load.paged_targets
        pager.reserve({block_of(tensor) for tensor in targets if pager_of(tensor) is pager})
        with all_or_refused(self._model, self._optimizer and innermost(self._optimizer), targets):
            for tensor in targets:
                handle_of(tensor).abandon_pending()
            model_load.apply()
            if optimizer_load is not None:
                optimizer_load.apply(self._allocate)
            if self._rng is not None:
                generators.restore(self._rng, pager.device)
        if self._saver_count != self._coordinator.size and self._coordinator.rank == 0:
            logger.warning(
                "The checkpoint was saved by %d ranks and is loaded by %d. Ranks that were there get their own "
                "`extra` and random state; any others get rank 0's `extra`, and keep their random state.",
                *(self._saver_count, self._coordinator.size),
            )

    def _open(
        self, stream: Stream, resources: contextlib.ExitStack
    ) -> tuple[manifest.Manifest, dict[str, Reader]]:
        folder = self._folder
        try:
            saved = manifest.read(folder)
        except (FileNotFoundError, NotADirectoryError) as error:
            raise CheckpointError(
                f"There is no checkpoint in {folder}: it has no {manifest.NAME}. Give the folder that was saved to."
            ) from error
        while True:
            if self._optimizer is not None and saved["optimizer"] is None:
                raise CheckpointError(
                    f"The checkpoint in {folder} has no optimizer state. Leave out optimizer= to load only the model."
                )
            readers = {}
            try:
                for part, ranks in self._ranks_by_part(len(_savers(saved))).items():
                    records = [saved["files"][manifest.file_key(part, rank)] for rank in ranks]
                    files = [
                        resources.enter_context(contextlib.closing(TensorFile(folder, record, stream)))
                        for record in records
                    ]
                    readers[part] = Reader(folder, files, stream, self._coordinator)
            except FileNotFoundError:
                stale, saved = saved, manifest.read(folder)  # another process may have just saved
                if saved["files"] == stale["files"]:
                    raise
            else:
                return saved, readers

    def _ranks_by_part(self, saver_count: int) -> dict[str, Sequence[int]]:
        """Whose files this rank reads."""
        everyone, rank = range(saver_count), self._coordinator.rank
        parts: dict[str, Sequence[int]] = {"model": everyone, "extra": [rank if rank < saver_count else 0]}
        return parts if self._optimizer is None else {**parts, "optimizer": everyone}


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


def _as_it_was(pager: Pager, reference: TensorReference, layout: torch.Tensor) -> torch.Tensor:
    if reference.paged and layout.numel():
        return new_paged(pager, layout, pager.device)
    return torch.empty_like(layout, device=CPU if reference.on_host else pager.device)
