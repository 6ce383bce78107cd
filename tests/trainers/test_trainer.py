"""The transformers Trainer and accelerate, in one process and on several ranks."""

import copy
import gc
import sys

import accelerate
import peft
import pytest
import torch
import transformers

import offload_core
from accelerators import resolve_accelerator
from tests.core.models import build
from tests.core.support import assert_same, plain
from tests.ranks.launch import launch
from tests.trainers.support import (
    ROWS,
    TOKENS,
    as_under_torchrun,
    compute_on,
    forget_accelerate,
    history,
    load_plain,
    quiet,
)


def make_trainer(model, folder, ranks=1, lora=False, optimizers=(None, None), **options):
    if lora:
        torch.manual_seed(2)
        config = peft.LoraConfig(r=4, target_modules="all-linear", modules_to_save=["lm_head"])
        model = peft.get_peft_model(model, config)
    defaults = {
        "max_steps": 4,
        "save_steps": 2,
        "eval_steps": 2,
        "eval_strategy": "steps",
        "logging_steps": 1,
        "per_device_train_batch_size": 6 // ranks,
        "per_device_eval_batch_size": 6 // ranks,
        "gradient_accumulation_steps": 2,
        "learning_rate": 1e-3,
        "adam_epsilon": 1e-5,
        "max_grad_norm": 0.5,
        "label_names": ["labels"],
    }
    arguments = transformers.TrainingArguments(folder, **quiet(), **defaults | options)
    return transformers.Trainer(
        model, arguments, train_dataset=ROWS, eval_dataset=ROWS[:6], optimizers=optimizers
    )


def train(model, folder, resume=None, **options):
    trainer = make_trainer(model, folder, **options)
    trainer.train(resume_from_checkpoint=resume and str(resume))
    return history(trainer, "loss", "grad_norm", "eval_loss"), plain(trainer.model.state_dict())


def train_and_resume(rank, accelerator, pretrained, **options):
    as_under_torchrun(rank, leaves_group=True)
    if accelerator == "cpu" and rank.count == 2:  # otherwise the engine starts the process group
        transformers.TrainingArguments(rank.folder, **quiet())
    with rank.engine(accelerator=accelerator) as engine:
        compute_on(engine.device)
        results = []
        for name, resume in (("ranks", None), ("resumed", rank.folder / "plain/checkpoint-2")):
            model = engine.from_pretrained(pretrained)
            results.append(train(model, rank.folder / name, resume, ranks=rank.count, **options))
        assert engine.stats().bytes_sent
        return results


@pytest.mark.parametrize(
    ("ranks", "accelerator", "options"),
    [
        (2, "sim", {"activation_checkpointing": True}),
        pytest.param(3, "cpu", {}, marks=pytest.mark.slow),
        pytest.param(2, "cpu", {}, marks=pytest.mark.slow),
        pytest.param(3, "sim", {"lora": True}, marks=pytest.mark.slow),
    ],
)
def test_ranks_match_one_plain_process_and_share_its_checkpoints(
    tmp_path, pretrained, ranks, accelerator, options
):
    expected = train(load_plain(pretrained), tmp_path / "plain", **options)
    for results in launch(
        ranks, tmp_path, train_and_resume, accelerator=accelerator, pretrained=pretrained, **options
    ):
        assert_same(results, [expected, expected], 1e-5)
    resumed = train(load_plain(pretrained), tmp_path / "back", tmp_path / "ranks/checkpoint-2", **options)
    assert_same(resumed, expected, 1e-5)


def resume_from_shards(rank, pretrained):
    as_under_torchrun(rank)
    with rank.engine("64MiB") as engine:
        model = engine.from_pretrained(pretrained)
        trainer = make_trainer(model, rank.folder / "resumed", rank.count)
        trainer._load_from_checkpoint(rank.folder / "plain/checkpoint-2")
        trainer.create_scheduler(4, trainer.create_optimizer())
        trainer._load_optimizer_and_scheduler(rank.folder / "plain/checkpoint-2")
        engine.release()
        return engine.stats().bytes_written, plain(model.state_dict())


def test_each_rank_loads_only_its_share(tmp_path, pretrained):
    train(load_plain(pretrained), tmp_path / "plain", max_steps=2)
    checkpoint = tmp_path / "plain/checkpoint-2"
    saved = copy.deepcopy(load_plain(checkpoint))
    (checkpoint / "model.safetensors").unlink()
    saved.save_pretrained(checkpoint, max_shard_size="100KB")
    state_bytes = 3 * sum(weight.nbytes for weight in saved.parameters())
    for written, weights in launch(2, tmp_path, resume_from_shards, pretrained=pretrained):
        assert_same(weights, saved.state_dict())
        assert 0.4 * state_bytes < written < 0.6 * state_bytes


def load_best(rank, pretrained):
    as_under_torchrun(rank)
    with rank.engine() as engine:
        return train(engine.from_pretrained(pretrained), rank.folder / "ranks", ranks=rank.count, **BEST)[1]


BEST = {"load_best_model_at_end": True, "greater_is_better": True, "save_total_limit": 1}


@pytest.mark.slow
def test_ranks_load_the_best_model(tmp_path, pretrained):
    expected = train(load_plain(pretrained), tmp_path / "plain", **BEST)[1]
    assert_same(expected, load_plain(tmp_path / "plain/checkpoint-2").state_dict())
    assert_same(launch(2, tmp_path, load_best, pretrained=pretrained), [expected] * 2, 1e-5)


def accelerate_loop(model, folder, precision, optimizer_class=torch.optim.AdamW):
    """Trains, saves, trains on, goes back, saves over the files that it has read, and trains again."""
    forget_accelerate()
    scaling = accelerate.GradScalerKwargs(init_scale=2.0**10)
    accelerator = accelerate.Accelerator(
        cpu=quiet()["use_cpu"],
        mixed_precision=precision,
        gradient_accumulation_steps=2,
        kwargs_handlers=[scaling],
    )
    if accelerator.scaler is not None:  # accelerate does not know sim
        accelerator.scaler = torch.amp.GradScaler(accelerator.device.type, **scaling.to_kwargs())
    model, optimizer = accelerator.prepare(model, optimizer_class(model.parameters(), eps=1e-5))
    own_rows = TOKENS.view(8, 6, -1)[:, accelerator.process_index :: accelerator.num_processes]

    def advance(overflows=False):
        skips = []
        for tokens in own_rows[:4].to(accelerator.device):
            with accelerator.accumulate(model):
                is_huge = overflows and not skips and accelerator.is_last_process
                accelerator.backward(model(tokens, labels=tokens).loss * (1e9 if is_huge else 1))
                if accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(model.parameters(), 0.5)
                optimizer.step()
                optimizer.zero_grad()
            skips.append(optimizer.step_was_skipped)
        return skips, plain(accelerator.get_state_dict(model))

    first = advance(overflows=accelerator.scaler is not None)
    accelerator.save_state(folder)
    second = advance()
    accelerator.wait_for_everyone()
    accelerator.load_state(folder)
    accelerator.wait_for_everyone()
    accelerator.save_state(folder)
    assert_same(advance(), second)
    return first, second


@pytest.mark.accelerators_take_turns
@pytest.mark.parametrize(
    ("precision", "optimizer_class"),
    [("bf16", offload_core.AdamW), pytest.param("fp16", torch.optim.AdamW, marks=pytest.mark.slow)],
)
def test_accelerate_in_mixed_precision(any_engine, tmp_path, pretrained, precision, optimizer_class):
    engine = any_engine(min_paged_bytes="4KiB")
    compute_on(engine.device)
    expected = accelerate_loop(load_plain(pretrained), tmp_path / "plain", precision, optimizer_class)
    actual = accelerate_loop(
        engine.from_pretrained(pretrained), tmp_path / "paged", precision, optimizer_class
    )
    assert_same(actual, expected)


def accelerate_on_a_rank(rank, pretrained, accelerator, precision, optimizer_class):
    as_under_torchrun(rank, leaves_group=True)
    with rank.engine(accelerator=accelerator) as engine:
        compute_on(engine.device)
        return accelerate_loop(
            engine.from_pretrained(pretrained), rank.folder / "ranks", precision, optimizer_class
        )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("accelerator", "precision", "optimizer_class", "tolerance"),
    [("cpu", "no", offload_core.AdamW, 1e-5), ("sim", "fp16", torch.optim.AdamW, 2e-3)],
)
def test_accelerate_on_ranks(tmp_path, pretrained, accelerator, precision, optimizer_class, tolerance):
    options = {"precision": precision, "optimizer_class": optimizer_class}
    first, second = launch(
        2, tmp_path, accelerate_on_a_rank, pretrained=pretrained, accelerator=accelerator, **options
    )
    assert_same(first, second)
    assert any(first[0][0]) == (precision == "fp16")
    compute_on(resolve_accelerator(accelerator).device)
    assert_same(first, accelerate_loop(load_plain(pretrained), tmp_path / "plain", **options), tolerance)


def test_the_trainer_keeps_to_one_of_several_gpus(cpu_engine, tmp_path, caplog):
    arguments = transformers.TrainingArguments(tmp_path, **quiet())
    arguments._n_gpu = 2
    engine = cpu_engine()
    late = transformers.Trainer(build("llama"), copy.copy(arguments))
    assert late.args.n_gpu == 2
    engine.offload(late.model)  # as `offload run` does when the Trainer moves it
    assert late._wrap_model(late.model) is late.model and late.args.n_gpu == 1
    assert transformers.Trainer(engine.offload(build("llama")), arguments).args.n_gpu == 1
    assert "torchrun" in caplog.text


def test_an_unknown_version_refuses_only_an_engines_models(cpu_engine, tmp_path, monkeypatch):
    gc.collect()  # an engine that was never closed would keep the hooks for this version
    monkeypatch.delattr(sys.modules[transformers.Trainer.__module__], "load_sharded_checkpoint")
    engine = cpu_engine()
    assert train(build("llama"), tmp_path, max_steps=1)[0]
    with pytest.raises(offload_core.UnsupportedError, match="Upgrade offload-core"):
        train(engine.offload(build("llama")), tmp_path)
