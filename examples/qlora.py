"""Train LoRA adapters over a model that is quantized to NF4 as it loads, and stays on disk packed."""

import argparse
from pydoc_data.topics import topics

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoTokenizer, BitsAndBytesConfig

import offload_core

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", nargs="?", default="distilbert/distilgpt2")
parser.add_argument("--host-memory", default="32MiB")
parser.add_argument("--nvme-path")
parser.add_argument("--output", default="build/qlora")
options = parser.parse_args()

# Sixteen sequences from Python's language reference.
tokenizer = AutoTokenizer.from_pretrained(options.model)
sequences = torch.tensor(tokenizer.encode(topics["assignment"], max_length=1024, truncation=True)).view(
    16, 64
)
nf4 = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)

with offload_core.Engine(options.nvme_path, options.host_memory) as engine:
    model = engine.from_pretrained(options.model, quantization_config=nf4, dtype=torch.float32)
    torch.manual_seed(0)
    model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear")).train()
    optimizer = offload_core.AdamW([weight for weight in model.parameters() if weight.requires_grad], lr=1e-3)
    for batch in sequences.to(engine.device).split(2):
        loss = model(input_ids=batch, labels=batch).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        print(f"loss {loss.item():.4f}")
    print(f"{engine.stats().bytes_read:,} bytes were read from disk")
    model.save_pretrained(options.output)
