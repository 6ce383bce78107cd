"""Two ranks that share one device must match one plain process. `make gpu-check` runs this over NCCL.

Usage: python -m tests.ranks.one_device [CASE ...]
"""

import faulthandler
import os
import sys
import tempfile
import time

import torch
import torch.distributed as dist
from torch import nn

import accelerators
import offload_core

RANKS, STEPS, LAYERS, WIDTH = 2, 3, 8, 131
# Less than one rank's state, so that shards are on the device, on the host and on disk.
BUDGETS = {"host_memory": "256KiB", "device_memory": "1MiB", "min_paged_bytes": "4KiB"}
CASE_SECONDS = 90

# In the last three, rank 0 alone reads all state after each step, while rank 1 is already in that collective.
CASES = ("plain", "own-collectives", "different-paths", "barrier", "all-reduce", "async-all-reduce")


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.ModuleList(
            nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.LayerNorm(WIDTH)) for _ in range(LAYERS)
        )

    def forward(self, values, skipped=(), add_up=None):
        for index, layer in enumerate(self.layers):
            if index not in skipped:
                values = values + layer(values).tanh()
            if add_up:
                add_up(values.detach().square().mean())
        return values


def state_of(model, optimizer):
    tensors = dict(model.state_dict())
    for index, state in optimizer.state_dict()["state"].items():
        tensors |= {f"{index}.{name}": state[name] for name in ("exp_avg", "exp_avg_sq")}
    return {name: torch.empty(tensor.shape).copy_(tensor) for name, tensor in tensors.items()}


def train(case, model, optimizer, device, rank=None):
    """Returns all that was seen. Without a rank, one process does the work of both."""
    seen, sums, work = {}, [], None

    def add_up(value):
        sums.append(value)
        if rank is not None:
            dist.all_reduce(value)

    ranks = range(RANKS) if rank is None else [rank]
    batches = torch.randn(STEPS, RANKS, 2, 5, WIDTH, generator=torch.Generator().manual_seed(1)).to(device)
    for step, batch in enumerate(batches):
        losses = []
        for each in ranks:
            skipped = {step + each, LAYERS - 1 - 2 * each} if case == "different-paths" else ()
            output = model(batch[each, 0], skipped, add_up if case == "own-collectives" else None)
            losses.append((output - batch[each, 1]).square().mean())
        if work:
            work.wait()
        torch.stack(losses).mean().backward()
        seen[f"norm {step}"] = nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        optimizer.zero_grad()

        if case in CASES[-3:] and rank != 1:
            seen[f"state {step}"] = state_of(model, optimizer)
        if case == "barrier" and rank is not None:
            dist.barrier()
        elif case in ("own-collectives", "all-reduce", "async-all-reduce"):
            seen[f"loss {step}"] = total = sum(losses).detach().clone()
            if rank is not None:
                work = dist.all_reduce(total, async_op=case == "async-all-reduce")
    if work:
        work.wait()
    if case == "own-collectives":
        seen["sums"] = torch.stack(sums).view(STEPS, len(ranks), LAYERS).sum(1)
    return {**seen, "state": state_of(model, optimizer)}


def check(case, partition_weights, accelerator, rank, folder):
    settings, device = {"lr": 1e-2, "eps": 1e-3}, accelerator.device
    plain = Model().to(device)
    want = train(case, plain, torch.optim.AdamW(plain.parameters(), **settings), device)
    with offload_core.Engine(
        nvme_path=folder, accelerator=accelerator, partition_weights=partition_weights, **BUDGETS
    ) as engine:
        model = engine.offload(Model())
        got = train(case, model, offload_core.AdamW(model.parameters(), **settings), device, rank)
        want = {name: value for name, value in want.items() if rank == 0 or not name.startswith("state ")}
        torch.testing.assert_close(got, want, rtol=1e-5, atol=1e-5, check_device=False)


def run_rank(rank, accelerator_name, cases, folder):
    # NCCL refuses two ranks on one GPU, unless each poses as a machine of its own.
    os.environ.update(NCCL_HOSTID=f"rank{rank}", NCCL_SOCKET_IFNAME="lo", GLOO_SOCKET_IFNAME="lo")
    os.environ.update(NCCL_P2P_DISABLE="1", NCCL_SHM_DISABLE="1", NCCL_IB_DISABLE="1")
    torch.set_num_threads(1)
    accelerator = accelerators.resolve_accelerator(accelerator_name)
    backend = accelerator.collective_backend
    device_id = None if backend == "gloo" else accelerator.device
    dist.init_process_group(
        backend, f"file://{folder}/store", rank=rank, world_size=RANKS, device_id=device_id
    )
    for case in cases:
        for partition_weights in (True, False):
            # A hang ends with every thread's stack.
            faulthandler.dump_traceback_later(CASE_SECONDS, exit=True)
            title, began = f"{case}, partition_weights={partition_weights}", time.monotonic()
            if rank == 0:
                print(f"{backend}: {title}\n", end="", flush=True)
            check(case, partition_weights, accelerator, rank, folder)
            print(f"    rank {rank} is right, after {time.monotonic() - began:.1f} s\n", end="", flush=True)
    accelerator.synchronize()
    dist.destroy_process_group()
    faulthandler.cancel_dump_traceback_later()


def main(accelerator_name, cases=CASES, start_method="spawn"):
    """Raises if a rank fails, hangs or is killed."""
    if unknown := set(cases) - set(CASES):
        raise SystemExit(f"There is no case {', '.join(sorted(unknown))}. Choose from {', '.join(CASES)}.")
    with tempfile.TemporaryDirectory() as folder:
        arguments = accelerator_name, cases, folder
        torch.multiprocessing.start_processes(run_rank, arguments, RANKS, start_method=start_method)


if __name__ == "__main__":
    main(accelerators.get_accelerator().name, sys.argv[1:] or CASES)
