import os

import pytest

from aio_kernels import ENGINES, File, IoQueue, _checks, aio_handle


@pytest.fixture(scope="session", params=ENGINES)
def engine(request):
    try:
        IoQueue(engine=request.param).close()
    except OSError as error:
        pytest.skip(str(error))
    return request.param


@pytest.fixture
def queue(engine):
    with IoQueue(engine=engine) as queue:
        yield queue


@pytest.fixture
def handle(engine, monkeypatch):
    monkeypatch.setenv("OFFLOAD_AIO_ENGINE", engine)
    handle = aio_handle()
    yield handle
    handle.queue.close()


@pytest.fixture
def path(tmp_path):
    return tmp_path / "data.bin"


@pytest.fixture
def file(path):
    with File.open(path, writable=True) as file:
        yield file


@pytest.fixture
def on_real_disk(tmp_path):
    """For tests of O_DIRECT itself and of the page cache, which prove nothing on tmpfs."""
    with File.temporary(tmp_path) as probe:
        if not probe.direct or _is_tmpfs(tmp_path):
            pytest.skip("the temporary folder is not on a disk that takes O_DIRECT")


def _is_tmpfs(folder):
    device = os.stat(folder).st_dev
    with open("/proc/self/mountinfo") as mounts:
        return any(
            f" {os.major(device)}:{os.minor(device)} " in line and " - tmpfs " in line for line in mounts
        )


@pytest.fixture(autouse=True)
def fresh_warnings(monkeypatch):
    monkeypatch.setattr(_checks, "_warned", set())
