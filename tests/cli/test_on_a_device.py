"""What `offload plan` and `offload doctor` say on a machine with a device."""

import pytest
import transformers

import accelerators
from offload_core._cli.plan import machine

MIB = 1 << 20


@pytest.fixture
def sim(monkeypatch):
    """With 256 MiB free."""
    sim = accelerators.resolve_accelerator("sim")
    monkeypatch.setattr(sim, "memory_info", lambda: accelerators.MemoryInfo(256 * MIB, 1024 * MIB))
    for module in (machine, accelerators):
        monkeypatch.setattr(module, "get_accelerator", lambda: sim)
    return sim


def test_a_default_cache_is_planned_to_fill_the_device_and_no_more(offload, sim):
    sizes = {"hidden_size": 1024, "intermediate_size": 8192, "num_hidden_layers": 1, "vocab_size": 1024}
    transformers.LlamaConfig(**sizes).save_pretrained("model")
    options = ["model", "--sequence-length", 16, "--disk-speed", "1GB", "--link-speed", "1GB", "--tflops", 1]
    planned = offload("plan", *options, "--json").json()
    assert 192 * MIB < planned["device_bytes"] <= 256 * MIB < planned["training_state_bytes"]
    table = offload("plan", *options, "--device-memory", "250MiB")
    assert "copies to the device" in " ".join(table.stdout.split()) and "of device memory" in table.stderr


def test_doctor_gives_the_devices_memory(offload, sim):
    checks = {check["check"]: check for check in offload("doctor", "--json").json()["checks"]}
    assert checks["backend sim"]["facts"]["chosen"]
    assert checks["device memory"]["facts"] == {"free_bytes": 256 * MIB, "total_bytes": 1024 * MIB}
