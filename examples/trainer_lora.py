"""Train LoRA adapters with the transformers Trainer, while the frozen weights stay on disk."""

import argparse
from pydoc_data.topics import topics

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoTokenizer, Trainer, TrainingArguments

import offload_core

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", nargs="?", default="distilbert/distilgpt2")
parser.add_argument("--host-memory", default="128MiB")
parser.add_argument("--nvme-path")
parser.add_argument("--output", default="build/trainer-lora")
options = parser.parse_args()

# Sixteen sequences from Python's language reference.
tokenizer = AutoTokenizer.from_pretrained(options.model)
tokens = tokenizer.encode(topics["assignment"], max_length=1024, truncation=True)
rows = [{"input_ids": row, "labels": row} for row in torch.tensor(tokens).view(16, 64)]

with offload_core.Engine(options.nvme_path, options.host_memory) as engine:
    model = engine.from_pretrained(options.model, dtype=torch.float32)
    torch.manual_seed(0)
    model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear"))
    arguments = TrainingArguments(
        options.output, num_train_epochs=1, per_device_train_batch_size=2, learning_rate=1e-3, logging_steps=1
    )
    trainer = Trainer(model, arguments, train_dataset=rows)
    trainer.train()
    print(f"{engine.stats().bytes_read:,} bytes were read from disk")
    trainer.save_model()
