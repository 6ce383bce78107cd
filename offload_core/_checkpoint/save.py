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

from accelerators import Accelerator
from aio_kernels import File
from offload_core._checkpoint import generators, manifest
from offload_core._checkpoint.folder import replacing
from offload_core._checkpoint.header import lay_out
from offload_core._checkpoint.model import encode_model, unwrapped
from offload_core._checkpoint.optimizer import encode_optimizer
from offload_core._checkpoint.stream import Stream
from offload_core._checkpoint.values import Encoder
from offload_core._errors import CheckpointError
from offload_core._paging.pager import Pager
from offload_core._sizes import format_size


def save(
    pager: Pager,
    accelerator: Accelerator,
    folder: Path,
    model: nn.Module,
    optimizer: torch.optim.Optimizer | None,
    extra: Any,
) -> None:
    model = unwrapped(model)
    pager.check_whole()
    pager.finish_pending()
    pager.settle()
    encoders = {"model": Encoder(), "extra": Encoder()}
    content = {
        "device": pager.device.type,
        "model": encode_model(model, encoders["model"]),
        "optimizer": None,
        "extra": encoders["extra"].encode(extra, "extra", "extra"),
        "rng": encoders["extra"].encode(generators.capture(pager.device), "The generators' state", "rng"),
    }
    if optimizer is not None:
        content["optimizer"] = encode_optimizer(optimizer, model, encoders.setdefault("optimizer", Encoder()))
    manifest.serialize(content)  # refuses one that is too large, before the long part
    tensors = {part: encoder.tensors for part, encoder in encoders.items()}
    try:
        with (
            torch.inference_mode(False),
            torch.no_grad(),
            contextlib.closing(Stream(accelerator, pager.settings.host_bytes)) as stream,
        ):
            _write(folder, content, tensors, stream)
    except OSError as error:
        nbytes = sum(tensor.nbytes for part in tensors.values() for tensor in part.values())
        raise CheckpointError(_explain(error, folder, nbytes)) from error
    finally:
        pager.settle()


def _write(
    folder: Path, content: dict[str, Any], tensors: dict[str, dict[str, torch.Tensor]], stream: Stream
) -> None:
    with replacing(folder) as transaction, contextlib.ExitStack() as open_files:
        records: dict[str, dict[str, Any]] = {}
        writes = {}
        for part, named in tensors.items():  # all space first, so that a full disk shows at once
            header, entries = lay_out(named)
            nbytes = len(header) + sum(tensor.nbytes for tensor in named.values())
            path = transaction.create(part, "safetensors")
            file = open_files.enter_context(File.open(path, writable=True))
            file.allocate(0, nbytes)
            checksum = xxhash.xxh3_64_hexdigest(header)
            records[part] = {"name": path.name, "bytes": nbytes, "header_checksum": checksum}
            writes[part] = file, header, entries
        for part, (file, header, entries) in writes.items():
            records[part]["tensor_checksums"] = stream.write(file, header, entries)
            os.fsync(file.fileno())
        open_files.close()
        transaction.commit(manifest.serialize({"files": records, **content}))


def _explain(error: OSError, folder: Path, nbytes: int) -> str:
    advice = "Give a folder that can be written."
    if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        advice = f"It needs {format_size(nbytes)}"
        with contextlib.suppress(OSError):
            advice += f", and the disk has {format_size(shutil.disk_usage(folder).free)} free"
        advice += ". Free some space, or save elsewhere."
    return f"Cannot save a checkpoint to {folder}: {error}. {advice}"
