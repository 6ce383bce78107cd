"""TRL's trainers, with the reference models that they load themselves."""

import gc
import sys

import datasets
import pytest
import transformers
import trl

from tests.core.support import assert_same, is_paged, plain
from tests.ranks.launch import launch
from tests.trainers.support import TOKENS, as_under_torchrun, compute_on, history, load_plain, quiet

TEXTS = [[" ".join(map(str, part.tolist())) + " " for part in row.split(4)] for row in TOKENS]
PAIRS = [dict(zip(("prompt", "chosen", "rejected"), texts, strict=True)) for texts in TEXTS]


def first_word(completion_ids, **_):
    return [ids[0] / 100 for ids in completion_ids]


def train(method, model, pretrained, folder, ranks=1):
    rows, options, more = {
        "SFT": ([{"text": "".join(texts)} for texts in TEXTS], {}, {}),
        "DPO": (PAIRS, {"sync_ref_model": True, "ref_model_sync_steps": 1}, {}),
        "GRPO": (
            [{"prompt": pair["prompt"]} for pair in PAIRS],
            {"beta": 0.1, "num_generations": 2, "max_completion_length": 3},
            {"reward_funcs": first_word},
        ),
    }[method]
    arguments = getattr(trl, f"{method}Config")(
        str(folder),
        max_steps=2,
        logging_steps=1,
        per_device_train_batch_size=4 // ranks,
        learning_rate=1e-3,
        adam_epsilon=1e-5,
        bf16=False,
        **quiet(),
        **options,
    )
    trainer = getattr(trl, f"{method}Trainer")(
        model,
        args=arguments,
        train_dataset=datasets.Dataset.from_list(rows),
        processing_class=transformers.AutoTokenizer.from_pretrained(pretrained),
        **more,
    )
    trainer.train()
    if method != "SFT":
        assert is_paged(trainer.ref_model.lm_head.weight) == is_paged(model.lm_head.weight)
    return history(trainer, "loss", "grad_norm"), plain(model.state_dict())


@pytest.mark.accelerators_take_turns
@pytest.mark.parametrize("method", ["DPO", pytest.param("GRPO", marks=pytest.mark.slow)])
def test_one_process(any_engine, tmp_path, pretrained, method):
    engine = any_engine(min_paged_bytes="4KiB")
    compute_on(engine.device)
    expected = train(method, load_plain(pretrained), pretrained, tmp_path / "plain")
    assert_same(
        train(method, engine.from_pretrained(pretrained), pretrained, tmp_path / "paged"), expected, 1e-6
    )


def test_an_unknown_version_gets_its_reference_model_paged_afterwards(cpu_engine, pretrained, monkeypatch):
    class Trainer:
        def __init__(self, model):
            self.model, self.ref_model = model, load_plain(pretrained)

    gc.collect()  # an engine that was never closed would keep the hooks for this version
    module = sys.modules[trl.DPOTrainer.__module__]
    monkeypatch.delattr(module, "create_model_from_path")
    monkeypatch.setattr(module, "DPOTrainer", Trainer)
    with cpu_engine(min_paged_bytes="4KiB") as engine:
        assert is_paged(Trainer(engine.from_pretrained(pretrained)).ref_model.lm_head.weight)
        assert not is_paged(Trainer(load_plain(pretrained)).ref_model.lm_head.weight)


def train_on_a_rank(rank, pretrained):
    as_under_torchrun(rank)
    sampled = train("GRPO", load_plain(pretrained), pretrained, rank.folder / "ddp", rank.count)
    with rank.engine("4MiB") as engine:
        results = {
            method: train(
                method, engine.from_pretrained(pretrained), pretrained, rank.folder / method, rank.count
            )
            for method in ("SFT", "DPO", "GRPO")
        }
    assert_same(results.pop("GRPO"), sampled, 1e-5)  # each rank has its own seed, so one process is no oracle
    return results


@pytest.mark.slow
def test_two_ranks(tmp_path, pretrained):
    expected = {
        method: train(method, load_plain(pretrained), pretrained, tmp_path) for method in ("SFT", "DPO")
    }
    assert_same(launch(2, tmp_path, train_on_a_rank, pretrained=pretrained), [expected] * 2, 1e-5)
