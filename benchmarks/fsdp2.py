"""A step on several ranks with everything in memory, against FSDP2's, interleaved in one run.

torchrun --standalone --nproc-per-node 2 -m benchmarks.fsdp2
"""

import argparse
import statistics
import tempfile
import time

import torch
import torch.distributed as dist
import transformers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import offload_core

WARM_STEPS = 3


def build(options: argparse.Namespace) -> transformers.LlamaForCausalLM:
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=options.vocabulary,
        hidden_size=options.width,
        intermediate_size=options.width * 11 // 4,
        num_hidden_layers=options.layers,
        num_attention_heads=options.width // 64,
        use_cache=False,
    )
    return transformers.LlamaForCausalLM(config)


def with_fsdp2(
    model: transformers.LlamaForCausalLM, device: torch.device, *, reshards: bool
) -> torch.nn.Module:
    mesh = init_device_mesh(device.type, (dist.get_world_size(),))
    for module in (*model.to(device).model.layers, model):
        fully_shard(module, mesh=mesh, reshard_after_forward=reshards)
    return model


def timed_step(
    model: torch.nn.Module, optimizer: torch.optim.Optimizer, tokens: torch.Tensor
) -> tuple[float, float]:
    dist.barrier()
    began = time.perf_counter()
    loss = model(tokens, labels=tokens).loss
    loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    value = loss.item()
    dist.barrier()
    return time.perf_counter() - began, value


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for name, default in {"layers": 6, "width": 512, "vocabulary": 4096, "tokens": 256, "steps": 15}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, offload_core.Engine(folder) as engine:
        systems = {
            "FSDP2": (with_fsdp2(build(options), engine.device, reshards=True), torch.optim.AdamW),
            "FSDP2, no resharding": (
                with_fsdp2(build(options), engine.device, reshards=False),
                torch.optim.AdamW,
            ),
            "ours, torch's AdamW": (engine.offload(build(options)), torch.optim.AdamW),
            "ours": (engine.offload(build(options)), offload_core.AdamW),
        }
        runs = {name: (model, make(model.parameters())) for name, (model, make) in systems.items()}
        results: dict[str, list[tuple[float, float]]] = {name: [] for name in runs}
        torch.manual_seed(dist.get_rank())
        for _ in range(WARM_STEPS + options.steps):
            tokens = torch.randint(options.vocabulary, (1, options.tokens), device=engine.device)
            for name, run in runs.items():
                results[name].append(timed_step(*run, tokens))
    seconds = {name: statistics.median(s for s, _ in steps[WARM_STEPS:]) for name, steps in results.items()}
    for name in results if dist.get_rank() == 0 else ():
        ratio, loss = seconds[name] / seconds["FSDP2"], results[name][-1][1]
        print(f"{name:22} {seconds[name]:.3f} s  {ratio:.2f} of FSDP2's step  last loss {loss:.5f}")


if __name__ == "__main__":
    main()
