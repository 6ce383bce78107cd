"""What programs do with their models. Each case returns its numbers, and the models that should be paged."""

import copy
import os
import tempfile
import traceback
from concurrent.futures import ThreadPoolExecutor

import diffusers
import peft
import torch
import transformers
from torch import nn

import offload_core
from accelerators import get_accelerator
from tests.core.support import is_paged, mlp, plain, train

CASES = {}


def case(function):
    CASES[function.__name__] = function


def load(folder, **options):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, use_kernels=False, **options)


def language_loss(model, step):
    tokens = torch.randint(200, (2, 16)).to(model.device)
    return model(tokens, labels=tokens).loss


def tune(model, loss_of=language_loss):
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    return train(model.train(), torch.optim.AdamW(weights), loss_of, steps=2, clip=0.1)


@case
def loaded_and_moved(folder, device):
    model = load(folder)
    assert model.device.type == "cpu"
    weight = model.to(device).lm_head.weight
    assert not is_paged(weight) or weight._handle.untouched_origin(), "it has been copied"
    numbers = tune(model)
    language_loss(model, 0).backward()
    torch.optim.AdamW(model.parameters()).step()
    assert not is_paged(weight) or weight._handle.pending, "its update has not been put off"
    return numbers, [model]


@case
def loaded_and_left_on_the_host(folder, device):
    model = load(folder)
    return tune(model), [model]


@case
def cast_as_it_is_loaded(folder, device):
    model = load(folder, dtype=torch.bfloat16).to(device)
    return tune(model), [model]


@case
def with_a_device_map(folder, device):
    model = load(folder, device_map={"": device})
    assert model.device == device
    return tune(model), [model]


@case
def with_a_new_head(folder, device):
    model = transformers.AutoModelForTokenClassification.from_pretrained(
        folder, num_labels=300, use_kernels=False
    ).to(device)
    return tune(model), [model]


@case
def with_a_copy_for_reference(folder, device):
    model = load(folder)
    reference = copy.deepcopy(model).to(device)
    return [tune(model.to(device)), language_loss(reference, 0)], [model, reference]


@case
def with_lora(folder, device):
    config = peft.LoraConfig(r=64, target_modules="all-linear")
    model = peft.get_peft_model(load(folder).to(device), config)
    numbers = tune(model)
    merged = model.merge_and_unload()
    tokens = merged.generate(torch.tensor([[1, 2, 3]], device=device), max_new_tokens=4, do_sample=False)
    return [numbers, tokens], [merged]


@case
def loaded_in_a_thread(folder, device):
    with ThreadPoolExecutor() as pool:
        model = pool.submit(lambda: load(folder).to(device)).result()
    return tune(model), [model]


@case
def built_and_moved_after_its_optimizer(folder, device):
    model = mlp()
    optimizer = torch.optim.AdamW(model.parameters())
    return train(model.to(device), optimizer), [model]


@case
def moved_there_and_back(folder, device):
    model = mlp().to(device, torch.float64).float()
    optimizer = torch.optim.AdamW(model.parameters())
    first = train(model, optimizer)
    on_host = model.cpu()(torch.ones(128))
    return [first, on_host, train(model.to(device), optimizer)], [model]


@case
def what_needs_plain_weights_keeps_them(folder, device):
    scripted, unmoved, small = torch.jit.script(mlp()).to(device), mlp(), nn.Linear(8, 8).to(device)
    with torch.device("meta"):
        empty = mlp().to("meta")
    assert not any(is_paged(w) for model in (scripted, unmoved, small, empty) for w in model.parameters())
    assert not is_paged(mlp().share_memory().to("cpu")[0][0].weight)
    return scripted(torch.ones(128, device=device)), []


@case
def with_an_engine_of_its_own(folder, device):
    with offload_core.Engine(host_memory="1MiB", accelerator=device.type) as engine:
        models = [engine.from_pretrained(folder), engine.offload(load(folder).to(device))]
        assert all(model.lm_head.weight._handle.pager is engine._pager for model in models)
        return [tune(model) for model in models], []


@case
def a_diffusion_pipeline(folder, device):
    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"]}
    unet = diffusers.UNet2DModel(sample_size=4, block_out_channels=[64], layers_per_block=1, **blocks)
    with tempfile.TemporaryDirectory() as saved:
        diffusers.DDPMPipeline(unet, diffusers.DDPMScheduler()).save_pretrained(saved)
        pipeline = diffusers.DDPMPipeline.from_pretrained(saved)
        was_paged = is_paged(pipeline.unet.mid_block.resnets[0].conv1.weight)
        assert was_paged == ("OFFLOAD_RUN" in os.environ)
        image = pipeline.to(device)(num_inference_steps=2, output_type="np").images
    return torch.tensor(image), [pipeline.unet]


def outcome_of(name, folder, device):
    torch.manual_seed(0)
    numbers, models = CASES[name](folder, device)
    large = [weight for model in models for weight in model.parameters() if weight.nbytes >= 1 << 16]
    return plain(numbers), [is_paged(weight) for weight in large]


def outcomes(folder):
    results = {}
    for name in CASES:
        try:
            results[name] = outcome_of(name, folder, get_accelerator().device)
        except Exception:
            results[name] = traceback.format_exc()
    return results
