"""Optimizers, autograd and dtypes give plain PyTorch's numbers."""

import copy
import functools
import logging

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import offload_core
from tests.core.support import (
    adamw,
    assert_same,
    assert_trains_alike,
    is_paged,
    mlp,
    outcome,
    plain,
    random_input,
    regression_loss,
    train,
    twins,
)

OPTIMIZERS = {
    "SGD": {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1, "lr": 0.1},
    "Adam": {"amsgrad": True, "weight_decay": 0.1},
    "AdamW": {"maximize": True},
    "RMSprop": {"centered": True, "momentum": 0.5},
    **{
        name: {} for name in ["Adadelta", "Adafactor", "Adagrad", "Adamax", "ASGD", "NAdam", "RAdam", "Rprop"]
    },
}
FORMS = [
    pytest.param(name, form, marks=() if row % 2 == column else pytest.mark.slow)
    for row, name in enumerate(OPTIMIZERS)
    for column, form in enumerate(("default", "foreach"))
]
FORMS += [(name, "fused") for name in ("SGD", "Adam", "AdamW", "Adagrad")]


@pytest.mark.parametrize(("name", "form"), FORMS)
def test_torch_optimizers_inside_a_budget_below_one_weight(cpu_engine, caplog, name, form):
    options = {**OPTIMIZERS[name], **({} if form == "default" else {form: True})}
    reference, model = twins(cpu_engine("128KiB"), nn.ParameterList([torch.randn(256, 160), torch.randn(64)]))
    results = []
    for holder in (reference, model):
        optimizer = getattr(torch.optim, name)(holder.parameters(), **options)
        results.append(
            train(holder, optimizer, lambda m, _: sum((p * torch.randn(p.shape)).sum() for p in m), clip=1)
        )
    assert_same(*results)
    state = optimizer.state[model[0]].values()
    assert all(is_paged(value) for value in state if isinstance(value, torch.Tensor) and value.numel() > 256)
    assert not caplog.records


@pytest.mark.accelerators_take_turns
@pytest.mark.parametrize("options", [{}, {"foreach": True}])
def test_torch_adamw_with_clipping(any_engine, options):
    assert_trains_alike(
        any_engine(), mlp(), optimizer=functools.partial(torch.optim.AdamW, **options), clip=0.01
    )


def test_lbfgs(cpu_engine):
    results = []
    for model in twins(cpu_engine("1MiB"), mlp(2)):
        optimizer, x = torch.optim.LBFGS(model.parameters(), max_iter=3), torch.ones(4, 128)

        def closure(model=model, optimizer=optimizer, x=x):
            optimizer.zero_grad()
            (loss := model(x).square().mean()).backward()
            return loss

        results.append([optimizer.step(closure), model.state_dict()])
    assert_same(*results)


@pytest.mark.accelerators_take_turns
@pytest.mark.parametrize("fused", [None, False])
@pytest.mark.parametrize(
    "options", [{}, {"amsgrad": True, "maximize": True, "lr": 0.01, "betas": (0.8, 0.9)}]
)
def test_adamw_is_torchs(any_engine, options, fused):
    reference, model = twins(any_engine(min_paged_bytes="4KiB"), mlp())
    on_host = copy.deepcopy(reference).cpu()
    expected = train(
        on_host, torch.optim.AdamW(on_host.parameters(), fused=fused is None, **options), clip=0.01
    )
    assert_same(
        train(model, offload_core.AdamW(model.parameters(), fused=fused, **options), clip=0.01), expected
    )


def test_adamw_on_awkward_layouts(cpu_engine):
    holder = nn.ParameterList(
        [torch.randn(96, 200).t(), torch.randn(8, 16, 8, 8).to(memory_format=torch.channels_last)]
    ).extend(
        [
            torch.randn(64, 64, dtype=torch.complex64),
            torch.randn(()),
            torch.randn(50, 50, dtype=torch.float64),
        ]
    )
    reference, model = twins(cpu_engine(), holder)
    optimizers = torch.optim.AdamW(reference.parameters()), offload_core.AdamW(model.parameters())
    for _ in range(2):
        for ours, theirs in zip(model, reference, strict=True):
            theirs.grad = torch.randn(theirs.shape, dtype=theirs.dtype)
            ours.grad = theirs.grad.clone()
        for optimizer in optimizers:
            optimizer.step()
    assert_same(model.state_dict(), reference.state_dict(), 1e-6)


@pytest.mark.accelerators_take_turns
@pytest.mark.parametrize("optimizer_class", [torch.optim.AdamW, adamw])
def test_groups_frozen_layer_schedule_accumulation_and_clipping(any_engine, optimizer_class):
    results = []
    for model, build in zip(twins(any_engine(), mlp()), (torch.optim.AdamW, optimizer_class), strict=True):
        torch.manual_seed(3)
        model[1].requires_grad_(False)
        groups = [
            {"params": model[:2].parameters(), "weight_decay": 0},
            {"params": model[2:].parameters(), "lr": 0.02},
        ]
        optimizer = build(groups)
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (1 + step))
        for step in range(3):
            optimizer.zero_grad(set_to_none=step % 2 == 0)
            for _ in range(3):
                (regression_loss(model, step) / 3).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.01)
            nn.utils.clip_grad_value_(model.parameters(), 1e-4)
            optimizer.step()
            schedule.step()
        results.append(outcome(model, optimizer))
    assert_same(*results)


def test_an_idle_branch_skips_its_step(any_engine):
    def loss_of(model, step):
        return regression_loss(model[:1] if step == 1 else model, step)

    reference, model = twins(any_engine(), mlp(2))
    actual = train(model, adamw(model.parameters()), loss_of)
    assert_same(actual, train(reference, torch.optim.AdamW(reference.parameters()), loss_of))
    assert [state["step"] for state in actual["state"].values()] == [3, 3, 2, 2]


def test_autocast(any_engine):
    engine = any_engine()

    def loss_of(model, step):
        with torch.autocast(engine.device.type, torch.bfloat16):
            return regression_loss(model, step)

    assert_trains_alike(engine, mlp(), loss_of)


def test_a_cast_keeps_the_value_it_had(any_engine):
    reference, model = twins(any_engine(), nn.Linear(128, 128))
    cast = model.weight.to(torch.bfloat16)
    nn.init.zeros_(model.weight)
    assert is_paged(cast)
    assert_same(cast, reference.weight.to(torch.bfloat16))


@pytest.mark.parametrize("options", [{}, {"fused": True}])
def test_grad_scaler_skips_an_overflow(cpu_engine, options):
    results = []
    for model in twins(cpu_engine("128KiB"), mlp(2, 256)):
        torch.manual_seed(3)
        optimizer, scaler = torch.optim.AdamW(model.parameters(), **options), torch.amp.GradScaler("cpu")
        for step in range(4):
            optimizer.zero_grad()
            for parameter in model.parameters():
                scaler.scale((parameter * torch.randn(parameter.shape)).sum()).backward()
            if step == 1:
                model[0][0].weight.grad[-1, -1] = torch.inf
            scaler.step(optimizer)
            scaler.update()
        results.append([outcome(model, optimizer), scaler.get_scale()])
    assert_same(*results)
    assert results[1][1] == 2.0**15


class Lora(nn.Module):
    def __init__(self, reentrant):
        super().__init__()
        self.reentrant = reentrant
        self.bases = nn.ModuleList(nn.Linear(128, 128).bfloat16().requires_grad_(False) for _ in range(6))
        self.adapters = nn.ModuleList(nn.Sequential(nn.Linear(128, 8), nn.Linear(8, 128)) for _ in range(6))
        self.codes = nn.Parameter(torch.randint(1, 3, (64, 128), dtype=torch.uint8), requires_grad=False)

    def layer(self, index, x):
        return self.bases[index](x.bfloat16()).float() + self.adapters[index](x) * self.codes[index]

    def forward(self, x):
        x.requires_grad_()
        for index in range(6):
            x = checkpoint(self.layer, index, x, use_reentrant=self.reentrant)
        return x


@pytest.mark.accelerators_take_turns
@pytest.mark.parametrize("reentrant", [True, False])
def test_frozen_base_with_adapters_and_checkpointing(any_engine, reentrant):
    engine = any_engine("128KiB", min_paged_bytes="8KiB")
    model = assert_trains_alike(engine, Lora(reentrant))
    assert (model.bases[0].weight.dtype, model.codes.dtype) == (torch.bfloat16, torch.uint8)
    engine.release()
    written = engine.stats().bytes_written
    train(model, torch.optim.AdamW(model.adapters.parameters()))
    engine.release()
    assert engine.stats().bytes_written == written


def test_double_backward(any_engine):
    def penalty(model, step):
        gradients = torch.autograd.grad(
            regression_loss(model, step), list(model.parameters()), create_graph=True
        )
        return sum(gradient.square().sum() for gradient in gradients)

    assert_trains_alike(any_engine(), mlp(3), penalty)


def test_sparse_gradients(cpu_engine):
    def loss_of(model, step):
        return model(torch.randint(500, (6,))).square().sum()

    weights = []
    for model in twins(cpu_engine("1MiB"), nn.Embedding(500, 64, sparse=True)):
        optimizer = torch.optim.SparseAdam(model.parameters())
        torch.manual_seed(1)
        for step in range(2):
            optimizer.zero_grad()
            loss_of(model, step).backward()
            optimizer.step()
        weights.append(model.weight)
    assert_same(*weights)
    with pytest.raises(offload_core.UnsupportedError, match="SparseAdam"):
        offload_core.AdamW(model.parameters()).step()


def test_hooks_read_final_gradients(any_engine):
    seen = []
    for model in twins(any_engine(), mlp()):
        seen.append([])
        for parameter in model.parameters():
            parameter.register_post_accumulate_grad_hook(lambda p: seen[-1].append(plain(p.grad)))
        train(model, torch.optim.SGD(model.parameters(), lr=0.1))
    assert_same(*seen)


def half_loss(model, step):
    return model(random_input(model, 8, 128).to(model[0][0].weight.dtype)).float().square().mean()


def train_with_masters(model, steps):
    """The textbook way: an optimizer over fp32 copies."""
    masters = [plain(parameter).float() for parameter in model.parameters()]
    optimizer = torch.optim.AdamW(masters, lr=1e-4, fused=True)
    torch.manual_seed(1)
    for step in range(steps):
        model.zero_grad()
        half_loss(model, step).backward()
        for master, parameter in zip(masters, model.parameters(), strict=True):
            master.grad = plain(parameter.grad).float()
        optimizer.step()
        for master, parameter in zip(masters, model.parameters(), strict=True):
            parameter.data.copy_(master)
    return masters


@pytest.mark.accelerators_take_turns
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_weights_get_fp32_masters(any_engine, dtype):
    reference, model = twins(any_engine(min_paged_bytes="4KiB"), mlp().to(dtype))
    result = train(model, offload_core.AdamW(model.parameters(), lr=1e-4), half_loss, steps=5)
    assert_same([state["master"] for state in result["state"].values()], train_with_masters(reference, 5))
    assert_same(model.state_dict(), reference.state_dict())


def test_an_edit_reaches_the_master(any_engine):
    model = any_engine().offload(mlp(1).bfloat16())
    optimizer, weight = offload_core.AdamW(model.parameters(), lr=1e-4), model[0][0].weight
    train(model, optimizer, half_loss)
    weight.data[5] = 2
    optimizer.step()
    assert_same(optimizer.state[weight]["master"][5], torch.full((128,), 2.0), 1e-3)


@pytest.mark.accelerators_take_turns
@pytest.mark.parametrize("optimizer_class", [offload_core.AdamW, torch.optim.AdamW])
def test_resuming_from_a_state_dict_changes_nothing(any_engine, tmp_path, optimizer_class):
    engine = any_engine()
    model, resumed = engine.offload(mlp(2).bfloat16()), engine.offload(mlp(2).bfloat16())
    optimizer, successor = optimizer_class(model.parameters(), lr=1e-4), optimizer_class(resumed.parameters())
    train(model, optimizer, half_loss)
    torch.save([model.state_dict(), optimizer.state_dict()], tmp_path / "saved.pt")
    weights, state = torch.load(tmp_path / "saved.pt")
    successor.load_state_dict(state)
    resumed.load_state_dict(weights)
    del state
    assert_same(train(resumed, successor, half_loss), train(model, optimizer, half_loss))
    assert is_paged(successor.state[resumed[0][0].weight]["exp_avg"])


def test_adamw_exchanges_state_with_torchs(cpu_engine):
    reference, model = twins(cpu_engine(), mlp())
    theirs, ours = (
        torch.optim.AdamW(reference.parameters(), fused=True),
        offload_core.AdamW(model.parameters()),
    )
    train(reference, theirs)
    model.load_state_dict(reference.state_dict())
    ours.load_state_dict(theirs.state_dict())
    assert_same(train(model, ours), train(reference, theirs))
    other = offload_core.AdamW(mlp(width=64).parameters())
    with pytest.raises(offload_core.ConfigError, match="shape"):
        other.load_state_dict(ours.state_dict())
    assert not other.state


@pytest.mark.parametrize(
    "options", [{"lr": -1}, {"betas": (0.9, 1)}, {"eps": float("nan")}, {"capturable": True}]
)
def test_adamw_refuses_bad_settings(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        offload_core.AdamW(mlp(1).parameters(), **options)


def test_plain_host_offload_costs_no_disk_traffic(any_engine, caplog):
    engine = any_engine("16MiB", device_memory="256KiB", nvme_path=None)
    with caplog.at_level(logging.WARNING):
        assert_trains_alike(engine, mlp(8), clip=1)
    stats = engine.stats()
    assert (stats.bytes_read, stats.bytes_written, stats.swap_bytes) == (0, 0, 0) and not caplog.records


def test_list_ops_on_a_mix_of_paged_and_plain_gradients(cpu_engine):
    results = []
    for model in twins(cpu_engine(min_paged_bytes="4KiB"), mlp()):
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        train(model, optimizer, steps=1)
        nn.utils.clip_grad_norm_(model.parameters(), 1e-3, foreach=True)
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)
        results.append(outcome(model, optimizer))
    assert_same(*results)


def test_gradients_assigned_from_a_flat_buffer_stay_in_it(any_engine):
    buffers = []
    for model in twins(any_engine(), mlp(2)):
        torch.manual_seed(1)
        sizes = [parameter.numel() for parameter in model.parameters()]
        buffers.append(flat := torch.zeros(sum(sizes), device=model[0][0].weight.device))
        for parameter, part in zip(model.parameters(), flat.split(sizes), strict=True):
            parameter.grad = part.view(parameter.shape)
        for step in range(2):
            flat.mul_(0.5)
            regression_loss(model, step).backward()
    assert_same(*buffers)


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_embedding_bag(cpu_engine, mode):
    def loss_of(model, step):
        return model(torch.randint(500, (3, 4))).square().sum()

    assert_trains_alike(cpu_engine(), nn.EmbeddingBag(500, 64, mode=mode), loss_of)


def test_function_transforms(cpu_engine):
    reference, model = twins(cpu_engine(), mlp(6))
    for _ in range(3):
        x = torch.randn(128)
        assert_same(*(torch.func.grad(lambda x, m=m: m(x).sum())(x) for m in (model, reference)))


def test_what_is_computed_from_weights_alone_is_paged(cpu_engine):
    model, seen = cpu_engine().offload(mlp(6)), []
    layer = model[0][0]
    layer.weight.register_hook(lambda gradient: seen.append(is_paged(gradient)))
    layer.weight.square().sum().backward()
    assert seen == [True] and is_paged(layer.weight + torch.randn_like(layer.weight))
    assert is_paged(nn.utils.parametrizations.weight_norm(layer).weight)
