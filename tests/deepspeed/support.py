from pathlib import Path

import torch
from torch import nn

import offload_core.deepspeed as deepspeed

SAMPLE = Path(__file__).with_name("ds_config.json")
WIDTH = 64
ADAM = {"type": "AdamW", "params": {"lr": 0.01}}
SGD = {"type": "SGD", "params": {"lr": 0.1, "momentum": 0.5}}
BF16, FP16 = {"enabled": True}, {"enabled": True, "initial_scale_power": 8}


def zero(stage=3, folder="swap"):
    """No buffers at all, which gives the least budget, and which DeepSpeed cannot run."""
    nvme = {"device": "nvme", "nvme_path": folder, "buffer_count": 0}
    return {
        "stage": stage,
        "stage3_param_persistence_threshold": 1000,
        "offload_param": {**nvme, "max_in_cpu": 0},
        "offload_optimizer": nvme,
    }


def config(**changes):
    base = {"train_micro_batch_size_per_gpu": 4, "optimizer": ADAM, "zero_optimization": zero()}
    return {**base, **changes}


def new_model(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh(), nn.Linear(WIDTH, WIDTH))


def start(model=None, **changes):
    return deepspeed.initialize(model=model or new_model(), config=config(**changes))[0]


def loss_of(model, number):
    weight = next(model.parameters())
    inputs = torch.randn(4, WIDTH, generator=torch.Generator().manual_seed(number))
    return (model(inputs.to(weight.device, weight.dtype)).float() - 1).square().mean()


def train(engine, numbers):
    losses = []
    for number in numbers:
        loss = loss_of(engine, number)
        engine.backward(loss)
        engine.step()
        losses.append(loss.item())
    return losses


def train_plainly(model, optimizer, batches, clipping=1.0):
    """The oracle. Each batch lists the numbers of its micro-batches."""
    for numbers in batches:
        for number in numbers:
            (loss_of(model, number) / len(numbers)).backward()
        nn.utils.clip_grad_norm_(model.parameters(), clipping)
        optimizer.step()
        optimizer.zero_grad()
    return model


def weights(model):
    return list(model.parameters())
