"""Small models in the quantized formats in which large ones are published."""

import json

import torch
import transformers
from safetensors.torch import load_file, save_file

from offload_core._tensor.weights import is_wrapper, named_weights

VOCABULARY = 128
TOKENS = torch.randint(VOCABULARY, (2, 16), generator=torch.Generator().manual_seed(0))


def large_weights(model):
    """Those that must be paged. A wrapper has no bytes of its own."""
    return {name: w for name, w in named_weights(model).items() if not is_wrapper(w) and w.nbytes >= 4096}


def llama(width=128, layers=2):
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=width,
        intermediate_size=2 * width,
        num_hidden_layers=layers,
        num_attention_heads=4,
    )
    return transformers.LlamaForCausalLM(config).bfloat16()


def gpt_oss(width=128, layers=2):
    torch.manual_seed(0)
    config = transformers.GptOssConfig(
        vocab_size=VOCABULARY,
        hidden_size=width,
        intermediate_size=width,
        num_hidden_layers=layers,
        num_attention_heads=2,
        num_key_value_heads=1,
        head_dim=16,
        num_local_experts=8,
        num_experts_per_tok=2,
    )
    return transformers.GptOssForCausalLM(config).bfloat16()


def nf4(**options):
    return transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=torch.bfloat16, **options
    )


def torchao_int8():
    from torchao.quantization import Int8WeightOnlyConfig

    return transformers.TorchAoConfig(Int8WeightOnlyConfig())


WHILE_LOADING = {
    "nf4": nf4,
    "nf4-nested": lambda: nf4(bnb_4bit_use_double_quant=True),
    "int8": lambda: transformers.BitsAndBytesConfig(load_in_8bit=True),
    "torchao": torchao_int8,
}
FORMATS = [*WHILE_LOADING, "fp8", "mxfp4", "W4A16", "FP8_DYNAMIC"]
LIBRARIES = {"fp8": "accelerate", "mxfp4": "accelerate", "torchao": "torchao"}
LIBRARIES |= dict.fromkeys(["nf4", "nf4-nested", "int8"], "bitsandbytes")
LIBRARIES |= dict.fromkeys(["W4A16", "FP8_DYNAMIC"], "compressed_tensors")


def load_plain(folder, device="cpu", **options):
    return transformers.AutoModelForCausalLM.from_pretrained(
        folder, device_map={"": device}, use_kernels=False, **options
    )


def passes(model, tokens=TOKENS):
    """Gradients reach the inputs, whatever is frozen. Evaluation comes last, since it may repack the weights."""
    tokens = tokens.to(model.device)
    inputs = model.get_input_embeddings()(tokens).detach().requires_grad_()
    outputs = model.requires_grad_(False).train()(inputs_embeds=inputs, labels=tokens)
    outputs.loss.backward()
    with torch.no_grad():
        return [outputs.logits, inputs.grad, model.eval()(tokens).logits, model(tokens).logits]


def with_lora(model, rank=4):
    import peft

    torch.manual_seed(1)
    config = peft.LoraConfig(
        r=rank, target_modules="all-linear", init_lora_weights=False, task_type="CAUSAL_LM"
    )
    return peft.get_peft_model(model, config).train()


def language_loss(model, _step=0):
    tokens = TOKENS.to(model.device)
    return model(input_ids=tokens, labels=tokens).loss


def save(name, folder, **sizes):
    model = gpt_oss(**sizes) if name == "mxfp4" else llama(**sizes)
    if name in ("W4A16", "FP8_DYNAMIC"):
        _save_compressed(model, name, folder)
        return
    model.save_pretrained(folder)
    if name in WHILE_LOADING:
        options = {"quantization_config": WHILE_LOADING[name](), "device_map": "cpu"}
        type(model).from_pretrained(folder, **options).save_pretrained(folder)
    elif name == "fp8":
        _rewrite(folder, _to_fp8, quant_method="fp8", weight_block_size=[32, 32], activation_scheme="dynamic")
    elif name == "mxfp4":
        _rewrite(folder, _to_mxfp4, quant_method="mxfp4")


def _rewrite(folder, convert, **settings):
    """For the formats that transformers makes only on a GPU."""
    weights = load_file(folder / "model.safetensors")
    converted = {
        key: value for name, weight in weights.items() for key, value in convert(name, weight).items()
    }
    save_file(converted, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps({**config, "quantization_config": settings}))


def _to_fp8(name, weight):
    if not name.endswith("proj.weight"):
        return {name: weight}
    blocks = weight.float().view(len(weight) // 32, 32, -1, 32)
    scales = blocks.abs().amax((1, 3), keepdim=True) / 448
    packed = (blocks / scales).to(torch.float8_e4m3fn).view(weight.shape)
    return {name: packed, f"{name}_scale_inv": scales.squeeze((1, 3))}


def _to_mxfp4(name, weight):
    if not name.endswith("_proj"):
        return {name: weight}
    groups = (len(weight), weight.size(2), weight.size(1) // 32)
    return {
        f"{name}_blocks": torch.randint(256, (*groups, 16), dtype=torch.uint8),
        f"{name}_scales": torch.randint(118, 122, groups, dtype=torch.uint8),
    }


def _save_compressed(model, scheme, folder):
    from compressed_tensors import ModelCompressor, QuantizationConfig
    from compressed_tensors.quantization import apply_quantization_config

    cache = {"num_bits": 8, "type": "float", "strategy": "tensor"} if scheme == "FP8_DYNAMIC" else None
    config = QuantizationConfig(config_groups={scheme: ["Linear"]}, ignore=["lm_head"], kv_cache_scheme=cache)
    apply_quantization_config(model, config)
    for name, parameter in model.named_parameters():
        if name.endswith("_scale"):
            parameter.data.uniform_(0.005, 0.01)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(str(folder))
