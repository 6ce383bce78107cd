"""Ordinary scripts for accelerate and the Trainer. Each returns its losses."""

import json
import os
import runpy
import sys
import tempfile

import accelerate
import torch
import transformers

ROWS = [{"input_ids": tokens, "labels": tokens} for tokens in (torch.arange(16 * 24) * 7 % 200).view(24, 16)]


def load(folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    assert (type(model.lm_head.weight) is not torch.nn.Parameter) == ("OFFLOAD_RUN" in os.environ)
    return model


def with_accelerate(folder):
    accelerator, model = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=2), load(folder)
    optimizer, batches = torch.optim.AdamW(model.parameters()), torch.utils.data.DataLoader(ROWS, 3)
    model, optimizer, batches = accelerator.prepare(model, optimizer, batches)
    losses = []
    for batch in batches:
        with accelerator.accumulate(model):
            accelerator.backward(loss := model(**batch).loss)
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
            optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def with_a_trainer(folder):
    model = load(folder)
    with tempfile.TemporaryDirectory() as output:
        steps = {"max_steps": 3, "per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
        arguments = transformers.TrainingArguments(
            output, use_cpu=True, learning_rate=1e-3, logging_steps=1, save_strategy="no", **steps
        )
        trainer = transformers.Trainer(model, arguments, train_dataset=ROWS)
        trainer.train()
    return [entry["loss"] for entry in trainer.state.log_history[:-1]]


def as_main(module, *words):
    sys.argv = [module, *words]
    runpy.run_module(module, run_name="__main__")


if __name__ == "__main__":
    losses = with_accelerate(sys.argv[1]) + with_a_trainer(sys.argv[1])
    if os.environ.get("RANK", "0") == "0":
        with open(sys.argv[2], "w") as file:
            json.dump(losses, file)
