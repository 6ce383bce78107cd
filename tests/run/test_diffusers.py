import copy

import diffusers
import pytest
import torch

import offload_core
from tests.core.conftest import any_engine, cpu_engine, seed
from tests.core.support import MIB, assert_same, is_paged, peak_memory, reset_peak_memory, train

__all__ = ["any_engine", "cpu_engine", "seed"]

Model = diffusers.DiTTransformer2DModel


def saved(width=64, layers=1, **options):
    sizes = {"num_attention_heads": 2, "attention_head_dim": width // 2, "num_embeds_ada_norm": 4}
    Model(num_layers=layers, sample_size=4, **sizes).save_pretrained("model", **options)
    return "model"


def loss_of(model, step):
    steps = torch.tensor([1], device=model.device)
    image = torch.randn(1, 4, 4, 4).to(model.device, model.dtype)
    return model(image, steps, steps).sample.float().square().mean()


@pytest.mark.accelerators_take_turns
@pytest.mark.parametrize(
    ("saving", "loading"),
    [
        ({}, {"device_map": "auto"}),
        ({"max_shard_size": "100KB"}, {"torch_dtype": torch.bfloat16}),
        ({"safe_serialization": False}, {"low_cpu_mem_usage": False}),
    ],
    ids=str,
)
def test_a_model_that_is_loaded_inside_init_trains_like_a_plain_one(any_engine, saving, loading):
    folder, engine = saved(**saving), any_engine("2MiB")
    reference = Model.from_pretrained(folder, **{**loading, "device_map": None}).to(engine.device)
    reference = copy.deepcopy(
        reference
    )  # in the mapped file its weights are unaligned, and round differently
    with engine.init():
        model = Model.from_pretrained(folder, **loading)
    assert all(is_paged(weight) and weight.device == engine.device for weight in model.parameters())
    assert_same(*(train(m, torch.optim.AdamW(m.parameters()), loss_of, steps=2) for m in (model, reference)))


@pytest.mark.parametrize("saving", [{}, {"max_shard_size": "20MB"}], ids=str)
def test_the_weights_stay_in_their_files(cpu_engine, saving):
    folder, engine = saved(width=512, layers=4, **saving), cpu_engine("1MiB")  # about 80 MiB
    before = reset_peak_memory()
    with engine.init():
        model = Model.from_pretrained(folder)
    assert peak_memory() - before < 30 * MIB and engine.stats().bytes_written == 0
    assert sum(weight.nbytes for weight in model.parameters()) > 70 * MIB


def test_a_version_that_reads_otherwise_is_named(cpu_engine, monkeypatch):
    folder = saved()
    monkeypatch.delattr(diffusers.models.modeling_utils, "load_state_dict")
    with pytest.raises(offload_core.LoadError, match=r"diffusers .* does not know"), cpu_engine().init():
        Model.from_pretrained(folder)
