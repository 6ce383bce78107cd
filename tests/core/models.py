"""Tiny transformers models of each family, with random weights."""

import torch
import transformers

VOCABULARY = 512
_DECODER = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "pad_token_id": 0,
}
_TOKEN_IDS = {"bos_token_id": 1, "eos_token_id": 2}

FAMILIES = {
    "llama": (transformers.AutoModelForCausalLM, lambda: transformers.LlamaConfig(**_DECODER)),
    "gpt2": (
        transformers.AutoModelForCausalLM,
        lambda: transformers.GPT2Config(vocab_size=VOCABULARY, n_embd=64, n_layer=3, n_head=4, **_TOKEN_IDS),
    ),
    "mixtral": (
        transformers.AutoModelForCausalLM,
        lambda: transformers.MixtralConfig(**_DECODER, num_local_experts=4, num_experts_per_tok=1),
    ),
    "t5": (
        transformers.AutoModelForSeq2SeqLM,
        lambda: transformers.T5Config(
            vocab_size=VOCABULARY,
            d_model=64,
            d_ff=128,
            d_kv=16,
            num_layers=2,
            num_heads=4,
            decoder_start_token_id=0,
        ),
    ),
    "vit": (
        transformers.AutoModelForImageClassification,
        lambda: transformers.ViTConfig(
            hidden_size=64,
            intermediate_size=128,
            num_hidden_layers=2,
            num_attention_heads=4,
            image_size=32,
            patch_size=8,
        ),
    ),
}


def build(family, **options):
    model_class, make_config = FAMILIES[family]
    return model_class.from_config(make_config(), **options)


def batch_for(model):
    if model.main_input_name == "pixel_values":
        batch = {"pixel_values": torch.randn(2, 3, 32, 32), "labels": torch.randint(2, (2,))}
    else:
        tokens = torch.randint(3, model.config.vocab_size, (2, 12))
        batch = {"input_ids": tokens, "labels": tokens}
    return {name: tensor.to(model.device) for name, tensor in batch.items()}


def model_loss(model, step):
    return model(**batch_for(model)).loss


def greedy(model, tokens=20):
    prompt = torch.tensor([[5, 6, 7]]).to(model.device)
    return model.eval().generate(
        input_ids=prompt, max_new_tokens=tokens, min_new_tokens=tokens, do_sample=False
    )
