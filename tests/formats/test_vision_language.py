"""Models that see images load, generate and train as they do in plain transformers."""

import copy

import peft
import pytest
import torch
import transformers
from transformers import AutoModelForImageTextToText

import offload_core
from tests.core.support import adamw, assert_same, is_paged, train

IMAGE, START = 100, 101
LAYER = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 1, "num_attention_heads": 4}
TEXT = LAYER | {
    "vocab_size": 128,
    "num_key_value_heads": 2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
VISION = LAYER | {"image_size": 8, "patch_size": 4}
# Each turns an image into four tokens. The first of a pair is its config, the second the shape of its pixels.
KINDS = {
    "llava": ({"text_config": TEXT, "vision_config": VISION, "vision_feature_layer": -1}, (1, 3, 8, 8)),
    "qwen2_5_vl": (
        {
            "text_config": TEXT | {"rope_parameters": {"rope_type": "default", "mrope_section": [2, 3, 3]}},
            "vision_config": {
                "depth": 1,
                "hidden_size": 64,
                "intermediate_size": 128,
                "num_heads": 4,
                "out_hidden_size": 64,
                "patch_size": 4,
                "spatial_merge_size": 1,
            },
            "vision_start_token_id": START,
        },
        (4, 96),
    ),
    "gemma3": (
        {"text_config": TEXT | {"head_dim": 16}, "vision_config": VISION, "mm_tokens_per_image": 4},
        (1, 3, 8, 8),
    ),
    "idefics3": (
        {"text_config": TEXT, "vision_config": VISION, "scale_factor": 1, "pad_token_id": 0},
        (1, 1, 3, 8, 8),
    ),
}


@pytest.fixture(
    scope="module", params=[pytest.param(k, marks=[pytest.mark.slow] * (k != "llava")) for k in KINDS]
)
def folder(request, tmp_path_factory):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(request.param, **copy.deepcopy(KINDS[request.param][0]))
    config.image_token_id = IMAGE
    model = AutoModelForImageTextToText.from_config(config)
    for weight in model.parameters():  # a projector may start as zeros, which would hide the image
        weight.data += 0.02 * torch.randn_like(weight)
    model.save_pretrained(folder := tmp_path_factory.mktemp(request.param))
    return folder


def inputs_for(model):
    kind, tokens = model.config.model_type, torch.tensor([[5, START, *[IMAGE] * 4, 6, 7]])
    pixels = torch.randn(KINDS[kind][1], generator=torch.Generator().manual_seed(0))
    inputs = {"input_ids": tokens, "pixel_values": pixels}
    if kind == "qwen2_5_vl":
        inputs |= {"image_grid_thw": torch.tensor([[1, 2, 2]]), "mm_token_type_ids": (tokens == IMAGE).int()}
    if kind == "gemma3":
        inputs["token_type_ids"] = (tokens == IMAGE).long()
    return {name: value.to(model.device) for name, value in inputs.items()}


def loss_of(model, step):
    inputs = inputs_for(model)
    return model(**inputs, labels=inputs["input_ids"], use_cache=False).loss


def load_plain(folder):
    return AutoModelForImageTextToText.from_pretrained(folder, use_kernels=False)


def load_both(any_engine, folder, *model_class):
    """Under a budget of a quarter of the weights."""
    engine = any_engine((folder / "model.safetensors").stat().st_size // 4, min_paged_bytes="4KiB")
    # In the mapped file its weights are unaligned, and round differently.
    reference = copy.deepcopy(load_plain(folder)).to(engine.device)
    return engine.from_pretrained(folder, *model_class), reference


@pytest.mark.accelerators_take_turns
def test_without_a_class_it_generates_and_trains_in_full(any_engine, folder):
    models = model, reference = load_both(any_engine, folder)
    assert type(model) is type(reference)
    assert all(is_paged(weight) for weight in model.parameters() if weight.nbytes >= 4096)
    options = {
        "max_new_tokens": 3,
        "do_sample": False,
        "output_logits": True,
        "return_dict_in_generate": True,
    }
    assert_same(*(m.generate(**inputs_for(m), **options).logits for m in models))
    actual = train(model.train(), adamw(model.parameters()), loss_of, steps=2)
    assert_same(actual, train(reference.train(), torch.optim.AdamW(reference.parameters()), loss_of, steps=2))
    assert any("patch_embed" in name and gradient.any() for name, gradient in actual["gradients"].items())


def test_with_a_class_it_trains_with_lora(any_engine, folder):
    def tuned(model):
        torch.manual_seed(0)
        model.gradient_checkpointing_enable()
        model = peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules="all-linear")).train()
        return train(model, torch.optim.AdamW(model.parameters()), loss_of, steps=2)

    assert_same(*map(tuned, load_both(any_engine, folder, AutoModelForImageTextToText)))


@pytest.mark.parametrize("folder", ["llava"], indirect=True)
def test_an_adapter_needs_no_class_and_a_wrong_class_is_not_replaced(cpu_engine, folder, tmp_path):
    lora = peft.LoraConfig(r=4, target_modules=["q_proj"], init_lora_weights=False)
    tuned = peft.get_peft_model(load_plain(folder), lora)
    tuned.save_pretrained(tmp_path / "adapter")
    assert_same(loss_of(cpu_engine().from_pretrained(tmp_path / "adapter"), 0), loss_of(tuned, 0), 1e-5)
    with pytest.raises(offload_core.LoadError, match="Pass a model_class"):
        cpu_engine().from_pretrained(folder, transformers.AutoModelForCausalLM)
