"""Reads a checkpoint: everything is checked first, and only then does anything change."""

import contextlib
import struct
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import nn

from offload_core._checkpoint import generators, manifest
from offload_core._checkpoint.half_loaded import all_or_refused
from offload_core._checkpoint.model import ModelLoad, unwrapped
from offload_core._checkpoint.optimizer import OptimizerLoad, innermost
from offload_core._checkpoint.reader import Reader
from offload_core._checkpoint.stream import Stream
from offload_core._errors import CheckpointError, OffloadError, StorageError
from offload_core._paging.pager import Pager
from offload_core._tensor.paged import block_of, handle_of, pager_of


class Load:
    """Several processes may have saved the checkpoint. This one gets the `extra` and random state of `saver`."""

    saver = 0

    def __init__(
        self,
        pager: Pager,
        folder: Path,
        model: nn.Module,
        optimizer: torch.optim.Optimizer | None,
        strict: bool,
    ) -> None:
        self.pager, self.folder = pager, folder
        self._model, self._optimizer, self._strict = unwrapped(model), optimizer, strict

    def run(self) -> None:
        with self.reading() as (stream, files):
            self.check(stream, files)
            self.apply()

    @contextlib.contextmanager
    def reading(self) -> Iterator[tuple[Stream, contextlib.ExitStack]]:
        pager = self.pager
        with contextlib.suppress(StorageError):  # loading is the way out of a damaged swap space
            pager.finish_pending()
        pager.settle()
        with torch.inference_mode(False), torch.no_grad(), contextlib.ExitStack() as files:
            files.callback(pager.settle)
            yield files.enter_context(contextlib.closing(Stream(pager))), files
        if self._optimizer is not None:
            _forget_interrupted_steps(pager, self._optimizer)

    def new_reader(self, stream: Stream) -> Reader:
        return Reader(self.pager, self.folder, stream)

    def check(self, stream: Stream, files: contextlib.ExitStack) -> None:
        """Changes nothing."""
        with refusing(self.folder):
            self._open(stream, files)
            saved, readers = self.saved, self.readers
            self._model_load = ModelLoad(self._model, saved, readers["model"], self._strict)
            self._loads: list[ModelLoad | OptimizerLoad] = [self._model_load]
            if self._optimizer is not None:
                self._loads.append(OptimizerLoad(self._optimizer, self._model, saved, readers["optimizer"]))
            own = manifest.savers(saved)[self._own_saver]
            self.extra, self._rng = readers["extra"].value([own["extra"], own["rng"]])
            generators.check(self._rng)

    def apply(self) -> None:
        with refusing(self.folder):
            for each in self._loads:
                each.prepare()
        pager, targets = self.pager, self._model_load.paged_targets
        pager.reserve({block_of(tensor) for tensor in targets if pager_of(tensor) is pager})
        with all_or_refused(self._model, self._optimizer and innermost(self._optimizer), targets):
            for tensor in targets:
                handle_of(tensor).abandon_pending()
            for each in self._loads:
                each.apply()
            if self._own_saver == self.saver:  # or two processes would draw the same dropout
                generators.restore(self._rng, pager.device)

    def _open(self, stream: Stream, files: contextlib.ExitStack) -> None:
        folder = self.folder
        try:
            self.saved = saved = manifest.read(folder)
        except (FileNotFoundError, NotADirectoryError) as error:
            raise CheckpointError(
                f"There is no checkpoint in {folder}: it has no {manifest.NAME}. Give the folder that was saved to."
            ) from error
        if self._optimizer is not None and saved["optimizer"] is None:
            raise CheckpointError(
                f"The checkpoint in {folder} has no optimizer state. Leave out optimizer= to load only the model."
            )
        savers = range(len(manifest.savers(saved)))
        self._own_saver = self.saver if self.saver in savers else 0
        parts = ["model", "extra"] if self._optimizer is None else ["model", "extra", "optimizer"]
        self.readers = {part: self.new_reader(stream) for part in parts}
        try:
            for part, reader in self.readers.items():
                for saver in [self._own_saver] if part == "extra" else savers:
                    reader.open(saved["files"][manifest.file_key(part, saver)], files)
        except FileNotFoundError:
            if manifest.read(folder)["files"] == saved["files"]:
                raise
            self._open(stream, files)  # another process has just saved


@contextlib.contextmanager
def refusing(folder: Path) -> Iterator[None]:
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
