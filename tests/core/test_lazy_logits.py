"""The logits of a wide head: plain PyTorch's numbers, and never whole unless the program needs them whole."""

import copy
import io
import pickle

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import offload_core
from offload_core._tensor.large import LargeTensor
from offload_core._tensor.lazy import head
from offload_core._tensor.lazy import tensor as lazy_tensor
from offload_core._tensor.lazy.tensor import is_lazy
from tests.core.support import MIB, assert_same, plain, twins

WORDS, WIDTH, SHAPE = 1024, 16, (3, 100)
CLOSE = 2e-5


class Model(nn.Module):
    def __init__(self, *, bias=False, tied=False):
        super().__init__()
        self.embedding, self.body = nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.head = nn.Linear(WIDTH, WORDS, bias=bias)
        if tied:
            self.head.weight = self.embedding.weight

    def forward(self, tokens):
        self.hidden = self.body(self.embedding(tokens))
        return self.head(self.hidden)


@pytest.fixture(autouse=True)
def small_logits_are_lazy_too(monkeypatch):
    monkeypatch.setattr(head, "MIN_LAZY_BYTES", MIB)


@pytest.fixture
def engine(any_engine):
    return any_engine("1MiB", activation_memory=0)


@pytest.fixture
def tokens(engine):
    return torch.randint(WORDS, SHAPE).to(engine.device)


@pytest.fixture
def made_whole(monkeypatch):
    """The number of rows of each lazy tensor that was given memory."""
    heights, evaluate = [], lazy_tensor.evaluate
    monkeypatch.setattr(lazy_tensor, "evaluate", lambda r: heights.append(r.height) or evaluate(r))
    return heights


def ignoring(labels):
    return labels.masked_fill(labels % 5 == 0, -100)


def loss(logits, labels, **options):
    return functional.cross_entropy(
        logits.reshape(-1, logits.size(-1)), ignoring(labels).flatten(), **options
    )


def class_weights(logits):
    return torch.linspace(0.5, 2, WORDS).to(logits.device)


def picked(values, labels):
    return values.gather(-1, labels.unsqueeze(-1)).squeeze(-1)


def capped_in_place(logits, labels):
    logits /= 3
    logits[:, 5:].mul_(2)
    return loss(logits.tanh_() * 3, labels)


def entropy(logits, labels):
    chunks = [chunk.log_softmax(-1) for chunk in logits.reshape(-1, WORDS).split(128)]
    return torch.cat([-(chunk.exp() * chunk).sum(-1) for chunk in chunks])


def smoothed_by_the_trainer(logits, labels):
    scores = -logits[..., :-1, :].contiguous().log_softmax(-1)
    return (
        picked(scores, labels[:, 1:]).mean()
        + scores.sum(-1, keepdim=True, dtype=torch.float32).mean() / WORDS
    )


def with_metrics(logits, labels):
    accuracy = (logits.argmax(-1) == labels).float().mean() + logits.detach().max(-1).values.mean()
    return loss(logits, labels) + accuracy + logits.detach()[labels > 500].mean()


USES = {
    "mean": lambda x, y: loss(x.float(), y),
    "sum": lambda x, y: loss(x, y, reduction="sum") / 100,
    "none": lambda x, y: loss(x, y, reduction="none"),
    "sliced": lambda x, y: loss(x[..., :-1, :].contiguous(), y[:, 1:]),
    "reshaped": lambda x, y: loss(x[:, 30:-1], y[:, 31:]),
    "padded": lambda x, y: loss(functional.pad(x, (0, 0, 1, -1), value=0.5), y),
    "fewer words": lambda x, y: loss(x[..., :1000], y % 1000),
    "classes second": lambda x, y: functional.cross_entropy(x[:, 1:].transpose(1, 2).double(), y[:, 1:]),
    "classes second, none": lambda x, y: nn.CrossEntropyLoss(reduction="none")(x.permute(0, 2, 1), y),
    "time first": lambda x, y: loss(x.transpose(0, 1).contiguous(), y.t()),
    "weighted": lambda x, y: loss(x, y, weight=class_weights(x)),
    "smoothed": lambda x, y: loss(x, y, label_smoothing=0.1),
    "weighted and smoothed": lambda x, y: loss(x, y, weight=class_weights(x), label_smoothing=0.1),
    "smoothed by the Trainer": smoothed_by_the_trainer,
    "capped": lambda x, y: loss(torch.tanh(x / 3) * 3, y),
    "capped in place": capped_in_place,
    "scaled by rows": lambda x, y: loss(x * (1 + y[..., None] % 3) + class_weights(x), y),
    "log_softmax, gather": lambda x, y: picked(x[:, :-1].log_softmax(-1), y[:, 1:]),
    "gather, logsumexp": lambda x, y: picked(x, y) - torch.stack([row.logsumexp(-1) for row in x / 0.7]),
    "row by row": lambda x, y: torch.stack([picked(a.log_softmax(-1), b) for a, b in zip(x, y, strict=True)]),
    "some rows": lambda x, y: loss(x[0], y[0]) + loss(x[1:], y[1:]),
    "by index": lambda x, y: sum(loss(x[row], y[row]) for row in range(len(x))),
    "entropy": entropy,
    "entropy by softmax": lambda x, y: x.logsumexp(-1) - (x.softmax(-1) * x).sum(-1),
    "z-loss": lambda x, y: loss(x, y) + x.logsumexp(-1).square().mean() + x.mean() + x.mean(-1).sum(),
    "metrics": with_metrics,
}


def outcome(model, tokens, use):
    result = use(model(tokens), tokens)
    if result.requires_grad:
        (result * torch.linspace(1, 2, result.numel()).view(result.shape).to(result)).mean().backward()
    return [result, [weight.grad for weight in model.parameters() if weight.grad is not None]]


@pytest.mark.accelerators_take_turns
@pytest.mark.parametrize(
    ("use", "bias"),
    [*((use, False) for use in USES), *((use, True) for use in ("sliced", "capped in place"))],
)
def test_a_loss_and_its_gradients_never_need_the_whole(engine, tokens, made_whole, use, bias):
    reference, model = twins(engine, Model(bias=bias, tied=not bias))
    gradients = []

    def watch(module, inputs, logits):  # torch drops the hooks of a view that is written to
        (logits if logits._base is None else logits._base).register_hook(gradients.append)

    model.head.register_forward_hook(watch)
    assert_same(outcome(model, tokens, USES[use]), outcome(reference, tokens, USES[use]), CLOSE)
    assert is_lazy(gradients[0]) and not made_whole


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_evaluation_never_needs_the_whole(engine, tokens, made_whole, mode):
    reference, model = twins(engine, Model(bias=True))
    with mode():
        assert is_lazy(model(tokens))
        for use in USES.values():
            assert_same(use(model(tokens), tokens), use(reference(tokens), tokens), CLOSE)
        assert_same(model(tokens)[:, -1].sort().values, reference(tokens)[:, -1].sort().values, CLOSE)
    assert not made_whole


@pytest.mark.parametrize(
    ("budget", "precision"), [("1MiB", "fp32"), ("64KiB", "fp32"), ("64KiB", "bf16"), ("1MiB", "autocast")]
)
def test_a_head_whose_gradient_is_paged_from_birth(any_engine, made_whole, monkeypatch, budget, precision):
    monkeypatch.setattr("offload_core._tensor.placing._NEVER_PAGED_BYTES", 0)
    monkeypatch.setattr("offload_core._tensor.placing._ALWAYS_PAGED_BYTES", 16 << 10)
    engine = any_engine(budget, activation_memory=0)
    tokens, results = torch.randint(WORDS, SHAPE).to(engine.device), []
    for model in twins(engine, Model(bias=True).to(torch.bfloat16 if precision == "bf16" else torch.float32)):
        with torch.autocast(engine.device.type, torch.bfloat16, enabled=precision == "autocast"):
            value = loss(model(tokens).float(), tokens)
        value.backward()
        results.append([value, *(weight.grad / weight.grad.abs().max() for weight in model.parameters())])
    assert isinstance(model.head.weight, LargeTensor) and is_lazy(model(tokens)) and not made_whole
    assert_same(results[1], results[0], CLOSE if precision == "fp32" else 1e-2)


def saved(logits):
    file = io.BytesIO()
    torch.save(logits, file)
    return torch.load(io.BytesIO(file.getvalue()))


def edited_through_views(logits):
    row, before = logits[1], logits * 1
    logits[:, ::2] += 1
    logits[..., 7] = -1
    row.mul_(2)
    return logits, row, before


def edited_through_numpy(logits):
    logits, doubled = logits.cpu(), logits * 2
    logits.numpy()[0] = 3
    return logits, doubled


def given_as_data(logits):
    other = torch.zeros(1).to(logits.device)
    other.data = logits
    logits.add_(1)
    return other


def given_data(logits):
    view = logits[0]
    logits.data = torch.ones(2).to(logits.device)
    return logits, view


OTHER_USES = [
    saved,
    edited_through_views,
    edited_through_numpy,
    given_as_data,
    given_data,
    copy.deepcopy,
    lambda x: pickle.loads(pickle.dumps(x)),
    lambda x: torch.tensor(np.asarray(x.cpu())),
    lambda x: torch.tensor([x[0, 0, 0], x[1, 2, 3]]),
    lambda x: torch.tensor(x[2, 3].tolist()),
    lambda x: torch.tensor([x[1].data_ptr() - x.data_ptr(), x.untyped_storage().nbytes()]),
    lambda x: torch.tensor([(x.transpose(0, 1) * 2).stride(), x[:, 1:].double().stride()]),
    lambda x: x.transpose_(0, 2).unsqueeze_(0) + 1,
    lambda x: torch.add(x, 1, out=x),
    lambda x: (x.sum(1), x.sum((0, 1), keepdim=True), x.max(), x.softmax(1), x.cumsum(-1), x.topk(3).values),
    lambda x: (
        x.flatten()[500:3000] * 2,
        x[:1].expand(2, -1, -1) + x[1:],
        x[:, :0] + 1,
        x[0, 0].log_softmax(0),
    ),
    lambda x: torch.cat([x, torch.ones(x.shape).to(x.device)], 1) - torch.cat([x, x], -1).view(3, 200, -1),
    lambda x: (
        x.view(torch.int32).view(x.dtype),
        x @ x[0].t(),
        x[0].t() @ x[1],
        (x == x.amax(-1, True)).sum(-1),
    ),
]


def test_any_other_use_is_right(engine, tokens):
    reference, model = twins(engine, Model())
    with torch.no_grad():
        for use in OTHER_USES:
            logits = model(tokens)
            assert is_lazy(logits)
            assert_same(use(logits), use(reference(tokens)), 1e-4)
        logits = model(tokens)
        assert repr(logits) == repr(plain(logits).to(engine.device))
    assert repr(model(tokens)).endswith("grad_fn=<UnsafeViewBackward0>)")


@pytest.mark.parametrize(
    "use",
    [
        lambda x, y: x.amax(-1) + x.max(-1).values + x.sort().values[..., 5],
        lambda x, y: functional.cross_entropy(x.flatten(0, 1), x.detach().flip(0).flatten(0, 1).softmax(-1)),
        lambda x, y: torch.autograd.grad(picked(x.log_softmax(-1), y).sum(), x, create_graph=True)[
            0
        ].square(),
        lambda x, y: torch.nested.as_nested_tensor([x[0, :5], x[1]], layout=torch.jagged).values(),
    ],
    ids=["order", "soft labels", "second derivative", "nested"],
)
def test_any_other_gradient_is_right(engine, tokens, use):
    reference, model = twins(engine, Model())
    assert_same(outcome(model, tokens, use), outcome(reference, tokens, use), CLOSE)


def test_a_batch_that_exceeds_the_budget_is_not_lazy_again(engine):
    reference, model = twins(engine, nn.Linear(4, 8192))
    hidden = torch.randn(200, 4).to(engine.device)
    assert is_lazy(model(hidden))
    assert_same(model(hidden).logsumexp(-1), reference(hidden).logsumexp(-1), CLOSE)


def test_mistakes_raise_as_in_plain_pytorch(cpu_engine):
    model, tokens = cpu_engine(activation_memory=0).offload(Model()), torch.randint(WORDS, SHAPE)
    with pytest.raises(IndexError, match="out of bounds"):
        functional.cross_entropy(model(tokens).flatten(0, 1), tokens.flatten() + 1000)
    with pytest.raises(RuntimeError, match="must match"):
        model(tokens) + torch.ones(7)
    value = (scores := model(tokens).log_softmax(-1)).sum()
    scores.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        value.backward()


def stepping(optimizer_class, **options):
    def write(engine, model, logits, tokens):
        optimizer = optimizer_class(model.parameters(), lr=0.1, **options)
        for _ in range(2):
            loss(model(tokens), tokens).backward()
            optimizer.step()
            optimizer.zero_grad()

    return write


WRITES = {
    "our AdamW": stepping(offload_core.AdamW),
    "in backward": stepping(offload_core.AdamW, step_in_backward=True),
    "torch's AdamW": stepping(torch.optim.AdamW),
    "fused": stepping(torch.optim.AdamW, fused=True),
    "zero_": lambda engine, model, *_: [weight.data.zero_() for weight in model.parameters()],
    "a row": lambda engine, model, *_: model.head.weight.data[3].add_(1),
    "data": lambda engine, model, *_: setattr(model.head.weight, "data", model.head.weight.data * 2),
    "storage": lambda engine, model, *_: model.head.weight.untyped_storage().fill_(0),
    "hidden states": lambda engine, model, *_: model.hidden.data.zero_(),
    "release": lambda engine, *_: engine.release(),
    "close": lambda engine, *_: engine.close(),
}


@pytest.mark.accelerators_take_turns
@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_logits_keep_their_values_and_stay_lazy(any_engine, write):
    engine = any_engine("128KiB", activation_memory=0)
    reference, model = twins(engine, Model(bias=True))
    tokens = torch.randint(WORDS, SHAPE).to(engine.device)
    logits, twin = model(tokens), model(tokens)
    write(engine, model, logits, tokens)
    assert is_lazy(logits)
    assert_same(logits, reference(tokens), CLOSE)
    engine.close()
    assert_same(twin, logits)


def test_logits_survive_a_checkpoint_and_a_write_through_shared_memory(cpu_engine, tmp_path):
    engine, tokens = cpu_engine(activation_memory=0), torch.randint(WORDS, SHAPE)
    reference, model = twins(engine, Model())
    array = model.head.weight.detach().numpy()
    first = model(tokens)
    array *= 2
    del array
    second = model(tokens)
    engine.save_checkpoint(tmp_path / "other", engine.offload(Model()))
    engine.load_checkpoint(tmp_path / "other", model)
    assert is_lazy(first) and is_lazy(second)
    assert_same([first, second], [reference(tokens), 2 * reference(tokens)], CLOSE)


def test_only_a_head_is_lazy_and_only_if_its_result_is_large(any_engine):
    for options in ({}, {"activation_memory": 2 * MIB}):
        engine = any_engine("1MiB", **options)
        assert not is_lazy(engine.offload(Model())(torch.randint(WORDS, SHAPE).to(engine.device)))
    engine = any_engine("1MiB", activation_memory=0)
    gated = engine.offload(nn.Sequential(nn.Linear(WIDTH, WORDS), nn.GLU(), nn.Linear(WORDS // 2, WIDTH)))
    assert not is_lazy(gated[0](torch.ones(*SHAPE, WIDTH).to(engine.device)))
