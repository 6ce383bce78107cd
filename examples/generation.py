"""Generate text with a model that is larger than its cache."""

import argparse

from transformers import AutoTokenizer, TextStreamer

import offload_core

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", nargs="?", default="distilbert/distilgpt2")
parser.add_argument("--host-memory", default="128MiB")
parser.add_argument("--prompt", default="Virtual memory is")
options = parser.parse_args()

tokenizer = AutoTokenizer.from_pretrained(options.model)

# Safetensors weights are read where they lie, so this needs no swap space.
with offload_core.Engine(host_memory=options.host_memory) as engine:
    model = engine.from_pretrained(options.model)
    inputs = tokenizer(options.prompt, return_tensors="pt").to(engine.device)
    model.generate(**inputs, max_new_tokens=20, do_sample=False, streamer=TextStreamer(tokenizer))
    print(f"{engine.stats().bytes_read:,} bytes were read from disk")
