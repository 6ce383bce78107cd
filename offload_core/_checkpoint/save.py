"""Writes a checkpoint."""

import contextlib
import errno
import os
import shutil
from pathlib import Path
from typing import Any

import torch
import xxhash
from torch import nn
from torch.optim import Optimizer

from accelerators import Accelerator
from aio_kernels import File
from offload_core._checkpoint import generators, half_loaded, manifest
from offload_core._checkpoint.coordinator import Coordinator, is_partitioned
from offload_core._checkpoint.folder import Transaction, replacing
from offload_core._checkpoint.header import lay_out
from offload_core._checkpoint.model import encode_model, unwrapped
from offload_core._checkpoint.optimizer import encode_optimizer, innermost
from offload_core._checkpoint.stream import Stream
from offload_core._checkpoint.values import Encoder
from offload_core._errors import CheckpointError, StorageError
from offload_core._folders import advice_for
from offload_core._paging.pager import Pager
from offload_core._sizes import format_size

_Tensors = dict[str, torch.Tensor]


def save(
    pager: Pager,
    accelerator: Accelerator,
    coordinator: Coordinator,
    folder: Path,
    model: nn.Module,
    optimizer: Optimizer | None,
    extra: Any,
    exclude_frozen: bool = False,
) -> None:
    content: dict[str, Any] = {}
    encoders = {"model": Encoder(), "extra": Encoder()} | (
        {} if optimizer is None else {"optimizer": Encoder()}
    )
    tensors = {part: encoder.tensors for part, encoder in encoders.items()}

    def describe() -> tuple[str, dict[str, Any]]:
        """Fill `content` for the manifest, and `tensors`. Returns what the other ranks need to know."""
        module = unwrapped(model)
        pager.passes.check_whole()
        half_loaded.check_whole(module, innermost(optimizer) if isinstance(optimizer, Optimizer) else None)
        with contextlib.suppress(StorageError):  # a save is the way off a drive that can no longer be written
            pager.finish_pending()
        pager.settle()
        own = {
            "extra": encoders["extra"].encode(extra, "extra", "extra"),
            "rng": encoders["extra"].encode(generators.capture(pager.device), "The generators' state", "rng"),
        }
        content.update(
            device=pager.device.type,
            **encode_model(module, encoders["model"], exclude_frozen),
            optimizer=None
            if optimizer is None
            else encode_optimizer(optimizer, module, encoders["optimizer"]),
            **own,
        )
        return _digest(tensors), own

    (digest, _), *others = coordinator.run_on_all("save a checkpoint", describe)
    if any(theirs != digest for theirs, _ in others):
        raise CheckpointError(
            "The ranks have passed different models or optimizers to save_checkpoint(). Pass the same on all."
        )
    if others:
        content["other_ranks"] = [own for _, own in others]
    manifest.serialize(content)  # refuses one that is too large, before the long part
    try:
        with (
            torch.inference_mode(False),
            torch.no_grad(),
            contextlib.closing(Stream(accelerator, pager.settings)) as stream,
        ):
            _write(coordinator, folder, content, _own_lot(coordinator, tensors), stream)
    except OSError as error:
        nbytes = sum(tensor.nbytes for part in tensors.values() for tensor in part.values())
        raise CheckpointError(_explain(error, folder, nbytes)) from error
    finally:
        pager.settle()


def _digest(tensors: dict[str, _Tensors]) -> str:
    """Of all that decides which rank writes what."""
    described = {
        part: [(name, tensor.dtype, tensor.shape, is_partitioned(tensor)) for name, tensor in named.items()]
        for part, named in tensors.items()
        if part != "extra"
    }
    return xxhash.xxh3_64_hexdigest(repr(described).encode())


def _own_lot(coordinator: Coordinator, tensors: dict[str, _Tensors]) -> dict[str, _Tensors]:
    """Each partitioned tensor is written whole by some rank. Of what every rank has, rank 0's is saved."""
    lot = dict(tensors)
    for part in lot.keys() - {"extra"}:
        sizes = {name: tensor.nbytes for name, tensor in lot[part].items() if is_partitioned(tensor)}
        ranks = coordinator.assign(sizes, sum(t.nbytes for name, t in lot[part].items() if name not in sizes))
        lot[part] = {name: t for name, t in lot[part].items() if ranks.get(name, 0) == coordinator.rank}
    return lot


def _write(
    coordinator: Coordinator, folder: Path, content: dict[str, Any], lot: dict[str, _Tensors], stream: Stream
) -> None:
    with contextlib.ExitStack() as stack:
        transactions: list[Transaction] = []  # rank 0 alone makes, names and deletes files

        def create_files() -> dict[str, str]:
            if coordinator.rank != 0:
                return {}
            transactions.append(stack.enter_context(replacing(folder)))
            keys = [manifest.file_key(part, rank) for rank in range(coordinator.size) for part in lot]
            return {key: transactions[0].create(key, "safetensors").name for key in keys}

        def commit() -> None:
            for transaction in transactions:
                transaction.commit(manifest.serialize({"files": records, **content}))
            stack.close()

        names = coordinator.run_on_all("prepare the folder for a checkpoint", create_files)[0]
        own = {manifest.file_key(part, coordinator.rank): named for part, named in lot.items()}
        filled = coordinator.run_on_all(
            "write its checkpoint files", lambda: _fill(folder, names, own, stream)
        )
        records = {key: record for each in filled for key, record in each.items()}
        coordinator.run_on_all("commit a checkpoint", commit)


def _fill(
    folder: Path, names: dict[str, str], tensors: dict[str, _Tensors], stream: Stream
) -> dict[str, dict[str, Any]]:
    """Returns the manifest's record of each file."""
    with contextlib.ExitStack() as open_files:
        records: dict[str, dict[str, Any]] = {}
        writes = {}
        for key, named in tensors.items():  # all space first, so that a full disk shows at once
            header, entries = lay_out(named)
            nbytes = len(header) + sum(tensor.nbytes for tensor in named.values())
            if not (path := folder / names[key]).exists():
                raise CheckpointError(
                    f"{path}, which rank 0 has made, is not there for this rank. All ranks must save to one "
                    "folder, on a file system that they share."
                )
            file = open_files.enter_context(File.open(path, writable=True))
            file.allocate(0, nbytes)
            checksum = xxhash.xxh3_64_hexdigest(header)
            records[key] = {"name": path.name, "bytes": nbytes, "header_checksum": checksum}
            writes[key] = file, header, entries
        for key, (file, header, entries) in writes.items():
            records[key]["tensor_checksums"] = stream.write(file, header, entries)
            os.fsync(file.fileno())
        return records


def _explain(error: OSError, folder: Path, nbytes: int) -> str:
    advice = (
        "Check the drive, or save elsewhere."
        if error.errno == errno.EIO
        else "Give a folder that can be written."
    )
    if error.errno == errno.ENOSPC:
        advice = f"It needs {format_size(nbytes)}"
        with contextlib.suppress(OSError):
            advice += f", and the disk has {format_size(shutil.disk_usage(folder).free)} free"
        advice += ". Free some space, or save elsewhere."
    return f"Cannot save a checkpoint to {folder}: {error}. {advice_for(error, advice)}"
