"""One system on one workload, in a process of its own. compare.py starts it, and asks for one unit of work at a time.

It also runs in the peers' environment, so it imports only what its system needs.
"""

import itertools
import json
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
import transformers

LEARNING_RATE = 1e-4
GENERATED_TOKENS = 8
PAGE_BYTES = 16 << 20


def counter(file, name):
    lines = Path("/proc/self", file).read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(f"{name}:"))


def load(job, loader=transformers.AutoModelForCausalLM.from_pretrained, **options):
    model = loader(job["path"], dtype=getattr(torch, job["dtype"]), **options).eval()  # no dropout
    if job["lora"]:
        import peft

        torch.manual_seed(0)
        model = peft.get_peft_model(model, peft.LoraConfig(r=8, target_modules="all-linear")).eval()
    return model


def ordinary_loop(job, model, optimizer):
    def step(tokens):
        loss = model(input_ids=tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        if job["clip"]:
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return step


def generation(model):
    def generate(tokens):
        length = {"min_new_tokens": GENERATED_TOKENS, "max_new_tokens": GENERATED_TOKENS}
        return model.generate(tokens, do_sample=False, pad_token_id=0, **length).sum().item()

    return generate


def trainable(model):
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


def pytorch(job):
    model = load(job)
    if job["generate"]:
        return generation(model)
    return ordinary_loop(job, model, torch.optim.AdamW(trainable(model), lr=LEARNING_RATE, fused=True))


def pytorch_beside_io(job):
    """The least necessary disk traffic beside a step, with no engine. It ends when both have."""
    import aio_kernels

    step, queue = pytorch(job), aio_kernels.IoQueue()
    file = aio_kernels.File.temporary(job["folder"])
    file.allocate(0, job["least_bytes"] + PAGE_BYTES)
    frames = aio_kernels.locked_empty(job["budget"]).random_().split(PAGE_BYTES)

    def move_bytes():
        for offset, frame in zip(range(0, job["least_bytes"], PAGE_BYTES), itertools.cycle(frames)):
            queue.write(file, offset, frame).wait()
            queue.read(file, offset, frame).wait()

    def step_beside_io(tokens):
        with ThreadPoolExecutor(1) as pool:
            moving = pool.submit(move_bytes)
            loss = step(tokens)
            moving.result()
        return loss

    return step_beside_io


def ours(job):
    import offload_core

    engine = offload_core.Engine(job["folder"], job["budget"], **job["engine_options"])
    model = load(job, engine.from_pretrained)
    if job["generate"]:
        return generation(model)
    optimizer = offload_core.AdamW(
        trainable(model), lr=LEARNING_RATE, step_in_backward=job["step_in_backward"]
    )
    return ordinary_loop(job, model, optimizer)


def deepspeed_nvme(job):
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="29571", RANK="0", LOCAL_RANK="0", WORLD_SIZE="1")
    os.environ["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}"  # for ninja
    import deepspeed
    from transformers.integrations import HfDeepSpeedConfig

    nvme = {"device": "nvme", "nvme_path": job["folder"]}
    # The leanest of five configurations that ran, all equally fast. A buffer must hold the largest tensor.
    config = {
        "train_micro_batch_size_per_gpu": job["batch"],
        "gradient_clipping": float(job["clip"]),
        "aio": {"block_size": 1 << 20, "queue_depth": 32, "intra_op_parallelism": 2},
        "zero_optimization": {
            "stage": 3,
            "sub_group_size": 1e7,
            "reduce_bucket_size": 1e7,
            "stage3_max_reuse_distance": 0,
            "stage3_prefetch_bucket_size": 0,
            "offload_param": {**nvme, "max_in_cpu": 0, "buffer_count": 3, "buffer_size": 40_960_000},
        },
    }
    if not job["generate"]:
        config["optimizer"] = {"type": "AdamW", "params": {"lr": LEARNING_RATE, "weight_decay": 0.01}}
        config["zero_optimization"]["offload_optimizer"] = {**nvme, "buffer_count": 4}
    job["kept alive"] = HfDeepSpeedConfig(config)
    model = load(job)
    engine = deepspeed.initialize(model=model, model_parameters=trainable(model), config=config)[0]
    engine.module.eval()
    if job["generate"]:
        return generation(engine.module)

    def step(tokens):
        loss = engine(input_ids=tokens, labels=tokens, use_cache=False).loss
        engine.backward(loss)
        engine.step()
        return loss.item()

    return step


def accelerate_disk(job):
    """With the page cache emptied for each token, as it would be for a model larger than RAM."""
    from accelerate import disk_offload

    model = disk_offload(load(job), job["folder"], execution_device="cpu")
    os.sync()

    def empty_page_cache(*_):
        began = time.perf_counter()
        for path in Path(job["folder"]).glob("*.dat"):
            with path.open("rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        job["uncounted seconds"] += time.perf_counter() - began

    model.register_forward_pre_hook(empty_page_cache)
    return generation(model)


SYSTEMS = {
    "pytorch": pytorch,
    "pytorch beside I/O": pytorch_beside_io,
    "ours": ours,
    "deepspeed": deepspeed_nvme,
    "accelerate": accelerate_disk,
}


def main():
    job = json.loads(sys.argv[1])
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # libraries print
    # MKL's first call of each can be inexact if several threads make it at once (pytorch/pytorch#188792).
    for function in (torch.cos, torch.exp, torch.log, torch.sin, torch.sqrt, torch.tanh):
        function(torch.ones(1))
    work = SYSTEMS[job["system"]](job)
    data = torch.Generator().manual_seed(0)
    for _ in sys.stdin:
        tokens = torch.randint(32000, (job["batch"], job["tokens"]), generator=data)
        job["uncounted seconds"] = 0
        read, written, began = counter("io", "read_bytes"), counter("io", "write_bytes"), time.perf_counter()
        result = work(tokens)
        reply = {
            "seconds": time.perf_counter() - began - job["uncounted seconds"],
            "result": result,
            "read": counter("io", "read_bytes") - read,
            "written": counter("io", "write_bytes") - written,
            "peak": counter("status", "VmHWM") << 10,
        }
        print(json.dumps(reply), file=replies, flush=True)


if __name__ == "__main__":
    main()
