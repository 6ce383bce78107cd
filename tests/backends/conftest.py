from collections.abc import Iterator

import pytest

from accelerators import Accelerator, _registry, resolve_accelerator


@pytest.fixture(autouse=True)
def fresh_registry(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr(_registry, "_registry", _registry.Registry())
    monkeypatch.delenv("OFFLOAD_ACCELERATOR", raising=False)
    monkeypatch.delenv("DS_ACCELERATOR", raising=False)


@pytest.fixture
def sim() -> Iterator[Accelerator]:
    accelerator = resolve_accelerator("sim")
    yield accelerator
    accelerator.synchronize()
