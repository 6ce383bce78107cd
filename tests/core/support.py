"""Plain PyTorch is the oracle: helpers that run one thing with and without an engine, and compare."""

import copy
import functools
import json
import random
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import offload_core
from offload_core._paging.arena import Arena
from offload_core._tensor.paged import PagedTensor

KIB, MIB = 1 << 10, 1 << 20
ROOT = Path(__file__).parents[2]
PREAMBLE = "import json, sys, torch, offload_core\nfrom tests.core.support import *\n"

# Unfused, it rounds as torch.optim.AdamW does by default.
adamw = functools.partial(offload_core.AdamW, fused=False)


def sample_and_whole(name, sample, whole):
    """A long sweep runs whole only in `make test-all`."""
    return pytest.mark.parametrize(name, [sample, pytest.param(whole, marks=pytest.mark.slow)])


def is_paged(tensor):
    return isinstance(tensor, PagedTensor)


def plain(value):
    """A copy that is neither paged nor on a device, through any nesting."""
    if isinstance(value, torch.Tensor):
        return torch.empty(value.shape, dtype=value.dtype).copy_(value.detach())
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    return [plain(item) for item in value] if isinstance(value, list | tuple) else value


def assert_same(actual, expected, tolerance=0.0):
    """Bit for bit by default. A real device rounds differently from the host, where the optimizer runs."""
    if torch.cuda.is_initialized() or torch.xpu.is_initialized():
        tolerance = max(tolerance * 10, 1e-3)
    torch.testing.assert_close(
        plain(actual), plain(expected), rtol=tolerance, atol=tolerance, equal_nan=False
    )


def paged(engine, tensor):
    """A paged tensor with these values, which needs no gradient."""
    return engine.offload(nn.ParameterList([nn.Parameter(tensor.clone(), requires_grad=False)]))[0].detach()


def twins(engine, model):
    """The model as plain PyTorch has it, and a paged copy."""
    return copy.deepcopy(model).to(engine.device), engine.offload(copy.deepcopy(model))


def mlp(layers=4, width=128):
    return nn.Sequential(*(nn.Sequential(nn.Linear(width, width), nn.Tanh()) for _ in range(layers)))


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(128, 128)
        self.first, self.second, self.head = (nn.Linear(128, 128, bias=False) for _ in range(3))
        self.head.weight = self.embedding.weight

    def forward(self, x):
        return self.head(self.second(self.first(self.embedding(x.argmax(-1)))))


def random_input(model, *shape):
    return torch.randn(*shape).to(next(model.parameters()).device)


def regression_loss(model, step, width=128):
    return (model(random_input(model, 8, width)) - 0.3).square().mean()


def train(model, optimizer, loss_of=regression_loss, steps=3, clip=None):
    """Everything that training leaves behind, for `assert_same`."""
    torch.manual_seed(1)
    losses = []
    for step in range(steps):
        optimizer.zero_grad()
        loss = loss_of(model, step)
        loss.backward()
        if clip is not None:
            losses.append(nn.utils.clip_grad_norm_(model.parameters(), clip))
        optimizer.step()
        losses.append(loss)
    return plain({"losses": losses, **outcome(model, optimizer)})


def noisy_loss(model):
    """Draws from every generator."""
    weight = next(model.parameters())
    batch = torch.randn(8, 128).to(weight.device, weight.dtype) * (random.random() + np.random.normal())
    return nn.functional.dropout(model(batch), 0.2).float().square().mean()


def advance(model, optimizer, steps, scheduler=None):
    for _ in range(steps):
        noisy_loss(model).backward()
        optimizer.step()
        optimizer.zero_grad()
        if scheduler is not None:
            scheduler.step()
    return plain(outcome(model, optimizer))


def outcome(model, optimizer):
    return {
        "weights": dict(model.state_dict()),
        "gradients": {name: p.grad for name, p in model.named_parameters() if p.grad is not None},
        "state": optimizer.state_dict()["state"],
    }


def assert_trains_alike(
    engine, model, loss_of=regression_loss, optimizer=torch.optim.AdamW, tolerance=0.0, **loop
):
    reference, offloaded = twins(engine, model)
    expected = train(reference, optimizer(reference.parameters()), loss_of, **loop)
    actual = train(offloaded, optimizer(offloaded.parameters()), loss_of, **loop)
    assert_same(actual, expected, tolerance)
    return offloaded


def file_of(folder, part):
    (path,) = folder.glob(f"{part}-*.safetensors")
    return path


def hit_rate(engine, work):
    before = engine.stats()
    work()
    after = engine.stats()
    hits = after.prefetch_hits - before.prefetch_hits
    return hits / (hits + after.prefetch_misses - before.prefetch_misses)


def poison_frames(assign=setattr):
    """Fills frames as they are freed. All ones is NaN in every float type, so a late look at one shows."""
    free = Arena.free

    def poisoning_free(arena, frame):
        if not (frame.page.upload or frame.page.download):  # a copy may still be using it
            frame.first_bytes(frame.nbytes).fill_(255)
        return free(arena, frame)

    assign(Arena, "free", poisoning_free)


def sabotage(monkeypatch, owner, name, call_number, action):
    real, calls = getattr(owner, name), iter(range(1, 1 << 30))

    def sabotaged(*args, **kwargs):
        result = real(*args, **kwargs)
        if next(calls) == call_number:
            action()
        return result

    monkeypatch.setattr(owner, name, sabotaged)


def press_ctrl_c():
    signal.raise_signal(signal.SIGINT)


def kernel_figure(file, name):
    """A counter from /proc/self, in bytes."""
    for line in Path("/proc/self", file).read_text().splitlines():
        if line.startswith(f"{name}:"):
            return int(line.split()[1]) * (KIB if line.endswith("kB") else 1)
    raise KeyError(name)


def reset_peak_memory():
    """Returns what is resident now, which the peak restarts from."""
    Path("/proc/self/clear_refs").write_text("5")
    return kernel_figure("status", "VmRSS")


def peak_memory():
    return kernel_figure("status", "VmHWM")


def run_script(source, *arguments):
    """Run in a new process, where the kernel's counters see nothing else. Returns the JSON on its last line."""
    command = [sys.executable, "-c", PREAMBLE + textwrap.dedent(source), *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, cwd=ROOT, check=False)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout.splitlines()[-1])
