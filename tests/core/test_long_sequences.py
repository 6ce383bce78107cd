"""Lazy logits and recomputed weights in real models, and what they save by the kernel's counters."""

import pytest
import torch

import offload_core
from offload_core._tensor.lazy import head
from offload_core._tensor.lazy.tensor import is_lazy
from tests.core.support import MIB, assert_same, run_script, train, twins

transformers, peft = pytest.importorskip("transformers"), pytest.importorskip("peft")

SIZES = {
    "vocab_size": 2048,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 16,
}


@pytest.fixture(autouse=True)
def small_logits_are_lazy_too(monkeypatch):
    monkeypatch.setattr(head, "MIN_LAZY_BYTES", MIB)


def build(family, **options):
    config = getattr(transformers, f"{family}Config")(**{**SIZES, **options})
    return transformers.AutoModelForCausalLM.from_config(config)


def with_lora(model, targets):
    return peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules=targets, init_lora_weights=False))


MODELS = {
    "tied": lambda: build("Llama", tie_word_embeddings=True),
    "soft cap": lambda: build("Gemma2", final_logit_softcapping=0.5),
    "scale": lambda: build("Granite", logits_scaling=4.0),
    "bias": lambda: build("Phi"),
    "LoRA beside": lambda: with_lora(build("Llama"), ["q_proj", "up_proj"]),
    "LoRA on": lambda: with_lora(build("Llama"), ["q_proj", "lm_head"]),
}


@pytest.mark.accelerators_take_turns
@pytest.mark.parametrize(("name", "autocast"), [*((name, False) for name in MODELS), ("LoRA on", True)])
def test_a_language_model_trains_alike_and_its_kept_logits_stay_lazy(any_engine, name, autocast):
    engine, results = any_engine("512KiB", activation_memory="1MiB"), []
    for model in twins(engine, MODELS[name]()):
        kept = []

        def loss_of(model, step, kept=kept):
            tokens = torch.randint(SIZES["vocab_size"], (2, 100)).to(engine.device)
            with torch.autocast(engine.device.type, torch.bfloat16, enabled=autocast):
                kept.append(model(input_ids=tokens, labels=tokens.masked_fill(tokens < 300, -100)))
            return kept[-1].loss

        trained = train(model, torch.optim.SGD(model.parameters(), lr=0.5), loss_of, steps=2)
        results.append([trained, [outputs.logits for outputs in kept]])
    assert all(map(is_lazy, results[1][1]))
    assert_same(results[1], results[0], 2e-2 if autocast else 1e-5)


@pytest.mark.parametrize("any_engine", ["sim"], indirect=True)
def test_lazy_logits_add_no_wait_for_the_device(any_engine):
    waits = []
    for activation_memory in (None, "1MiB"):
        engine = any_engine("8MiB", device_memory="1MiB", activation_memory=activation_memory)
        model, sim = engine.offload(build("Gemma2")), engine._accelerator
        optimizer = offload_core.AdamW(model.parameters())
        tokens = torch.randint(SIZES["vocab_size"], (2, 100)).to(engine.device)
        for _ in range(3):
            before = sim.host_waits()
            outputs = model(input_ids=tokens, labels=tokens)
            outputs.loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        waits.append(sim.host_waits() - before)
    assert is_lazy(outputs.logits) and waits[1] == waits[0]


@pytest.mark.parametrize("autocast", [False, True], ids=["fp32", "autocast"])
def test_lora_on_experts_has_the_same_bits_and_stores_nothing_frozen(any_engine, autocast):
    engine, results = any_engine("256KiB", min_paged_bytes="16KiB"), []
    sizes = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 64, "num_hidden_layers": 2}
    tokens = torch.randint(SIZES["vocab_size"], (2, 12)).to(engine.device)
    for model in twins(engine, with_lora(build("Qwen3Moe", **sizes), "all-linear")):
        engine.release()
        before = engine.stats()
        with torch.autocast(engine.device.type, torch.bfloat16, enabled=autocast):
            loss = model(input_ids=tokens, labels=tokens).loss
        after = engine.stats()
        loss.backward()
        results.append([loss, {name: w.grad for name, w in model.named_parameters() if w.requires_grad}])
    assert any("experts" in name for name in results[0][1])
    assert_same(results[1], results[0])
    assert (after.paged_bytes, after.bytes_written) == (before.paged_bytes, before.bytes_written)


@pytest.mark.slow
def test_memory_by_the_kernels_counters(tmp_path):
    growth = run_script(
        """
        from tests.core.test_long_sequences import build, with_lora
        engine = offload_core.Engine(sys.argv[1], "64MiB", accelerator="cpu")
        model = engine.offload(build("Llama", vocab_size=128256, hidden_size=16))
        optimizer, peaks = offload_core.AdamW(model.parameters()), []
        for length in (16, 512):
            tokens = torch.randint(128256, (1, length))
            outputs = model(input_ids=tokens, labels=tokens)
            outputs.loss.backward()
            optimizer.step()
            peaks.append(peak_memory())
        engine.close()

        engine = offload_core.Engine(sys.argv[1], "8MiB", accelerator="cpu")
        sizes = {"hidden_size": 256, "moe_intermediate_size": 256, "num_experts": 32, "num_hidden_layers": 4}
        model = engine.offload(with_lora(build("Qwen3Moe", **sizes), "all-linear"))
        tokens = torch.randint(2048, (1, 16))
        model(input_ids=tokens, labels=tokens).loss.backward()
        engine.release()
        before, written = reset_peak_memory(), kernel_figure("io", "write_bytes")
        loss = model(input_ids=tokens, labels=tokens).loss
        experts = [peak_memory() - before, kernel_figure("io", "write_bytes") - written]
        print(json.dumps({"logits": peaks[1] - peaks[0], "experts": experts}))
        """,
        tmp_path,
    )
    assert growth["logits"] < 300 * MIB  # they are 250 MiB, and a loss needs three times that
    assert growth["experts"][0] < 32 * MIB and growth["experts"][1] < MIB  # they are 96 MiB
