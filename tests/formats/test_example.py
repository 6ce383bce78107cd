"""examples/qlora.py gives the losses of PEFT and bitsandbytes alone."""

import re
import runpy
import sys

import peft
import pytest
import torch

from tests.core.support import ROOT
from tests.formats.checkpoints import load_plain
from tests.test_examples import tiny_model  # noqa: F401


def test_the_qlora_example(tiny_model, tmp_path, monkeypatch, capsys):  # noqa: F811
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OFFLOAD_ACCELERATOR", "cpu")
    monkeypatch.setattr(
        sys, "argv", ["qlora.py", str(tiny_model), "--host-memory=256KiB", "--nvme-path=swap"]
    )
    example = runpy.run_path(str(ROOT / "examples/qlora.py"), run_name="__main__")
    printed = capsys.readouterr().out
    assert re.search(r"[1-9][\d,]+ bytes were read", printed)

    base = load_plain(tiny_model, quantization_config=example["nf4"])
    torch.manual_seed(0)
    model = peft.get_peft_model(
        base, peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear")
    ).train()
    optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], lr=1e-3)
    for batch, shown in zip(example["sequences"].split(2), re.findall(r"loss (.*)", printed), strict=True):
        (loss := model(input_ids=batch, labels=batch).loss).backward()
        optimizer.step()
        optimizer.zero_grad()
        assert float(shown) == pytest.approx(loss.item(), abs=2e-4)
    torch.testing.assert_close(
        peft.load_peft_weights("build/qlora", "cpu"), peft.get_peft_model_state_dict(model), atol=1e-4, rtol=0
    )
