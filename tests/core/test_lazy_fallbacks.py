"""Uses of lazy logits at the edges of what stays lazy: all give plain PyTorch's numbers and gradients."""

import pytest
import torch
from torch import nn
from torch.nn import functional

from offload_core._tensor.lazy import head
from offload_core._tensor.lazy.tensor import is_lazy
from tests.core.support import assert_same, twins

WORDS, WIDTH, SHAPE = 256, 8, (3, 20)


@pytest.fixture(autouse=True)
def small_logits_are_lazy_too(monkeypatch):
    monkeypatch.setattr(head, "MIN_LAZY_BYTES", 0)
    monkeypatch.setattr(head, "_MIN_BATCH_ROWS", 16)


def ramp(x, *shape):
    return torch.linspace(-1, 1, torch.Size(shape).numel()).view(shape).to(x)


def labels(x, *shape):
    return (torch.arange(torch.Size(shape).numel()).view(shape) * 7 % 3).to(x.device)


def written(write):
    def use(x):
        write(x)
        return x

    return use


USES = {
    "on the right": lambda x: ramp(x, 5, 20) @ x[1],
    "transposed on the right": lambda x: ramp(x, 5, WORDS) @ x[1].t(),
    "strided on the right": lambda x: ramp(x, 5, 20) @ x[1, :, ::2],
    "strided on the left": lambda x: x[1, :, ::2] @ ramp(x, WORDS // 2, 5),
    "overlapping slices": lambda x: x[:2].logsumexp(-1) + x[1:].logsumexp(-1),
    "masked_fill": lambda x: x.masked_fill(ramp(x, WORDS) > 0.5, -3),
    "masked_fill, transposed": lambda x: x.transpose(0, 1).masked_fill(ramp(x, 20, 3, 1) > 0, -3),
    "channels last": lambda x: x.view(3, 4, 5, -1).contiguous(memory_format=torch.channels_last),
    "channels last, permuted": lambda x: (
        x.view(3, 4, 5, -1).transpose(0, 1).clone(memory_format=torch.channels_last)
    ),
    "operands in other orders": lambda x: x.transpose(0, 1) + ramp(x, 20, 3, 1),
    "softmax, transposed": lambda x: x.transpose(0, 1).softmax(-1),
    "scattered": lambda x: ramp(x, 3, 20, 300).scatter(-1, torch.arange(WORDS).to(x.device).expand_as(x), x),
    "new": lambda x: x[0, 0, :4] + x.new_zeros(4) + x.new_ones(4) + x.new_full((4,), 2),
    "one word": lambda x: x[..., 5],
    "few words": lambda x: x[..., 5:9].log_softmax(-1),
    "one word, then rows": lambda x: x[..., 5, None].expand(-1, -1, WORDS) * x,
    "joined with another type": lambda x: torch.cat([x, x.double()]),
    "joined, transposed": lambda x: torch.cat([x.transpose(0, 1)] * 2),
    "padded words": lambda x: functional.pad(x, (1, 2)),
    "padded, transposed": lambda x: functional.pad(x.transpose(0, 1), (0, 0, 1, 1)),
    "padded away": lambda x: functional.pad(x, (0, 0, -20, 2)),
    "indexed": lambda x: x[labels(x, 4)],
    "masked sequences": lambda x: x[labels(x, 3) > 0],
    "masked by itself": lambda x: x[x > 0.5],
    "over one of its own": lambda x: x / x[0, 0, 0],
    "rows that straddle": lambda x: x.flatten()[: 50 * 200].view(50, 200) * 2,
    "argmax of a column": lambda x: x.argmax(1) + x.logsumexp(1),
    "gathered in part": lambda x: x.gather(-1, labels(x, 2, 5, 1)),
    "gathered by itself": lambda x: x.gather(-1, (x > 0).long()),
    "counted": lambda x: (x > 0).sum() * x.sum((0, 2)),
    "one row's loss": lambda x: functional.cross_entropy(x[0, 0], labels(x, 1)[0]),
    "few words' loss": lambda x: functional.nll_loss(x[0, :, :9], labels(x, 20)),
    "loss weighted by itself": lambda x: functional.nll_loss(x[0], labels(x, 20), x.detach()[1, 0].exp()),
    "written in part": written(lambda x: x[..., :200].mul_(2)),
    "written with its own row": written(lambda x: x[1:].add_(x[0, 0])),
    "through data": written(lambda x: x.data.mul_(2)),
    "set to a part": lambda x: x[0, 0, :6] + x.new_zeros(0).set_(x.detach()[1], 3, (6,)),
    "to the host": lambda x: x.cpu() * 2,
    "conjugate": lambda x: ((x * (1 + 2j)).conj() * 1j).real + (x * 1j).conj().imag,
}


def outcome(model, use):
    logits = model(torch.randn(*SHAPE, WIDTH, generator=torch.manual_seed(1)).to(model[0].weight))
    was_lazy, result = is_lazy(logits), use(logits)
    strides = [stride for size, stride in zip(result.shape, result.stride(), strict=True) if size > 1]
    gradients = torch.autograd.grad((result * ramp(result, *result.shape)).mean(), model.parameters())
    return was_lazy, [result, strides, gradients]


def model_with_a_head(words=WORDS, width=WIDTH):
    return nn.Sequential(nn.Linear(WIDTH, width), nn.Linear(width, words))


@pytest.mark.parametrize("use", USES)
def test_values_strides_and_gradients(any_engine, use):
    reference, model = twins(any_engine(activation_memory=0), model_with_a_head())
    was_lazy, actual = outcome(model, USES[use])
    assert was_lazy
    assert_same(actual, outcome(reference, USES[use])[1], 2e-5)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 2e-5), (torch.bfloat16, 2e-2)])
@pytest.mark.parametrize("words", [WORDS, 2048])
def test_a_head_in_half_precision_or_larger_than_the_budget(any_engine, dtype, tolerance, words):
    reference, model = twins(any_engine("64KiB", activation_memory=0), model_with_a_head(words, 32).to(dtype))

    def use(x):
        return functional.cross_entropy(x.flatten(0, 1).float(), labels(x, 60), reduction="none")

    was_lazy, actual = outcome(model, use)
    assert was_lazy
    assert_same(actual, outcome(reference, use)[1], tolerance)


def test_a_paged_weight_before_lazy_logits(any_engine):
    results = []
    for model in twins(any_engine(activation_memory=0), model_with_a_head()):
        weight, bias = model[1].weight, model[1].bias
        results.append(outcome(model, lambda x, w=weight, b=bias: w.t() @ (b * x)[0].t())[1])
    assert_same(*results, 2e-5)
