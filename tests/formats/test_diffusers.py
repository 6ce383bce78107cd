"""diffusers' models and pipelines give the numbers that they give without an engine."""

import copy
import ctypes
import math
import os
import shutil
import subprocess
import sys
import textwrap

import diffusers
import peft
import pytest
import torch
import transformers
from diffusers import AutoencoderKL, DiffusionPipeline
from diffusers.hooks import apply_group_offloading
from diffusers.quantizers.bitsandbytes import BnB4BitDiffusersQuantizer, BnB8BitDiffusersQuantizer

from offload_core import ConfigError, LoadError
from tests.core.support import MIB, ROOT, assert_same, is_paged, peak_memory, plain, reset_peak_memory
from tests.formats import pipelines
from tests.formats.checkpoints import large_weights
from tests.formats.pipelines import denoiser, denoising_loss, draw

BUILDERS = {"unet": pipelines.unet_pipeline, "transformer": pipelines.transformer_pipeline}
ATTENTION = ["to_q", "to_v"]
slow = pytest.mark.slow
KINDS = ["unet", pytest.param("transformer", marks=slow)]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("pipelines")
    torch.manual_seed(0)
    for kind, build in BUILDERS.items():
        build().save_pretrained(root / kind)
    return root


@pytest.fixture
def folder(folders, request):
    return folders / getattr(request, "param", "unet")


def size_of(folder):
    return sum(file.stat().st_size for file in folder.rglob("*.safetensors"))


@pytest.fixture
def engine(any_engine, folder):
    return any_engine(size_of(folder) // 4, min_paged_bytes="4KiB")


def models_of(pipe):
    return {name: part for name, part in pipe.components.items() if isinstance(part, torch.nn.Module)}


def weights_of(pipe):
    return {name: dict(model.state_dict()) for name, model in models_of(pipe).items()}


def plain_pipeline(folder, device="cpu", **options):
    pipe = DiffusionPipeline.from_pretrained(folder, **options)
    for model in models_of(pipe).values():
        for weight in model.parameters():
            weight.data = weight.data.clone()  # in the mapped file it is unaligned, and rounds differently
    return pipe.to(device)


def assert_paged(pipe, engine):
    weights = [weight for model in models_of(pipe).values() for weight in model.parameters()]
    assert all(is_paged(w) == (w.nbytes >= 4096) and w.device == engine.device for w in weights)


def add_lora(model, name="default", targets=ATTENTION):
    model.add_adapter(peft.LoraConfig(r=2, target_modules=targets, init_lora_weights=False), name)


def lora_gradients(pipe, steps=2):
    for model in models_of(pipe).values():
        model.requires_grad_(False)
    model = denoiser(pipe).train()
    torch.manual_seed(0)
    add_lora(model, targets=[*ATTENTION, "conv1", "proj_mlp"])
    model.enable_gradient_checkpointing()
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer, results = torch.optim.AdamW(trained, lr=0.01), []
    for _ in range(steps):
        optimizer.zero_grad()
        (loss := denoising_loss(pipe)).backward()
        results.append(plain([loss, [weight.grad for weight in trained]]))
        optimizer.step()
    return results


@pytest.mark.accelerators_take_turns
@pytest.mark.parametrize("folder", KINDS, indirect=True)
def test_a_pipeline_draws_and_trains_lora_without_writing_a_weight(engine, folder):
    pipe, reference = engine.from_pretrained(folder), plain_pipeline(folder, engine.device)
    assert type(pipe) is type(reference)
    assert_paged(pipe.to(engine.device), engine)
    assert_same(draw(pipe), draw(reference))
    assert_same(lora_gradients(pipe), lora_gradients(reference))
    assert engine.stats().bytes_written == 0 and engine.stats().bytes_read > size_of(folder)


@pytest.mark.parametrize("folder", [pytest.param("unet", marks=slow), "transformer"], indirect=True)
def test_loras_are_loaded_mixed_fused_and_unloaded(engine, folder, tmp_path):
    reference = plain_pipeline(folder)
    models = {folder.name: [*ATTENTION, "conv1"], "text_encoder": ["q_proj"]}
    for name in "ab":
        layers = {}
        for part, targets in models.items():
            add_lora(model := copy.deepcopy(getattr(reference, part)), targets=targets)
            layers[f"{part}_lora_layers"] = peft.get_peft_model_state_dict(model)
        reference.save_lora_weights(tmp_path / name, **layers)

    def images(pipe):
        for name in "ab":
            pipe.load_lora_weights(
                tmp_path / name, weight_name="pytorch_lora_weights.safetensors", adapter_name=name
            )
        pipe.set_adapters(["a", "b"], [0.7, 0.4])
        mixed = draw(pipe, 1)
        pipe.fuse_lora(lora_scale=0.5)
        fused = draw(pipe, 1)
        pipe.unfuse_lora()
        pipe.unload_lora_weights()
        return mixed, fused, draw(pipe, 1)

    pipe = engine.from_pretrained(folder, type(reference))
    assert_same(actual := images(pipe), images(reference.to(engine.device)))
    assert not actual[0].allclose(actual[1]) and not actual[1].allclose(actual[2])
    assert_paged(pipe, engine)


@pytest.mark.parametrize("kind", KINDS)
def test_memory_by_the_kernel_s_counters(cpu_engine, folders, tmp_path, kind):
    def use(engine, folder):
        draw(pipe := engine.from_pretrained(folder), 1)
        lora_gradients(pipe, steps=1)
        pipe.fuse_lora()

    use(cpu_engine("4MiB", min_paged_bytes="64KiB"), folders / kind)  # the libraries import on first use
    sizes = {"width": 224} if kind == "unet" else {"heads": 20, "layers": 4}
    BUILDERS[kind](vae_width=256, **sizes).save_pretrained(folder := tmp_path / "large")
    weight_bytes = size_of(folder)
    ctypes.CDLL(None).malloc_trim(0)  # or the heap that building has freed would hide growth
    before = reset_peak_memory()
    use(cpu_engine(weight_bytes // 4, min_paged_bytes="64KiB"), folder)
    assert peak_memory() - before < weight_bytes // 4 + 28 * MIB < 0.6 * weight_bytes


def test_a_pipeline_in_memory_is_offloaded_cast_and_saved(cpu_engine, folder, tmp_path):
    engine, pipe = cpu_engine(min_paged_bytes="4KiB"), plain_pipeline(folder)
    assert engine.offload(pipe) is pipe
    assert_paged(pipe, engine)
    pipe.to(torch.bfloat16).save_pretrained(tmp_path / "saved")
    assert_same(*(weights_of(plain_pipeline(f, dtype=torch.bfloat16)) for f in (tmp_path / "saved", folder)))


@slow
def test_a_pipeline_is_saved_over_the_files_that_it_reads(cpu_engine, folder, tmp_path):
    engine = cpu_engine()
    pipe = engine.from_pretrained(folder := shutil.copytree(folder, tmp_path / "own"))
    pipe.unet.conv_in.weight.data.mul_(2)
    expected = plain(weights_of(pipe))
    pipe.save_pretrained(folder)
    engine.release()
    assert_same([weights_of(pipe), weights_of(plain_pipeline(folder))], [expected] * 2)


@slow
def test_a_script_that_asks_diffusers_to_offload_is_paged_under_offload_run(folder, tmp_path):
    script = f"""
        import diffusers, torch
        from tests.core.support import is_paged
        from tests.formats.pipelines import draw

        pipe = diffusers.DiffusionPipeline.from_pretrained({str(folder)!r})
        pipe.enable_model_cpu_offload(device="sim")
        image, weight = draw(pipe), pipe.unet.time_embedding.linear_2.weight
        assert is_paged(weight) and weight.device.type == "sim" and not hasattr(pipe.unet, "_hf_hook")
        torch.save(image.cpu(), {str(tmp_path / "image.pt")!r})
    """
    (tmp_path / "script.py").write_text(textwrap.dedent(script))
    command = [sys.executable, "-m", "offload_core", "run", "--nvme-path", tmp_path, tmp_path / "script.py"]
    subprocess.run(
        command, env=os.environ | {"OFFLOAD_ACCELERATOR": "sim", "PYTHONPATH": str(ROOT)}, check=True
    )
    assert_same(torch.load(tmp_path / "image.pt"), draw(plain_pipeline(folder)), 1e-4)


def torchao_int8():
    return diffusers.TorchAoConfig(pytest.importorskip("torchao.quantization").Int8WeightOnlyConfig())


def bitsandbytes(**options):
    pytest.importorskip("bitsandbytes")
    return diffusers.BitsAndBytesConfig(**options)


@pytest.mark.accelerators_take_turns
@pytest.mark.parametrize("folder", ["transformer"], indirect=True)
@pytest.mark.parametrize(
    "config",
    [
        torchao_int8,
        lambda: bitsandbytes(load_in_4bit=True, bnb_4bit_quant_type="nf4"),
        pytest.param(lambda: bitsandbytes(load_in_8bit=True), marks=slow),
    ],
    ids=["torchao", "nf4", "int8"],
)
@torch.compiler.set_stance("force_eager")  # bitsandbytes would compile its kernels for each shape
def test_quantized_while_loading_and_before(any_engine, folder, tmp_path, monkeypatch, config):
    def passes(model):
        shapes = (1, 4, 16), (1, 6, 32), (1, 32), (1,), (4, 3), (6, 3)
        inputs = [torch.linspace(0, 1, math.prod(shape)).view(shape).to(engine.device) for shape in shapes]
        output = model.requires_grad_(False)(inputs[0].requires_grad_(), *inputs[1:]).sample
        return output, torch.autograd.grad(output.square().sum(), inputs[0])

    engine, source = any_engine("256KiB", min_paged_bytes="4KiB"), folder / "transformer"
    if config is not torchao_int8 and engine.device.type == "cpu":
        with pytest.raises(LoadError, match="bitsandbytes cannot be streamed to cpu"):
            engine.from_pretrained(source, quantization_config=config())
        return
    if engine.device.type == "sim":  # diffusers asks torch for a GPU
        for quantizer in BnB4BitDiffusersQuantizer, BnB8BitDiffusersQuantizer:
            monkeypatch.setattr(quantizer, "validate_environment", lambda *_, **__: None)
            monkeypatch.setattr(quantizer, "update_device_map", lambda *_: {"": engine.device})
    reference = diffusers.FluxTransformer2DModel.from_pretrained(source, quantization_config=config())
    reference.save_pretrained(tmp_path / "packed")
    expected = passes(copy.deepcopy(reference).to(engine.device))
    for name, options in (source, {"quantization_config": config()}), (tmp_path / "packed", {}):
        model = engine.from_pretrained(name, **options)
        assert_same(passes(model), expected)
        large = large_weights(model).values()
        assert all(map(is_paged, large)) and any(weight.element_size() == 1 for weight in large)


def test_the_offloading_of_diffusers_hands_everything_to_the_engine(engine, folder):
    expected = draw(plain_pipeline(folder, engine.device), 1)
    unet = engine.from_pretrained(folder, subfolder="unet")
    pipe = DiffusionPipeline.from_pretrained(folder, unet=unet)
    pipe.enable_model_cpu_offload()
    assert_paged(pipe, engine)
    pipe.enable_sequential_cpu_offload(device=engine.device.type)
    pipe.enable_group_offload(engine.device, offload_type="leaf_level")
    apply_group_offloading(pipe.text_encoder, engine.device, num_blocks_per_group=1)
    assert_same(draw(pipe, 1), expected)
    assert_paged(pipe, engine)
    assert not any(hasattr(m, "_hf_hook") or hasattr(m, "_diffusers_hook") for m in unet.modules())
    with pytest.raises(ConfigError, match="not on device 7"):
        pipe.enable_model_cpu_offload(gpu_id=7)


def test_a_pipeline_that_diffusers_offloads_is_left_alone_and_refused(cpu_engine, folder):
    engine, pipe = cpu_engine(), plain_pipeline(folder)
    for enable in (
        pipe.enable_model_cpu_offload,
        pipe.enable_sequential_cpu_offload,
        pipe.vae.enable_group_offload,
    ):
        pipe.remove_all_hooks()
        enable(device="cpu") if enable.__self__ is pipe else enable("cpu", offload_type="leaf_level")
        with pytest.raises(ConfigError, match="already offloads"):
            engine.offload(pipe)


def test_encode_and_decode_are_passes_whose_activations_are_paged(any_engine, folder):
    def gradients(vae):
        image = torch.linspace(-1, 1, 3 * 16 * 16).view(1, 3, 16, 16).to(vae.device)
        vae.decode(vae.encode(image).latent_dist.mode()).sample.square().mean().backward()
        return [weight.grad for weight in vae.parameters()]

    engine = any_engine("64KiB", activation_memory=0, min_paged_bytes="16KiB")
    vae = engine.from_pretrained(folder, AutoencoderKL, subfolder="vae")
    assert engine.stats().paged_bytes == 0
    assert_same(gradients(vae), gradients(plain_pipeline(folder, engine.device).vae))
    assert engine.stats().bytes_written > 0


@pytest.mark.parametrize(
    ("model_class", "saving", "loading"),
    [
        (None, {}, {"device_map": "auto"}),
        (AutoencoderKL, {"max_shard_size": "50KB"}, {"dtype": torch.bfloat16}),
        (diffusers.AutoModel, {"variant": "small"}, {"variant": "small"}),
        (
            AutoencoderKL,
            {"safe_serialization": False},
            {"low_cpu_mem_usage": False, "torch_dtype": torch.half},
        ),
        (None, {"safe_serialization": False, "max_shard_size": "50KB"}, {"use_safetensors": False}),
    ],
)
def test_a_model_from_any_files(cpu_engine, tmp_path, model_class, saving, loading):
    pipelines.autoencoder().save_pretrained(tmp_path / "vae", **saving)
    engine = cpu_engine()
    model = engine.from_pretrained(tmp_path, model_class, subfolder="vae", **loading)
    reference = AutoencoderKL.from_pretrained(tmp_path / "vae", **loading | {"device_map": None})
    assert type(model) is AutoencoderKL and not model.training
    assert all(is_paged(weight) and weight.device == engine.device for weight in model.parameters())
    assert_same(model.state_dict(), reference.state_dict())


def test_the_library_chooses_from_a_repository(cpu_engine, folder, tmp_path):
    commit, engine = "0" * 40, cpu_engine(min_paged_bytes="4KiB")
    shutil.copytree(folder, tmp_path / "models--someone--tiny" / "snapshots" / commit)
    hub = {"cache_dir": tmp_path, "revision": commit, "local_files_only": True}
    assert type(engine.from_pretrained("someone/tiny", **hub)) is diffusers.StableDiffusionPipeline
    encoder = engine.from_pretrained("someone/tiny", subfolder="text_encoder", **hub)
    assert type(encoder) is transformers.CLIPTextModel
    parts = {"text_encoder": encoder, "vae": pipelines.autoencoder(), "dtype": {"unet": torch.bfloat16}}
    pipe = engine.from_pretrained("someone/tiny", diffusers.StableDiffusionImg2ImgPipeline, **parts, **hub)
    assert pipe.unet.dtype == torch.bfloat16 and pipe.text_encoder is encoder
    assert_paged(pipe, engine)


def test_what_is_missing_or_unsuitable_is_named(cpu_engine, folder, tmp_path):
    engine, folder = cpu_engine(), shutil.copytree(folder, tmp_path / "own")
    vae, weights = folder / "vae", folder / "vae" / "diffusion_pytorch_model.safetensors"

    def refused(pattern, *args, error=LoadError, **options):
        with pytest.raises(error, match=pattern):
            engine.from_pretrained(*args, **options)

    refused("is a pipeline.*subfolder=", folder, AutoencoderKL)
    refused("no file named model_index.json", vae, DiffusionPipeline)
    refused("lacks .* weights of AutoencoderTiny", vae, diffusers.AutoencoderTiny)
    refused("do not have the shapes", vae, latent_channels=8)
    refused("variant=fp16", folder, variant="fp16")
    refused("Found no weights.*fp16", vae, variant="fp16")
    refused("Cannot load a model from", weights, AutoencoderKL)
    refused("not a folder here", "nobody/nothing", DiffusionPipeline, local_files_only=True)
    refused("device_map cannot be used", folder, device_map="balanced", error=ConfigError)
    refused("takes a class", folder, "AutoencoderKL", error=ConfigError)
    weights.write_bytes(weights.read_bytes()[:-1])
    refused("is not a whole safetensors file", folder)
    pipelines.autoencoder().save_pretrained(vae, max_shard_size="50KB")
    next(vae.glob("*-00001-*")).unlink()
    refused("00001.*copy the model again", vae)
    (folder / "model_index.json").write_text("{")
    refused("not a valid JSON", folder, DiffusionPipeline)
