"""What autograd saves is paged beyond `activation_memory`, and nothing else changes."""

import copy

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import offload_core
from offload_core._torch_private import saving_hooks
from tests.core.models import build
from tests.core.support import KIB, MIB, assert_same, hit_rate, mlp, plain, run_script, twins

WIDTH, ROWS = 128, 64
LAYER_BYTES = ROWS * WIDTH * 4


class Layers(nn.Module):
    def __init__(self, count=8):
        super().__init__()
        self.layers = mlp(count)

    def forward(self, x, reentrant=None, between=lambda index, x: x):
        for index, layer in enumerate(self.layers):
            x = layer(x) if reentrant is None else checkpoint(layer, x, use_reentrant=reentrant)
            x = between(index, x)
        return x.square().mean()


@pytest.fixture
def engine(any_engine):
    return any_engine("1MiB", activation_memory=LAYER_BYTES, min_paged_bytes="4KiB")


def rows_for(model, rows=ROWS):
    generator = torch.Generator().manual_seed(rows)
    return torch.randn(rows, WIDTH, generator=generator).to(next(model.parameters()).device).requires_grad_()


def gradients(model):
    return plain([weight.grad for weight in model.parameters()])


def paged_activations(engine):
    engine.stats()
    return engine._pager.caches.stats.paged_bytes - engine._pager.caches.tensor_bytes


def backward(model, **options):
    model(rows_for(model), **options).backward()


def under_autocast(model):
    with torch.autocast(next(model.parameters()).device.type, torch.bfloat16):
        loss = model(rows_for(model))
    loss.backward()


def retained(model):
    loss = model(rows_for(model))
    loss.backward(retain_graph=True)
    loss.backward()


def twice_differentiated(model):
    x = rows_for(model)
    (slope,) = torch.autograd.grad(model(x), x, create_graph=True)
    slope.square().sum().backward()


def with_own_hooks(model):
    with torch.autograd.graph.saved_tensors_hooks(lambda t: t.detach().half(), lambda t: t.float()):
        loss = model(rows_for(model))
    loss.backward()


def saved_on_the_host(model):
    with torch.autograd.graph.save_on_cpu():
        loss = model(rows_for(model))
    loss.backward()


def two_graphs(model):
    first, second = model(rows_for(model)), model(rows_for(model, 40))
    first.backward()
    second.backward()


def changing_lengths(model):
    for rows in (64, 17, 200, 9, 64):
        model(rows_for(model, rows)).backward()


def views(_, x):
    left, right = x.chunk(2, dim=1)
    return torch.cat([left * right, (right.t() * right.t()).t()], dim=1)


def after_exceptions(model):
    def fail(error):
        return lambda index, x: x if index < 6 else (_ for _ in ()).throw(error)

    def fail_in_backward(index, x):
        if index == 3:
            x.register_hook(lambda _: 1 / 0)
        return x

    for error in (ValueError, KeyboardInterrupt):
        with pytest.raises(error):
            backward(model, between=fail(error))
    with pytest.raises(ZeroDivisionError):
        backward(model, between=fail_in_backward)
    model.zero_grad()
    backward(model)


PROGRAMS = {
    "plain": backward,
    "checkpoints": lambda model: backward(model, reentrant=False),
    "reentrant checkpoints": lambda model: backward(model, reentrant=True),
    "a checkpoint around the model": lambda m: checkpoint(m, rows_for(m), use_reentrant=False).backward(),
    "views": lambda model: backward(model, between=views),
    **{
        program.__name__: program
        for program in (
            *(under_autocast, retained, twice_differentiated, with_own_hooks, saved_on_the_host),
            *(two_graphs, changing_lengths, after_exceptions),
        )
    },
}


@pytest.mark.accelerators_take_turns
@pytest.mark.parametrize("program", PROGRAMS)
def test_gradients_are_plain_pytorchs_and_nothing_is_left(engine, program):
    models = twins(engine, Layers())
    for model in models:
        PROGRAMS[program](model)
    assert_same(*map(gradients, models))
    assert paged_activations(engine) == 0 and saving_hooks() == []


@pytest.mark.parametrize("reentrant", [None, False, True])
def test_the_oldest_are_paged_and_the_newest_stay(engine, reentrant):
    model = engine.offload(Layers())
    loss = model(rows_for(model), reentrant=reentrant)
    assert 6 * LAYER_BYTES <= paged_activations(engine) <= 7 * LAYER_BYTES
    del loss
    assert paged_activations(engine) == 0


def test_the_programs_own_hooks_see_every_tensor_and_their_results_are_paged(engine):
    counts = []
    for model in twins(engine, Layers()):
        counts.append([])
        with torch.autograd.graph.saved_tensors_hooks(
            lambda t: counts[-1].append(t.shape) or t.detach(), lambda t: t
        ):
            loss = model(rows_for(model))
    assert counts[0] == counts[1] and paged_activations(engine) >= 6 * LAYER_BYTES and loss.requires_grad


def test_ctrl_c_inside_the_programs_own_hooks_leaves_none_behind(engine):
    model = engine.offload(Layers())
    with pytest.raises(KeyboardInterrupt), torch.autograd.graph.save_on_cpu():
        backward(model, between=lambda *_: (_ for _ in ()).throw(KeyboardInterrupt))
    assert saving_hooks() == []
    backward(model)


@pytest.mark.parametrize("what", ["an activation", "a weight"])
def test_a_change_in_place_still_raises(engine, what):
    model = engine.offload(Layers())
    loss = model(
        rows_for(model), between=lambda index, x: x.mul_(2) if (index, what) == (1, "an activation") else x
    )
    with torch.no_grad():
        model.layers[1][0].weight.mul_(2) if what == "a weight" else None
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("checkpointing", [False, True])
def test_a_transformers_model(any_engine, checkpointing):
    results = []
    for model in twins(
        any_engine("512KiB", activation_memory=0, min_paged_bytes="4KiB"), build("llama").train()
    ):
        if checkpointing:
            model.gradient_checkpointing_enable()
        tokens = torch.arange(96).view(2, 48).to(model.device)
        model(tokens, labels=tokens).loss.backward()
        results.append(gradients(model))
    assert_same(*results)


def test_reads_from_disk_are_ahead_of_time_from_the_first_step_at_any_length(any_engine):
    engine = any_engine("1MiB", device_memory="8MiB", activation_memory=0, min_paged_bytes="4KiB")
    model = engine.offload(Layers(1)).requires_grad_(False)

    def chain(_, x):
        for _ in range(80):
            x = x.tanh()
        return x

    for rows in (64, 50, 77):
        loss, before = model(rows_for(model, rows), between=chain), engine.stats().bytes_read
        assert hit_rate(engine, loss.backward) > 0.8 and engine.stats().bytes_read - before > 500 * KIB


def test_each_storage_crosses_the_link_once_each_way_and_the_host_never_waits(cpu_engine, sim):
    engine = cpu_engine("64MiB", accelerator=sim, activation_memory=0, min_paged_bytes="4KiB")
    model = engine.offload(Layers())
    x = rows_for(model)
    model(x, between=views).backward()
    before, waits = engine.stats(), sim.host_waits()
    model(x, between=views).backward()
    after = engine.stats()
    moved = after.bytes_downloaded - before.bytes_downloaded
    assert 14 * LAYER_BYTES <= moved <= 16 * LAYER_BYTES and sim.host_waits() == waits
    assert after.bytes_uploaded - before.bytes_uploaded == moved


@pytest.mark.parametrize("retain_graph", [False, True])
def test_the_devices_peak_does_not_grow_with_the_layers(cpu_engine, sim, retain_graph):
    peaks = []
    for count in (8, 32):
        options = {"device_memory": "512KiB", "activation_memory": "512KiB", "min_paged_bytes": "4KiB"}
        with cpu_engine("64MiB", accelerator=sim, **options) as engine:
            model = engine.offload(Layers(count))
            x, baseline = rows_for(model, 512), sim.allocated_bytes() - engine.stats().device_bytes
            sim.reset_peak()
            model(x, reentrant=False).backward(retain_graph=retain_graph)
            peaks.append(sim.peak_bytes() - baseline)
    assert peaks[1] < peaks[0] + 64 * KIB


@pytest.mark.parametrize("reentrant", [None, False])
def test_by_default_a_run_that_would_not_fit_goes_on(cpu_engine, sim, reentrant):
    reference = Layers(40)
    sim.set_capacity(sim.allocated_bytes() + 8 * MIB)
    engine = cpu_engine("64MiB", accelerator=sim, min_paged_bytes="4KiB")
    model = engine.offload(copy.deepcopy(reference))
    for rows in (512, 512, 16, 16):  # 10 MiB of activations, and then a third of one
        for each in (model, reference):
            each.zero_grad()
            loss = each(rows_for(each, rows), reentrant=reentrant)
            assert each is reference or (paged_activations(engine) > 0) == (rows == 512)
            loss.backward()
        assert_same(gradients(model), gradients(reference))


def test_by_default_a_run_that_fits_has_no_hooks(any_engine):
    model, seen = any_engine().offload(Layers()), []
    backward(model, between=lambda _, x: seen.extend(saving_hooks()) or x * torch.func.grad(torch.sum)(x))
    assert seen == []


def test_a_bad_size_is_named():
    with pytest.raises(offload_core.ConfigError, match="activation_memory='lots'"):
        offload_core.Engine(activation_memory="lots")


@pytest.mark.slow
def test_the_kernels_count_for_a_deep_model_without_checkpointing(tmp_path):
    short, long, plain_bytes, is_same = run_script(
        """
        import transformers
        config = transformers.LlamaConfig(
            vocab_size=256, hidden_size=64, intermediate_size=128, num_hidden_layers=48, num_attention_heads=2
        )
        torch.manual_seed(0)
        reference = transformers.LlamaForCausalLM(config)
        engine = offload_core.Engine(sys.argv[1], "64MiB", "64MiB", activation_memory="64MiB", accelerator="cpu")
        model = engine.offload(copy.deepcopy(reference))

        def peak_of(model, rows, length):
            model.zero_grad()
            tokens = (torch.arange(rows * length) % 251).view(rows, length)
            reset_peak_memory()
            model(tokens, labels=tokens, use_cache=False).loss.backward()
            return peak_memory()

        peaks = [peak_of(model, 1, 16), peak_of(model, 16, 256), peak_of(reference, 16, 256)]
        pairs = zip(model.parameters(), reference.parameters())
        print(json.dumps([*peaks, all(torch.equal(a.grad, b.grad) for a, b in pairs)]))
        """,
        tmp_path,
    )
    assert long - short < 400 * MIB < (plain_bytes - short) / 2 and is_same
