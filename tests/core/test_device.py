"""The device tier keeps to its budget, and needs every one of its event waits."""

import ast
import contextlib
import ctypes
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import pytest
import safetensors.torch
import torch

import accelerators
import offload_core
from offload_core._paging.block import Access
from offload_core._tensor.call import Call, resident
from offload_core._tensor.paged import wrap
from tests.core.support import (
    KIB,
    MIB,
    Tied,
    assert_same,
    assert_trains_alike,
    mlp,
    paged,
    plain,
    regression_loss,
    sabotage,
    sample_and_whole,
    train,
    twins,
)
from tests.ranks.launch import run_forked


def test_the_device_budget_holds_through_training(any_engine):
    engine, held = any_engine("1MiB", device_memory="256KiB"), []
    model = engine.offload(mlp(8))
    for layer in model:
        layer.register_forward_hook(lambda *_: held.append(engine.stats().device_bytes))
        layer[0].weight.register_post_accumulate_grad_hook(lambda _: held.append(engine.stats().device_bytes))
    train(model, offload_core.AdamW(model.parameters()), clip=1)
    assert max(held) <= 256 * KIB and (max(held) > 0) == (engine.device.type != "cpu")


def test_a_tensor_larger_than_the_host_cache_reaches_the_device(any_engine):
    engine, values = any_engine("64KiB", device_memory="4MiB"), torch.randn(256, 256)
    tensor = paged(engine, values)
    tensor.tril_()
    assert_same(tensor, values.tril())


@pytest.mark.parametrize("accelerator", ["cpu", "sim"])
@pytest.mark.parametrize("end", ["step", "release"])
def test_an_address_stays_true_whatever_ops_run(cpu_engine, accelerator, end):
    engine = cpu_engine(device_memory="256KiB", accelerator=accelerator)
    reference, model = twins(engine, mlp(8))
    optimizers = [torch.optim.SGD(each.parameters(), lr=0.1) for each in (reference, model)]
    weight = model[0][0].weight
    address = weight.data_ptr()
    assert weight[1].data_ptr() == address + 128 * 4
    for value in (2.0, 3.0):
        for each in (reference, model):
            torch.manual_seed(0)
            regression_loss(each, 0).backward()
            each[0][0].weight.detach().mul_(0.5).sum()
        assert ctypes.c_float.from_address(address).value == reference[0][0].weight[0, 0].item()
        ctypes.c_float.from_address(address).value = value  # sim's memory, too, is the host's
        reference[0][0].weight.detach()[0, 0] = value
    for optimizer in optimizers:
        optimizer.step() if end == "step" else engine.release()
    regression_loss(model, 0)
    assert not weight._handle.block.is_aliased
    assert_same(model.state_dict(), reference.state_dict())


def test_an_address_does_not_keep_its_tensor_alive(any_engine):
    engine = any_engine()
    paged(engine, torch.ones(64, 64)).data_ptr()
    assert engine.stats().paged_bytes == 0


def test_graph_capture_is_refused_before_anything_is_queued(any_engine, monkeypatch):
    backend, capturing = any_engine()._accelerator, []
    monkeypatch.setattr(backend, "is_capturing", lambda: bool(capturing))
    engine = any_engine("8MiB", accelerator=backend)
    reference, model = twins(engine, mlp(2))
    x = torch.ones(4, 128).to(engine.device)
    model(x)
    capturing.append(True)
    for run in [model] + [model[0]] * (engine.device.type != "cpu"):
        with pytest.raises(offload_core.UnsupportedError, match="graph cannot be captured"):
            run(x)
    capturing.clear()
    assert_same(model(x), reference(x))


@pytest.mark.on_accelerator
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_capturing_a_real_cuda_graph_raises_our_error_and_training_goes_on(cpu_engine):
    engine = cpu_engine("8MiB", device_memory="256KiB", accelerator="cuda")
    reference, model = twins(engine, mlp(8))
    x = torch.ones(4, 128, device=engine.device)
    model(x)
    with pytest.raises(offload_core.UnsupportedError), torch.cuda.graph(torch.cuda.CUDAGraph()):
        model(x * 1)
    assert_same(model(x), reference(x))


def test_a_plugin_with_only_the_required_members_trains_alike(cpu_engine):
    sim = accelerators.resolve_accelerator("sim")

    class Minimal(accelerators.Accelerator):
        name, priority, api_version, device = "minimal", -1, 1, sim.device

        def synchronize(self):
            sim.synchronize()

    engine = cpu_engine("512KiB", device_memory="256KiB", accelerator=Minimal())
    assert_trains_alike(engine, mlp(8), clip=1)
    assert engine.stats().bytes_uploaded > 0


def test_the_simulators_own_count_of_memory_agrees(cpu_engine):
    sim = accelerators.resolve_accelerator("sim")
    engine = cpu_engine("32MiB", device_memory="1MiB", accelerator="sim")
    model = engine.offload(mlp(24, 256))
    baseline = sim.allocated_bytes()
    sim.reset_peak()
    train(
        model, offload_core.AdamW(model.parameters()), lambda m, step: regression_loss(m, step, 256), clip=1
    )
    assert (
        sim.peak_bytes() - baseline < 2 * MIB
    )  # the budget, a gradient and activations; the weights are 6 MiB
    engine.offload_states(device="cpu")
    assert sim.allocated_bytes() - baseline < 64 * KIB


def test_uploads_run_ahead_of_compute(cpu_engine):
    engine = cpu_engine("8MiB", device_memory="256KiB", min_paged_bytes="4KiB", accelerator="sim")
    model, ahead = engine.offload(mlp(12)).requires_grad_(False), []
    regression_loss(model, 0)
    engine.offload_states(device="cpu")
    next_weight = model[6][0].weight._handle.block
    model[5].register_forward_hook(lambda *_: ahead.append(next_weight.buffer is not None))
    regression_loss(model, 0)
    assert ahead == [True]


def event_waits():
    """Every place in the paging layer that waits for an event, as (file, line)."""
    for path in sorted((Path(offload_core.__file__).parent / "_paging").glob("*.py")):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Call):
                text = ast.unparse(node.func)
                on_stream = text.endswith(".wait") and node.args
                on_event = text.endswith(".synchronize") and "accelerator" not in text
                if "_recent" in text:  # it only keeps the disk busy; `_await_copies` keeps it right
                    continue
                if on_stream or on_event or "_await_" in text:
                    yield path.name, node.lineno


def skip_wait(site):
    """Make waits do nothing when they are reached through the given line."""
    sim = accelerators.resolve_accelerator("sim")

    def unless_at_site(wait):
        def skipping(*args):
            frame = sys._getframe(1)
            while frame is not None:
                if (Path(frame.f_code.co_filename).name, frame.f_lineno) == site:
                    return None
                frame = frame.f_back
            return wait(*args)

        return skipping

    stream, event = type(sim.new_stream()), type(sim.new_stream().record())
    stream.wait, event.synchronize = unless_at_site(stream.wait), unless_at_site(event.synchronize)


def exercise_every_wait(folder):
    def make(host_memory):
        return offload_core.Engine(folder, host_memory, "256KiB", 0, sim, activation_memory=0)

    sim = accelerators.resolve_accelerator("sim")
    with make("3MiB") as engine:
        for exercise in (
            cross_the_link,
            reuse_frames,
            close_gaps,
            read_on_another_stream,
            write_to_what_is_being_paged,
        ):
            exercise(engine, sim)
    for host_memory in ("256KiB", "8MiB"):
        with make(host_memory) as engine:
            assert_trains_alike(engine, mlp(6), clip=1, steps=2)
    sim.synchronize()


def on_host(tensor):
    """The same bytes, for ops that run in the host cache."""
    return wrap(tensor._handle, tensor, torch.device("cpu"))


def cross_the_link(engine, sim):
    expected = torch.randn(256, 128)
    tensor = paged(engine, expected)

    def add_one(rows=slice(None)):
        tensor[rows].add_(1), expected[rows].add_(1)

    def read_around_the_caches():
        memory = sim.pinned_empty(tensor.nbytes)
        engine._pager.read(tensor._handle.block, [(0, memory)])
        assert_same(memory.view(torch.float32).view(256, 128), expected)

    # Written on the device, and then read: around the caches, on the host, or after it has left.
    add_one(), read_around_the_caches()
    add_one(), assert_same(tensor, expected)
    add_one(), engine.offload_states(device="cpu"), read_around_the_caches()
    add_one(), engine._pager.caches.leave_device(tensor._handle.block.pages), read_around_the_caches()
    # Written again while its download is under way.
    add_one(), engine._pager.caches.leave_device(tensor._handle.block.pages, stays_there=True), add_one()
    # Read on the device, and then written on the host.
    engine.offload_states(device="cpu")
    tensor.sum(), on_host(tensor).mul_(2), expected.mul_(2)
    # Downloaded into frames that lie apart, which then move together.
    engine.release()
    for rows in (slice(128, 256), slice(0, 128)):
        add_one(rows), engine._pager.caches.leave_device(tensor._handle.block.pages)
    assert_same(on_host(tensor).tril(), expected.tril())
    add_one(), engine.release(), assert_same(tensor, expected)
    # Prefetched to the device, and never used.
    model = engine.offload(mlp(6)).requires_grad_(False)
    for _ in range(2):
        regression_loss(model, 0)
    regression_loss(model[:2], 0)
    engine.offload_states(device="cpu")


def reuse_frames(engine, sim):
    """Those of a tensor that died during its upload: for the host, and for the system."""
    caches = engine._pager.caches
    for reuse in (
        lambda: paged(engine, torch.zeros(64, 64)),
        caches.host.empty,
        lambda: caches.host.shrink(0),
    ):
        engine.release()
        paged(engine, torch.ones(64, 64)).sum()
        engine.stats()
        reuse()
        sim.synchronize()
    caches.host.arena.capacity = 3 * MIB


def close_gaps(engine, sim):
    """A frame slides over those of a dead tensor, while one of the two is being uploaded."""
    host = engine._pager.caches.host
    for is_dead_one_read in (False, True):
        engine.release()
        first, second = (paged(engine, torch.full((64, 64), value)) for value in (1.0, 2.0))
        (first if is_dead_one_read else second).sum()
        del first
        engine.stats()
        host._compact()
        paged(engine, torch.zeros(64, 64))
        sim.synchronize()
        assert second._handle.block.pages[0].frame.offset == 0
        assert_same(second, torch.full((64, 64), 2.0))
        del second


def read_on_another_stream(engine, sim):
    """sim runs kernels on one stream only, so a copy stands in for a kernel on a user's stream."""
    tensor, other = paged(engine, torch.zeros(64, 64)), sim.new_stream()
    result = sim.pin_memory(torch.zeros(tensor.nbytes, dtype=torch.uint8))
    tensor.add_(1)
    with (
        mock.patch.object(sim, "current_stream", lambda: other),
        resident("read", [tensor], [Access.READ]) as (held,),
    ):
        other.copy(result, held.view(-1).view(torch.uint8))
    del held, tensor
    engine.offload_states(device="cpu")
    assert_same(result.view(torch.float32), torch.ones(64 * 64))


def write_to_what_is_being_paged(engine, sim):
    layer = torch.nn.Linear(64, 64, bias=False).to(engine.device)
    alias, expected = layer.weight.detach(), plain(layer.weight)
    engine.offload(layer)
    alias.zero_()
    assert_same(layer.weight, expected)


def fails_without(site, folder):
    """In a child process, since a race can leave the simulator broken."""
    if (child := os.fork()) == 0:
        try:
            skip_wait(site)
            exercise_every_wait(folder)
        except BaseException:
            os._exit(1)
        os._exit(0)
    return os.waitpid(child, 0)[1] != 0


@sample_and_whole("stride", 4, 1)
def test_removing_any_one_event_wait_is_caught(tmp_path, stride):
    control, *outcomes = run_forked(
        """
        from tests.core.test_device import event_waits, fails_without
        import offload_core._engine
        torch.set_num_threads(1)
        sites = list(event_waits())[:: int(sys.argv[2])]
        print(json.dumps([[site, fails_without(site, sys.argv[1])] for site in [None, *sites]]))
        """,
        tmp_path,
        stride,
    )
    assert control == [None, False] and len(outcomes) >= 12 // stride
    assert [site for site, failed in outcomes if not failed] == []


def test_a_prefetch_never_uploads_bytes_that_are_being_written(any_engine):
    engine = any_engine("8MiB")
    tensor, ones = paged(engine, torch.zeros(64, 64)), torch.ones(64).to(engine.device)
    assert [(tensor.add_(1) @ ones)[0].item() for _ in range(4)] == [64, 128, 192, 256]


def test_a_copy_never_outlives_its_pin():
    tensor, copy_ = torch.ones(3), torch.ops.aten.copy_.default
    assert Call(copy_, (tensor, tensor, True), {}).argument("non_blocking") is False
    assert (
        Call(torch.ops.aten._to_copy.default, (tensor,), {"non_blocking": True}).argument("non_blocking")
        is False
    )


def test_saving_leaves_no_weight_outside_the_budget(any_engine, tmp_path):
    engine = any_engine()
    model = engine.offload(Tied())
    safetensors.torch.save_model(model, tmp_path / "model.safetensors")
    regression_loss(model, 0)
    assert not any(weight._handle.block.is_aliased for weight in model.parameters())


def test_running_out_of_memory_in_an_update_loses_nothing(cpu_engine, monkeypatch):
    results = []
    for failing_call in (0, 1, 2, 5):
        torch.manual_seed(0)
        model = cpu_engine("8MiB", device_memory="256KiB", accelerator="sim").offload(mlp(6).bfloat16())
        x = torch.ones(8, 128, dtype=torch.bfloat16).to(model[0][0].weight.device)
        model(x).sum().backward()
        offload_core.AdamW(model.parameters()).step()
        with monkeypatch.context() as patches, contextlib.suppress(torch.OutOfMemoryError):
            sabotage(patches, torch, "full", failing_call, mock.Mock(side_effect=torch.OutOfMemoryError))
            model(x)
            assert failing_call == 0
        results.append(plain(model.state_dict()))
    assert_same(results[1:], results[:1] * 3)


def test_threads_that_make_weights_of_weights_share_the_device_cache(cpu_engine):
    engine = cpu_engine("8MiB", device_memory="512KiB", accelerator="sim")
    reference, model = twins(engine, mlp(12))

    @torch.no_grad()
    def run(layers):
        x = torch.ones(8, 128).to(engine.device)
        for layer in layers:
            x = torch.nn.functional.linear(x, layer[0].weight * 2).tanh()
        return plain(x)

    with ThreadPoolExecutor(2) as threads:
        assert_same(list(threads.map(run, [model] * 12)), [run(reference)] * 12)
