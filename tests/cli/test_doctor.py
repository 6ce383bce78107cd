"""`offload doctor`."""

import json
import os
import resource
import shutil

import pytest

from aio_kernels import File
from offload_core._cli import doctor
from tests.cli.support import in_a_process


def checks_of(result):
    return {check["check"]: check for check in json.loads(result.stdout)["checks"]}


def test_a_healthy_machine(offload):
    result = offload("doctor", "--nvme-path", "new/swap", "--json")
    checks = checks_of(result)
    assert result.json()["ok"] and not os.listdir()
    assert {"backend cpu", "backend cuda", "memory", "lock limit", "file system", "direct I/O"} <= set(checks)
    for kind in ("backend ", "I/O engine "):
        assert sum(check["facts"]["chosen"] for name, check in checks.items() if name.startswith(kind)) == 1
    assert checks["free space"]["facts"]["free_bytes"] == pytest.approx(shutil.disk_usage(".").free, rel=0.1)
    assert all(check["fix"] for check in checks.values() if check["status"] == "warning")


@pytest.mark.usefixtures("uncollected_processes")
def test_wrong_overrides_are_explained_and_the_rest_is_still_checked():
    environment = {**os.environ, "OFFLOAD_ACCELERATOR": "tpu", "OFFLOAD_AIO_ENGINE": "fast"}
    result = in_a_process("doctor", "--json", env=environment)
    checks = checks_of(result)
    assert result.status == 1 and not result.stderr
    assert "tpu" in checks["backend"]["detail"] and "Unset OFFLOAD_ACCELERATOR" in checks["backend"]["fix"]
    assert "fast" in checks["I/O engine"]["detail"] and "OFFLOAD_AIO_ENGINE" in checks["I/O engine"]["fix"]
    assert checks["backend cpu"]["facts"]["available"] and checks["swap folder"]["status"] == "ok"


def test_each_folder_gets_its_fix(offload):
    result = offload("doctor", "--nvme-path", "/proc/[red]x", "--nvme-path", "/dev/shm")
    lines = [" ".join(line.split()) for line in result.stdout.splitlines()]
    assert result.status == 1
    for start in ("error swap folder /proc/[red]x", "warning file system tmpfs"):
        index = next(index for index, line in enumerate(lines) if line.startswith(start))
        assert lines[index + 1].startswith("Fix: Give --nvme-path")


def test_each_io_engine_says_why(offload, monkeypatch):
    def details():
        checks = checks_of(offload("doctor", "--json"))
        return [check["detail"] for name, check in checks.items() if name.startswith("I/O engine ")]

    monkeypatch.setenv("OFFLOAD_AIO_ENGINE", "auto")
    first, *rest = (detail for detail in details() if not detail.startswith("unavailable"))
    assert first == "chosen: it is the first that works" and all("comes first" in detail for detail in rest)
    monkeypatch.setenv("OFFLOAD_AIO_ENGINE", "threads")
    *rest, last = details()
    assert last == "chosen: OFFLOAD_AIO_ENGINE names it" and not any("comes first" in each for each in rest)


@pytest.mark.parametrize(("kind", "is_off", "status"), [("btrfs", True, "ok"), ("zfs", False, "warning")])
def test_copy_on_write_is_told(offload, monkeypatch, kind, is_off, status):
    monkeypatch.setattr(doctor, "file_system", lambda folder: kind)
    monkeypatch.setattr(File, "no_copy_on_write", is_off)
    check = checks_of(offload("doctor", "--json"))["copy-on-write"]
    assert (check["status"], check["facts"]["copy_on_write"]) == (status, not is_off)


def test_a_file_size_limit_is_told(offload):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 40, limits[1]))
    try:
        check = checks_of(offload("doctor", "--json"))["file-size limit"]
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert check["facts"]["limit_bytes"] == 1 << 40 and "ulimit -f" in check["fix"]
