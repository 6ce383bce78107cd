"""Several ranks give the numbers of one plain process on their joined batch."""

import copy
import functools
from unittest import mock

import peft
import pytest
import torch
import torch.distributed as dist
from torch import nn

import offload_core
from offload_core._paging.block import Kind
from tests.core.support import assert_same, kernel_figure, mlp, outcome, plain
from tests.ranks.launch import Rank, launch, on_ranks, slow
from tests.ranks.oracle import (
    TOLERANCE,
    WIDTH,
    Branches,
    adamw,
    assert_models_train_alike,
    assert_trains_alike,
    built_on_each_rank,
    model_loss,
    odd_mlp,
    ours,
    random_path_loss,
    squared_error,
    train,
    transformer,
)

both_layouts = pytest.mark.parametrize("partition_weights", [True, slow(False)])
early = functools.partial(ours, step_in_backward=True)


@on_ranks()
@pytest.mark.parametrize(
    ("ranks", "accelerator", "partition_weights"),
    [(2, "cpu", True), slow(3, "cpu", True), slow(2, "sim", True), (3, "sim", True), slow(3, "sim", False)],
)
def test_a_transformer_with_clipping_and_accumulation(rank, partition_weights, accelerator):
    with rank.engine(accelerator=accelerator, partition_weights=partition_weights) as engine:
        assert_trains_alike(rank, engine, transformer, ours, adamw, loss_of=model_loss, clip=0.5, passes=2)
        assert engine.stats().bytes_written > 0


@on_ranks(2)
@pytest.mark.parametrize("family", ["gpt2", slow("mixtral")])
def test_ties_and_routed_experts(rank, family):
    with rank.engine() as engine:
        assert_trains_alike(rank, engine, lambda: transformer(family).eval(), ours, adamw, loss_of=model_loss)


@on_ranks(3)
@both_layouts
def test_torchs_optimizers(rank, partition_weights):
    optimizers = [
        adamw,
        functools.partial(torch.optim.AdamW, eps=1e-4, foreach=True, amsgrad=True),
        functools.partial(torch.optim.Adam, eps=1e-4, fused=True, weight_decay=0.1),
        functools.partial(torch.optim.SGD, lr=0.1, momentum=0.9, nesterov=True, weight_decay=0.1),
        functools.partial(torch.optim.Adagrad, initial_accumulator_value=0.1),
        torch.optim.Adafactor,
    ]
    with rank.engine("128KiB", partition_weights=partition_weights) as engine:
        for optimizer in optimizers:
            assert_trains_alike(rank, engine, lambda: odd_mlp(1), optimizer, clip=0.1, to_none=False)


@on_ranks()
@pytest.mark.parametrize(("ranks", "partition_weights"), [(2, True), (2, False), slow(3, True)])
def test_step_in_backward(rank, partition_weights):
    with rank.engine("128KiB", partition_weights=partition_weights) as engine:
        assert_trains_alike(rank, engine, odd_mlp, early, adamw)
        assert_trains_alike(rank, engine, odd_mlp, early, adamw, to_none=False)
        assert_trains_alike(rank, engine, Branches, early, adamw, loss_of=random_path_loss)
        model = engine.offload(odd_mlp())
        optimizer = early(model.parameters())
        squared_error(model, 0, 0).backward()
        with pytest.raises(offload_core.OffloadError, match="step_in_backward"):
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()


@on_ranks(2)
@pytest.mark.parametrize("partition_weights", [True, False])
def test_a_step_in_backward_waits_for_the_gradient_of_a_rank_that_comes_to_it_later(rank, partition_weights):
    def loss_of(model, step, number):
        x = torch.randn(5, WIDTH, requires_grad=True)
        return (model(x, [[0, 1, 2, 3], [3, 2, 1, 0]][step * number]) - 0.3).square().mean()

    with rank.engine("256KiB", partition_weights=partition_weights) as engine:
        assert_trains_alike(rank, engine, Branches, early, adamw, loss_of=loss_of, to_none=False)


@on_ranks(2)
def test_a_last_share_that_ends_with_a_chunk_can_be_read_by_another_rank(rank):
    with rank.engine("128KiB") as engine:
        chunk = engine._group._all_gather.bucket_bytes // (rank.count * torch.float32.itemsize)
        weight = engine.offload(nn.Linear(2 * chunk + 1, 1)).weight
        weight.sum().backward()
        if rank.number == 0:
            assert_same(weight.grad, torch.ones(weight.shape))
        dist.barrier()


@on_ranks()
@pytest.mark.parametrize(
    ("ranks", "partition_weights", "checkpointed"),
    [(3, True, False), (2, False, True), slow(2, True, True), slow(3, False, False)],
)
def test_ranks_may_take_different_paths(rank, partition_weights, checkpointed):
    with rank.engine("128KiB", partition_weights=partition_weights) as engine:
        build = functools.partial(Branches, checkpointed)
        model, _ = assert_trains_alike(
            rank, engine, build, ours, adamw, loss_of=random_path_loss, clip=0.1, passes=2, steps=range(3)
        )
        assert all(weight.grad is None for weight in model.layers[5].parameters())
        assert engine.stats().in_flight == 0


@on_ranks(2)
@both_layouts
def test_tensors_larger_than_the_budget(rank, partition_weights):
    def build():
        return nn.Sequential(nn.Embedding(601, WIDTH), nn.Linear(WIDTH, 601)).double()

    def loss_of(model, step, rank):
        tokens = torch.randint(601, (7,))
        return nn.functional.cross_entropy(model(tokens), tokens)

    with rank.engine("256KiB", partition_weights=partition_weights) as engine:
        assert_trains_alike(
            rank, engine, build, ours, adamw, loss_of=loss_of, clip=0.5, passes=2, steps=range(1)
        )
        assert_trains_alike(rank, engine, build, early, adamw, loss_of=loss_of, steps=range(1))


@on_ranks(2)
def test_odd_parameters(rank):
    class Odd(nn.Module):
        def __init__(self):
            super().__init__()
            self.convolution = nn.Conv2d(16, 16, 3).to(memory_format=torch.channels_last)
            flat = torch.randn(2, 64, 64) / 8
            self.first, self.second = nn.Parameter(flat[0]), nn.Parameter(flat[1])
            self.scalar = nn.Parameter(torch.randn(()))
            self.frozen = nn.Parameter(torch.randint(3, (64, 64), dtype=torch.uint8), requires_grad=False)
            self.register_buffer("offset", torch.randn(64))

        def forward(self):
            x = self.convolution(torch.randn(1, 16, 4, 4)).reshape(-1) + self.offset + self.first[0]
            return (x @ self.second @ self.frozen.float() * self.scalar).tanh().mean()

    sgd = functools.partial(torch.optim.SGD, lr=1e-3, momentum=0.5)
    with rank.engine(min_paged_bytes=0) as engine:
        assert_trains_alike(rank, engine, Odd, sgd, loss_of=lambda model, *_: model(), passes=2)


@on_ranks(2)
@pytest.mark.parametrize(("accelerator", "partition_weights"), [("sim", True), ("cpu", False)])
def test_overflow_on_one_rank_skips_the_step_on_all(rank, partition_weights, accelerator):
    with rank.engine(accelerator=accelerator, partition_weights=partition_weights) as engine:
        model = engine.offload(odd_mlp(2))
        optimizer, scaler = ours(model.parameters()), torch.amp.GradScaler(engine.device.type, init_scale=4.0)

        def overflow_in_last_share(gradient):
            gradient = gradient.clone()
            gradient[-1, -1] = torch.inf
            return gradient

        for overflows in (True, False):
            before = plain(model.state_dict())
            hook = model[0][0].weight.register_hook(overflow_in_last_share)
            if not (overflows and rank.number == 0):
                hook.remove()
            scaler.scale(squared_error(model, 0, 0)).backward()
            hook.remove()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            assert torch.equal(plain(model[1][0].weight), before["1.0.weight"]) == overflows
            assert scaler.get_scale() == 2.0


@on_ranks(2)
def test_half_precision_weights_have_partitioned_masters(rank):
    with rank.engine() as engine, rank.engine(distributed=False) as alone:
        results = []
        for each in (engine, alone):
            torch.manual_seed(0)
            model = each.offload(mlp(2).bfloat16())
            optimizer = ours(model.parameters())
            # The mean of equal gradients is exact, so this is bit for bit.
            train(model, optimizer, [0], lambda model, *_: model(torch.randn(5, 128).bfloat16()).sum())
            results.append(plain(outcome(model, optimizer)))
        assert_same(*results)
        assert engine.stats().paged_bytes < alone.stats().paged_bytes


@on_ranks(2)
@pytest.mark.parametrize("partition_weights", [True, False])
def test_closures_hooks_and_assigned_gradients(rank, partition_weights):
    def three_ways(model, ranks):
        optimizer, seen = adamw(model.parameters()), []

        def loss():
            return sum(torch.manual_seed(r) and squared_error(model, 0, r) for r in ranks) / len(ranks)

        optimizer.step(lambda: loss().backward())
        optimizer.zero_grad()
        for weight, gradient in zip(
            model.parameters(), torch.autograd.grad(loss(), model.parameters()), strict=True
        ):
            weight.grad = gradient
        optimizer.step()
        model[1][0].weight.register_post_accumulate_grad_hook(
            lambda weight: seen.append(plain(weight.grad.add_(torch.ones(WIDTH, WIDTH))))
        )
        loss().backward()
        optimizer.step()
        return seen, plain(outcome(model, optimizer))

    with rank.engine(partition_weights=partition_weights) as engine:
        reference, model = built_on_each_rank(rank, engine, odd_mlp)
        assert_same(three_ways(model, [rank.number]), three_ways(reference, range(rank.count)), TOLERANCE)


@on_ranks(2)
@both_layouts
def test_init_conversion_and_release(rank, partition_weights):
    with rank.engine("128KiB", partition_weights=partition_weights) as engine:
        reference = transformer()
        torch.manual_seed(rank.number)
        with engine.init():
            model = transformer()
        assert_same(model.state_dict(), reference.state_dict())

        def loss_of(model, step, rank):
            loss = model_loss(model, step, rank)
            if step == rank:  # on one rank alone
                engine.release()
            else:
                engine.offload_states("optimizer")
                engine.reload_states()
            return loss

        assert_models_train_alike(rank, reference.double(), model.double(), ours, adamw, loss_of=loss_of)
        engine.release()
        assert engine.stats().host_bytes == engine.stats().in_flight == 0


@on_ranks(2)
@pytest.mark.parametrize("files_differ", [False, slow(True)])
def test_lora_on_a_pretrained_model_needs_no_second_offload(rank, files_differ):
    def with_lora(model, seed):
        torch.manual_seed(seed)
        return peft.get_peft_model(model, peft.LoraConfig(r=4, init_lora_weights=False))

    reference = transformer()
    if rank.number == 0:
        reference.save_pretrained(rank.folder / "0")
        transformer().save_pretrained(rank.folder / "1")
    dist.barrier()
    with rank.engine() as engine:
        model = with_lora(engine.from_pretrained(rank.folder / str(rank.number * files_differ)), rank.number)
        assert_models_train_alike(rank, with_lora(copy.deepcopy(reference), 0), model, loss_of=model_loss)
        if not files_differ:
            assert engine.stats().bytes_written == 0


@on_ranks(2)
@pytest.mark.parametrize("to_none", [True, False])
def test_optimizers_that_step_in_gradient_hooks(rank, to_none):
    def step(optimizer, _):
        optimizer.step()
        optimizer.zero_grad(set_to_none=to_none)

    with rank.engine() as engine:
        reference, model = built_on_each_rank(rank, engine, lambda: odd_mlp(2))
        for weight in model.parameters():
            weight.register_post_accumulate_grad_hook(functools.partial(step, adamw([weight])))
        for number in range(2):
            torch.manual_seed(1000 * number + rank.number)
            squared_error(model, number, rank.number).backward()
        train(reference, adamw(reference.parameters()), range(rank.count))
        assert_same(model.state_dict(), reference.state_dict(), TOLERANCE)


@on_ranks(2)
def test_a_step_inside_a_step(rank):
    class Twice(torch.optim.SGD):
        def step(self):
            super().step()
            super().step()

    with rank.engine(partition_weights=False) as engine:
        torch.optim.SGD(odd_mlp(1).parameters())  # from now on torch runs the hooks for the base class too
        assert_trains_alike(rank, engine, optimizer=functools.partial(Twice, lr=0.1, momentum=0.5))


@on_ranks(2)
def test_a_line_search_sees_the_loss_of_all_ranks(rank):
    def search(model, ranks):
        optimizer = torch.optim.LBFGS(model.parameters(), lr=300, max_iter=3, line_search_fn="strong_wolfe")

        def closure():
            optimizer.zero_grad()
            inputs = [torch.randn(5, WIDTH, generator=torch.manual_seed(r)).double() for r in ranks]
            loss = (model(torch.cat(inputs)) - 0.3).square().mean()
            loss.backward()
            return loss

        return optimizer.step(closure), model.state_dict()

    with rank.engine() as engine:
        reference, model = built_on_each_rank(rank, engine, lambda: odd_mlp(1).double())
        assert_same(search(model, [rank.number]), search(reference, range(rank.count)), TOLERANCE)


@on_ranks(2)
def test_an_embedding_with_max_norm_shrinks_the_rows_of_all_ranks(rank):
    with rank.engine() as engine:
        reference, model = built_on_each_rank(rank, engine, lambda: nn.Embedding(40, WIDTH, max_norm=1.0))
        tokens = torch.tensor([[1, 30], [2, 39]])
        assert_same(model(tokens[rank.number]), reference(tokens)[rank.number])
        assert_same(model.weight, reference.weight)


@on_ranks(2)
def test_state_follows_a_weight_to_another_layout(rank):
    def loss_of(model, step, rank):
        return model(torch.randn(1, 16, 4, 4)).square().mean()

    def run(model, optimizer, ranks):
        train(model, optimizer, ranks, loss_of, steps=[0])
        train(model.to(memory_format=torch.channels_last), optimizer, ranks, loss_of, steps=[1])
        return outcome(model, optimizer)

    with rank.engine() as engine:
        reference, model = built_on_each_rank(rank, engine, lambda: nn.Conv2d(16, 16, 3))
        expected = run(reference, adamw(reference.parameters()), range(rank.count))
        assert_same(run(model, ours(model.parameters()), [rank.number]), expected, TOLERANCE)


@on_ranks(2)
def test_every_way_to_clip(rank):
    def clipped(model, ranks):
        train(model, torch.optim.SGD(model.parameters(), lr=0), ranks, steps=[0])
        nn.utils.clip_grad_value_(model.parameters(), 0.01, foreach=True)
        norms = [
            nn.utils.clip_grad_norm_(model.parameters(), limit, order, foreach=foreach)
            for limit, order, foreach in [(0.1, 2, True), (3, 1, False), (1e-3, "inf", True)]
        ]
        return norms, [weight.grad for weight in model.parameters()]

    with rank.engine() as engine:
        reference, model = built_on_each_rank(rank, engine, lambda: odd_mlp(2))
        assert_same(clipped(model, [rank.number]), clipped(reference, range(rank.count)), TOLERANCE)


@on_ranks(2)
def test_autocast_checkpointing_and_state_dicts(rank):
    def loss_of(model, step, rank):
        with torch.autocast("cpu"):
            outputs = torch.utils.checkpoint.checkpoint(model, torch.randn(5, WIDTH), use_reentrant=False)
        return outputs.float().square().mean()

    with rank.engine() as engine:
        for make in (ours, adamw):
            reference, model = built_on_each_rank(rank, engine, lambda: odd_mlp(1))
            theirs, optimizer = adamw(reference.parameters()), make(model.parameters())
            train(reference, theirs, range(rank.count), steps=[0])
            model.load_state_dict(reference.state_dict())
            optimizer.load_state_dict(copy.deepcopy(theirs.state_dict()))
            train(model, optimizer, [rank.number], loss_of, steps=[1])
            optimizer.load_state_dict(optimizer.state_dict())
            train(model, optimizer, [rank.number], steps=[2])
            train(reference, theirs, range(rank.count), loss_of, steps=[1])
            train(reference, theirs, range(rank.count), steps=[2])
            assert_same(outcome(model, optimizer), outcome(reference, theirs), TOLERANCE)


def traffic_of_a_step(rank):
    with rank.engine("16MiB") as engine:
        model = engine.offload(mlp(layers=3, width=384))
        optimizer = ours(model.parameters())
        for _ in range(2):
            optimizer.zero_grad()
            before = kernel_traffic()
            model(torch.randn(2, 384)).sum().backward()
            engine.release()
            optimizer.step()
            engine.release()  # or what the cache keeps would count for more of a small share
        return kernel_traffic() - before, engine.stats().paged_bytes


def kernel_traffic():
    return sum(kernel_figure("io", name) for name in ("read_bytes", "write_bytes"))


def test_each_ranks_disk_bytes_fall_as_one_over_n(tmp_path):
    traffic, stored = traffic_of_a_step(Rank(0, 1, tmp_path))
    for own_traffic, own_stored in launch(3, tmp_path, traffic_of_a_step):
        assert own_traffic == pytest.approx(traffic / 3, rel=0.2)
        assert own_stored == pytest.approx(stored / 3, rel=0.2)


@on_ranks(2)
def test_the_exchange_of_updates_does_not_mislead_prefetching(rank):
    with rank.engine("2MiB", partition_weights=False) as engine:
        model = engine.offload(mlp(layers=3, width=384))
        optimizer = ours(model.parameters())
        for _ in range(4):
            before = engine.stats().bytes_read
            train(model, optimizer, [0], lambda model, *_: model(torch.randn(2, 384)).sum(), steps=[0])
        assert engine.stats().bytes_read - before < 1.1 * 16 * 3 * 384**2


@pytest.mark.slow
@on_ranks(2)
def test_state_pages_that_two_tiles_share_are_not_written_by_each(rank):
    # The weight's pages hold 9 runs of 2,048 elements, and those of the flat state hold 10.
    with rank.engine("2MiB", partition_weights=False) as engine:
        model = engine.offload(nn.Linear(768, 1000, bias=False))
        optimizer, disk = ours(model.parameters()), engine._pager.caches.disk
        with mock.patch.object(disk, "start_write", wraps=disk.start_write) as start_write:
            for _ in range(3):
                start_write.reset_mock()
                train(model, optimizer, [0], lambda model, *_: model(torch.randn(2, 768)).sum(), steps=[0])
        pages = [call.args[0] for call in start_write.call_args_list]
        state_pages = [page for page in pages if page.block.kind is Kind.OPTIMIZER]
        assert 0 < len(state_pages) < 1.2 * len(set(state_pages))
