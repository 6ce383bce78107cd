"""Writes a checkpoint."""

import contextlib
import errno
import os
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
import xxhash
from torch import nn
from torch.optim import Optimizer

from aio_kernels import File
from offload_core._checkpoint import generators, half_loaded, manifest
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

Tensors = dict[str, torch.Tensor]
Records = dict[str, dict[str, Any]]  # the manifest's, of each file


class Save:
    """Making one lists what will be written. `run` takes the other steps in their order."""

    def __init__(
        self,
        pager: Pager,
        folder: Path,
        model: nn.Module,
        optimizer: Optimizer | None,
        extra: Any,
        exclude_frozen: bool,
    ) -> None:
        self._pager, self.folder, module = pager, folder, unwrapped(model)
        pager.passes.check_whole()
        half_loaded.check_whole(module, innermost(optimizer) if isinstance(optimizer, Optimizer) else None)
        with contextlib.suppress(StorageError):  # a save is the way off a drive that can no longer be written
            pager.finish_pending()
        pager.settle()
        encoders = {part: Encoder() for part in ["model", "extra", *["optimizer"] * (optimizer is not None)]}
        self.tensors = {part: encoder.tensors for part, encoder in encoders.items()}
        self.own = {
            "extra": encoders["extra"].encode(extra, "extra", "extra"),
            "rng": encoders["extra"].encode(generators.capture(pager.device), "The generators' state", "rng"),
        }
        self.content = {
            "device": pager.device.type,
            **encode_model(module, encoders["model"], exclude_frozen),
            "optimizer": None
            if optimizer is None
            else encode_optimizer(optimizer, module, encoders["optimizer"]),
            **self.own,
        }

    def run(self) -> None:
        with self.writing() as stream, replacing(self.folder) as transaction:
            names = self.create_files(transaction, self.tensors)
            self.commit(transaction, self.fill(names, self.tensors, stream))

    @contextlib.contextmanager
    def writing(self) -> Iterator[Stream]:
        manifest.serialize(self.content)  # refuses one that is too large, before the long part
        try:
            with (
                torch.inference_mode(False),
                torch.no_grad(),
                contextlib.closing(Stream(self._pager)) as stream,
            ):
                yield stream
        except OSError as error:
            nbytes = sum(tensor.nbytes for part in self.tensors.values() for tensor in part.values())
            raise CheckpointError(_explain(error, self.folder, nbytes)) from error
        finally:
            self._pager.settle()

    def create_files(self, transaction: Transaction, keys: Iterable[str]) -> dict[str, str]:
        return {key: transaction.create(key, "safetensors").name for key in keys}

    def fill(self, names: dict[str, str], tensors: dict[str, Tensors], stream: Stream) -> Records:
        with contextlib.ExitStack() as open_files:
            records: Records = {}
            writes = {}
            for key, named in tensors.items():  # all space first, so that a full disk shows at once
                header, entries = lay_out(named)
                nbytes = len(header) + sum(tensor.nbytes for tensor in named.values())
                file = open_files.enter_context(File.open(self.folder / names[key], writable=True))
                file.allocate(0, nbytes)
                checksum = xxhash.xxh3_64_hexdigest(header)
                records[key] = {"name": names[key], "bytes": nbytes, "header_checksum": checksum}
                writes[key] = file, header, entries
            for key, (file, header, entries) in writes.items():
                records[key]["tensor_checksums"] = stream.write(file, header, entries)
                os.fsync(file.fileno())
            return records

    def commit(self, transaction: Transaction, records: Records) -> None:
        transaction.commit(manifest.serialize({"files": records, **self.content}))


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
