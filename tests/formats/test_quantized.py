"""Quantized models give the numbers that their libraries give without an engine."""

import functools

import pytest
import torch
from transformers import AutoModelForCausalLM

from offload_core._tensor.weights import is_wrapper, named_weights
from tests.core.support import assert_same, is_paged
from tests.formats import checkpoints
from tests.formats.checkpoints import FORMATS, WHILE_LOADING

TOKENS = torch.randint(checkpoints.VOCABULARY, (2, 16), generator=torch.Generator().manual_seed(0))


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    @functools.cache
    def folder_of(name):
        pytest.importorskip(checkpoints.LIBRARIES.get(name, "torch"))
        checkpoints.save(name, folder := tmp_path_factory.mktemp(name))
        return folder

    return folder_of


def load_plain(folder, device, **options):
    return AutoModelForCausalLM.from_pretrained(folder, device_map={"": device}, use_kernels=False, **options)


def passes(model):
    """Gradients reach the inputs, whatever is frozen. Evaluation comes last, since it may repack the weights."""
    tokens = TOKENS.to(model.device)
    inputs = model.get_input_embeddings()(tokens).detach().requires_grad_()
    outputs = model.requires_grad_(False).train()(inputs_embeds=inputs, labels=tokens)
    outputs.loss.backward()
    with torch.no_grad():
        return [outputs.logits, inputs.grad, model.eval()(tokens).logits, model(tokens).logits]


def assert_large_weights_are_paged(model):
    large = {name: w for name, w in named_weights(model).items() if not is_wrapper(w) and w.nbytes >= 4096}
    assert large and not [name for name, weight in large.items() if not is_paged(weight)]


@pytest.mark.parametrize("name", FORMATS)
def test_a_checkpoint_is_streamed(any_engine, saved, name, caplog):
    engine = any_engine("256KiB", min_paged_bytes=1024)
    model = engine.from_pretrained(saved(name))
    assert_large_weights_are_paged(model)
    assert_same(passes(model), passes(load_plain(saved(name), engine.device)))
    assert_large_weights_are_paged(model)
    assert engine.stats().bytes_read > 0 and "stays in memory" not in caplog.text


@pytest.mark.parametrize("name", WHILE_LOADING)
def test_quantizing_while_loading(any_engine, saved, name):
    pytest.importorskip(checkpoints.LIBRARIES[name])
    engine = any_engine("256KiB", min_paged_bytes=1024)
    model = engine.from_pretrained(saved("bf16"), quantization_config=WHILE_LOADING[name]())
    assert_large_weights_are_paged(model)
    expected = load_plain(saved("bf16"), engine.device, quantization_config=WHILE_LOADING[name]())
    assert_same(passes(model), passes(expected))
