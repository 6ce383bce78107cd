"""The general rules for what is paged, on classes that belong to no library."""

import copy
import ctypes
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_map_only

from accelerators import resolve_accelerator
from tests.core.support import KIB, assert_same, is_paged, twins


class Scaled(torch.Tensor):
    """A wrapper subclass: int8 values and a scale for each row."""

    def __new__(cls, codes, scales):
        return cls._make_wrapper_subclass(cls, codes.shape, dtype=scales.dtype, device=codes.device)

    def __init__(self, codes, scales):
        self.codes, self.scales = codes, scales

    def __tensor_flatten__(self):
        return ["codes", "scales"], None

    @staticmethod
    def __tensor_unflatten__(inner, *_):
        return Scaled(**inner)

    @classmethod
    def __torch_dispatch__(cls, op, types, args, kwargs=None):
        if op is torch.ops.aten.detach.default:
            return Scaled(args[0].codes, args[0].scales)
        return op(*tree_map_only(Scaled, lambda t: t.codes.float() * t.scales, args), **kwargs or {})


def test_the_inner_tensors_of_a_subclass(any_engine):
    engine, layer = any_engine(), nn.Linear(128, 128)
    codes, scales = torch.randint(-99, 99, (128, 128), dtype=torch.int8), torch.rand(128, 1)
    layer.weight = weight = nn.Parameter(Scaled(codes.clone(), scales.clone()), requires_grad=False)
    inputs = torch.randn(4, 128)
    expected = nn.functional.linear(inputs, codes.float() * scales, layer.bias)
    engine.offload(layer)
    assert layer.weight is weight and weight.device == engine.device and is_paged(weight.codes)
    assert_same(layer(inputs.to(engine.device)), expected, 1e-4)


class WithTable(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(128, 128)
        self.register_buffer("table", torch.randn(128, 128))
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.table[0] += 1
        return self.layer(x @ self.table.clone())


def test_a_large_buffer_is_paged_and_may_change(any_engine):
    engine = any_engine()
    expected, actual = twins(engine, WithTable())
    assert is_paged(actual.table) and not is_paged(actual.calls)
    inputs = torch.randn(4, 128).to(engine.device)
    for _ in range(2):
        assert_same(actual(inputs), expected(inputs))
        engine.release()
    assert_same(actual.state_dict(), expected.state_dict())


def test_buffers_stay_plain_for_native_kernels(cpu_engine):
    model = WithTable()
    model.hf_quantizer = SimpleNamespace(quantization_config={"quant_method": "gptq"})
    cpu_engine().offload(nn.Sequential(model))
    assert is_paged(model.layer.weight) and not is_paged(model.table)


def test_what_stays_in_memory_is_reported_once(cpu_engine, caplog):
    engine, model = cpu_engine(), nn.Sequential(nn.Linear(8, 8))
    model[0].table, model[0].small = torch.zeros(512, 512), torch.zeros(8)
    model.register_buffer("graph", torch.ones(512, 1024).to_sparse())
    engine.offload(engine.offload(model))
    (message,) = caplog.messages
    assert "3.0 MiB stays in memory" in message and "graph (2.0 MiB), 0.table (1.0 MiB)." in message


def test_empty_weights_inside_init(cpu_engine):
    accelerate = pytest.importorskip("accelerate")
    with cpu_engine().init(), accelerate.init_empty_weights():
        layer = nn.Linear(128, 128)
    assert layer.weight.is_meta and type(layer.weight) is nn.Parameter


class TakesAddresses(nn.Module):
    """Stands for a native kernel."""

    def __init__(self):
        super().__init__()
        self.packed = nn.Parameter(torch.randint(256, (64 * KIB,), dtype=torch.uint8), requires_grad=False)

    def forward(self, x):
        address = self.packed.data_ptr()
        assert 0 != address == self.packed.data_ptr()
        return x + self.packed[-1]


def test_an_address_holds_a_weight_on_the_device_only_for_its_layer(cpu_engine):
    sim = resolve_accelerator("sim")
    engine = cpu_engine("4MiB", accelerator=sim, device_memory="256KiB")
    expected, model = twins(engine, nn.Sequential(*(TakesAddresses() for _ in range(32))))
    inputs = torch.zeros(1, device=engine.device)
    engine.release()
    sim.reset_peak()
    before = sim.allocated_bytes()
    for _ in range(2):
        assert_same(model(inputs), expected(inputs))
    assert sim.peak_bytes() - before <= 512 * KIB  # the weights are 2 MiB
    assert engine.stats().bytes_downloaded == 0


class CountsInNativeCode(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("counts", torch.zeros(512 * KIB, dtype=torch.uint8))

    def forward(self):
        address = self.counts.data_ptr()
        resolve_accelerator("sim").synchronize()
        ctypes.c_uint8.from_address(address).value += 1


def test_a_kernel_may_write_to_a_buffer_that_was_copied_or_given_new_data(cpu_engine):
    engine = cpu_engine("4MiB", accelerator="sim", device_memory="256KiB")
    model = engine.offload(CountsInNativeCode())
    twin = copy.deepcopy(model)
    model.counts.data = model.counts.clone()
    for each in model, twin:
        each()
        engine.release()
        assert each.counts[0] == 1


@pytest.mark.usefixtures("uncollected_processes")
def test_importing_us_imports_none_of_the_libraries():
    libraries = {"bitsandbytes", "compressed_tensors", "diffusers", "peft", "torchao", "transformers"}
    source = f"import sys, offload_core; offload_core.Engine; print(sorted({libraries} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", source], text=True).strip() == "[]"
