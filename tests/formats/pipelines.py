"""Tiny text-to-image pipelines with random weights, and a step of the loss that fine-tunes each."""

import diffusers
import tokenizers
import torch
import transformers

WORDS = ["<pad>", "<unk>", "a", "red", "fox", "<end>"]
PROMPT = "a red fox"


def _tokenizer():
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({w: n for n, w in enumerate(WORDS)}, "<unk>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", model_max_length=6)


def _clip():
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.CLIPTextConfig(vocab_size=len(WORDS), bos_token_id=0, eos_token_id=5, **sizes)
    return transformers.CLIPTextModel(config)


def autoencoder(width=16, **options):
    return diffusers.AutoencoderKL(block_out_channels=[width], norm_num_groups=4, **options)


def unet_pipeline(width=32, vae_width=16):
    unet = diffusers.UNet2DConditionModel(
        sample_size=8,
        block_out_channels=[width, width],
        layers_per_block=1,
        down_block_types=["CrossAttnDownBlock2D", "DownBlock2D"],
        up_block_types=["UpBlock2D", "CrossAttnUpBlock2D"],
        mid_block_type=None,
        cross_attention_dim=32,
        norm_num_groups=4,
    )
    scheduler = diffusers.DDIMScheduler(steps_offset=1, clip_sample=False)
    return diffusers.StableDiffusionPipeline(
        autoencoder(vae_width),
        _clip(),
        _tokenizer(),
        unet,
        scheduler,
        None,
        None,
        requires_safety_checker=False,
    )


def transformer_pipeline(heads=4, layers=1, vae_width=16):
    transformer = diffusers.FluxTransformer2DModel(
        in_channels=16,
        num_layers=layers,
        num_single_layers=layers,
        attention_head_dim=16,
        num_attention_heads=heads,
        joint_attention_dim=32,
        pooled_projection_dim=32,
        axes_dims_rope=[4, 4, 8],
    )
    t5 = transformers.T5Config(vocab_size=len(WORDS), d_model=32, d_kv=8, d_ff=64, num_layers=1, num_heads=2)
    return diffusers.FluxPipeline(
        diffusers.FlowMatchEulerDiscreteScheduler(),
        autoencoder(vae_width, shift_factor=0.1),
        _clip(),
        _tokenizer(),
        transformers.T5EncoderModel(t5),
        _tokenizer(),
        transformer,
    )


def denoiser(pipe):
    return pipe.unet if hasattr(pipe, "unet") else pipe.transformer


def draw(pipe, steps=2):
    pipe.set_progress_bar_config(disable=True)
    options = {} if hasattr(pipe, "unet") else {"max_sequence_length": 6}
    generator = torch.Generator().manual_seed(0)
    return pipe(
        PROMPT, height=8, width=8, num_inference_steps=steps, generator=generator, output_type="pt", **options
    ).images


def denoising_loss(pipe):
    """From the pixels and the prompt, as diffusers' training scripts compute it."""
    generator, device = torch.Generator().manual_seed(0), pipe.device
    image, noise = (torch.randn(1, n, 4, 4, generator=generator).to(device, pipe.vae.dtype) for n in (3, 4))
    with torch.no_grad():
        latents = pipe.vae.encode(image).latent_dist.mode() + noise
    time = torch.tensor([0.5], device=device)
    if hasattr(pipe, "unet"):
        text, _ = pipe.encode_prompt(PROMPT, device, 1, False)
        prediction = pipe.unet(latents, time, text).sample
    else:
        text, pooled, text_ids = pipe.encode_prompt(PROMPT, max_sequence_length=6)
        image_ids = torch.zeros(4, 3, device=device)
        prediction = pipe.transformer(latents.view(1, 4, 16), text, pooled, time, image_ids, text_ids).sample
    return (prediction.reshape(noise.shape) - noise).float().square().mean()
