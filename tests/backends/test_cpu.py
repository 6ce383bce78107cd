"""The cpu backend, and the checks that the contract makes for every backend."""

import os

import pytest
import torch

from accelerators import AcceleratorError, CpuAccelerator
from accelerators._host_memory import host_memory_info
from tests.aio.support import drop_lock_privilege, in_child, mapping_at

GIB = 1 << 30
cpu = CpuAccelerator()


@pytest.mark.parametrize(
    ("tensor", "align_bytes", "error", "message"),
    [
        ([1.0], 0, TypeError, "expected a tensor"),
        (torch.ones(2), 4096.0, TypeError, "must be an int"),
        (torch.ones(2), True, TypeError, "must be an int"),
        (torch.ones(2).to_sparse(), 0, ValueError, "only dense tensors"),
    ],
)
def test_pin_memory_refuses_bad_arguments(tensor, align_bytes, error, message):
    with pytest.raises(error, match=message):
        cpu.pin_memory(tensor, align_bytes)


def test_pin_memory_resolves_lazy_views_and_ignores_the_default_device():
    values = torch.tensor([1 + 2j]).expand(3).conj()
    with torch.device("meta"):
        pinned = cpu.pin_memory(values)
        assert cpu.is_pinned(pinned[:0])
    assert pinned.tolist() == [1 - 2j] * 3


def is_inherited(tensor):
    return "dc" not in mapping_at(tensor.data_ptr())["VmFlags"]


def test_only_scratch_memory_is_kept_from_forks():
    assert is_inherited(cpu.pin_memory(torch.ones(4)))
    assert not is_inherited(cpu.pin_memory(torch.ones(4, device="meta")))


def test_scratch_memory_is_untouched():
    def resident_bytes():
        with open("/proc/self/statm") as statm:
            return int(statm.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")

    before = resident_bytes()
    scratch = cpu.pin_memory(torch.empty(GIB, dtype=torch.uint8, device="meta"))
    assert scratch.numel() == GIB and resident_bytes() - before < GIB // 100


def test_is_pinned_is_false_when_the_lock_is_refused():
    def body():
        drop_lock_privilege(64 << 10)
        small, large = cpu.pin_memory(torch.ones(10)), cpu.pin_memory(torch.ones(100_000))
        assert cpu.is_pinned(small) and not cpu.is_pinned(large) and large.sum() == 100_000

    in_child(body)


@pytest.fixture
def memory_info(tmp_path):
    """Answer for a machine of 64 GiB, with 48 available, that has these cgroup files."""

    def memory_info(cgroup, mount, files):
        files = {
            "meminfo": f"MemTotal: {64 << 20} kB\nMemFree: 1 kB\nMemAvailable: {48 << 20} kB\n",
            "self/cgroup": cgroup,
            "self/mountinfo": "1 0 8:1 / / rw - ext4 /dev/sda rw\n" + mount.format(tmp_path / "cg"),
            **files,
        }
        for name, content in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{content}\n" if content else "")
        return host_memory_info(tmp_path)

    return memory_info


V2_MOUNT = "2 1 0:2 / {} rw shared:4 - cgroup2 cgroup2 rw"


def test_no_limit(memory_info):
    assert memory_info("0::/job", V2_MOUNT, {"cg/job/memory.max": "max"}) == (48 * GIB, 64 * GIB)
    assert memory_info("", "2 1 0:2 / {} rw - tmpfs tmpfs rw", {}) == (48 * GIB, 64 * GIB)


def test_the_tightest_ancestor_counts_and_the_page_cache_does_not(memory_info):
    files = {
        "cg/user/memory.max": 16 * GIB,
        "cg/user/memory.current": 15 * GIB,
        "cg/user/memory.stat": f"anon 5\ninactive_file {GIB}\nactive_file {GIB}",
        "cg/user/job/memory.max": "max",
        "cg/user/job/memory.high": 8 * GIB,
        "cg/user/job/memory.current": GIB,
    }
    assert memory_info("0::/user/job", V2_MOUNT, files) == (3 * GIB, 8 * GIB)


def test_version_1_in_a_container(memory_info):
    files = {
        "cg/memory.limit_in_bytes": 4 * GIB,
        "cg/memory.usage_in_bytes": 3 * GIB,
        "cg/memory.stat": f"total_inactive_file {GIB}",
    }
    mount = "2 1 0:2 /docker/abc {} rw - cgroup cgroup rw,memory"
    assert memory_info("5:cpu:/\n4:memory:/docker/abc\n0::/", mount, files) == (2 * GIB, 4 * GIB)


def test_usage_over_the_limit_leaves_nothing_free(memory_info):
    files = {"cg/memory.high": GIB, "cg/memory.current": 2 * GIB}
    assert memory_info("0::/", V2_MOUNT, files) == (0, GIB)


def test_no_figures_from_the_kernel(tmp_path):
    with pytest.raises(AcceleratorError, match=r"cannot read .*meminfo"):
        host_memory_info(tmp_path)
