"""Reads a checkpoint: everything is checked first, and only then does anything change."""

import contextlib
import functools
import struct
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from accelerators import Accelerator
from offload_core._checkpoint import generators, manifest
from offload_core._checkpoint.model import ModelLoad, unwrapped
from offload_core._checkpoint.optimizer import OptimizerLoad
from offload_core._checkpoint.reader import Reader
from offload_core._checkpoint.stream import Stream
from offload_core._checkpoint.values import TensorReference
from offload_core._errors import CheckpointError, OffloadError, StorageError
from offload_core._paging.handle import Refusal
from offload_core._paging.pager import Pager
from offload_core._tensor.layout import CPU
from offload_core._tensor.paged import PagedTensor, new_paged

_HALF_LOADED = "Loading a checkpoint stopped half-way, so the model is neither old nor new. Load one again."


def load(
    pager: Pager,
    accelerator: Accelerator,
    folder: Path,
    model: nn.Module,
    optimizer: torch.optim.Optimizer | None,
) -> Any:
    model = unwrapped(model)
    with contextlib.suppress(StorageError):  # loading is the way out of a damaged swap space
        pager.finish_pending()
    pager.settle()
    allocate = functools.partial(_as_it_was, pager)
    with torch.inference_mode(False), torch.no_grad(), contextlib.ExitStack() as resources:
        resources.callback(pager.settle)
        stream = resources.enter_context(contextlib.closing(Stream(accelerator, pager.settings.host_bytes)))
        with _refusing(folder):
            saved, readers = _open(folder, stream, resources, with_optimizer=optimizer is not None)
            model_load, optimizer_load = ModelLoad(model, saved["model"], readers["model"]), None
            if optimizer is not None:
                optimizer_load = OptimizerLoad(
                    optimizer, model, saved["optimizer"], readers["optimizer"], saved["device"] == "cpu"
                )
            extra, rng = readers["extra"].values([(saved["extra"], allocate), (saved["rng"], allocate)])
            generators.check(rng)
            model_load.prepare(stream, allocate)
            if optimizer_load is not None:
                optimizer_load.prepare(allocate)
        targets = model_load.paged_targets
        pager.reserve({tensor._handle.block for tensor in targets if tensor._handle.pager is pager}, 0)
        with _all_or_refused(targets):
            for tensor in targets:
                tensor._handle.abandon_pending()
            model_load.apply()
            if optimizer_load is not None:
                optimizer_load.apply(allocate)
            generators.restore(rng, pager.device)
    return extra


def _open(
    folder: Path, stream: Stream, resources: contextlib.ExitStack, *, with_optimizer: bool
) -> tuple[manifest.Manifest, dict[str, Reader]]:
    try:
        saved = manifest.read(folder)
    except (FileNotFoundError, NotADirectoryError) as error:
        raise CheckpointError(
            f"There is no checkpoint in {folder}: it has no {manifest.NAME}. Give the folder that was saved to."
        ) from error
    while True:
        if with_optimizer and saved["optimizer"] is None:
            raise CheckpointError(
                f"The checkpoint in {folder} has no optimizer state. Leave out optimizer= to load only the model."
            )
        readers = {}
        try:
            for part in ("model", "extra", "optimizer") if with_optimizer else ("model", "extra"):
                readers[part] = Reader(folder, saved["files"][part], stream)
                resources.callback(readers[part].close)
        except FileNotFoundError:
            stale, saved = saved, manifest.read(folder)  # another process may have just saved
            if saved["files"] == stale["files"]:
                raise
        else:
            return saved, readers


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


@contextlib.contextmanager
def _all_or_refused(weights: Sequence[PagedTensor]) -> Iterator[None]:
    try:
        yield
    except BaseException as error:
        for weight in weights:
            weight._handle.pending = Refusal(_HALF_LOADED, until_overwritten=True)
        if isinstance(error, OSError | CheckpointError):
            raise CheckpointError(f"{_HALF_LOADED} The cause: {error}") from error
        raise


def _as_it_was(pager: Pager, reference: TensorReference, layout: torch.Tensor) -> torch.Tensor:
    if reference.paged and layout.numel():
        return new_paged(pager, layout, pager.device)
    return torch.empty_like(layout, device=CPU if reference.on_host else pager.device)
