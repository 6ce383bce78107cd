"""Training on a device: plain PyTorch's very bits under any budget, and what a step costs in counts."""

import contextlib
import copy
import sys

import pytest
import torch
from torch import nn
from torch.nn import functional

import accelerators
import offload_core
import offload_core.deepspeed as deepspeed
from tests.core.support import KIB, MIB, hit_rate, mlp, plain, sample_and_whole

WIDTH, LAYERS = 256, 16
PARAMETERS = LAYERS * WIDTH * WIDTH


class Stack(nn.Sequential):
    """An embedding, then layers with small norms between them."""

    def __init__(self, layers=LAYERS, width=WIDTH):
        blocks = [
            nn.Sequential(nn.Linear(width, width, bias=False), nn.LayerNorm(width)) for _ in range(layers - 1)
        ]
        super().__init__(nn.Embedding(width, width), *blocks)


class WithMasters:
    """What offload_core.AdamW does to half-precision weights, in plain PyTorch."""

    def __init__(self, weights):
        self.weights = list(weights)
        self.masters = [weight.detach().float() for weight in self.weights]
        self.inner = torch.optim.AdamW(self.masters, fused=True)

    def step(self):
        for weight, master in zip(self.weights, self.masters, strict=True):
            master.grad = weight.grad.float()
        self.inner.step()
        for weight, master in zip(self.weights, self.masters, strict=True):
            weight.detach().copy_(master)

    def zero_grad(self):
        for weight in self.weights:
            weight.grad = None


def fused(parameters):
    return torch.optim.AdamW(parameters, fused=True)


def in_backward(parameters):
    return offload_core.AdamW(parameters, step_in_backward=True)


def with_momentum(parameters):
    return torch.optim.SGD(parameters, lr=0.01, momentum=0.9)


RECIPES = {
    "bf16": {"ours": offload_core.AdamW, "theirs": WithMasters, "dtype": torch.bfloat16},
    "bf16, accumulating": {
        "ours": offload_core.AdamW,
        "theirs": WithMasters,
        "dtype": torch.bfloat16,
        "batches": 3,
    },
    "bf16, in backward": {
        "ours": in_backward,
        "theirs": WithMasters,
        "dtype": torch.bfloat16,
        "clips": False,
    },
    "autocast": {"ours": offload_core.AdamW, "theirs": fused, "autocast": torch.bfloat16},
    "loss scaling": {"ours": fused, "autocast": torch.float16},
    "torch's default AdamW": {"ours": torch.optim.AdamW},
    "torch's fused AdamW": {"ours": fused},
    "SGD": {"ours": with_momentum},
}


class Loop:
    def __init__(self, model, optimizer, batches=1, clips=True, autocast=None, **_):
        self.model, self.batches, self.clips, self.autocast = model, batches, clips, autocast
        self.weights = [weight for weight in model.parameters() if weight.requires_grad]
        self.optimizer, device = optimizer(self.weights), self.weights[0].device
        self.scaler = torch.amp.GradScaler(device.type, 256.0, enabled=autocast is torch.float16)
        # Distinct tokens, whose gradients a GPU adds up in one order.
        self.tokens = torch.arange(8 * batches).view(batches, 8).to(device)

    def step(self):
        results = []
        for tokens in self.tokens:
            with (
                torch.autocast(tokens.device.type, self.autocast)
                if self.autocast
                else contextlib.nullcontext()
            ):
                results.append((self.model(tokens).float() - 0.3).abs().mean())
            self.scaler.scale(results[-1]).backward()
        self.scaler.unscale_(self.optimizer)
        if self.clips:
            results.append(nn.utils.clip_grad_norm_(self.weights, 0.1))
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()
        return results


def assert_identical(actual, expected):
    torch.testing.assert_close(plain(actual), plain(expected), rtol=0, atol=0)


BUDGETS = [("256KiB", "192KiB"), ("8MiB", "768KiB"), ("256KiB", "16MiB")]


@pytest.mark.parametrize(
    ("recipe", "host", "device"),
    [
        pytest.param(recipe, *budgets, marks=() if row % 3 == column else pytest.mark.slow)
        for row, recipe in enumerate(RECIPES)
        for column, budgets in enumerate(BUDGETS)
    ],
)
def test_the_numbers_are_plain_pytorchs_under_any_budget(any_engine, recipe, host, device):
    engine, options = any_engine(host, device_memory=device, min_paged_bytes="4KiB"), RECIPES[recipe]
    if engine.device.type == "cpu":
        pytest.skip("the host has no device tier")
    model = Stack(5, 128).to(options.get("dtype", torch.float32))
    theirs = Loop(copy.deepcopy(model).to(engine.device), options.get("theirs", options["ours"]), **options)
    ours = Loop(engine.offload(model), options["ours"], **options)
    for _ in range(4):
        assert_identical(ours.step(), theirs.step())
    assert_identical(ours.model.state_dict(), theirs.model.state_dict())


@pytest.mark.accelerators_take_turns
@pytest.mark.parametrize("edit", ["in place", "data", "address", "master"])
def test_an_edit_between_steps_reaches_an_update_that_would_not_read_the_weight(any_engine, edit):
    results = []
    for engine in (any_engine("64MiB", min_paged_bytes="1GiB"), any_engine(min_paged_bytes="4KiB")):
        torch.manual_seed(0)
        loop = Loop(engine.offload(Stack(4, 128).bfloat16()), offload_core.AdamW)
        weight = loop.model[2][0].weight
        for step in range(4):
            loop.step()
            if step == 1 and edit == "master":
                loop.optimizer.state[weight]["master"].mul_(2)
            elif step == 1 and edit == "data":
                weight.data = torch.full(weight.shape, 0.01, dtype=weight.dtype, device=weight.device)
            elif step == 1:
                (weight.data_ptr() if edit == "address" else None), weight.detach()[:3].fill_(0.5)
        results.append(plain(loop.model.state_dict()))
    assert_identical(*results)


def steady_loop(engine, recipe, model=None):
    options = RECIPES[recipe]
    model = (model or Stack()).to(options.get("dtype", torch.float32))
    loop = Loop(engine.offload(model), options["ours"], **options)
    for _ in range(3):
        loop.step()
    return loop


def cost_of(engine, sim, step, steps=2):
    """Bytes up, bytes down and waits of the host, for each step."""

    def counts():
        stats = engine.stats()
        return stats.bytes_uploaded, stats.bytes_downloaded, sim.host_waits()

    before = counts()
    for _ in range(steps):
        step()
    return [(now - then) / steps for now, then in zip(counts(), before, strict=True)]


@pytest.fixture
def sim_engine(cpu_engine):
    def make(device_memory, host_memory="64MiB"):
        return cpu_engine(host_memory, device_memory=device_memory, min_paged_bytes="4KiB", accelerator="sim")

    return make


@pytest.mark.parametrize(
    ("recipe", "most_up", "most_down"),
    [("bf16", 17, 17), ("bf16, in backward", 17, 15), ("bf16, accumulating", 29, 21)],
)
def test_with_nothing_cached_each_byte_crosses_once_and_the_host_never_waits(
    sim_engine, sim, recipe, most_up, most_down
):
    engine = sim_engine("512KiB")
    loop = steady_loop(engine, recipe)
    rates = []
    up, down, waits = cost_of(engine, sim, lambda: rates.append(hit_rate(engine, loop.step)))
    assert 12 < up / PARAMETERS <= most_up and 12 < down / PARAMETERS <= most_down and waits == 0
    assert min(rates) > 0.95


@pytest.mark.parametrize("recipe", ["torch's default AdamW", "torch's fused AdamW"])
def test_torchs_optimizers_bring_their_state_to_the_device_once(sim_engine, sim, recipe):
    engine = sim_engine("3MiB")
    up, down, waits = cost_of(engine, sim, steady_loop(engine, recipe).step)
    # Weights three times and the rest once; gradients and all that changes, once. Clipping is a pass of its own.
    assert up / PARAMETERS <= 25 and down / PARAMETERS <= 21 and waits == 0


@sample_and_whole("shares", (0.5, 0.75), (0.25, 0.5, 0.75))
def test_more_device_memory_means_fewer_bytes(sim_engine, sim, shares):
    ups = []
    for share in shares:
        engine = sim_engine(int(share * 16 * PARAMETERS))
        up, down, waits = cost_of(engine, sim, steady_loop(engine, "bf16").step)
        assert max(up, down) / PARAMETERS < 16 * (1 - share) + 5 and waits == 0
        ups.append(up)
    assert ups == sorted(ups, reverse=True)


@pytest.mark.parametrize("recipe", [name for name in RECIPES if name != "loss scaling"])
def test_when_all_fits_nothing_crosses_the_link(sim_engine, sim, recipe):
    engine = sim_engine(None, None)
    assert cost_of(engine, sim, steady_loop(engine, recipe, Stack(4)).step) == [0, 0, 0]
    assert engine.stats().swap_bytes == 0


def test_the_deepspeed_layer_waits_once_to_learn_whether_to_skip(sim, monkeypatch):
    monkeypatch.setenv("OFFLOAD_ACCELERATOR", "sim")
    accelerators.set_accelerator(sim)
    offloading = {"offload_param": {"device": "cpu"}, "offload_optimizer": {"device": "cpu"}}
    sizes = {
        "max_live_parameters": 500_000,
        "prefetch_bucket_size": 24_288,
        "param_persistence_threshold": 1000,
    }
    config = {
        "train_batch_size": 8,
        "bf16": {"enabled": True},
        "gradient_clipping": 0.1,
        "optimizer": {"type": "AdamW"},
        "zero_optimization": {"stage": 3, **offloading, **{f"stage3_{k}": v for k, v in sizes.items()}},
    }
    try:
        model, tokens = deepspeed.initialize(model=Stack(), config=config)[0], torch.arange(8).to(sim.device)
    finally:
        accelerators.set_accelerator(None)

    def step():
        model.backward(model(tokens).float().abs().mean())
        model.step()

    with model.offload_engine as engine:
        cost_of(engine, sim, step, steps=3)
        up, down, waits = cost_of(engine, sim, step)
    assert max(up, down) / PARAMETERS <= 17 and waits == 1


class Adapted(nn.Module):
    def __init__(self):
        super().__init__()
        self.base = nn.Linear(512, 512, bias=False).requires_grad_(False)
        self.down, self.up = nn.Linear(512, 2, bias=False), nn.Linear(2, 512, bias=False)

    def forward(self, x):
        return torch.tanh(self.base(x) + self.up(self.down(x)))


def test_adapters_stay_on_the_device_and_are_updated_together(sim_engine, sim, monkeypatch):
    engine, launches, kernel = sim_engine("4MiB"), [], offload_core._torch_private.fused_adamw
    model = nn.Sequential(nn.Embedding(8, 512).requires_grad_(False), *(Adapted() for _ in range(8)))
    loop = Loop(engine.offload(model), offload_core.AdamW)
    cost_of(engine, sim, loop.step, steps=3)
    monkeypatch.setattr(
        offload_core._torch_private,
        "fused_adamw",
        lambda *a, **k: launches.append(len(a[0])) or kernel(*a, **k),
    )
    up, down, waits = cost_of(engine, sim, loop.step, steps=1)
    assert up <= 2 * 8 * MIB and (down, waits, launches) == (0, 0, [16])


def python_calls(function):
    calls = []
    sys.setprofile(lambda frame, event, _: calls.append(frame.f_code.co_name) if event == "call" else None)
    try:
        function()
    finally:
        sys.setprofile(None)
    return len(calls) - 1


@pytest.mark.parametrize("budget", [None, "8MiB", "1MiB"], ids=["default", "all fits", "short"])
def test_a_product_with_a_cached_weight_takes_few_python_calls(sim_engine, sim, budget):
    counts = []
    for host_memory in ("64MiB", "1MiB"):  # one page for each weight, and many
        engine = sim_engine(budget, host_memory if budget else None)
        weight, x = engine.offload(mlp(8, 256))[0][0].weight, torch.ones(4, 256).to(sim.device)
        engine.offload_states(device="cpu")
        for _ in range(3):
            functional.linear(x, weight)
        counts.append(min(python_calls(lambda: functional.linear(x, weight)) for _ in range(3)))  # noqa: B023
    assert counts[0] <= 40 and (budget == "1MiB" or counts[0] == counts[1])


def test_the_disk_is_read_ahead_of_the_link_and_moves_no_more_than_without_a_device(sim_engine, cpu_engine):
    moved = []
    for engine in (sim_engine("2MiB", "4MiB"), cpu_engine("4MiB", min_paged_bytes="4KiB")):
        loop = steady_loop(engine, "bf16")
        before = engine.stats()
        assert hit_rate(engine, loop.step) > 0.5
        after = engine.stats()
        moved.append(after.bytes_read + after.bytes_written - before.bytes_read - before.bytes_written)
    assert moved[0] <= 1.05 * moved[1]


def test_generation_routes_experts_on_the_host_only_to_save_uploads(sim_engine, sim):
    rows, offsets = (
        torch.ones(2, 64).to(sim.device),
        torch.tensor([0, 2, 2, 2], dtype=torch.int32).to(sim.device),
    )
    waits = []
    for device_memory in ("8MiB", "256KiB"):
        engine = sim_engine(device_memory)
        model = engine.offload(
            nn.ParameterList(torch.ones(4, 64, 64) for _ in range(8)).requires_grad_(False)
        )

        def step(model=model):
            return [torch._grouped_mm(rows, experts, offsets) for experts in model]

        step()
        waits.append(cost_of(engine, sim, step, steps=1)[2])
    assert waits == [0, 8]


def test_generation_reads_only_its_rows_and_keeps_part_of_the_model(sim_engine, sim):
    engine, layer_bytes = sim_engine("3MiB"), 256 * KIB
    model = engine.offload(nn.Sequential(nn.Embedding(2048, 256), mlp(24, 256)))
    token = torch.tensor([5]).to(sim.device)
    with torch.no_grad():
        cost_of(engine, sim, lambda: model(token), steps=3)
        up, down, _ = cost_of(engine, sim, lambda: model(token), steps=6)
    assert up <= 17 * layer_bytes and down == 0
