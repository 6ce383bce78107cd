"""Opens a weights file as a dictionary of paged tensors."""

import pickle
import zipfile
from pathlib import Path

import torch

from offload_core._checkpoint.header import parse_header, read_header
from offload_core._errors import LoadError
from offload_core._paging.block import Origin
from offload_core._paging.pager import Pager
from offload_core._process import drop_mapped_pages
from offload_core._storage.source import SourceFile
from offload_core._tensor.layout import CPU
from offload_core._tensor.paged import handle_of, is_ordinary, new_paged, wrap
from offload_core._tensor.tiles import cuts

_SAFETENSORS = ".safetensors"


def open_weights(pager: Pager, path: Path, device: torch.device = CPU) -> dict[str, torch.Tensor]:
    try:
        return (_open_safetensors if path.suffix == _SAFETENSORS else _copy_pickled)(pager, path, device)
    except OSError as error:
        raise damaged(path, error) from error


def damaged(path: Path, error: Exception) -> LoadError:
    """What to say of a weights file whose reader has raised `error`."""
    if isinstance(error, FileNotFoundError):
        return LoadError(f"{path} is missing. Download or copy the model again.")
    if isinstance(error, OSError):
        return LoadError(f"Cannot read {path}: {error.strerror or error}.")
    if path.suffix == _SAFETENSORS:
        return LoadError(f"{path} is not a whole safetensors file ({error}). Download or copy it again.")
    if isinstance(error, pickle.UnpicklingError):
        return LoadError(
            f"{path} holds something other than weights, and loading that could run code. Convert it to safetensors."
        )
    return LoadError(f"{path} is not a whole PyTorch weights file. Download or copy it again.")


def _open_safetensors(pager: Pager, path: Path, device: torch.device) -> dict[str, torch.Tensor]:
    """Reads only the header."""
    source = SourceFile(path)
    try:
        entries = parse_header(read_header(source.file.fileno()), path, path.stat().st_size)
    except ValueError as error:
        raise damaged(path, error) from error
    return {
        name: new_paged(pager, layout, device, origin=Origin(source, offset))
        if layout.numel()
        else torch.empty_like(layout, device=CPU)
        for name, (layout, offset) in entries.items()
    }


def _copy_pickled(pager: Pager, path: Path, device: torch.device) -> dict[str, torch.Tensor]:
    """These are copied rather than read in place, because `torch.save` overwrites its file in place."""
    is_mapped = zipfile.is_zipfile(path)  # the format before torch 1.6 can only be read whole
    try:
        saved = torch.load(path, map_location=CPU, weights_only=True, mmap=is_mapped)
    except (pickle.UnpicklingError, RuntimeError, EOFError, KeyError, IndexError, ValueError) as error:
        raise damaged(path, error) from error
    if not isinstance(saved, dict):
        raise LoadError(f"{path} holds a {type(saved).__name__}, not a dictionary of weights.")
    copies: dict[tuple[object, ...], torch.Tensor] = {}
    for name, plain in saved.items():
        if isinstance(plain, torch.Tensor) and is_ordinary(plain) and plain.numel():
            identity = (plain.data_ptr(), plain.dtype, plain.shape, plain.stride())  # tied weights, once
            if identity not in copies:
                copies[identity] = _copy(pager, plain.detach(), device, is_mapped)
            saved[name] = copies[identity]
    return saved


def _copy(pager: Pager, plain: torch.Tensor, device: torch.device, is_mapped: bool) -> torch.Tensor:
    paged = new_paged(pager, torch.empty_like(plain, device="meta"), CPU)
    for cut in cuts(paged, [paged, plain], on_host=True):
        cut(paged).copy_(cut(plain))
        if is_mapped:
            drop_mapped_pages(plain.untyped_storage().data_ptr(), plain.untyped_storage().nbytes())
    return wrap(handle_of(paged), paged, device)
