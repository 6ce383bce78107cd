"""An ordinary training step and evaluation, on the public API."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

from offload_core import AdamW, OffloadError
from offload_core._cli.data.dataset import batched
from offload_core._cli.data.tokens import IGNORED, Example
from offload_core._cli.finetune.group import Group
from offload_core._cli.jobs import Finetune


class Step(NamedTuple):
    loss: float
    gradient_norm: float
    learning_rate: float
    tokens: int


@dataclass
class Trainer:
    """Every rank is given the same examples, and takes its share. Each target token weighs the same."""

    model: Any
    optimizer: AdamW
    device: torch.device
    job: Finetune
    group: Group
    total_steps: int

    def step(self, examples: list[Example], number: int) -> Step:
        targets, own_loss = _count_targets(examples), 0.0
        self.model.train()
        for batches in batched(batched(examples, self.job.batch_size), self.group.size):
            # At the end of an epoch, a rank with no share keeps in step with the others all the same.
            batch = batches[self.group.rank] if self.group.rank < len(batches) else []
            share = self._mean_loss(batch or examples[:1]) * (_count_targets(batch) / targets)
            (share * self.group.size).backward()  # the engine averages the ranks' gradients
            own_loss += share.item()
        loss = sum(self.group.gather(own_loss))
        limit = self.job.max_grad_norm or math.inf
        norm = torch.nn.utils.clip_grad_norm_(self.model.parameters(), limit).item()
        # Or the next checkpoint would replace a good one with weights that are NaN.
        self.group.each(lambda: check_finite(number, loss=loss, gradient=norm))
        (options,) = self.optimizer.param_groups
        peak = options["lr"]
        options["lr"] = rate = peak * _schedule(self.job, number - 1, self.total_steps)
        self.optimizer.step()
        options["lr"] = peak  # which is what a checkpoint holds
        self.optimizer.zero_grad()
        return Step(loss, norm, rate, sum(len(example.tokens) for example in examples))

    @torch.no_grad()
    def evaluate(self, examples: Iterable[Example]) -> float:
        """The mean loss of a target token."""
        self.model.eval()
        own_sum, targets = 0.0, 0
        for joined in batched(examples, self.job.batch_size * self.group.size):
            batch = joined[self.group.rank :: self.group.size]
            # A rank with no share of the last batch keeps in step with the others all the same.
            own_sum += self._mean_loss(batch or joined[:1]).item() * _count_targets(batch)
            targets += _count_targets(joined)
        return sum(self.group.gather(own_sum)) / targets

    def _mean_loss(self, batch: Sequence[Example]) -> torch.Tensor:
        def padded(rows: Iterable[Any], filler: int) -> torch.Tensor:
            tensors = [torch.as_tensor(row).long() for row in rows]
            return pad_sequence(tensors, batch_first=True, padding_value=filler).to(self.device)

        # The padding comes last, so no real token sees it, and it needs no mask.
        tokens = padded((example.tokens for example in batch), 0)
        return next_token_loss(self.model, tokens, padded((example.labels for example in batch), IGNORED))


def next_token_loss(model: Any, tokens: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    """Not the model's own loss: some shift the labels by one token, and some expect that of the caller."""
    logits = model(input_ids=tokens, attention_mask=torch.ones_like(tokens), use_cache=False).logits
    targets = functional.pad(labels[:, 1:], (0, 1), value=IGNORED)
    return functional.cross_entropy(logits.flatten(0, 1).float(), targets.flatten(), ignore_index=IGNORED)


def _schedule(job: Finetune, done: int, total: int) -> float:
    """The share of the peak learning rate for the next step, as under transformers' schedulers of these names."""
    warmup = job.warmup_steps
    if warmup < 1:
        warmup = math.ceil(warmup * total)
    if done < warmup:
        return done / warmup
    progress = (done - warmup) / (total - warmup)
    if job.lr_scheduler_type == "cosine":
        return (1 + math.cos(math.pi * progress)) / 2
    return 1 - progress if job.lr_scheduler_type == "linear" else 1


def _count_targets(examples: Iterable[Example]) -> int:
    return sum(example.target_count for example in examples)


def check_finite(step: int, **values: float) -> None:
    for what, value in values.items():
        if not math.isfinite(value):
            raise OffloadError(f"The {what} became {value} at step {step}. Try a lower --learning-rate.")
