"""The oracle for several ranks: one plain process that takes the mean loss over all of their batches."""

import torch
from torch import nn

import offload_core
from tests.core import models
from tests.core.support import assert_same, outcome, plain

TOLERANCE = 1e-5
WIDTH = 67  # so that no tensor divides by 2 or 3


def odd_mlp(layers=3):
    return nn.Sequential(*(nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh()) for _ in range(layers)))


def transformer(family="llama"):
    """One layer, because a test takes as long as it has tensors."""
    model_class, make_config = models.FAMILIES[family]
    config = make_config()
    config.num_hidden_layers = 1
    return model_class.from_config(config)


def model_loss(model, step, rank):
    return models.model_loss(model, step)


def squared_error(model, step, rank):
    return (model(torch.randn(5, WIDTH).to(next(model.parameters()).device)) - 0.3).square().mean()


def adamw(parameters):
    # With the default eps, the first steps divide rounding errors by themselves.
    return torch.optim.AdamW(parameters, eps=1e-4)


def ours(parameters, **options):
    return offload_core.AdamW(parameters, eps=1e-4, **options)


def train(model, optimizer, ranks, loss_of=squared_error, steps=range(2), clip=None, passes=1, to_none=True):
    norms = []
    for step in steps:
        optimizer.zero_grad(set_to_none=to_none)
        for part in range(passes):
            for rank in ranks:
                torch.manual_seed(1000 * step + 100 * part + rank)
                (loss_of(model, step, rank) / len(ranks)).backward()
        if clip is not None:
            norms.append(nn.utils.clip_grad_norm_(model.parameters(), clip))
        optimizer.step()
    return norms


def built_on_each_rank(rank, engine, build):
    """Rank 0's model, plain, and an offloaded one that each rank has built from its own seed."""
    torch.manual_seed(0)
    reference = build().to(engine.device)
    torch.manual_seed(rank.number)
    return reference, engine.offload(build())


def assert_trains_alike(rank, engine, build=odd_mlp, optimizer=adamw, reference_optimizer=None, **loop):
    reference, model = built_on_each_rank(rank, engine, build)
    return assert_models_train_alike(rank, reference, model, optimizer, reference_optimizer, **loop)


def assert_models_train_alike(rank, reference, model, optimizer=adamw, reference_optimizer=None, **loop):
    actual, expected = (
        optimizer(model.parameters()),
        (reference_optimizer or optimizer)(reference.parameters()),
    )
    norms = train(model, actual, [rank.number], **loop)
    assert_same(norms, train(reference, expected, range(rank.count), **loop), TOLERANCE)
    if getattr(actual, "_early", None) is not None:  # step_in_backward keeps no gradients to compare
        actual.zero_grad(), expected.zero_grad()
    assert_same(plain(outcome(model, actual)), outcome(reference, expected), TOLERANCE)
    return model, actual


class Branches(nn.Module):
    """Runs the layers that it is told to."""

    def __init__(self, checkpointed=False):
        super().__init__()
        self.layers = odd_mlp(6)
        self.checkpointed = checkpointed

    def forward(self, x, path):
        for index in path:
            if self.checkpointed:
                x = torch.utils.checkpoint.checkpoint(
                    self.layers[index], x.requires_grad_(), use_reentrant=True
                )
            else:
                x = self.layers[index](x)
        return x


def random_path_loss(model, step, rank):
    """Ranks use different layers, in different orders. No rank uses the last."""
    path = torch.randperm(5)[: 1 + (rank + step) % 4].tolist()
    return (model(torch.randn(5, WIDTH).to(next(model.parameters()).device), path) - 0.3).square().mean()
