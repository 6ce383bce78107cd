"""What an engine does to glibc's heap. Each run has a process to itself, since the heap is the process's."""

import platform

import pytest

from tests.core.support import run_script

pytestmark = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc's heap is looked after")

MALLOC = """
    import ctypes
    libc = ctypes.CDLL(None)
    libc.malloc.restype = libc.sbrk.restype = ctypes.c_void_p
    libc.free.argtypes = [ctypes.c_void_p]
"""

IS_KEPT = """
    def is_kept():
        chunks = [libc.malloc(8 * MIB) for _ in range(32)]
        end = libc.sbrk(0)
        is_in_heap = chunks[-1] < end
        while chunks:
            libc.free(chunks.pop())
        return is_in_heap and libc.sbrk(0) > end - 128 * MIB

    def new_engine():
        engine = offload_core.Engine(sys.argv[1], "1MiB", accelerator="cpu", min_paged_bytes="4KiB")
        model = engine.offload(mlp(24))
        return engine, model, offload_core.AdamW(model.parameters())
"""

EACH_PHASE = """
    (engine, model, optimizer), phases = new_engine(), []
    with torch.no_grad():
        regression_loss(model, 0)
    phases.append(is_kept())
    for ending in (engine.release, engine.close):
        train(model, optimizer, steps=1)
        phases.append(is_kept())
        ending()
        phases.append(is_kept())
    print(json.dumps(phases))
"""


def test_freed_memory_is_kept_only_while_training(tmp_path):
    assert run_script(MALLOC + IS_KEPT + EACH_PHASE, tmp_path) == [False, True, False, True, False]


@pytest.mark.slow
def test_the_users_own_malloc_settings_stand(tmp_path, monkeypatch):
    monkeypatch.setenv("MALLOC_TRIM_THRESHOLD_", "1000000")
    assert run_script(MALLOC + IS_KEPT + EACH_PHASE, tmp_path) == [False] * 5


@pytest.mark.slow
def test_it_is_kept_for_the_last_engine_and_not_in_a_forked_child(tmp_path):
    script = """
    import os
    first, second = new_engine(), new_engine()
    train(*first[1:], steps=1)
    train(*second[1:], steps=1)
    second[0].close()
    if (child := os.fork()) == 0:
        os._exit(is_kept())
    print(json.dumps([is_kept(), os.waitpid(child, 0)[1]]))
    """
    assert run_script(MALLOC + IS_KEPT + script, tmp_path) == [True, 0]
