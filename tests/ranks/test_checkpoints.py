"""All ranks write one checkpoint, and any number of ranks load it."""

import json
import os
import signal
from pathlib import Path

import peft
import pytest
import safetensors.torch
import torch
import torch.distributed as dist
from torch import nn

from offload_core import CheckpointError, DistributedError
from offload_core._checkpoint import stream
from tests.core.support import assert_same, outcome, plain
from tests.ranks.launch import Rank, launch, on_ranks, slow
from tests.ranks.oracle import WIDTH, adamw, model_loss, odd_mlp, ours, train, transformer


def start(engine, optimizer=ours, dtype=torch.float32):
    model = odd_mlp(2)
    model[1][0].weight = nn.Parameter(model[1][0].weight.detach().T)  # shares go by memory order
    model = engine.offload(model.to(dtype))
    return model, optimizer(model.parameters())


def advance(model, optimizer):
    """Unseeded, so that the generators must be restored too."""
    weight = next(model.parameters())
    model(torch.randn(5, WIDTH).to(weight.device, weight.dtype)).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    return plain(outcome(model, optimizer))


def files_in(folder):
    return json.loads((folder / "manifest.json").read_text())["files"]


@on_ranks()
@pytest.mark.parametrize(
    ("ranks", "accelerator", "partition_weights", "optimizer", "dtype"),
    [
        (2, "cpu", True, "torch", "float32"),
        (2, "cpu", False, "ours", "float32"),
        (2, "sim", True, "ours", "bfloat16"),
        (3, "sim", True, "ours", "float32"),
    ],
)
def test_a_resumed_run_is_the_unbroken_one(rank, accelerator, partition_weights, optimizer, dtype):
    options = ({"torch": adamw, "ours": ours}[optimizer], getattr(torch, dtype))
    with rank.engine("256KiB", accelerator, partition_weights=partition_weights) as engine:
        used = start(engine, *options)
        torch.manual_seed(rank.number)
        advance(*used)
        engine.save_checkpoint(rank.folder / "c", *used, extra=torch.tensor(rank.number))
        expected = advance(*used)
        for run in (start(engine, *options), used):
            assert engine.load_checkpoint(rank.folder / "c", *run) == rank.number
            assert_same(advance(*run), expected)


@pytest.mark.slow
@on_ranks(2)
def test_ties_masters_and_lora_resume(rank):
    def build(engine):
        model = engine.offload(transformer("gpt2").bfloat16())
        model = engine.offload(peft.get_peft_model(model, peft.LoraConfig(r=8, fan_in_fan_out=True)))
        model.get_input_embeddings().requires_grad_()
        return model, ours(weight for weight in model.parameters() if weight.requires_grad)

    with rank.engine() as engine:
        used, fresh = build(engine), build(engine)
        train(*used, [rank.number], model_loss, steps=[0])
        engine.save_checkpoint(rank.folder / "c", *used)
        engine.load_checkpoint(rank.folder / "c", *fresh)
        for run in (used, fresh):
            train(*run, [rank.number], model_loss, steps=[1])
        assert_same(outcome(*fresh), outcome(*used))


@on_ranks(2)
@pytest.mark.parametrize("partition_weights", [True, False])
def test_a_save_after_a_step_that_raised_before_it_changed_anything(rank, partition_weights):
    with rank.engine(partition_weights=partition_weights) as engine:
        run, fresh = start(engine), start(engine)
        expected = advance(*run)
        run[1].register_step_pre_hook(lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            advance(*run)
        engine.save_checkpoint(rank.folder / "c", *run)
        engine.load_checkpoint(rank.folder / "c", *fresh)
        assert_same(outcome(*fresh), expected)


def load_step_and_save(rank, loads, partition_weights=True):
    with rank.engine(partition_weights=partition_weights) as engine:
        run = start(engine)
        extra = engine.load_checkpoint(rank.folder / "c", *run) if loads else None
        loaded = plain(outcome(*run))
        train(*run, [rank.number], steps=range(1))
        run[1].zero_grad()
        engine.save_checkpoint(rank.folder / "c", *run, extra=rank.number)
        return extra, loaded, plain(outcome(*run))


def test_it_loads_at_any_world_size(tmp_path):
    _, _, saved = load_step_and_save(Rank(0, 1, tmp_path), loads=False)
    for count, partition_weights, extras in [(2, False, [0, 0]), (3, True, [0, 1, 0]), (2, True, [0, 1])]:
        results = launch(count, tmp_path, load_step_and_save, loads=True, partition_weights=partition_weights)
        assert [extra for extra, _, _ in results] == extras
        assert_same([loaded for _, loaded, _ in results], [saved] * count)
        saved, files = results[0][2], files_in(tmp_path / "c")
        assert all(files[f"optimizer{n or ''}"]["tensor_checksums"] for n in range(count))
        assert sorted(os.listdir(tmp_path / "c")) == sorted(
            ["manifest.json", *(f["name"] for f in files.values())]
        )
    weights = {}
    for key in ("model", "model1"):
        weights |= safetensors.torch.load_file(tmp_path / "c" / files[key]["name"])
    assert_same(weights, saved["weights"])
    assert_same(load_step_and_save(Rank(0, 1, tmp_path), loads=True)[1], saved)


@on_ranks(3)
def test_it_loads_what_two_ranks_wrote_at_9a12d2c(rank):
    folder = Path(__file__).with_name("checkpoint-9a12d2c")
    with rank.engine(min_paged_bytes=0) as engine:
        model = engine.offload(nn.Sequential(nn.Linear(5, 7), nn.Linear(7, 3)))
        optimizer = ours(model.parameters())
        extra = engine.load_checkpoint(folder, model, optimizer)
        assert extra["rank"] == [0, 1, 0][rank.number]
        assert_same(outcome(model, optimizer), extra["outcome"])


@on_ranks(2)
def test_a_failure_on_one_rank_is_an_error_on_all_and_nothing_is_lost(rank):
    folder, write = rank.folder / "c", stream.Stream.write

    def full_disk(*_):
        raise OSError(28, "No space left on device")

    with rank.engine() as engine:
        run = start(engine)
        advance(*run)
        engine.save_checkpoint(folder, *run, extra="old")
        before = sorted(os.listdir(folder))
        with pytest.raises(CheckpointError, match="is a set"):
            engine.save_checkpoint(folder, *run, extra={1} if rank.number else None)
        with pytest.raises(CheckpointError, match="file system that they share"):
            engine.save_checkpoint(folder if rank.number == 0 else rank.folder / "elsewhere", *run)
        with pytest.raises(CheckpointError, match="different models or optimizers"):
            engine.save_checkpoint(folder, *run[: 1 + rank.number])
        stream.Stream.write = full_disk if rank.number else write
        with pytest.raises(CheckpointError, match="No space left"):
            engine.save_checkpoint(folder, *run, extra="new")
        dist.barrier()
        assert sorted(os.listdir(folder)) == before
        assert engine.load_checkpoint(folder, *run) == "old"

        expected = advance(*run)
        if rank.number == 0:
            with open(folder / files_in(folder)["optimizer1"]["name"], "r+b") as file:
                file.seek(-4, os.SEEK_END)
                file.write(b"oops")
        dist.barrier()
        with pytest.raises(CheckpointError, match=r"optimizer1-.* does not match its checksum"):
            engine.load_checkpoint(folder, *run)
        assert_same(outcome(*run), expected)


def save_while_one_rank_is_killed(rank, victim):
    with rank.engine() as engine:
        run = start(engine)
        saved = advance(*run)
        engine.save_checkpoint(rank.folder / "c", *run)
        advance(*run)
        if rank.number == victim:
            stream.Stream.write = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
        with pytest.raises(DistributedError):
            engine.save_checkpoint(rank.folder / "c", *run)
    return saved


@pytest.mark.parametrize("victim", [0, slow(1)])
def test_a_kill_leaves_the_old_checkpoint_and_the_next_save_clears_up(tmp_path, victim):
    saved = launch(2, tmp_path, save_while_one_rank_is_killed, killed=[victim], victim=victim)[1 - victim]
    assert_same(load_step_and_save(Rank(0, 1, tmp_path), loads=True)[1], saved)
    assert len(os.listdir(tmp_path / "c")) == 4
