"""The manifest: the one file whose renaming commits a checkpoint, and which vouches for the others."""

import json
import os
import re
import stat
from pathlib import Path
from typing import Any

import xxhash

from offload_core._checkpoint.header import Entry, parse_header, read_header
from offload_core._errors import CheckpointError, LoadError
from offload_core._sizes import format_size

NAME = "manifest.json"
VERSION = 1
OTHER_SAVERS = "other_ranks"
_FORMAT = "offload-core checkpoint"
_MAX_BYTES = 100_000_000

Manifest = dict[str, Any]


class DamagedError(CheckpointError):
    """A file is recognisably a checkpoint's, but not as it was written."""


def damaged(path: Path, reason: object) -> DamagedError:
    return DamagedError(f"{path} is damaged: {reason}. Copy it again, or use another checkpoint.")


def serialize(content: Manifest) -> bytes:
    manifest = {"format": _FORMAT, "version": VERSION, **content}
    manifest["checksum"] = _checksum(manifest)
    lines = (f"{json.dumps(key)}: {json.dumps(value, allow_nan=False)}" for key, value in manifest.items())
    text = ("{" + ",\n ".join(lines) + "}\n").encode()
    if len(text) > _MAX_BYTES:
        raise CheckpointError(
            f"The checkpoint's manifest would take {format_size(len(text))}, and the limit is "
            f"{format_size(_MAX_BYTES)}. Put large data in `extra` as tensors."
        )
    return text


def read(folder: Path) -> Manifest:
    """Raises FileNotFoundError if there is none."""
    path = folder / NAME
    status = path.stat()
    if not stat.S_ISREG(status.st_mode) or status.st_size > _MAX_BYTES:
        raise CheckpointError(
            f"{path} is not a checkpoint's manifest, which is a regular file of at most {format_size(_MAX_BYTES)}."
        )
    text = path.read_bytes()
    try:
        manifest = json.loads(text)
    except (ValueError, RecursionError) as error:
        if _FORMAT.encode() in text[:100]:
            raise damaged(path, "it is not whole JSON") from error
        manifest = None
    if not isinstance(manifest, dict) or manifest.get("format") != _FORMAT:
        raise CheckpointError(f"{path} is not the manifest of an offload-core checkpoint, or is damaged.")
    version = manifest.get("version")
    if type(version) is int and version > VERSION:
        raise CheckpointError(
            f"{path} has format version {version}, which is newer than this offload-core knows ({VERSION}). "
            "Upgrade offload-core."
        )
    try:
        for name in file_names(manifest):
            if "/" in name or "\0" in name or name in ("", ".", ".."):
                raise damaged(path, f"it names the file {name!r}, which is not directly inside its folder")
        if version != VERSION or manifest.pop("checksum") != _checksum(manifest):
            raise damaged(path, "it does not match its checksum")
    except (KeyError, TypeError, AttributeError, RecursionError) as error:
        raise damaged(path, f"it is malformed ({error!r})") from error
    return manifest


def checked_entries(path: Path, descriptor: int, record: dict[str, Any]) -> dict[str, Entry]:
    """The tensors of an open file, if its size and header are as the manifest has recorded them."""
    nbytes = os.fstat(descriptor).st_size
    try:
        if nbytes != record["bytes"]:
            raise ValueError(f"it has {nbytes:,} bytes, and should have {record['bytes']:,}")
        header = read_header(descriptor)
        if xxhash.xxh3_64_hexdigest(header) != record["header_checksum"]:
            raise ValueError("its header does not match its checksum")
        entries = parse_header(header, path, nbytes)
        if entries.keys() != record["tensor_checksums"].keys():
            raise ValueError("it does not have the tensors that the manifest lists")
    except (ValueError, LoadError) as error:
        raise damaged(path, error) from error
    return entries


def file_names(manifest: Manifest) -> list[str]:
    return [record["name"] for record in manifest["files"].values()]


def savers(manifest: Manifest) -> list[dict[str, Any]]:
    """The `extra` and `rng` of each process that saved."""
    return [manifest, *manifest.get(OTHER_SAVERS, [])]


def file_key(part: str, saver: int) -> str:
    return f"{part}{saver or ''}"


def salvage_file_names(folder: Path) -> list[str]:
    """What can still be made out in a damaged manifest."""
    listing = re.search(r'^ "files": .*', (folder / NAME).read_text("ascii", errors="replace"), re.MULTILINE)
    return re.findall(r'\{"name": "([^"]*)", "bytes"', listing[0]) if listing else []


def _checksum(manifest: Manifest) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(manifest, sort_keys=True, separators=(",", ":")).encode())
