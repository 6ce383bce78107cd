"""Builds, trains and saves a Llama of a billion parameters, and reports the peak resident memory of each phase.

Needs 21 GB of disk. Usage: python -m benchmarks.billion [--folder DIR] [--host-memory SIZE] [--steps N]
"""

import argparse
import tempfile
import time
from pathlib import Path

import torch
import transformers

import offload_core
from offload_core._process import peak_resident_bytes

CONFIG = transformers.LlamaConfig(
    vocab_size=32000,
    hidden_size=2048,
    intermediate_size=5632,
    num_hidden_layers=20,
    num_attention_heads=32,
    num_key_value_heads=4,
    use_cache=False,
)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", default=".")
    parser.add_argument("--host-memory", default="512MiB")
    parser.add_argument("--steps", type=int, default=3)
    options = parser.parse_args()
    began = time.perf_counter()

    def report(phase):
        nonlocal began
        print(
            f"{phase}: {time.perf_counter() - began:.1f} s, peak {peak_resident_bytes() >> 20} MiB",
            flush=True,
        )
        Path("/proc/self/clear_refs").write_text("5")
        began = time.perf_counter()

    with (
        tempfile.TemporaryDirectory(dir=options.folder) as folder,
        offload_core.Engine(folder, options.host_memory) as engine,
    ):
        torch.manual_seed(0)
        with engine.init():
            model = transformers.LlamaForCausalLM(CONFIG)
        model.gradient_checkpointing_enable()
        optimizer = offload_core.AdamW(model.parameters(), lr=1e-5)
        report(f"init of {model.num_parameters():,} parameters")
        tokens = torch.randint(CONFIG.vocab_size, (1, 128)).to(engine.device)
        for step in range(1, options.steps + 1):
            loss = model(input_ids=tokens, labels=tokens).loss
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            report(f"step {step}, loss {loss.item():.3f}")
        model.save_pretrained(folder)
        report("save")


if __name__ == "__main__":
    main()
