"""The library's one family of exceptions, which is what lets the command give each failure one line."""

import ast
import json
import os
import shutil
from pathlib import Path

import pytest
import torch

import accelerators
import aio_kernels
import offload_core
from offload_core import ConfigError, Engine, OffloadError
from tests.aio.support import in_child, needs_seccomp, refuse
from tests.cli.support import write

PACKAGES = [aio_kernels, accelerators, offload_core]


@pytest.mark.parametrize("package", PACKAGES)
def test_every_exported_exception_is_in_the_family(package):
    exports = [getattr(package, name) for name in package.__all__]
    errors = [each for each in exports if isinstance(each, type) and issubclass(each, BaseException)]
    assert all(issubclass(error, OffloadError) and issubclass(error, RuntimeError) for error in errors)
    assert not hasattr(package, "Misspelt")


@pytest.mark.parametrize("package", PACKAGES)
def test_a_package_imports_only_what_the_others_export(package):
    others = {other.__name__: other.__all__ for other in PACKAGES if other is not package}
    for path in Path(package.__file__).parent.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                for alias in node.names:
                    root, _, rest = f"{getattr(node, 'module', '')}.{alias.name}".lstrip(".").partition(".")
                    assert root not in others or rest in ("", *others[root]), f"{path} imports {root}.{rest}"


def test_a_backend_that_fails():
    class Silent(accelerators.CpuAccelerator):
        device = torch.device("meta")
        memory_info = accelerators.Accelerator.memory_info

    with pytest.raises(OffloadError, match="give the engine a device_memory"):
        Engine(accelerator=Silent())
    with pytest.raises(OffloadError, match="unknown") as caught:
        accelerators.resolve_accelerator("tpu")
    assert type(caught.value) is accelerators.AcceleratorError
    with pytest.raises(ConfigError, match="unknown"):
        Engine(accelerator="tpu")


@needs_seccomp
def test_an_io_engine_that_the_kernel_refuses():
    def body():
        refuse("io_uring_setup")
        os.environ["OFFLOAD_AIO_ENGINE"] = "io_uring"
        with pytest.raises(ConfigError, match="set OFFLOAD_AIO_ENGINE to auto") as caught:
            Engine(".", accelerator="cpu")
        assert isinstance(caught.value.__cause__, PermissionError)

    in_child(body)


@pytest.mark.parametrize("path", ["a\0b", "", [], 5, torch.nn.Sequential(torch.nn.Tanh())])
def test_a_path_that_cannot_be_a_folder(path):
    with pytest.raises(ConfigError, match=r"must be a folder.*\.$"):
        Engine(path)
    with Engine(".", accelerator="cpu") as engine:
        for call in (engine.save_checkpoint, engine.load_checkpoint):
            with pytest.raises(ConfigError, match="must be a folder"):
                call(path, torch.nn.Linear(1, 1))


@pytest.mark.parametrize(
    ("file", "change", "pattern"),
    [
        ("config.json", {"n_embd": "wide"}, "n_embd"),
        ("config.json", {"n_head": 7}, "divisible"),
        ("generation_config.json", {"max_new_tokens": -1}, "max_new_tokens"),
    ],
)
def test_a_config_with_a_bad_value(offload, gpt2, file, change, pattern):
    shutil.copytree(gpt2, "model")
    write(f"model/{file}", json.dumps(json.loads((gpt2 / file).read_text()) | change))
    with Engine(".", accelerator="cpu") as engine, pytest.raises(ConfigError, match=pattern):
        engine.from_pretrained("model")
    offload("generate", "model", "--prompt", "Hi").assert_one_message(f"config of model cannot.*{pattern}")
