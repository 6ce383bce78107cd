"""Fine-tune every weight of a language model with an ordinary training loop."""

import argparse
from pydoc_data.topics import topics

import torch
from transformers import AutoTokenizer

import offload_core

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", nargs="?", default="distilbert/distilgpt2")
parser.add_argument("--host-memory", default="128MiB")
parser.add_argument("--nvme-path")
parser.add_argument("--output", default="build/plain-loop")
options = parser.parse_args()

# Eight batches of two sequences, from Python's language reference.
tokenizer = AutoTokenizer.from_pretrained(options.model)
tokens = tokenizer.encode(topics["assignment"], max_length=1024, truncation=True)
batches = torch.tensor(tokens).view(8, 2, 64)

with offload_core.Engine(options.nvme_path, options.host_memory) as engine:
    model = engine.from_pretrained(options.model, dtype=torch.float32).train()
    optimizer = offload_core.AdamW(model.parameters(), lr=1e-4)
    for step, batch in enumerate(batches.to(engine.device), 1):
        loss = model(batch, labels=batch).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        print(f"step {step}: loss {loss.item():.4f}")
    print(f"{engine.stats().bytes_read:,} bytes were read from disk")
    model.save_pretrained(options.output)
    tokenizer.save_pretrained(options.output)
