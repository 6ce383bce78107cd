"""Packed models keep to a quarter of their size, and cross the disk packed, by the kernel's own counters."""

import importlib

import pytest
import torch

import offload_core
from offload_core._heap import heap_slack_bytes
from tests.core.support import (
    MIB,
    assert_same,
    kernel_figure,
    mlp,
    peak_memory,
    plain,
    regression_loss,
    reset_peak_memory,
    run_script,
)
from tests.formats import checkpoints
from tests.ranks.launch import launch

IMPORTS = """
    from pathlib import Path
    from tests.formats.checkpoints import *
    torch.set_num_threads(1)
"""


def load_and_pass(rank, name, folders, budget):
    for folder in folders:  # the first run is for imports and kernels
        options = {"quantization_config": checkpoints.WHILE_LOADING[name]()} if name else {}
        before = reset_peak_memory()
        with offload_core.Engine(rank.folder, budget, accelerator="cpu") as engine:
            model = engine.from_pretrained(folder, **options)
            results = plain(checkpoints.passes(model, checkpoints.TOKENS[:1, :3]))
            growth = peak_memory() - before
    return results, growth


def size_of(folder):
    return sum(file.stat().st_size for file in folder.glob("*.safetensors"))


def cases():
    for name in checkpoints.FORMATS:
        yield pytest.param(name, False, marks=() if name == "torchao" else pytest.mark.slow)
    for name in checkpoints.WHILE_LOADING:
        yield pytest.param(name, True, marks=pytest.mark.slow)


@pytest.mark.parametrize(("name", "while_loading"), list(cases()))
def test_loading_and_passes_in_a_quarter_of_the_packed_size(saved, tmp_path, name, while_loading):
    small, large = saved("bf16" if while_loading else name), tmp_path / "packed"
    sizes = {"width": 768, "layers": {"nf4": 64, "nf4-nested": 64, "W4A16": 64, "torchao": 24}.get(name, 32)}
    checkpoints.save(name, large, **sizes)
    packed_bytes = size_of(large)
    expected = checkpoints.passes(checkpoints.load_plain(large), checkpoints.TOKENS[:1, :3])
    if while_loading:
        checkpoints.save("bf16", large := tmp_path / "bf16", **sizes)
    budget = packed_bytes // 4
    ((results, growth),) = launch(
        1, tmp_path, load_and_pass, name=name * while_loading, folders=(small, large), budget=budget
    )
    print(f"{name}, {while_loading=}: {packed_bytes // MIB} MiB packed, peak growth {growth // MIB} MiB")
    assert_same(results, expected)
    # The rest is the temporaries of one weight, and the layers' own objects.
    assert growth < budget + heap_slack_bytes(budget) + 64 * MIB < packed_bytes


@pytest.mark.slow
def test_a_qlora_step_reads_under_a_third_of_a_lora_step_and_writes_nothing(saved, tmp_path):
    saved("nf4"), pytest.importorskip("peft")
    checkpoints.save("bf16", tmp_path / "model", width=512, layers=8)
    lora, qlora = run_script(
        IMPORTS
        + """
    traffic = []
    for options in {}, {"quantization_config": WHILE_LOADING["nf4-nested"]()}:
        with offload_core.Engine(sys.argv[2], "3MiB", accelerator="cpu") as engine:
            model = engine.offload(with_lora(engine.from_pretrained(sys.argv[1], **options)))
            optimizer = offload_core.AdamW(weight for weight in model.parameters() if weight.requires_grad)
            engine.release()
            for _ in range(3):
                before = [kernel_figure("io", name) for name in ("read_bytes", "write_bytes")]
                language_loss(model).backward()
                optimizer.step()
                optimizer.zero_grad()
            after = [kernel_figure("io", name) for name in ("read_bytes", "write_bytes")]
            traffic.append([now - then for now, then in zip(after, before)])
    print(traffic)
    """,
        tmp_path / "model",
        tmp_path,
    )
    print(f"Bytes read and written in a step: LoRA {lora}, QLoRA {qlora}")
    assert 0 < qlora[0] <= 0.3 * lora[0] and qlora[1] == 0


def bytes_moved_in_a_step(rank, library):
    traffic = []
    torch.compiler.set_stance("force_eager")
    for make in offload_core.AdamW, importlib.import_module(f"{library}.optim").AdamW8bit:
        with offload_core.Engine(rank.folder, "8MiB", accelerator="cpu") as engine:
            model = engine.offload(mlp(32, 512))
            optimizer = make(model.parameters())
            for _ in range(3):
                optimizer.zero_grad()
                regression_loss(model, 0, 512).backward()
                engine.release()
                before = kernel_figure("io", "read_bytes") + kernel_figure("io", "write_bytes")
                optimizer.step()
                engine.release()
            traffic.append(kernel_figure("io", "read_bytes") + kernel_figure("io", "write_bytes") - before)
    return traffic


@pytest.mark.parametrize("library", ["bitsandbytes", pytest.param("torchao", marks=pytest.mark.slow)])
def test_8_bit_state_cuts_a_steps_traffic(tmp_path, library):
    pytest.importorskip(library)
    ((full, small),) = launch(1, tmp_path, bytes_moved_in_a_step, library=library)
    print(f"Bytes moved in a step: AdamW {full}, {library} {small}")
    # For each fp32 weight, 12 bytes of weight and gradient, and 16 or 4 of state.
    assert 0 < small < 0.6 * full
