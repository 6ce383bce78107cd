"""Draw an image with a diffusers pipeline that is larger than its cache."""

import argparse
from pathlib import Path

import torch

import offload_core

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", nargs="?", default="segmind/tiny-sd")
parser.add_argument("--host-memory", default="512MiB")
parser.add_argument("--prompt", default="a red fox")
parser.add_argument("--steps", type=int, default=20)
parser.add_argument("--dtype", default="float32", choices=["float32", "bfloat16", "float16"])
parser.add_argument("--lora", help="a LoRA's file, folder or name")
parser.add_argument("--output", type=Path, default="build/diffusion.png")
options = parser.parse_args()

# The text encoders, the denoiser and the autoencoder share the one cache.
with offload_core.Engine(host_memory=options.host_memory) as engine:
    pipe = engine.from_pretrained(options.model, dtype=getattr(torch, options.dtype))
    if options.lora:
        pipe.load_lora_weights(options.lora)
    generator = torch.Generator().manual_seed(0)
    (image,) = pipe(options.prompt, num_inference_steps=options.steps, generator=generator).images
    print(f"{engine.stats().bytes_read:,} bytes were read from disk")

options.output.parent.mkdir(parents=True, exist_ok=True)
image.save(options.output)
print(f"Saved {options.output}")
