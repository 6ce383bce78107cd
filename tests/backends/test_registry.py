"""Choosing a backend, with plugins that are found on disk by their entry points."""

import importlib
import os
import subprocess
import sys
import textwrap

import pytest
import torch

import accelerators
from accelerators import (
    AcceleratorError,
    CpuAccelerator,
    backend_statuses,
    get_accelerator,
    resolve_accelerator,
    set_accelerator,
)
from tests.backends.fakes import FakeCuda

HEADER = "import sys, torch\nfrom accelerators import *\n"
HOOK = "@hookimpl\ndef offload_accelerators():\n    return [Acme]\n"
DIRECT = "device = torch.device('cpu')\ndef synchronize(self): pass\n"


def acme(body="", name="Acme", priority=500):
    settings = f"name = {name!r}\npriority = {priority!r}\n{textwrap.dedent(body)}\n"
    return f"class Acme(CpuAccelerator):\n{textwrap.indent(settings, '    ')}{HOOK}"


@pytest.fixture
def install(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    modules = []

    def install(source, entry="acme", attribute=""):
        module = f"{entry}_plugin"
        modules.append(module)
        (tmp_path / f"{module}.py").write_text(HEADER + source)
        info = tmp_path / f"{module}-1.0.dist-info"
        info.mkdir()
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {module}\nVersion: 1.0\n")
        (info / "entry_points.txt").write_text(
            f"[offload_core.accelerators]\n{entry} = {module}{attribute}\n"
        )

    yield install
    for module in modules:
        sys.modules.pop(module, None)


def reasons():
    return {status.name.lower(): status.unavailable_reason for status in backend_statuses()}


def test_a_subclass_with_a_name_and_priority_is_a_backend(install):
    install(acme())
    assert get_accelerator().name == "Acme"
    assert get_accelerator() is resolve_accelerator(" ACME ")


def test_a_direct_subclass_needs_only_a_device_and_synchronize(install):
    install(acme(DIRECT).replace("CpuAccelerator", "Accelerator"))
    accelerator = get_accelerator()
    assert accelerator.name == "Acme" and accelerator.memory_info().total_bytes > 0
    assert accelerator.is_pinned(accelerator.pin_memory(torch.ones(3)))


def test_an_override_of_pin_memory_is_given_real_bytes_and_is_checked():
    class Copying(CpuAccelerator):
        def pin_memory(self, tensor, align_bytes=0):
            memory = torch.empty(tensor.nbytes + 8192, dtype=torch.uint8)
            start = -memory.data_ptr() % 4096 + (tensor.nbytes > self.honest_bytes)
            return memory[start : start + tensor.nbytes].copy_(tensor)

    accelerator = Copying()
    accelerator.honest_bytes = 10_000
    assert resolve_accelerator(accelerator).pinned_empty(10_000).shape == (10_000,)
    with pytest.raises(AcceleratorError, match="not aligned"):
        accelerator.pinned_empty(10_001)
    accelerator.honest_bytes = 0
    with pytest.raises(AcceleratorError, match="not aligned"):
        set_accelerator(accelerator)


def test_order_of_overrides(install, monkeypatch):
    install(acme())
    install(acme(name="second", priority=-1), entry="second")
    monkeypatch.setenv("OFFLOAD_ACCELERATOR", "")
    assert get_accelerator().name == "Acme"
    monkeypatch.setenv("DS_ACCELERATOR", "Second")
    assert get_accelerator().name == "second"
    monkeypatch.setenv("OFFLOAD_ACCELERATOR", "CPU")
    assert get_accelerator().name == "cpu"
    set_accelerator("acme")
    assert resolve_accelerator(None).name == "Acme"
    assert resolve_accelerator("second").name == "second"
    assert get_accelerator().name == "Acme"
    set_accelerator(None)
    assert get_accelerator().name == "cpu"


def test_an_instance_is_used_as_it_is():
    instance = CpuAccelerator()
    assert resolve_accelerator(instance) is instance is not get_accelerator()
    set_accelerator(instance)
    assert get_accelerator() is instance


@pytest.mark.parametrize("choice", [CpuAccelerator, 0])
def test_a_choice_of_the_wrong_type(choice):
    with pytest.raises(TypeError, match="a name or an Accelerator instance"):
        set_accelerator(choice)


@pytest.mark.parametrize("variable", ["OFFLOAD_ACCELERATOR", "DS_ACCELERATOR"])
@pytest.mark.parametrize(("name", "problem"), [("tpu", "is unknown"), ("acme", "cannot be used: no card")])
def test_a_bad_override_is_an_error_that_lists_the_choices(install, monkeypatch, variable, name, problem):
    install(acme("unavailable_reason = classmethod(lambda cls: 'no card')"))
    monkeypatch.setenv(variable, name)
    with pytest.raises(AcceleratorError, match=f"{variable}={name} {problem}") as error:
        get_accelerator()
    assert "cpu: available" in str(error.value) and "Acme: no card" in str(error.value)


def test_a_failed_choice_leaves_the_last_one():
    set_accelerator("example")
    with pytest.raises(AcceleratorError):
        set_accelerator("tpu")
    assert get_accelerator().name == "example"


BROKEN_PLUGINS = {
    "ModuleNotFoundError": "import a_missing_vendor_library",
    "SyntaxError": "def (",
    "SystemExit: 127": "sys.exit(127)",
    "SystemExit: 3": "@hookimpl\ndef offload_accelerators(): sys.exit(3)",
    "ZeroDivisionError": "@hookimpl\ndef offload_accelerators(): 1 / 0",
    "PluginValidationError": "@hookimpl\ndef offload_accelerators(config): return []",
    "unknown hook 'offload_accelerator'": "@hookimpl\ndef offload_accelerator(): return []",
    "it has no `@hookimpl": "def offload_accelerators(): return []",
    "must return a list": "@hookimpl\ndef offload_accelerators(): return CpuAccelerator",
    "not an Accelerator subclass": "@hookimpl\ndef offload_accelerators(): return [CpuAccelerator()]",
    "targets API version 2": acme("api_version = 2"),
    "name must be a word": acme(name=None),
    "priority must be an int": acme(priority="high"),
    "is taken by accelerators": acme(name="CPU"),
    "does not implement device, synchronize": acme().replace("CpuAccelerator", "Accelerator"),
    "OSError: no driver": acme("@classmethod\ndef unavailable_reason(cls): raise OSError('no driver')"),
    "SystemExit: 4": acme("def __init__(self): sys.exit(4)"),
    "is not aligned to 4096 bytes": acme(
        "def _allocate_pinned(self, n, a, *, scratch): return torch.empty(n + 1, dtype=torch.uint8)[1:]"
    ),
    "its pinned memory is not aligned": acme(
        "def pin_memory(self, tensor, align_bytes=0): return torch.empty(9)[1:]"
    ),
    "pinned memory is not aligned to 4096": acme(
        DIRECT + "def pin_memory(self, tensor, align_bytes=0): return tensor.clone()"
    ).replace("CpuAccelerator", "Accelerator"),
    "other than a flat uint8": acme("def _allocate_pinned(self, n, a, *, scratch): return torch.empty(n)"),
}


@pytest.mark.parametrize("reason", BROKEN_PLUGINS)
def test_a_broken_plugin_is_skipped_with_its_reason(install, monkeypatch, sim, caplog, reason):
    monkeypatch.setattr(accelerators._registry, "_registry", accelerators._registry.Registry())
    FakeCuda(monkeypatch, sim)
    install(BROKEN_PLUGINS[reason])
    assert get_accelerator().name == get_accelerator().name == "cuda"
    assert reason in reasons()["acme"]
    assert [reason in message for message in caplog.messages] == [True]
    with pytest.raises(AcceleratorError, match="'acme' cannot be used") as error:
        set_accelerator("acme")
    assert reason in str(error.value)


def test_one_bad_class_does_not_hide_the_others_of_its_plugin(install):
    install(acme().replace("[Acme]", "[int, Acme]"))
    assert get_accelerator().name == "Acme"


def test_ctrl_c_is_not_swallowed(install):
    install("raise KeyboardInterrupt")
    for _ in range(2):  # Nor is the plugin forgotten.
        with pytest.raises(KeyboardInterrupt):
            get_accelerator()


def test_a_negative_priority_is_never_set_up_unasked(install):
    install(acme("def __init__(self): sys.exit('set up')", priority=-1))
    assert get_accelerator().name != "Acme"
    assert reasons()["acme"] is None


def test_a_plugin_that_asks_for_the_accelerator_while_it_loads(install):
    install("get_accelerator()\n" + acme())
    assert get_accelerator().name == "Acme"


def test_an_entry_point_to_something_that_its_module_has_yet_to_define(install):
    install("get_accelerator()\n" + acme() + "plugin = sys.modules[__name__]", attribute=":plugin")
    importlib.import_module("acme_plugin")
    assert get_accelerator().name == "Acme"


def test_a_plugin_imported_before_the_first_question(install):
    install("get_accelerator()\n" + acme())
    importlib.import_module("acme_plugin")
    assert get_accelerator().name == "Acme"


@pytest.mark.slow
def test_a_plugin_imported_before_the_library(install, tmp_path):
    install("get_accelerator()\n" + acme())
    program = "import acme_plugin, accelerators; print(accelerators.get_accelerator().name)"
    environment = {**os.environ, "PYTHONPATH": str(tmp_path)}
    child = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True, text=True)
    assert (child.stdout, child.stderr) == ("Acme\n", "")


@pytest.mark.slow
def test_sim_stays_out_of_the_way_until_named_even_after_a_backward():
    program = """
        import os, threading, torch, accelerators
        assert accelerators.get_accelerator().name not in ("sim", "example")
        assert ("sim", -100, None) in accelerators.backend_statuses()
        assert not hasattr(torch, "sim") and str(torch.accelerator.current_accelerator()) != "sim"

        threads = []
        for name in ("cpu", "sim", "cpu"):
            weight = torch.ones(2, device=accelerators.resolve_accelerator(name).device, requires_grad=True)
            weight.register_hook(lambda gradient: threads.append(threading.current_thread()))
            weight.sum().backward()
            torch.optim.SGD([weight], lr=1).step()
            assert weight.tolist() == [0, 0]
        assert [thread is threading.main_thread() for thread in threads] == [True, False, True]
        os._exit(0)  # autograd's thread may still want the GIL, which aborts an interpreter that is shutting down
    """
    child = subprocess.run([sys.executable, "-c", textwrap.dedent(program)], capture_output=True, text=True)
    assert child.returncode == 0, child.stderr
