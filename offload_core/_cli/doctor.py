"""`offload doctor`: what works on this machine, what does not, and the fix."""

import importlib.metadata
import mmap
import os
import platform
import resource
import shutil
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

import torch
from rich.text import Text

import accelerators
from aio_kernels import ALIGNMENT, ENGINES, File, IoQueue, is_locked, locked_empty
from offload_core._cli.display import say_json, show_table, without_logging
from offload_core._cli.jobs import Doctor
from offload_core._cli.paths import nearest_existing
from offload_core._engine import host_budget
from offload_core._folders import IN_RAM, advice_for, file_system, swap_folders
from offload_core._sizes import GIB, MIB, format_size

_STYLES = {"ok": "green", "note": "dim", "warning": "yellow", "error": "red"}
_OVERRIDES = ("OFFLOAD_ACCELERATOR", "DS_ACCELERATOR")
_REMOTE = ("nfs", "cifs", "smb", "9p", "fuse", "ceph", "lustre", "virtiofs")
_COPY_ON_WRITE = ("btrfs", "zfs", "bcachefs")
_LITTLE_DISK_BYTES, _LITTLE_RAM_BYTES = 4 * GIB, GIB
_USE_A_DISK = "Give --nvme-path a folder on a local ext4 or XFS drive."
_ENGINE_FIXES = {
    "io_uring": "Optional: allow it in the container's seccomp profile, and set sysctl kernel.io_uring_disabled=0.",
    "linux_aio": "Optional: raise sysctl fs.aio-max-nr, or allow it in the container's seccomp profile.",
}


@dataclass
class Finding:
    check: str
    status: Literal["ok", "note", "warning", "error"]
    detail: str
    fix: str | None = None
    facts: dict[str, Any] = field(default_factory=dict)


def _judge(check: str, detail: str, is_fine: bool, fix: str, **facts: Any) -> Finding:
    return (
        Finding(check, "ok", detail, None, facts)
        if is_fine
        else Finding(check, "warning", detail, fix, facts)
    )


def run(job: Doctor) -> int:
    """Returns the exit status: 1 if an engine could not work here."""
    with without_logging():  # each warning would only repeat a finding
        findings = [*_software(), *_backends(), *_io_engines(), *_memory(), *_file_size_limit()]
        for folder in swap_folders(job.nvme_path):
            findings += _folder(folder)
    is_healthy = all(finding.status != "error" for finding in findings)
    if job.as_json:
        say_json({"ok": is_healthy, "checks": [asdict(finding) for finding in findings]})
    else:
        show_table(row for finding in findings for row in _rows(finding))
    return 0 if is_healthy else 1


def _rows(finding: Finding) -> Iterator[tuple[Text | str, ...]]:
    yield Text(finding.status, _STYLES[finding.status]), finding.check, finding.detail
    if finding.fix is not None:
        yield "", "", f"Fix: {finding.fix}"


def _software() -> Iterator[Finding]:
    versions: dict[str, str | None] = {"python": platform.python_version()}
    for name in ("offload-core", "torch", "transformers", "peft"):
        try:
            versions[name] = importlib.metadata.version(name)
        except importlib.metadata.PackageNotFoundError:
            versions[name] = None
    installed = ", ".join(f"{name} {version}" for name, version in versions.items() if version)
    yield Finding("software", "ok", installed, facts=versions)
    if versions["transformers"] is None:
        yield Finding(
            "transformers", "warning", "finetune, generate and plan need it", "pip install 'transformers>=5'"
        )
    if versions["peft"] is None:
        yield Finding("peft", "note", "only LoRA needs it", "pip install peft")


def _backends() -> Iterator[Finding]:
    override = next((name for name in _OVERRIDES if os.environ.get(name, "").strip()), None)
    chosen = refusal = None
    try:
        chosen = accelerators.get_accelerator()
    except accelerators.AcceleratorError as error:
        refusal = str(error).partition(" The choices are:")[0]
    statuses = accelerators.backend_statuses()
    if refusal is not None:
        usable = ", ".join(status.name for status in statuses if status.unavailable_reason is None)
        yield Finding(
            "backend", "error", refusal, override and f"Unset {override}, or set it to one of {usable}."
        )
    for name, priority, reason in statuses:
        facts = {"priority": priority, "available": reason is None, "chosen": False}
        check = f"backend {name}"
        if priority is None:
            yield Finding(check, "warning", f"skipped: {reason}", "Upgrade or uninstall that plugin.", facts)
        elif reason is not None:
            yield Finding(check, "note", f"unavailable: {reason}", facts=facts)
        elif chosen is not None and name == chosen.name:
            why = f"{override} names it" if override else "it has the highest priority of those available"
            yield Finding(check, "ok", f"chosen: {why}", facts=facts | {"chosen": True})
        else:
            why = f"{override} names another" if override else f"its priority, {priority}, is lower"
            yield Finding(check, "note", f"available, not chosen: {why}", facts=facts)
    if chosen is not None and chosen.device.type != "cpu":
        yield _device_memory(chosen)


def _device_memory(backend: accelerators.Accelerator) -> Finding:
    try:
        info = backend.memory_info()
    except RuntimeError as error:
        return Finding("device memory", "warning", str(error), "Check the driver, or pass --device-memory.")
    detail = f"{format_size(info.free_bytes)} free of {format_size(info.total_bytes)} on {backend.device}"
    return Finding("device memory", "ok", detail, facts=info._asdict())


def _io_engines() -> Iterator[Finding]:
    is_named = os.environ.get("OFFLOAD_AIO_ENGINE", "").strip().lower() not in ("", "auto")
    chosen = None
    try:
        with IoQueue() as queue:
            chosen = queue.engine
    except (OSError, ValueError) as error:
        fix = advice_for(error, "Unset OFFLOAD_AIO_ENGINE.")
        yield Finding("I/O engine", "error", getattr(error, "strerror", str(error)), fix)
    for name in ENGINES:
        check, facts = f"I/O engine {name}", {"available": True, "chosen": name == chosen}
        try:
            IoQueue(engine=name).close()
        except OSError as error:
            detail = f"unavailable: {os.strerror(error.errno or 0)}"
            yield Finding(check, "note", detail, _ENGINE_FIXES.get(name), facts | {"available": False})
        else:
            if name == chosen:
                why = "OFFLOAD_AIO_ENGINE names it" if is_named else "it is the first that works"
                yield Finding(check, "ok", f"chosen: {why}", facts=facts)
            else:
                why = "OFFLOAD_AIO_ENGINE names another" if is_named else f"{chosen} comes first"
                yield Finding(check, "note", f"available, not chosen: {why}", facts=facts)


def _memory() -> Iterator[Finding]:
    host = accelerators.CpuAccelerator()
    info, cache_bytes = host.memory_info(), sum(host_budget(None, "--host-memory", 1))
    machine_bytes = os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE
    is_limited = info.total_bytes < machine_bytes - MIB
    limit = f" (a cgroup's limit; the machine has {format_size(machine_bytes)})" if is_limited else ""
    detail = (
        f"{format_size(info.free_bytes)} free of {format_size(info.total_bytes)}{limit}; "
        f"the default cache is at most {format_size(cache_bytes)}"
    )
    facts = {**info._asdict(), "cgroup_limited": is_limited, "default_cache_bytes": cache_bytes}
    fix = "Raise the container's memory limit." if is_limited else "End other programs."
    yield _judge("memory", detail, info.free_bytes >= _LITTLE_RAM_BYTES, fix, **facts)

    limit_bytes = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
    is_unlimited = limit_bytes == resource.RLIM_INFINITY
    shown = "unlimited" if is_unlimited else format_size(limit_bytes)
    # A privileged process may go past the limit, so try. The pages are never touched.
    can_lock = is_locked(locked_empty(cache_bytes))
    facts = {"limit_bytes": None if is_unlimited else limit_bytes, "can_lock_cache": can_lock}
    outcome = (
        "this process can lock the cache"
        if can_lock
        else "the cache will work, but the system may swap it out"
    )
    fix = "ulimit -l unlimited; in Docker, --ulimit memlock=-1."
    yield _judge("lock limit", f"{shown}; {outcome}", can_lock, fix, **facts)


def _file_size_limit() -> Iterator[Finding]:
    if (limit_bytes := resource.getrlimit(resource.RLIMIT_FSIZE)[0]) != resource.RLIM_INFINITY:
        detail = f"{format_size(limit_bytes)}; no swap file or checkpoint can be larger"
        yield _judge("file-size limit", detail, False, "ulimit -f unlimited", limit_bytes=limit_bytes)


def _folder(folder: Path) -> Iterator[Finding]:
    existing, where = nearest_existing(folder), {"path": str(folder)}
    try:
        is_direct, copies = _try_a_transfer(existing)
        free_bytes = shutil.disk_usage(existing).free
    except OSError as error:
        fix = advice_for(error, "Give --nvme-path a writable folder with free space.")
        yield Finding("swap folder", "error", f"{folder}: {error.strerror}", fix, where)
        return
    yield Finding("swap folder", "ok", f"{folder}{'' if existing == folder else ', to be made'}", facts=where)

    detail = kind = file_system(existing)
    if kind in IN_RAM:
        detail += ": in RAM, so swapping saves no memory"
    elif kind.startswith(_REMOTE):
        detail += ": remote or in user space, so slow"
    yield _judge("file system", detail, detail == kind, _USE_A_DISK, **where, type=kind)

    if kind in _COPY_ON_WRITE:
        risk = (
            f"{kind} cannot turn it off, so space is not reserved and direct I/O may be buffered; "
            "a full disk would stop a run half-way"
        )
        detail = risk if copies else "turned off for swap files"
        yield _judge("copy-on-write", detail, not copies, _USE_A_DISK, **where, copy_on_write=copies)

    detail = "works" if is_direct else "not available; buffered I/O is slower"
    yield _judge("direct I/O", detail, is_direct, _USE_A_DISK, **where, direct=is_direct)

    detail = f"{format_size(free_bytes)}: enough to train all of {free_bytes / 16e9:.2f} billion parameters"
    fix = "Free some space, or give --nvme-path a larger disk."
    yield _judge("free space", detail, free_bytes >= _LITTLE_DISK_BYTES, fix, **where, free_bytes=free_bytes)


def _try_a_transfer(folder: Path) -> tuple[bool, bool]:
    """Whether I/O is direct, which some file systems refuse only when it comes to a write, and copy-on-write."""
    page = locked_empty(ALIGNMENT).fill_(0xA5)
    copy = torch.empty_like(page)
    with File.temporary(folder) as file, IoQueue(engine="auto") as queue:
        file.allocate(0, ALIGNMENT)
        queue.write(file, 0, page).wait()
        queue.read(file, 0, copy).wait()
        if not torch.equal(page, copy):
            raise OSError(None, "it returned other bytes than were written")
        return file.direct, not file.no_copy_on_write
