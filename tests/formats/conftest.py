import functools

import pytest
import torch

from tests.core.conftest import any_engine, cpu_engine, poison_free_frames, seed  # noqa: F401


@pytest.fixture(autouse=True)
def uncompiled(request):
    """On a device that it has no kernels for, bitsandbytes compiles its own for minutes."""
    with torch.compiler.set_stance("default" if request.node.get_closest_marker("slow") else "force_eager"):
        yield


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    """The folder of a small model in a format."""
    from tests.formats import checkpoints

    @functools.cache
    def folder_of(name):
        pytest.importorskip(checkpoints.LIBRARIES.get(name, "torch"))
        checkpoints.save(name, folder := tmp_path_factory.mktemp(name))
        return folder

    return folder_of
