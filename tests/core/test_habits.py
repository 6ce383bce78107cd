"""A program that repeats itself teaches the prefetcher an order. Leaving that order must never lose a write."""

import random

import pytest
import torch

from tests.core.support import KIB, assert_same, paged, plain

TENSORS, ELEMENTS = 6, 10_000
ACTIONS = {
    "overwrite": lambda part, other, number: part.fill_(number),
    "copy": lambda part, other, number: part.copy_(other),
    "copy from the host": lambda part, other, number: part.copy_(torch.full(part.shape, number)),
    "zero": lambda part, other, number: part.zero_(),
    "update": lambda part, other, number: part.add_(number),
    "scale": lambda part, other, number: part.mul_(-1.0),
    "read": lambda part, other, number: part.max().item(),
    "read both": lambda part, other, number: torch.equal(part, other),
}


def random_action(generator):
    start, stop = generator.choice(
        [(0, ELEMENTS), (0, ELEMENTS), sorted(generator.sample(range(ELEMENTS), 2))]
    )
    return generator.choice(list(ACTIONS)), *generator.sample(range(TENSORS), 2), slice(start, stop)


@pytest.mark.accelerators_take_turns
@pytest.mark.parametrize(
    "seed", [0, 1, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(2, 8))]
)
def test_a_loop_that_keeps_changing_its_mind(any_engine, seed):
    generator, engine = random.Random(seed), any_engine((128 + seed % 2 * 64) * KIB)
    expected = [torch.randn(ELEMENTS) for _ in range(TENSORS)]
    actual = [paged(engine, tensor) for tensor in expected]
    habit = [random_action(generator) for _ in range(14)]
    for lap in range(30):
        for index, usual in enumerate(habit):
            name, target, source, part = usual if generator.random() < 0.85 else random_action(generator)
            results = [
                ACTIONS[name](tensors[target][part], tensors[source][part], float(lap * 100 + index))
                for tensors in (actual, expected)
            ]
            assert isinstance(results[1], torch.Tensor) or results[0] == results[1]
            if generator.random() < 0.1:
                engine._pager.settle()
    engine.release()
    assert_same(plain(actual), expected)
