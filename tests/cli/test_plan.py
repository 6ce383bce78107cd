"""`offload plan`, against real runs. benchmarks/plan_check.py adds peak memory, on real models."""

import os
import sys
from pathlib import Path

import pytest
import torch
import transformers

import accelerators
from offload_core._cli import disk_speed
from offload_core._cli.finetune.training import Trainer
from offload_core._cli.plan import estimate, machine
from tests.cli.support import NUMBERS, SLOW, in_a_process, write

SPEEDS = ["--disk-speed", "1GB/s", "--tflops", 1]
GIB = 1 << 30


@pytest.fixture(scope="module")
def medium(tmp_path_factory, tokenizer):
    folder = tmp_path_factory.mktemp("medium")
    config = transformers.LlamaConfig(
        vocab_size=1024, hidden_size=256, intermediate_size=512, num_hidden_layers=3, num_attention_heads=4
    )
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def io_counters():
    return dict(map(str.split, Path("/proc/self/io").read_text().splitlines()))


@pytest.mark.parametrize(
    "options",
    [
        "--host-memory 20MiB",
        SLOW("--host-memory 8MiB --accumulate 2 --dtype bfloat16"),
        SLOW("--host-memory 4MiB --lora-rank 64"),
        SLOW("--host-memory 64MiB"),
        SLOW("--host-memory 4MiB"),
        SLOW("--host-memory 28MiB --accumulate 3"),
        SLOW("--host-memory 36MiB"),
    ],
)
def test_sizes_are_within_a_fifth_of_a_real_run(offload, medium, monkeypatch, options):
    options = [medium, *options.split(), "--sequence-length", 8, "--nvme-path", ".", "--json"]
    planned = offload("plan", *options, *SPEEDS).json()
    written, step = [], Trainer.step
    monkeypatch.setattr(
        Trainer, "step", lambda *args: written.append(int(io_counters()["write_bytes:"])) or step(*args)
    )
    saving = ["--steps", 8, "--save-every", 8, "--output", "out"]
    run = offload("finetune", *options, *saving, "--data", write("data.txt", NUMBERS))
    measured = {
        "swap_bytes": run.events("done")[0]["swap_bytes"],
        "bytes_written_per_step": (written[7] - written[3]) / 4,
        "output_bytes": sum(map(os.path.getsize, Path("out").glob("*.safetensors"))),
        "checkpoint_bytes": sum(map(os.path.getsize, Path("out/checkpoint").iterdir())),
    }
    assert {name: planned[name] for name in measured} == pytest.approx(measured, rel=0.2, abs=1 << 18)
    assert planned["swap_bytes"] >= measured["swap_bytes"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    ["--host-memory 128MiB", "--host-memory 512MiB --ranks 2", "--host-memory 256MiB --lora-rank 64"],
)
def test_a_real_model_stays_within_its_plan(tmp_path, monkeypatch, options):
    """By the kernel's counters, from a parent without torch, since a child's peak starts from its parent's."""
    script = (
        "import json, pathlib, sys; from benchmarks.plan_check import measure, plan;"
        "case = sys.argv[2:], pathlib.Path(sys.argv[1]); print(json.dumps([plan(*case), measure(*case, 2, 2)]))"
    )
    monkeypatch.chdir(Path(__file__).parents[2])
    case = [tmp_path, "distilbert/distilgpt2", "--sequence-length", 32, *options.split()]
    planned, measured = in_a_process(*case, command=[sys.executable, "-c", script]).json()
    for size in ("ram_bytes", "swap_bytes"):
        assert 1 <= planned[size] / measured[size] < 1.2
    assert planned["bytes_written_per_step"] == pytest.approx(measured["bytes_written_per_step"], rel=0.2)


@pytest.mark.parametrize(
    ("options", "seconds", "peak_gib"),
    [
        ("--device-memory 2GiB --batch-size 4", 0.78, 5.7),
        SLOW("--device-memory 2GiB --batch-size 16 --activation-memory 512MiB", 1.40, 11.9),
        SLOW("--device-memory 2GiB --batch-size 16", 1.35, 12.7),
        SLOW("--device-memory 100GiB --batch-size 4", 0.27, 31.5),
        SLOW("--device-memory 1GiB --batch-size 4 --lora-rank 16", 0.34, 4.5),
    ],
)
def test_a_gpu_is_planned_as_the_step_model_has_it(offload, options, seconds, peak_gib):
    """The figures are those of `python -m benchmarks.step_model`, for an H200."""
    sizes = {
        "vocab_size": 32000,
        "intermediate_size": 14336,
        "num_hidden_layers": 8,
        "num_key_value_heads": 8,
    }
    transformers.LlamaConfig(**sizes).save_pretrained("model")
    recipe = ["--dtype", "bfloat16", "--activation-checkpointing", "--sequence-length", 2048]
    machine = ["--host-memory", "40GiB", "--tflops", 796, "--link-speed", "46GB"]
    planned = offload("plan", "model", *options.split(), *recipe, *machine, "--json").json()
    assert planned["step_seconds"] == pytest.approx(seconds, rel=0.2)
    assert 1 <= planned["device_bytes"] / (peak_gib * GIB) < 1.2


def test_a_gpu_that_is_not_here_must_be_described(offload, medium):
    offload("plan", medium, "--link-speed", "25GB").assert_one_message("give --device-memory and --tflops")


@pytest.mark.parametrize("checkpointing", [False, True])
def test_activations_and_arithmetic_are_those_of_plain_pytorch(offload, medium, checkpointing):
    options = ["--batch-size", 4, "--sequence-length", 64, *["--activation-checkpointing"] * checkpointing]
    planned = offload("plan", medium, *options, *SPEEDS, "--json").json()
    model, tokens = transformers.LlamaForCausalLM.from_pretrained(medium).train(), torch.zeros(4, 64).long()
    if checkpointing:
        (getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable)()
    for weight in model.parameters():
        weight.register_post_accumulate_grad_hook(lambda weight: setattr(weight, "grad", None))
    with torch.profiler.profile(profile_memory=True, with_flops=True) as profile:
        model(tokens, labels=tokens, use_cache=False).loss.backward()
    events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    peak_bytes = (
        torch.tensor([event.nbytes() for event in events if event.name() == "[memory]"]).cumsum(0).max()
    )
    assert planned["activation_bytes"] == pytest.approx(peak_bytes.item(), rel=0.2)
    assert planned["flops_per_step"] == pytest.approx(sum(event.flops() for event in events), rel=0.1)


def test_batches_that_stay_in_the_cache_add_no_writes(offload, medium):
    """The weights and their gradients fit, and the optimizer's state does not."""
    options = [medium, "--host-memory", "28MiB", "--sequence-length", 8, *SPEEDS, "--json"]
    one, *more = (
        offload("plan", *options, "--accumulate", n).json()["bytes_written_per_step"] for n in (1, 3, 64)
    )
    assert more == pytest.approx([one, one], rel=0.15)


def test_lazy_logits_are_never_whole(offload):
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 1}
    transformers.LlamaConfig(vocab_size=1 << 17, **sizes).save_pretrained("model")
    options = ["model", "--sequence-length", 2048, *SPEEDS, "--json"]
    lazy, whole = (
        offload("plan", *options, "--host-memory", size).json()["activation_bytes"]
        for size in ("128MiB", "4GiB")
    )
    assert lazy < GIB / 8 and whole > 3 * GIB


def test_ranks_need_memory_for_what_they_gather(offload, monkeypatch):
    config = transformers.LlamaConfig(
        vocab_size=1 << 14, hidden_size=1024, intermediate_size=64, num_hidden_layers=1, num_attention_heads=4
    )
    config.save_pretrained("model")
    monkeypatch.setattr(estimate, "resident", lambda: (0, 0))
    options = ["model", "--sequence-length", 2, "--lora-rank", 1, "--host-memory", "1GiB", "--ranks", 2]
    partitioned, whole = (
        offload("plan", *options, *more, *SPEEDS, "--json").json() for more in ([], ["--whole-weights"])
    )
    assert partitioned["cache_bytes"] == whole["cache_bytes"] // 2
    head_bytes = 64 << 20
    beside_cache = [each["ram_bytes"] - each["cache_bytes"] for each in (partitioned, whole)]
    assert beside_cache[0] - beside_cache[1] > 2 * head_bytes


def test_weights_that_are_converted_pass_through_the_cache(offload, medium):
    options = [medium, "--lora-rank", 1, "--host-memory", "1GiB", *SPEEDS, "--json"]
    as_saved, converted = (offload("plan", *options, "--dtype", name).json() for name in ("fp32", "bf16"))
    assert converted["cache_bytes"] == pytest.approx(1.5 * as_saved["cache_bytes"], rel=0.01)


def test_accumulating_takes_no_swap_space_for_frozen_weights(offload, medium):
    options = [medium, "--lora-rank", 1, "--host-memory", "4MiB", "--accumulate", 2, *SPEEDS, "--json"]
    assert offload("plan", *options).json()["swap_bytes"] == 0


def test_the_disk_is_measured_with_the_io_settings(offload, medium, monkeypatch):
    used = []
    monkeypatch.setattr(disk_speed, "_PAGE_BYTES", 1 << 18)
    monkeypatch.setattr(disk_speed.DiskProbe, "bytes_per_second", lambda _, io, __: used.append(io) or 1e9)
    assert (
        offload("plan", medium, "--host-memory", "4MiB", "--tflops", 1, "--io", "queue_depth=3").status == 0
    )
    assert used == [{"queue_depth": 3}]


def test_a_huge_model_needs_only_its_config(offload):
    transformers.MixtralConfig(num_hidden_layers=2, num_local_experts=100_000).save_pretrained("huge")
    alone, shared = (offload("plan", "huge", *SPEEDS, "--ranks", n, "--json") for n in (1, 8))
    assert not alone.stderr
    alone, shared = alone.json(), shared.json()
    assert alone["training_state_bytes"] == 16 * alone["parameters"] > 100_000 * GIB
    assert shared["bytes_written_per_step"] == pytest.approx(alone["bytes_written_per_step"] / 8, rel=0.01)
    # Rank 0 gathers the weights to save them, beside its share of them and of the two moments.
    assert 1 <= shared["swap_bytes"] / (alone["weight_bytes"] * (1 + 3 / 8)) < 1.1
    assert alone["disk_seconds"] == (alone["bytes_read_per_step"] + alone["bytes_written_per_step"]) / 1e9
    assert "of swap space" in alone["shortages"][0]


def test_a_model_that_needs_values_gets_a_rule_of_thumb(offload, medium, monkeypatch):
    exact = offload("plan", medium, *SPEEDS, "--json").json()
    monkeypatch.setattr(transformers.LlamaModel, "forward", lambda _, input_ids, **__: input_ids.numpy())
    result = offload("plan", medium, *SPEEDS, "--json")
    assert result.stderr.count("\n") == 1 and "rule of thumb" in result.stderr
    assert result.json()["flops_per_step"] == pytest.approx(exact["flops_per_step"], rel=0.25)


def test_a_device_takes_the_activations(offload, medium, monkeypatch):
    sim = accelerators.resolve_accelerator("sim")
    monkeypatch.setattr(machine, "get_accelerator", lambda: sim)
    monkeypatch.setattr(machine, "_WIDTH", 64)
    planned = offload("plan", medium, "--device-memory", "2MiB", "--disk-speed", "1GB", "--json").json()
    assert 1 <= planned["device_bytes"] / ((2 << 20) + planned["activation_bytes"]) < 1.1


def test_the_table_with_measured_speeds(offload, medium, monkeypatch):
    monkeypatch.setattr(disk_speed, "_PAGE_BYTES", 1 << 18)
    result = offload("plan", medium, "--host-memory", "4MiB", "--nvme-path", "swap")
    assert result.status == 0 and not os.listdir()
    for words in ("Swap space", "with 4.0 MiB of cache", "Device memory", "of wear a day", "s of compute"):
        assert words in result.stdout


def test_saved_activations_beyond_their_budget_move_to_the_swap_space(offload, medium):
    options = [medium, "--host-memory", "4MiB", "--batch-size", 4, "--sequence-length", 256, "--json"]
    plain = offload("plan", *options, *SPEEDS).json()
    options += ["--activation-memory", "8MiB"]
    paged = offload("plan", *options, *SPEEDS).json()
    moved_bytes = paged["paged_activation_bytes"]
    assert plain["paged_activation_bytes"] == 0 and moved_bytes > plain["activation_bytes"] / 2
    assert plain["activation_bytes"] - paged["activation_bytes"] == pytest.approx(moved_bytes, rel=0.1)
    run = offload("finetune", *options, "--steps", 3, "--data", write("data.txt", NUMBERS * 4))
    assert paged["swap_bytes"] == pytest.approx(run.events("done")[0]["swap_bytes"], rel=0.2)
    assert paged["bytes_written_per_step"] == pytest.approx(run.events("step")[-1]["bytes_written"], rel=0.2)


@pytest.mark.parametrize("given", [[], ["--activation-checkpointing", "--activation-memory", 0]])
def test_a_shortage_advises_only_what_is_left_to_try(offload, given):
    sizes = {
        "hidden_size": 64,
        "intermediate_size": 1 << 18,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
    }
    transformers.LlamaConfig(max_position_embeddings=1 << 20, **sizes).save_pretrained("long")
    shortages = offload("plan", "long", "--sequence-length", 1 << 20, *given, *SPEEDS, "--json").json()[
        "shortages"
    ]
    (advice,) = [shortage for shortage in shortages if "of RAM" in shortage]
    assert "--sequence-length" in advice and "--batch-size" not in advice
    assert ("--activation-checkpointing" in advice) == ("--activation-memory" in advice) == (not given)
