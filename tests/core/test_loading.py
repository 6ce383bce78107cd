"""`from_pretrained` gives the model that transformers would."""

import copy
import json
import os
import shutil
import threading

import peft
import pytest
import torch
import transformers
from transformers import AutoModelForCausalLM, modeling_utils

import offload_core
from tests.core.models import FAMILIES, build, greedy, model_loss
from tests.core.support import MIB, assert_same, is_paged, peak_memory, plain, reset_peak_memory, train
from tests.disks import on_a_small_disk


def assert_loads_alike(engine, folder, model_class=AutoModelForCausalLM, **options):
    """By both ways in."""

    def inside_init():
        with engine.init():
            return model_class.from_pretrained(folder, **options)

    torch.manual_seed(2)
    reference = model_class.from_pretrained(folder, **options)
    for load in (inside_init, lambda: engine.from_pretrained(folder, model_class=model_class, **options)):
        torch.manual_seed(2)
        model = load()
        assert type(model) is type(reference) and not model.training
        assert model.config.to_dict() == reference.config.to_dict()
        assert model.name_or_path == reference.name_or_path
        assert_same(dict(model.named_parameters()), dict(reference.named_parameters()))
        assert_same(dict(model.named_buffers()), dict(reference.named_buffers()))
        assert [p.requires_grad for p in model.parameters()] == [
            p.requires_grad for p in reference.parameters()
        ]
        assert all(
            is_paged(p) == (p.nbytes >= 4096) and p.device == engine.device for p in model.parameters()
        )
    return reference.to(engine.device), model


def sampled(is_in_sample, *values):
    return pytest.param(*values, marks=() if is_in_sample else pytest.mark.slow)


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.fixture
def engine(cpu_engine):
    return cpu_engine("384KiB", min_paged_bytes="4KiB")


@pytest.fixture
def folder(tmp_path):
    build("gpt2").save_pretrained(tmp_path / "model")
    return tmp_path / "model"


@pytest.mark.accelerators_take_turns
@pytest.mark.parametrize(
    ("family", "dtype"),
    [
        *(sampled(family != "llama", family, "auto") for family in FAMILIES),
        *(sampled(family == "llama", family, torch.bfloat16) for family in FAMILIES),
    ],
    ids=str,
)
def test_sharded_tied_renamed_merged_and_converted(any_engine, tmp_path, family, dtype):
    build(family).save_pretrained(tmp_path / "model", max_shard_size="150KB")
    engine = any_engine("384KiB", min_paged_bytes="4KiB")
    models = assert_loads_alike(engine, tmp_path / "model", FAMILIES[family][0], dtype=dtype)
    if dtype == "auto":
        assert_same(*(train(m, torch.optim.AdamW(m.parameters()), model_loss, steps=1) for m in models))


TEXT = {
    "vocab_size": 128,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "head_dim": 16,
    "pad_token_id": 0,
}
VISION = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 32}
MULTIMODAL = {
    "qwen3_5": {
        "text_config": TEXT
        | {
            "layer_types": ["linear_attention", "full_attention"],
            "linear_num_value_heads": 2,
            "linear_num_key_heads": 2,
        },
        "vision_config": {
            "hidden_size": 32,
            "intermediate_size": 32,
            "depth": 1,
            "num_heads": 2,
            "out_hidden_size": 64,
        },
    },
    "llama4": {
        "text_config": TEXT | {"num_local_experts": 2, "intermediate_size_mlp": 64},
        "vision_config": VISION
        | {"vision_output_dim": 32, "projector_input_dim": 32, "projector_output_dim": 32},
    },
    "gemma3": {"text_config": TEXT, "vision_config": VISION},
}
DECODERS = {
    "qwen3_moe": TEXT | EXPERTS | {"num_experts": 4},
    "gpt_oss": TEXT | {"num_local_experts": 4},
    "gpt_neox": TEXT,
    "opt": TEXT | {"ffn_dim": 64, "word_embed_proj_dim": 32},
    "mamba": TEXT,
}


@pytest.mark.parametrize(
    "kind", [sampled(kind in ("qwen3_5", "llama4", "qwen3_moe"), kind) for kind in MULTIMODAL | DECODERS]
)
def test_other_architectures_and_the_text_model_of_a_multimodal_one(engine, tmp_path, kind):
    whole = transformers.AutoModelForImageTextToText if kind in MULTIMODAL else AutoModelForCausalLM
    config = transformers.AutoConfig.for_model(kind, **copy.deepcopy((MULTIMODAL | DECODERS)[kind]))
    whole.from_config(config).save_pretrained(tmp_path / "model", max_shard_size="150KB")
    reference, model = assert_loads_alike(engine, tmp_path / "model")
    assert_same(greedy(model, 2), greedy(reference, 2))
    if kind in MULTIMODAL:
        assert_loads_alike(engine, tmp_path / "model", whole, dtype=torch.bfloat16)


@pytest.mark.parametrize("beside", [True, False], ids=["beside the model", "alone"])
def test_a_folder_with_an_adapter(engine, folder, tmp_path, beside):
    base = AutoModelForCausalLM.from_pretrained(folder)
    untuned = base(tokens := torch.tensor([[5, 6, 7]])).logits
    lora = peft.LoraConfig(r=16, target_modules=["c_attn"], fan_in_fan_out=True, init_lora_weights=False)
    peft.get_peft_model(base, lora).save_pretrained(place := folder if beside else tmp_path / "adapter")
    reference, model = assert_loads_alike(engine, place)
    assert_same(model(tokens).logits, reference(tokens).logits)
    assert not model(tokens).logits.allclose(untuned)


def test_the_files_that_are_chosen(engine, folder):
    """Each has weights of its own, so a wrong choice shows."""
    build("gpt2").save_pretrained(folder, variant="small", max_shard_size="150KB")
    build("gpt2").save_pretrained(folder / "inner")
    torch.save(build("gpt2").state_dict(), folder / "pytorch_model.bin")
    shutil.copy(folder / "inner" / "model.safetensors", folder / "named.safetensors")
    choices = [{}, {"variant": "small"}, {"subfolder": "inner"}, {"use_safetensors": False}]
    models = [assert_loads_alike(engine, folder, **options)[1] for options in choices]
    assert len({model.lm_head.weight.sum().item() for model in models}) == len(choices)
    edit_json(folder / "config.json", transformers_weights="named.safetensors", dtype=None)
    assert_same(assert_loads_alike(engine, folder, disable_mmap=True)[1].state_dict(), models[2].state_dict())


@pytest.mark.parametrize(
    ("shard", "pattern"),
    [("../model/model.safetensors", "index .* cannot be used"), ("gone.safetensors", "gone.* is missing")],
)
def test_an_index_that_leaves_the_folder_or_names_no_file(engine, folder, tmp_path, shard, pattern):
    (other := tmp_path / "other").mkdir()
    shutil.copy(folder / "config.json", other)
    index = {"metadata": {}, "weight_map": {"transformer.wte.weight": shard}}
    (other / "model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(offload_core.LoadError, match=pattern):
        engine.from_pretrained(other)


def test_a_swap_disk_that_fills_while_experts_are_merged_is_named(tmp_path):
    def body(disk):
        engine = offload_core.Engine(disk, "64KiB", min_paged_bytes="4KiB", accelerator="cpu")
        with pytest.raises(offload_core.LoadError, match=r"Cannot convert .*experts.*Not enough swap space"):
            engine.from_pretrained(tmp_path / "model")

    build("mixtral").save_pretrained(tmp_path / "model")
    on_a_small_disk(tmp_path / "disk", 300_000, body)


def test_init_streams_within_the_budget(cpu_engine, tmp_path):
    config = transformers.LlamaConfig(
        **TEXT | {"hidden_size": 512, "intermediate_size": 2048, "num_hidden_layers": 8}
    )
    with cpu_engine("4MiB") as engine:
        with engine.init():
            model = transformers.LlamaForCausalLM(config)
        model.save_pretrained(tmp_path / "model")  # 100 MiB
    engine, before = cpu_engine("4MiB"), reset_peak_memory()
    with engine.init():
        as_saved = AutoModelForCausalLM.from_pretrained(tmp_path / "model", device_map="auto")
    engine.release()
    assert engine.stats().bytes_read == engine.stats().bytes_written == 0
    with engine.init():
        halved = AutoModelForCausalLM.from_pretrained(tmp_path / "model", dtype=torch.bfloat16)
    assert peak_memory() - before < 40 * MIB
    assert_same(halved.lm_head.weight, as_saved.lm_head.weight.bfloat16())


def test_the_hooks_serve_only_the_thread_and_the_block_that_asked(engine, folder):
    def hooked():
        return dict(vars(modeling_utils.PreTrainedModel)), modeling_utils.get_hf_quantizer

    before, loaded = hooked(), []
    with pytest.raises(KeyError), engine.init():
        other = threading.Thread(target=lambda: loaded.append(AutoModelForCausalLM.from_pretrained(folder)))
        other.start()
        other.join()
        assert hooked() != before
        raise KeyError
    assert hooked() == before and not any(map(is_paged, loaded[0].parameters()))


def test_a_version_that_reads_weights_in_another_way_is_refused(engine, folder, monkeypatch):
    monkeypatch.delattr(modeling_utils.PreTrainedModel, "_load_pretrained_model")
    with engine.init():
        assert is_paged(build("gpt2").lm_head.weight)
    with pytest.raises(
        offload_core.LoadError, match=rf"transformers {transformers.__version__} .*pip install"
    ):
        engine.from_pretrained(folder)


@pytest.mark.parametrize("zipped", [True, False])
def test_bin_files(engine, folder, zipped):
    weights = transformers.AutoModelForCausalLM.from_pretrained(folder).state_dict()
    torch.save(weights, folder / "pytorch_model.bin", _use_new_zipfile_serialization=zipped)
    (folder / "model.safetensors").unlink()
    assert_loads_alike(engine, folder)


def test_a_new_head_and_config_overrides(engine, folder):
    options = {"num_labels": 40, "attn_implementation": "eager", "resid_pdrop": 0.0}
    _, model = assert_loads_alike(engine, folder, transformers.AutoModelForSequenceClassification, **options)
    assert model.config._attn_implementation == "eager" and is_paged(model.score.weight)
    assert_loads_alike(engine, folder, transformers.GPT2Model)


def test_the_generation_config_comes_along(engine, folder):
    transformers.GenerationConfig(repetition_penalty=5.0, pad_token_id=0).save_pretrained(folder)
    reference, model = assert_loads_alike(engine, folder)
    assert model.generation_config.repetition_penalty == 5.0
    assert_same(greedy(model), greedy(reference))


def test_weights_are_read_in_place_and_the_files_never_written(engine, folder):
    file = folder / "model.safetensors"
    before = file.read_bytes(), file.stat().st_mtime_ns
    model = engine.from_pretrained(folder)
    greedy(model)
    engine.release()
    assert engine.stats().bytes_written == engine.stats().swap_bytes == 0
    train(model, offload_core.AdamW(model.parameters()), model_loss)
    engine.release()
    assert (file.read_bytes(), file.stat().st_mtime_ns) == before


def test_saving_over_the_folder_that_it_reads_from(engine, tmp_path):
    build("llama").save_pretrained(tmp_path / "model", max_shard_size="150KB")
    model = engine.from_pretrained(tmp_path / "model")
    model.lm_head.weight.data.mul_(2)
    expected = plain(model.state_dict())
    model.save_pretrained(tmp_path / "model", max_shard_size="150KB")
    engine.release()
    assert_same(model.state_dict(), expected)
    assert_same(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "model").state_dict(), expected)


def test_a_file_that_changes_under_the_model_is_noticed(engine, folder):
    model = engine.from_pretrained(folder)
    with (folder / "model.safetensors").open("r+b") as file:
        file.seek(-100_000, os.SEEK_END)
        file.write(bytes(1000))
    with pytest.raises(offload_core.StorageError, match=r"model\.safetensors was modified"):
        greedy(model)


def with_header(header):
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + bytes(64)


DAMAGE = {
    "truncated": lambda data: data[:-1],
    "empty": lambda data: b"",
    "pointer": lambda data: b"version https://git-lfs.github.com/spec/v1\n",
    "wrong length": lambda data: with_header({"a": {"dtype": "F32", "shape": [4], "data_offsets": [0, 8]}}),
    "negative": lambda data: with_header({"a": {"dtype": "F32", "shape": [2], "data_offsets": [-8, 0]}}),
    "not a table": lambda data: with_header([1]),
}


@pytest.mark.parametrize("dtype", ["float32", None])  # with none, transformers looks into the file first
@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_file_is_named(engine, folder, damage, dtype):
    edit_json(folder / "config.json", dtype=dtype)
    file = folder / "model.safetensors"
    file.write_bytes(DAMAGE[damage](file.read_bytes()))
    with pytest.raises(offload_core.LoadError, match=r"model\.safetensors is not a whole safetensors file"):
        engine.from_pretrained(folder)


class MakesFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_a_bin_file_runs_no_code(engine, folder):
    (folder / "model.safetensors").unlink()
    torch.save({"weight": MakesFolder(folder / "ran")}, folder / "pytorch_model.bin")
    with pytest.raises(offload_core.LoadError, match="could run code"):
        engine.from_pretrained(folder)
    assert not (folder / "ran").exists()


def test_what_is_missing_or_unsuitable_is_named(engine, folder, tmp_path):
    with pytest.raises(offload_core.LoadError, match=r"has no config\.json"):
        engine.from_pretrained(tmp_path)
    with pytest.raises(offload_core.LoadError, match="not a folder here"):
        engine.from_pretrained("nobody/nothing", local_files_only=True)
    with pytest.raises(offload_core.LoadError, match="Pass a model_class"):
        engine.from_pretrained(folder, transformers.AutoModelForSeq2SeqLM)
    with pytest.raises(offload_core.LoadError, match="do not have the shapes"):
        engine.from_pretrained(folder, vocab_size=100)
    with pytest.raises(offload_core.ConfigError, match="device_map"):
        engine.from_pretrained(folder, device_map={"": "disk"})
    (folder / "model.safetensors").unlink()
    with pytest.raises(offload_core.LoadError, match=r"Found no weights.*model\.safetensors"):
        engine.from_pretrained(folder)


def test_weights_that_were_never_downloaded_point_to_the_network(engine, folder, tmp_path):
    cached, commit = tmp_path / "cache" / "models--someone--tiny", "0" * 40
    (cached / "snapshots" / commit).mkdir(parents=True)
    (folder / "config.json").rename(cached / "snapshots" / commit / "config.json")
    with pytest.raises(offload_core.LoadError, match="Hub may be out of reach"):
        engine.from_pretrained(
            "someone/tiny", cache_dir=tmp_path / "cache", revision=commit, local_files_only=True
        )
