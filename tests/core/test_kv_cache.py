"""A KV cache that outgrows `activation_memory`, against transformers in memory."""

import copy
import pickle

import pytest
import torch
import transformers
from torch.autograd import forward_ad
from transformers import cache_utils

import offload_core
from offload_core._integrations import kv_cache
from offload_core._paging.budgets import ActivationBudget
from offload_core._paging.pager import Pager
from tests.core.support import KIB, MIB, assert_same, hit_rate, is_paged, run_script, twins

SIZES = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2}
HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32, "initializer_range": 0.3}


def decoder(config_class=transformers.LlamaConfig, **options):
    config = config_class(**{**SIZES, **HEADS, **options})
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def sliding():
    layer_types = ["sliding_attention", "full_attention"]
    return decoder(
        transformers.Qwen2Config, use_sliding_window=True, sliding_window=20, layer_types=layer_types
    )


def t5():
    config = transformers.T5Config(
        vocab_size=64, d_model=32, d_ff=32, num_layers=2, num_heads=2, decoder_start_token_id=0
    )
    return transformers.T5ForConditionalGeneration(config).eval()


@pytest.fixture
def engine(any_engine):
    """Pages every layer of a cache."""
    return any_engine("256KiB", activation_memory=0)


def tokens(model, rows=2, length=24):
    return torch.randint(3, 64, (rows, length), generator=torch.Generator().manual_seed(0)).to(model.device)


def generate(model, inputs, new=18, **options):
    torch.manual_seed(1)
    mask = torch.ones_like(inputs)
    mask[1:, :5] = 0
    return model.generate(
        inputs,
        attention_mask=mask,
        min_new_tokens=new,
        max_new_tokens=new,
        pad_token_id=0,
        output_logits=True,
        return_dict_in_generate=True,
        **options,
    )


def contents(cache):
    return [[tensor for tensor in layer if tensor is not None] for layer in cache]


def paged_layers(cache):
    return [is_paged(layer[0]) for layer in cache]


def assert_generates_alike(actual, expected):
    assert_same([actual.sequences, actual.logits], [expected.sequences, expected.logits])
    assert_same(contents(actual.past_key_values), contents(expected.past_key_values))


@pytest.mark.accelerators_take_turns
@pytest.mark.parametrize(
    ("build", "rows", "options"),
    [
        (lambda: decoder(num_hidden_layers=1), 2, {"new": 66}),
        (lambda: decoder(attn_implementation="eager").bfloat16(), 2, {"new": 4, "do_sample": True}),
        (decoder, 2, {"num_beams": 3}),
        (decoder, 1, {"prompt_lookup_num_tokens": 4}),
        (sliding, 2, {"num_beams": 2}),
        (sliding, 1, {"prompt_lookup_num_tokens": 4}),
        (t5, 2, {"new": 4, "num_beams": 2}),
    ],
    ids=["greedy", "sampling", "beams", "cropping", "window-beams", "window-cropping", "encoder-decoder"],
)
def test_generation_is_that_of_transformers(engine, build, rows, options):
    reference, model = twins(engine, build())
    actual, expected = (generate(each, tokens(each, rows), **options) for each in (model, reference))
    assert all(is_paged(states) for layer in actual.past_key_values for states in layer[:2] + layer[3:5])
    assert not any(paged_layers(expected.past_key_values))
    assert_generates_alike(actual, expected)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_cache_can_be_kept_copied_edited_and_reused(engine, mode):
    def use(model):
        seen, token = [], tokens(model, length=1)

        def step(cache, token=token):
            with mode():
                seen.append(model(token, past_key_values=cache).logits)

        with mode():
            cache = model(tokens(model), use_cache=True).past_key_values
        was_paged = paged_layers(cache)
        step(cache)
        last = cache.layers[0].keys[:, :, -3:].detach()
        cache.crop(-4)
        step(cache, token + 1)
        before_reordering = cache.layers[1].values
        cache.reorder_cache(torch.tensor([1, 1]))
        step(cache)
        cache.reorder_cache(torch.tensor([1, 0]))
        with mode():
            cache.layers[0].values[0, :, -2:] = 7
        cache.layers[1].keys = cache.layers[1].keys.flip(1)
        for twin in (copy.deepcopy(cache), cache):
            step(twin)
            engine.release()
        cache.batch_repeat_interleave(2)
        cache.batch_select_indices(torch.tensor([0, 3]).to(model.device))
        step(cache)
        seen.append(contents(pickle.loads(pickle.dumps(cache))))
        assert b"offload_core" not in pickle.dumps(cache)
        seen.append(model(token, past_key_values=copy.deepcopy(cache)).logits)  # with gradients
        cache.reset()
        step(cache)
        return was_paged, [seen, last, before_reordering]

    reference, model = twins(engine, decoder())
    (was_paged, actual), (_, expected) = use(model), use(reference)
    assert all(was_paged)
    assert_same(actual, expected)


def test_a_cache_that_is_passed_in_serves_the_next_turn_of_an_adapted_model(engine):
    import peft  # late, since a new process imports this file

    def converse(model):
        cache = transformers.DynamicCache()
        answer = generate(model, tokens(model), new=3, past_key_values=cache).sequences
        return generate(model, torch.cat([answer, tokens(model)], 1), new=3, past_key_values=cache)

    adapter = peft.LoraConfig(task_type="CAUSAL_LM", r=2, init_lora_weights=False)
    reference, model = twins(engine, peft.get_peft_model(decoder(), adapter).eval())
    actual = converse(model)
    assert all(paged_layers(actual.past_key_values))
    assert_generates_alike(actual, converse(reference))


@pytest.mark.parametrize("build", [decoder, sliding])
def test_a_cache_that_is_made_in_training_is_paged_and_passes_gradients_on(engine, build):
    results = []
    for model in twins(engine, build()):
        inputs = tokens(model)
        first = model(inputs, labels=inputs)
        assert paged_layers(first.past_key_values) == [bool(results)] * 2
        second = model(inputs, labels=inputs, past_key_values=first.past_key_values)
        (first.loss + second.loss).backward()
        results.append([second.logits, *(weight.grad for weight in model.parameters())])
    assert_same(*results)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad])
def test_a_cache_keeps_its_tangents(cpu_engine, mode):
    results, hidden = [], torch.randn(2, 24, 32)
    for model in twins(cpu_engine(activation_memory=0), decoder(attn_implementation="eager")):
        with mode(), forward_ad.dual_level():
            cache = model(inputs_embeds=forward_ad.make_dual(hidden, hidden.cos())).past_key_values
            logits = model(inputs_embeds=hidden, past_key_values=cache).logits
            results.append(forward_ad.unpack_dual(logits).tangent)
    assert_same(*results)


def test_a_full_disk_costs_no_tokens(any_engine, monkeypatch):
    def refuse(*_, **__):
        raise offload_core.StorageError("The disk is full.")

    reference, model = twins(any_engine(activation_memory=0), decoder(num_hidden_layers=1))
    actual, expected = (generate(each, tokens(each), new=1).past_key_values for each in (model, reference))
    with monkeypatch.context() as patch, torch.no_grad():
        patch.setattr(Pager, "make_block", refuse)
        reference(tokens(model, length=80), past_key_values=expected)
        with pytest.raises(offload_core.StorageError):
            model(tokens(model, length=80), past_key_values=actual)
    assert_same(contents(actual), contents(expected))


def test_a_static_cache_stays_plain(engine):
    reference, model = twins(engine, decoder())
    actual, expected = (
        generate(each, tokens(each), new=3, cache_implementation="static", disable_compile=True)
        for each in (model, reference)
    )
    assert not any(is_paged(layer.keys) for layer in actual.past_key_values.layers)
    assert_same(actual.logits, expected.logits)


def test_only_what_exceeds_the_setting_is_paged(any_engine):
    model = any_engine("1MiB", activation_memory="64KiB").offload(decoder())
    fitting = generate(model, tokens(model), new=2).past_key_values  # 25 KiB a layer
    assert {type(layer) for layer in fitting.layers} == {cache_utils.DynamicLayer}
    assert "update" not in vars(fitting)
    del fitting
    assert sum(paged_layers(generate(model, tokens(model), new=12).past_key_values)) == 1  # 35 KiB a layer


def test_by_default_a_cache_is_paged_once_memory_is_short_which_is_seldom_asked(any_engine, monkeypatch):
    model, asked = any_engine("1MiB").offload(decoder()), []
    for room_bytes, is_expected in [(64 * MIB, False), (0, True)]:
        asked.clear()
        monkeypatch.setattr(ActivationBudget, "room", lambda _, room=room_bytes: asked.append(1) or room)
        cache = generate(model, tokens(model, rows=16, length=128), new=8).past_key_values
        assert paged_layers(cache) == [is_expected] * 2 and 1 <= len(asked) <= 2


def test_new_tokens_and_beams_do_not_rewrite_the_cache_and_its_reads_are_prefetched(any_engine):
    engine = any_engine("1MiB", activation_memory=0, min_paged_bytes="64KiB")
    model = engine.offload(decoder())
    cache_bytes, cache = 2 * MIB, transformers.DynamicCache()

    @torch.no_grad()
    def decode(count):
        for _ in range(count):
            model(tokens(model, rows=4, length=1), past_key_values=cache)
            cache.reorder_cache(torch.tensor([1, 0, 0, 3]))

    with torch.no_grad():
        model(tokens(model, rows=4, length=512), past_key_values=cache)
    decode(3)
    before = engine.stats()
    rate = hit_rate(engine, lambda: decode(16))
    after = engine.stats()
    assert cache_bytes < after.bytes_read - before.bytes_read < 18 * cache_bytes
    for figure in ("bytes_written", "bytes_downloaded"):  # for all sixteen tokens
        assert after[figure] - before[figure] < cache_bytes / 2
    assert rate > 0.8


def test_the_peak_on_a_device_does_not_grow_with_the_layers(any_engine):
    def peak_bytes(layers):
        engine = any_engine("8MiB", device_memory="512KiB", activation_memory="512KiB")
        if engine.device.type == "cpu":
            pytest.skip("the kernel's counters show this on cpu")
        model, backend = engine.offload(decoder(num_hidden_layers=layers)), engine._accelerator
        backend.reset_peak()
        resting_bytes = backend.allocated_bytes()
        generate(model, tokens(model, rows=4, length=256), new=3)  # 512 KiB a layer
        return backend.peak_bytes() - resting_bytes

    assert peak_bytes(8) < peak_bytes(3) + 512 * KIB


@pytest.mark.slow
def test_the_cache_stays_within_the_budgets_by_the_kernels_count(tmp_path):
    script = """
        from tests.core.test_kv_cache import decoder, generate, tokens
        torch.set_num_threads(1)
        engine = offload_core.Engine(sys.argv[1], "16MiB", accelerator="cpu", activation_memory=0)
        model = engine.offload(decoder(num_hidden_layers=64, hidden_size=8, num_key_value_heads=4, head_dim=256))
        generate(model, tokens(model, rows=1, length=4), new=1)
        resting_bytes = reset_peak_memory()
        cache = generate(model, tokens(model, rows=16, length=32), new=2).past_key_values
        print(json.dumps([peak_memory() - resting_bytes, sum(2 * layer.keys.nbytes for layer in cache.layers)]))
    """
    grown_bytes, cache_bytes = run_script(script, tmp_path)
    assert cache_bytes > 256 * MIB and grown_bytes < 128 * MIB


def test_an_unknown_version_is_refused_only_if_paging_was_asked_for(cpu_engine, monkeypatch, request, caplog):
    kv_cache._pageable_classes.cache_clear()
    request.addfinalizer(kv_cache._pageable_classes.cache_clear)
    monkeypatch.delattr(cache_utils.DynamicLayer, "batch_select_indices")
    model = cpu_engine().offload(decoder())
    generate(model, tokens(model), new=2)
    assert caplog.text.count("cannot page") == 1
    with pytest.raises(offload_core.UnsupportedError, match=r"KV cache.*pip install"):
        generate(cpu_engine(activation_memory=0).offload(decoder()), tokens(model))
