"""Ranks that start their own process group, and train only one of their models together."""

import functools

import torch
import torch.distributed as dist
import transformers
from torch import nn

from tests.run.programs.trainers import with_a_trainer


def loss_of(model):
    tokens = torch.randint(200, (2, 16))
    return model(tokens, labels=tokens).loss


def train(model, steps, by_hand=False):
    optimizer, losses = torch.optim.AdamW(model.parameters()), []
    for _ in range(steps):
        (loss := loss_of(model)).backward()
        for weight in model.parameters() if by_hand else ():
            dist.all_reduce(weight.grad)
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def train_wrapped(model, steps, **options):
    return train(nn.parallel.DistributedDataParallel(model, **options), steps)


def main(folder):
    load = functools.partial(transformers.AutoModelForCausalLM.from_pretrained, folder)
    together = load()
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    torch.manual_seed(rank)
    numbers = train(load(), steps=1 + rank)  # each its own
    if rank == 0:
        numbers.append(loss_of(load()).item())
    dist.barrier()
    numbers += train(load(), steps=2, by_hand=True)
    alone = [dist.new_group([number]) for number in range(2)][rank]
    numbers += train_wrapped(load(), steps=2, process_group=alone)
    numbers += with_a_trainer(folder)
    numbers += train_wrapped(together, steps=2)
    if rank == 0:
        numbers.append(loss_of(together).item())
    dist.barrier()
    dist.destroy_process_group()
    if rank == 0:
        together.save_pretrained("tuned")
        numbers.append(loss_of(type(together).from_pretrained("tuned")).item())
    return numbers, getattr(together.lm_head.weight, "_sharing", None) is not None
