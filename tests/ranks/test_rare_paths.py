"""Loops that few programs have, on two ranks."""

import functools

import pytest
import torch
from torch import nn

from offload_core import UnsupportedError
from offload_core._ranks import schedule
from tests.core.support import assert_same
from tests.ranks.launch import on_ranks
from tests.ranks.oracle import TOLERANCE, WIDTH, Branches, built_on_each_rank, odd_mlp, squared_error


def backward(model, ranks):
    for number in ranks:
        torch.manual_seed(number)
        (squared_error(model, 0, number) / len(ranks)).backward()


@on_ranks(2)
def test_a_closure_by_keyword_with_a_tensor_for_the_learning_rate(rank):
    def train(model, ranks):
        optimizer = torch.optim.AdamW(model.parameters(), lr=torch.tensor(0.01), eps=1e-4)
        for _ in range(2):
            optimizer.zero_grad()
            optimizer.step(closure=lambda: backward(model, ranks))
        return model.state_dict()

    with rank.engine() as engine:
        reference, model = built_on_each_rank(rank, engine, odd_mlp)
        assert_same(train(model, [rank.number]), train(reference, range(rank.count)), TOLERANCE)


@on_ranks(2)
def test_a_hook_may_drop_or_replace_a_gradient_without_reading_it(rank):
    def drop(weight):
        weight.grad = None

    def replace(weight):
        weight.grad = torch.ones(weight.shape)

    with rank.engine() as engine:
        reference, model = built_on_each_rank(rank, engine, lambda: odd_mlp(6))
        for each, ranks in ((model, [rank.number]), (reference, range(rank.count))):
            for layer, hook in zip(each, [drop, drop, replace, replace], strict=False):
                layer[0].weight.register_post_accumulate_grad_hook(hook)
            backward(each, ranks)
            torch.optim.SGD(each.parameters(), lr=1).step()
        assert model[0][0].weight.grad is None and model[1][0].weight.grad is None
        assert_same(model.state_dict(), reference.state_dict(), TOLERANCE)


@on_ranks(2)
def test_a_hook_may_take_a_gradient_off_its_weight_and_read_it_later(rank):
    def gradients(model, ranks):
        kept = []

        def take(weight):
            kept.append(weight.grad)
            weight.grad = None

        def run():
            batches = [torch.randn(5, WIDTH, generator=torch.manual_seed(number)) for number in ranks]
            model(torch.cat(batches), [0, 1, 1, 2]).square().mean().backward()

        run()
        for layer in model.layers:
            layer[0].weight.register_post_accumulate_grad_hook(take)
        run()
        run()
        return kept

    with rank.engine() as engine:
        for checkpointed in False, True:  # with it, one pass gives the repeated layer two gradients
            reference, model = built_on_each_rank(rank, engine, functools.partial(Branches, checkpointed))
            assert_same(gradients(model, [rank.number]), gradients(reference, range(rank.count)), TOLERANCE)


@on_ranks(2)
def test_gradients_wait_while_another_rank_is_in_the_programs_collective(rank):
    def meet(_=None):
        torch.distributed.barrier()
        schedule.STUCK_SECONDS = 60

    with rank.engine(partition_weights=False) as engine:
        reference, model = built_on_each_rank(rank, engine, lambda: odd_mlp(6))
        schedule.STUCK_SECONDS = 0.2
        if rank.number:
            meet()
        else:
            model[0][0].bias.register_hook(meet)
        backward(model, [rank.number])
        backward(reference, range(rank.count))
        assert_same(
            *([weight.grad for weight in each.parameters()] for each in (model, reference)), TOLERANCE
        )


@on_ranks(2)
def test_a_collective_may_run_on_a_paged_buffer_but_not_on_a_weight(rank):
    with rank.engine(distributed=False) as engine:
        layer = nn.Linear(WIDTH, WIDTH)
        layer.register_buffer("counts", torch.full((WIDTH, WIDTH), 1.0 + rank.number))
        engine.offload(layer)
        copy = torch.full_like(layer.weight.detach(), rank.number)
        for tensor, total in ((layer.counts, 3.0), (copy, 1.0)):
            assert type(tensor) is not torch.Tensor
            torch.distributed.all_reduce(tensor)
            assert_same(tensor, torch.full((WIDTH, WIDTH), total))
        with pytest.raises(UnsupportedError, match="cannot run on a paged weight"):
            torch.distributed.all_reduce(layer.weight.detach())
