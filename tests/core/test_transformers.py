"""transformers and PEFT, unmodified."""

import copy

import peft
import pytest
import torch
import transformers
from torch import nn

import offload_core
from tests.core.models import FAMILIES, VOCABULARY, build, greedy, model_loss
from tests.core.support import (
    assert_same,
    assert_trains_alike,
    hit_rate,
    is_paged,
    plain,
    sample_and_whole,
    train,
    twins,
)


@pytest.mark.accelerators_take_turns
@pytest.mark.parametrize(
    "checkpointing",
    [None, *(pytest.param(kind, marks=pytest.mark.slow) for kind in ("reentrant", "not reentrant"))],
)
@pytest.mark.parametrize(  # other tests train these two as well
    "family",
    [pytest.param(name, marks=pytest.mark.slow if name in ("gpt2", "t5") else ()) for name in FAMILIES],
)
def test_training(any_engine, caplog, family, checkpointing):
    model = build(family)
    if checkpointing:
        model.config.use_cache = False
        model.gradient_checkpointing_enable({"use_reentrant": checkpointing == "reentrant"})
    engine = any_engine("384KiB", min_paged_bytes="4KiB")
    assert_trains_alike(engine, model, model_loss, steps=2, clip=1)
    assert engine.stats().bytes_read and not [r for r in caplog.records if r.name.startswith("offload_core")]


@pytest.mark.accelerators_take_turns
@pytest.mark.parametrize("checkpointing", ["reentrant", "not reentrant"])
def test_activation_checkpointing(any_engine, caplog, checkpointing):
    test_training(any_engine, caplog, "llama", checkpointing)


@pytest.mark.accelerators_take_turns
@pytest.mark.parametrize("family", ["llama", "gpt2", "mixtral", "t5"])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@sample_and_whole("tokens", 4, 20)
def test_generate(any_engine, family, mode, tokens):
    reference, model = twins(any_engine(min_paged_bytes="4KiB"), build(family))
    with mode():
        assert_same(greedy(model, tokens), greedy(reference, tokens))


def test_experts_in_a_loop_are_read_only_when_routed(cpu_engine):
    engine = cpu_engine("16MiB", min_paged_bytes="96KiB")
    reference, model = twins(engine, build("mixtral", experts_implementation="eager"))
    engine.release()
    token = torch.tensor([[5]])
    assert_same(model(token).logits, reference(token).logits)
    experts = sum(p.nbytes for name, p in model.named_parameters() if "experts" in name)
    assert engine.stats().bytes_read <= experts / 4 + 2 * model.lm_head.weight.nbytes


def test_generating_and_training_in_turn(cpu_engine):
    engine, results, rates = cpu_engine("384KiB", min_paged_bytes="4KiB"), [], []
    reference, model = twins(engine, build("t5"))

    def one_round(network, optimizer):
        results.append([greedy(network, 5), train(network.train(), optimizer, model_loss, steps=1)])

    ours, theirs = torch.optim.AdamW(model.parameters()), torch.optim.AdamW(reference.parameters())
    for _ in range(5):
        rates.append(hit_rate(engine, lambda: one_round(model, ours)))
        one_round(reference, theirs)
        assert_same(*results[-2:])
    assert min(rates[2:]) > 0.8


def test_growing_the_vocabulary_and_replacing_the_head(cpu_engine):
    engine, results = cpu_engine("1MiB", min_paged_bytes="4KiB"), []
    reference, model = twins(engine, build("llama"))
    for network in (reference, model):
        torch.manual_seed(2)
        network.resize_token_embeddings(VOCABULARY + 40)
        network.lm_head = nn.Linear(64, VOCABULARY + 40)
        if network is model:
            engine.offload(model)
        results.append(train(network, torch.optim.AdamW(network.parameters()), model_loss))
    assert is_paged(model.lm_head.weight) and is_paged(model.get_input_embeddings().weight.grad)
    assert_same(*results)


@pytest.mark.accelerators_take_turns
@pytest.mark.parametrize("family", FAMILIES)
def test_save_pretrained_writes_what_plain_transformers_would(any_engine, tmp_path, family):
    for name, model in zip(("plain", "paged"), twins(any_engine(), build(family)), strict=True):
        model.save_pretrained(tmp_path / name)
    assert (tmp_path / "paged/model.safetensors").read_bytes() == (
        tmp_path / "plain/model.safetensors"
    ).read_bytes()


def test_saving_a_tied_table_does_not_bring_it_to_the_device(cpu_engine, tmp_path):
    engine = cpu_engine(accelerator="sim", device_memory="64KiB")
    model = engine.offload(build("gpt2"))
    engine.release()
    uploaded = engine.stats().bytes_uploaded
    model.save_pretrained(tmp_path)
    assert engine.stats().bytes_uploaded == uploaded


@sample_and_whole("min_paged_bytes", "8KiB", 0)
def test_lora_trains_saves_and_merges(cpu_engine, tmp_path, min_paged_bytes):
    build("llama").save_pretrained(tmp_path / "base")
    engine, results = cpu_engine(min_paged_bytes=min_paged_bytes), []
    for load in (transformers.AutoModelForCausalLM.from_pretrained, engine.from_pretrained):
        base = load(tmp_path / "base")
        torch.manual_seed(2)
        model = peft.get_peft_model(
            base, peft.LoraConfig(r=4, target_modules="all-linear", task_type="CAUSAL_LM")
        )
        trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
        results.append([train(model, torch.optim.AdamW(trainable, lr=0.01), model_loss), greedy(model)])
        model.save_pretrained(tmp_path / "adapter")
        engine.release()
        written = engine.stats().bytes_written
        results[-1].append(plain(model.merge_and_unload().state_dict()))
    assert written == 0
    assert_same(*results)
    base = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    assert_same(
        peft.PeftModel.from_pretrained(base, tmp_path / "adapter").merge_and_unload().state_dict(),
        results[0][2],
    )


def run_trainer(model, folder, optimizer_class=None, resume=None):
    tokens = torch.randint(3, VOCABULARY, (32, 12), generator=torch.Generator().manual_seed(0))
    rows = [{"input_ids": row, "labels": row} for row in tokens]
    arguments = transformers.TrainingArguments(
        folder,
        max_steps=4,
        save_steps=2,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        learning_rate=1e-3,
        use_cpu=True,
        report_to=[],
        disable_tqdm=True,
    )
    optimizer = optimizer_class(model.parameters(), lr=1e-3) if optimizer_class else None
    trainer = transformers.Trainer(
        model, arguments, train_dataset=rows, eval_dataset=rows[:4], optimizers=(optimizer, None)
    )
    trainer.train(resume_from_checkpoint=resume)
    trainer.save_model(folder / "final")
    saved = transformers.AutoModelForCausalLM.from_pretrained(folder / "final")
    return trainer.evaluate()["eval_loss"], plain(model.state_dict()), saved.state_dict()


@pytest.mark.parametrize(
    ("optimizer_class", "dtype"),
    [pytest.param(None, torch.float32, marks=pytest.mark.slow), (offload_core.AdamW, torch.bfloat16)],
    ids=["stock", "masters"],
)
def test_trainer_trains_evaluates_saves_and_resumes(cpu_engine, tmp_path, optimizer_class, dtype):
    engine, initial = cpu_engine("512KiB", min_paged_bytes="4KiB"), build("gpt2", dtype=dtype)
    reference, model = twins(engine, initial)
    expected = run_trainer(reference, tmp_path / "plain", optimizer_class)
    assert_same(run_trainer(model, tmp_path / "paged", optimizer_class), expected)
    resumed = engine.offload(copy.deepcopy(initial))
    checkpoint = str(tmp_path / "paged/checkpoint-2")
    assert_same(run_trainer(resumed, tmp_path / "resumed", optimizer_class, checkpoint), expected)
    assert is_paged(resumed.lm_head.weight)
