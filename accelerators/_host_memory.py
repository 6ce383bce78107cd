"""How much host memory this process may use: the machine's, cut down by every cgroup above it."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from accelerators._errors import AcceleratorError


class MemoryInfo(NamedTuple):
    """The memory of the device that computes."""

    free_bytes: int
    total_bytes: int


class _CgroupFiles(NamedTuple):
    limits: tuple[str, ...]
    usage: str
    page_cache_keys: tuple[str, ...]


# Past memory.high a process is throttled rather than killed, which is no better for training.
_V2 = _CgroupFiles(("memory.max", "memory.high"), "memory.current", ("inactive_file", "active_file"))
_V1 = _CgroupFiles(
    ("memory.limit_in_bytes",), "memory.usage_in_bytes", ("total_inactive_file", "total_active_file")
)


def host_memory_info(proc: Path = Path("/proc")) -> MemoryInfo:
    machine = _read_table(proc / "meminfo")
    if not machine:
        raise AcceleratorError(
            f"cannot read {proc / 'meminfo'}; mount it, or raise `ulimit -n` if too many files are open"
        )
    total = machine["MemTotal:"] * 1024
    free = machine.get("MemAvailable:", machine["MemFree:"]) * 1024
    for folder, files in _memory_cgroups(proc):
        limits = [limit for name in files.limits if (limit := _read_number(folder / name)) is not None]
        if not limits:
            continue
        stat = _read_table(folder / "memory.stat")
        # Usage counts the page cache, which the kernel gives up before it kills anything.
        reclaimable = sum(stat.get(key, 0) for key in files.page_cache_keys)
        used = max((_read_number(folder / files.usage) or 0) - reclaimable, 0)
        total = min(total, *limits)
        free = min(free, min(limits) - used)
    return MemoryInfo(free_bytes=max(min(free, total), 0), total_bytes=total)


def _memory_cgroups(proc: Path) -> Iterator[tuple[Path, _CgroupFiles]]:
    """Yield the folder of this process's memory cgroup and of each visible ancestor."""
    memberships: dict[_CgroupFiles, PurePosixPath] = {}
    for line in _read(proc / "self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers:
            memberships[_V2] = PurePosixPath(path)
        elif "memory" in controllers.split(","):
            memberships[_V1] = PurePosixPath(path)

    for line in _read(proc / "self/mountinfo").splitlines():
        fields = line.split(" ")
        root, mount_point, filesystem, options = fields[3], fields[4], fields[-3], fields[-1]
        if filesystem == "cgroup2":
            files = _V2
        elif filesystem == "cgroup" and "memory" in options.split(","):
            files = _V1
        else:
            continue
        member = memberships.get(files)
        if member is None:
            continue
        # A container sees its own cgroup as the root of the mount.
        relative = member.relative_to(root) if member.is_relative_to(root) else PurePosixPath()
        for ancestor in (relative, *relative.parents):
            yield Path(mount_point, ancestor), files


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""


def _read_number(path: Path) -> int | None:
    text = _read(path).strip()
    return int(text) if text.isdigit() else None


def _read_table(path: Path) -> dict[str, int]:
    rows = (line.split() for line in _read(path).splitlines())
    return {row[0]: int(row[1]) for row in rows if len(row) > 1 and row[1].isdigit()}
