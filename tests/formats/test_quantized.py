"""Quantized models give the numbers that their libraries give without an engine."""

import contextlib
import json
import shutil
from unittest import mock

import pytest
import torch
import transformers
from safetensors.torch import load_file

import offload_core
from accelerators import resolve_accelerator
from offload_core._tensor.weights import named_weights
from tests.core.support import assert_same, is_paged, plain
from tests.formats import checkpoints
from tests.formats.checkpoints import FORMATS, TOKENS, WHILE_LOADING, large_weights, load_plain, passes
from tests.ranks.launch import launch
from tests.trainers.support import fresh_accelerate  # noqa: F401

COMPRESSOR = "compressed_tensors.compressors.model_compressors.model_compressor"


def assert_large_weights_are_paged(model):
    large = large_weights(model)
    assert large and not [name for name, weight in large.items() if not is_paged(weight)]


@pytest.mark.accelerators_take_turns
@pytest.mark.parametrize("name", FORMATS)
def test_a_checkpoint_is_streamed(any_engine, saved, name, caplog):
    engine = any_engine("256KiB", min_paged_bytes=1024)
    model = engine.from_pretrained(saved(name))
    assert_large_weights_are_paged(model)
    actual = passes(model)
    is_refused = checkpoints.LIBRARIES[name] == "compressed_tensors" and engine.device.type == "sim"
    with mock.patch(f"{COMPRESSOR}.from_accelerate") if is_refused else contextlib.nullcontext():
        assert_same(actual, passes(load_plain(saved(name), engine.device)))
    assert_large_weights_are_paged(model)
    assert engine.stats().bytes_read > 0 and "stays in memory" not in caplog.text


@pytest.mark.accelerators_take_turns
@pytest.mark.parametrize("name", WHILE_LOADING)
def test_quantizing_while_loading(any_engine, saved, name):
    pytest.importorskip(checkpoints.LIBRARIES[name])
    engine = any_engine("256KiB", min_paged_bytes=1024)
    model = engine.from_pretrained(saved("bf16"), quantization_config=WHILE_LOADING[name]())
    assert_large_weights_are_paged(model)
    expected = load_plain(saved("bf16"), engine.device, quantization_config=WHILE_LOADING[name]())
    assert_same(passes(model), passes(expected))


@pytest.mark.accelerators_take_turns
@pytest.mark.parametrize("name", ["nf4-nested", "int8", "torchao"])
def test_a_model_that_is_in_memory_is_offloaded_moved_and_generates(any_engine, saved, name):
    engine = any_engine("256KiB", min_paged_bytes=1024)
    model = engine.offload(load_plain(saved(name)))
    torch.nn.Module.to(model, engine.device)
    assert_large_weights_are_paged(model)
    options = {
        "max_new_tokens": 3,
        "do_sample": False,
        "return_dict_in_generate": True,
        "output_logits": True,
    }
    tokens, expected = TOKENS[:1].to(engine.device), load_plain(saved(name), engine.device)
    assert_same(model.generate(tokens, **options).logits, expected.generate(tokens, **options).logits)


@pytest.mark.parametrize("name", ["nf4-nested", "int8", "torchao", "W4A16"])
def test_save_pretrained_writes_what_it_writes_without_an_engine(cpu_engine, saved, name, tmp_path):
    # transformers cannot save a bitsandbytes model that was packed already.
    folder = saved("bf16" if name in WHILE_LOADING else name)
    options = {"quantization_config": WHILE_LOADING[name]()} if name in WHILE_LOADING else {}
    cpu_engine(min_paged_bytes=1024).from_pretrained(folder, **options).save_pretrained(tmp_path / "paged")
    load_plain(folder, **options).save_pretrained(tmp_path / "plain")
    assert_same(*(load_file(tmp_path / each / "model.safetensors") for each in ("paged", "plain")))


@pytest.mark.parametrize("name", ["fp8", "mxfp4"])
def test_dequantizing_while_loading(cpu_engine, saved, name):
    kind = transformers.Mxfp4Config if name == "mxfp4" else transformers.FineGrainedFP8Config
    model = cpu_engine().from_pretrained(saved(name), quantization_config=kind(dequantize=True))
    expected = load_plain(saved(name), quantization_config=kind(dequantize=True))
    assert_same(model.state_dict(), expected.state_dict())


@pytest.mark.parametrize("name", ["nf4-nested", "int8", "torchao", "W4A16"])
def test_a_checkpoint_restores_packed_weights(cpu_engine, saved, name, tmp_path):
    engine = cpu_engine(min_paged_bytes=1024)
    model, other = (engine.from_pretrained(saved(name)) for _ in range(2))
    engine.save_checkpoint(tmp_path / "saved", model)
    with torch.no_grad():
        for weight in named_weights(other).values():
            if is_paged(weight):
                weight.data.zero_()
    engine.load_checkpoint(tmp_path / "saved", other)
    assert_same(passes(other), passes(load_plain(saved(name))))


def test_layers_that_quantize_themselves_are_paged_one_by_one(cpu_engine):
    bitsandbytes, sim, peaks = pytest.importorskip("bitsandbytes"), resolve_accelerator("sim"), []
    for count in 8, 24:
        layers = (
            bitsandbytes.nn.Linear4bit(256, 256, False, quant_storage=torch.float32) for _ in range(count)
        )
        engine = cpu_engine(accelerator=sim, device_memory="256KiB")
        sim.reset_peak()
        before = sim.allocated_bytes()
        engine.offload(torch.nn.Sequential(*layers))
        peaks.append(sim.peak_bytes() - before)
    assert peaks[1] - peaks[0] < 256 << 10  # the further layers are twice that


def test_the_trainer_counts_an_embedding_without_holding_it_on_the_device(cpu_engine, tmp_path):
    pytest.importorskip("bitsandbytes")
    engine = cpu_engine(accelerator="sim", device_memory="256KiB")
    model = engine.offload(checkpoints.llama())
    arguments = transformers.TrainingArguments(str(tmp_path), optim="adamw_8bit", use_cpu=True, report_to=[])
    with mock.patch.object(transformers.Trainer, "_move_model_to_device"):
        trainer = transformers.Trainer(model, arguments)
    engine.release()
    before = engine.stats().bytes_uploaded
    trainer.create_optimizer()
    assert engine.stats().bytes_uploaded == before


def on_a_rank(rank, source):
    with rank.engine("256KiB", min_paged_bytes=1024) as engine:
        model = engine.from_pretrained(source)
        results = passes(model)
        assert_large_weights_are_paged(model)
        return plain(results)


@pytest.mark.slow
def test_compressed_tensors_on_two_ranks(saved, tmp_path):
    for results in launch(2, tmp_path, on_a_rank, source=saved("W4A16")):
        assert_same(results, passes(load_plain(saved("W4A16"))))


def test_a_checkpoint_with_other_scales_is_refused(cpu_engine, saved, tmp_path):
    engine = cpu_engine(min_paged_bytes=1024)
    other = checkpoints.llama()
    other.model.layers[0].mlp.up_proj.weight.data *= 3
    other.save_pretrained(tmp_path / "other")
    model = engine.from_pretrained(tmp_path / "other", quantization_config=WHILE_LOADING["nf4-nested"]())
    engine.save_checkpoint(tmp_path / "saved", engine.from_pretrained(saved("nf4-nested")))
    with pytest.raises(offload_core.CheckpointError, match=r"does not suit this model.*up_proj"):
        engine.load_checkpoint(tmp_path / "saved", model)


def test_another_method_is_refused_by_name(cpu_engine, saved, tmp_path):
    folder = shutil.copytree(saved("bf16"), tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "gptq", "bits": 4}
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(offload_core.LoadError, match=r"quantized with gptq.*bitsandbytes"):
        cpu_engine().from_pretrained(folder)
