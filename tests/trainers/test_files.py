"""Checkpoints in the libraries' own formats: what is read from them, and the memory that it takes."""

import collections
import dataclasses
import pickle
import zipfile

import pytest
import torch
import transformers

from accelerators import resolve_accelerator
from offload_core._loading.pickled import open_pickled
from tests.core.support import MIB, assert_same, is_paged, peak_memory, reset_peak_memory
from tests.ranks.launch import launch
from tests.trainers.support import ROWS, compute_on, forget_accelerate, quiet


@dataclasses.dataclass
class Opaque:
    tensor: torch.Tensor


def save_compressed(contents, path):
    torch.save(contents, path)
    with zipfile.ZipFile(path) as archive:
        records = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, record in records.items():
            archive.writestr(name, record)


def save_as_before_torch_1_6(contents, path):
    torch.save(contents, path, _use_new_zipfile_serialization=False)


@pytest.mark.parametrize("save", [torch.save, save_compressed, save_as_before_torch_1_6])
def test_a_pickled_file_reads_as_with_torch(cpu_engine, tmp_path, save):
    large, empty = torch.randn(200, 200), torch.empty(0, 3)
    contents = collections.OrderedDict(
        empty=[empty, empty],
        same_sizes=[torch.randn(200, 200) for _ in range(11)],
        views=(large, large, large.T, large[50:], large[:, ::2], large[:1].expand(5, 200), large[3, 4]),
        kinds=[
            large.bfloat16(),
            large > 0,
            torch.complex(large, large).conj(),
            torch.nn.Parameter(large + 1),
        ],
        generator=torch.get_rng_state(),
    )
    save([contents, Opaque(large * 2)], tmp_path / "données.pt")
    pager = cpu_engine()._pager
    with pytest.raises(pickle.UnpicklingError):
        open_pickled(pager, tmp_path / "données.pt", weights_only=True)
    loaded, opaque = open_pickled(pager, tmp_path / "données.pt", weights_only=False)
    assert_same([loaded, opaque.tensor], [contents, large * 2])
    assert is_paged(loaded["views"][2]) == (save is torch.save) and not is_paged(loaded["generator"])
    assert type(loaded) is collections.OrderedDict and type(loaded["kinds"][3]) is torch.nn.Parameter


def test_a_file_that_was_cut_short_raises(cpu_engine, tmp_path):
    torch.save(torch.randn(200, 200), path := tmp_path / "optimizer.pt")
    path.write_bytes(path.read_bytes()[:100_000])
    with pytest.raises(RuntimeError, match="zip archive"):
        open_pickled(cpu_engine()._pager, path)


def new_trainer(engine, folder):
    """The model has 64 MiB, and its optimizer's state 128."""
    sizes = {"hidden_size": 512, "intermediate_size": 2048, "num_hidden_layers": 4, "num_attention_heads": 4}
    forget_accelerate()
    compute_on(engine.device)
    with engine.init():
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=512, **sizes))
    arguments = transformers.TrainingArguments(folder, max_steps=1, save_strategy="no", **quiet())
    return transformers.Trainer(model, arguments, train_dataset=ROWS[:1])


def assert_within_budget(engine, work, *arguments, host_mib=48):
    before, sim = reset_peak_memory(), resolve_accelerator("sim")
    sim.reset_peak()
    work(*arguments)
    if engine.device.type == "cpu":
        assert peak_memory() - before < host_mib * MIB
    else:
        assert sim.peak_bytes() < 24 * MIB


def resume_a_trainer(trainer, engine, folder):
    if engine.device.type == "cpu":
        trainer.train()
        assert_within_budget(engine, trainer._save_checkpoint, trainer.model, None, host_mib=96)
    assert_within_budget(engine, trainer.train, str(folder / "checkpoint-1"))
    assert len(trainer.optimizer.state) == len(list(trainer.model.parameters()))


def with_the_trainer(rank):
    torch.distributed.destroy_process_group()
    with rank.engine("8MiB") as engine:
        resume_a_trainer(new_trainer(engine, rank.folder), engine, rank.folder)


def with_each_library(rank):
    import lightning  # here, since it would slow the other test's process

    from offload_core.lightning import OffloadStrategy

    torch.distributed.destroy_process_group()
    folder = rank.folder
    for accelerator in ("cpu", "sim"):
        fabric = lightning.Fabric(strategy=OffloadStrategy(folder, "8MiB", "8MiB", accelerator=accelerator))
        fabric.launch()
        with fabric.strategy.engine as engine:
            resume_a_trainer(trainer := new_trainer(engine, folder), engine, folder)
            state = {"model": trainer.model, "optimizer": trainer.optimizer.optimizer}
            if accelerator == "cpu":
                assert_within_budget(engine, trainer.accelerator.save_state, folder / "state", host_mib=96)
                assert_within_budget(engine, fabric.save, folder / "fabric.ckpt", state, host_mib=96)
            trainer.state.best_model_checkpoint = str(folder / "checkpoint-1")
            assert_within_budget(engine, trainer._load_best_model)
            assert_within_budget(engine, trainer.accelerator.load_state, folder / "state")
            assert_within_budget(engine, fabric.load, folder / "fabric.ckpt", state)


@pytest.mark.parametrize("body", [with_the_trainer, pytest.param(with_each_library, marks=pytest.mark.slow)])
def test_saving_and_resuming_keep_to_the_budgets(tmp_path, body):
    launch(1, tmp_path, body)
