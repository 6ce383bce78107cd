"""One DeepSpeed script, run under DeepSpeed and under offload_core.deepspeed, and the two results compared.

    python benchmarks/deepspeed_parity.py --peer-python .venv/peer/bin/python [--ranks 2] [--only NAME ...]

`--record FILE` also keeps DeepSpeed's results, which tests/deepspeed replays.
"""

import argparse
import importlib
import json
import math
import os
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from torch import nn

UPDATES = 12
VOCABULARY, WIDTH, TOKENS, MICRO_BATCH = 256, 128, 16, 2
# Of the loss. A half-precision weight that rounds the other way moves it by about one such unit.
TOLERANCES = {"fp32": 1e-4, "bf16": 2**-7, "fp16": 2**-10}
RATE_TOLERANCE = 1e-12

ADAM = {"type": "Adam", "params": {"lr": 3e-3, "weight_decay": 0.1}}
TORCH_ADAM = {"type": "AdamW", "params": {"lr": 3e-3, "torch_adam": True}}
WARMUP = {"warmup_min_lr": 1e-4, "warmup_max_lr": 3e-3, "warmup_num_steps": 4}
DECAY = {"type": "WarmupDecayLR", "params": {**WARMUP, "total_num_steps": 10}}
COSINE = {"total_num_steps": 10, "warmup_num_steps": 4, "warmup_min_ratio": 0.1, "cos_min_ratio": 0.05}
CYCLE = {"cycle_min_lr": 3e-4, "cycle_max_lr": 3e-3, "cycle_first_step_size": 3, "cycle_second_step_size": 5}
CYCLE_DECAY = {
    "cycle_second_stair_count": 2,
    "decay_step_size": 2,
    "decay_lr_rate": 0.5,
    "decay_mom_rate": 0.01,
}
RANGE = {"lr_range_test_min_lr": 5e-4, "lr_range_test_step_size": 3, "lr_range_test_staircase": True}
FP16 = {"enabled": True, "initial_scale_power": 21, "loss_scale_window": 2}


def scheduler(kind, **params):
    return {"scheduler": {"type": kind, "params": params}}


# Each has the stage, where the state goes, changes to the config, and changes to the loop.
CASES = {
    "warmup": (3, "nvme", scheduler("WarmupLR", **WARMUP), ()),
    "warmup-linear": (2, "cpu", scheduler("WarmupLR", warmup_num_steps=5, warmup_type="linear"), ()),
    "decay": (3, "nvme", {"scheduler": DECAY}, ("zero.Init",)),
    "cosine": (3, "cpu", scheduler("WarmupCosineLR", **COSINE), ("resume",)),
    "one-cycle": (1, "cpu", scheduler("OneCycle", **CYCLE, **CYCLE_DECAY), ()),
    "range-test": (2, "cpu", scheduler("LRRangeTest", **RANGE), ("zero_grad",)),
    "torch-scheduler": (
        0,
        None,
        {"optimizer": TORCH_ADAM, **scheduler("StepLR", step_size=4, gamma=0.5)},
        (),
    ),
    "l2-no-clipping": (
        3,
        "cpu",
        {"gradient_clipping": 0, "optimizer": {**ADAM, "params": {**ADAM["params"], "adam_w_mode": False}}},
        ("zero_grad",),
    ),
    "sgd": (
        2,
        None,
        {
            "optimizer": {"type": "SGD", "params": {"lr": 0.5, "momentum": 0.9}},
            "zero_allow_untested_optimizer": True,
        },
        ("loss.backward",),
    ),
    "own-optimizer": (3, "nvme", {"scheduler": DECAY}, ("DeepSpeedCPUAdam",)),
    "unused-block": (2, "cpu", {}, ("skip a block",)),
    "bf16": (3, "nvme", {"bf16": {"enabled": True}, "scheduler": DECAY}, ("zero.Init",)),
    "bf16-torch-adam": (2, None, {"bf16": {"enabled": True}}, ("torch.optim.AdamW",)),
    "bf16-fp32-sums": (3, "cpu", {"bf16": {"enabled": True}, "data_types": {"grad_accum_dtype": "fp32"}}, ()),
    "fp16": (3, "cpu", {"fp16": FP16, "scheduler": DECAY}, ()),
}


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.blocks = nn.ModuleList(
            nn.Sequential(
                nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 2 * WIDTH), nn.GELU(), nn.Linear(2 * WIDTH, WIDTH)
            )
            for _ in range(2)
        )
        self.head = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, tokens, depth):
        hidden = self.embedding(tokens)
        for block in list(self.blocks)[:depth]:
            hidden = hidden + block(hidden)
        targets = (tokens * 7 + 3) % VOCABULARY
        return nn.functional.cross_entropy(self.head(hidden).float().flatten(0, 1), targets.flatten())


def config_of(case, folder):
    stage, device, changes, _ = CASES[case]
    zero = {"stage": stage, "sub_group_size": 1e5, "stage3_param_persistence_threshold": 1e3}
    zero |= {"reduce_bucket_size": 1e6, "allgather_bucket_size": 1e6}
    if device:
        zero["offload_optimizer"] = {"device": device, "nvme_path": folder, "pin_memory": False}
    if device and stage == 3:
        zero["offload_param"] = {**zero["offload_optimizer"], "max_in_cpu": 0, "buffer_size": 65536}
    base = {"train_micro_batch_size_per_gpu": MICRO_BATCH, "gradient_accumulation_steps": 3}
    return {**base, "gradient_clipping": 0.5, "optimizer": ADAM, "zero_optimization": zero, **changes}


def start(deepspeed, case, folder):
    config, habits = config_of(case, folder), CASES[case][3]
    torch.manual_seed(0)
    with deepspeed.zero.Init(config_dict_or_path=config, enabled="zero.Init" in habits):
        model = Model()
    groups = [
        {"params": [weight for name, weight in model.named_parameters() if "bias" not in name]},
        {
            "params": [weight for name, weight in model.named_parameters() if "bias" in name],
            "weight_decay": 0,
        },
    ]
    optimizer = None
    if "DeepSpeedCPUAdam" in habits:
        optimizer = deepspeed.ops.adam.DeepSpeedCPUAdam(groups, betas=(0.8, 0.95), weight_decay=0.05)
    elif "torch.optim.AdamW" in habits:
        optimizer = torch.optim.AdamW(groups, lr=3e-3)
    data = torch.randint(VOCABULARY, (200, TOKENS), generator=torch.Generator().manual_seed(1))
    engine = deepspeed.initialize(model=model, model_parameters=groups, optimizer=optimizer, config=config)[0]
    # DeepSpeed's default is forked workers, which can die over what earlier cases left behind.
    return engine, engine.deepspeed_io(torch.utils.data.TensorDataset(data), num_local_io_workers=0)


def train(deepspeed, case, folder):
    """The script. `deepspeed` is the one import that differs."""
    habits = CASES[case][3]
    engine, loader = start(deepspeed, case, folder)
    record = {"losses": [], "rates": [], "norms": [], "scales": []}
    for (tokens,) in loader:
        depth = 1 if "skip a block" in habits and engine.global_steps % 2 else 2
        loss = engine(tokens.to(engine.device), depth)
        if "zero_grad" in habits:
            engine.zero_grad()
        if "loss.backward" in habits:
            loss.backward()
        else:
            engine.backward(loss)
        is_boundary = engine.is_gradient_accumulation_boundary()
        scale = engine.optimizer.cur_scale if engine.fp16_enabled() else None
        engine.step()
        # When its scale doubles, DeepSpeed's stage 3 unscales by the new one, and so halves the norm.
        has_same_scale = scale is None or scale == engine.optimizer.cur_scale
        record["losses"].append(loss.item())
        record["rates"] += engine.get_lr()
        if is_boundary and engine.zero_optimization_stage() and engine.was_step_applied() and has_same_scale:
            record["norms"].append(float(engine.get_global_grad_norm()))
        if is_boundary and engine.fp16_enabled():
            record["scales"].append(engine.optimizer.cur_scale)
        if is_boundary and "resume" in habits and engine.global_steps == UPDATES // 2:
            engine.save_checkpoint(f"{folder}/checkpoints")
            engine.destroy()
            engine = start(deepspeed, case, folder)[0]
            engine.load_checkpoint(f"{folder}/checkpoints")
        if engine.global_steps == UPDATES:
            break
    engine.destroy()
    return record


def precision_of(case):
    return next((name for name in ("bf16", "fp16") if name in CASES[case][2]), "fp32")


def differences(ours, theirs):
    """The largest of each kind: absolute for losses and rates, relative for norms and scales."""

    def largest(kind, is_relative=False):
        if len(ours[kind]) != len(theirs[kind]):
            return math.inf
        gaps = [abs(a - b) / (b if is_relative else 1) for a, b in zip(ours[kind], theirs[kind], strict=True)]
        return math.inf if any(map(math.isnan, gaps)) else max(gaps, default=0)

    return {kind: largest(kind, kind in ("norms", "scales")) for kind in theirs}


def agrees(case, gaps):
    is_close = max(gaps["losses"], gaps["norms"]) <= TOLERANCES[precision_of(case)]
    return is_close and gaps["rates"] <= RATE_TOLERANCE and gaps["scales"] == 0


def work(module, folder, cases):
    deepspeed = importlib.import_module(module)
    deepspeed.init_distributed()
    # DeepSpeed refuses fp16 on a CPU that has no instructions for it, though torch computes it on any.
    type(deepspeed.get_accelerator()).is_fp16_supported = lambda _: True
    records = {case: train(deepspeed, case, f"{folder}/{case}") for case in cases}
    Path(folder, f"rank{torch.distributed.get_rank()}.json").write_text(json.dumps(records))
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()


def launch(python, module, ranks, cases):
    """Each rank's records."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    environment = {
        **os.environ,
        "PATH": f"{Path(python).parent}:{os.environ['PATH']}",  # for ninja
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
        "GLOO_SOCKET_IFNAME": "lo",
        "WORLD_SIZE": str(ranks),
        "OMP_NUM_THREADS": "1",
    }
    with tempfile.TemporaryDirectory() as folder:
        command = [python, __file__, "--work", module, folder, "--only", *cases]
        workers = [
            subprocess.Popen(
                command, env={**environment, "RANK": rank, "LOCAL_RANK": rank}, stdout=sys.stderr
            )
            for rank in map(str, range(ranks))
        ]
        try:
            while None in (codes := [worker.poll() for worker in workers]) and not any(codes):
                time.sleep(0.2)
        finally:
            for worker in workers:  # the others would wait for one that failed
                worker.kill()
        if any(codes):
            sys.exit(f"The script failed under {module}.")
        return [json.loads(Path(folder, f"rank{rank}.json").read_text()) for rank in range(ranks)]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--peer-python", default=sys.executable, help="a Python that has DeepSpeed")
    parser.add_argument("--ranks", type=int, default=1)
    parser.add_argument("--only", nargs="+", choices=CASES, default=list(CASES), metavar="NAME")
    parser.add_argument("--record", type=Path)
    parser.add_argument("--work", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.work:
        return work(*options.work, options.only)
    theirs = launch(options.peer_python, "deepspeed", options.ranks, options.only)
    if options.record:
        options.record.write_text(json.dumps(theirs) + "\n")
    ours = launch(sys.executable, "offload_core.deepspeed", options.ranks, options.only)
    print(
        "| Case | Loss, first and last | Loss | Rate | Norm | Scale | Agrees |\n|---|---|---|---|---|---|---|"
    )
    verdicts = []
    for case in options.only:
        by_rank = [differences(mine[case], peer[case]) for mine, peer in zip(ours, theirs, strict=True)]
        gaps = {kind: max(each[kind] for each in by_rank) for kind in by_rank[0]}
        verdicts.append(agrees(case, gaps))
        first, *_, last = theirs[0][case]["losses"]
        cells = [
            case,
            f"{first:.2f}, {last:.2f}",
            *(f"{gap:.1e}" for gap in gaps.values()),
            str(verdicts[-1]),
        ]
        print(f"| {' | '.join(cells)} |")
    return not (verdicts and all(verdicts))


if __name__ == "__main__":
    sys.exit(main())
