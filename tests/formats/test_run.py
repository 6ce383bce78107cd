"""Unchanged scripts for quantized models, under `offload run`."""

import os
from unittest import mock

import pytest
import torch
import transformers

from accelerators import resolve_accelerator
from tests.cli.conftest import tokenizer  # noqa: F401
from tests.core.conftest import ACCELERATORS
from tests.core.support import assert_same, is_paged, plain
from tests.formats import checkpoints
from tests.run.server import SMALL, offloaded
from tests.trainers.support import fresh_accelerate  # noqa: F401

on_each_accelerator = pytest.mark.parametrize(
    "accelerator", [pytest.param(name, marks=pytest.mark.on_accelerator) for name in ACCELERATORS]
)


def under_run(program, accelerator, folder, *arguments):
    options = {**SMALL, "nvme_path": [str(folder / "swap")]}
    (outcome,), _ = offloaded(
        program, accelerator, *arguments, options=options, variables={"OFFLOAD_ACCELERATOR": accelerator}
    )
    return outcome


def load_without_a_device_map(accelerator, source):
    """bitsandbytes then chooses the GPU, after the load has begun on an engine for the host."""
    device = resolve_accelerator(accelerator).device
    quantizer = transformers.quantizers.quantizer_bnb_4bit.Bnb4BitHfQuantizer
    with (
        mock.patch.object(quantizer, "update_device_map", lambda _, given: given or {"": device}),
        torch.compiler.set_stance("force_eager"),
    ):
        model = transformers.AutoModelForCausalLM.from_pretrained(
            source, quantization_config=checkpoints.nf4(), use_kernels=False
        )
        weight = model.model.layers[0].mlp.up_proj.weight
        assert weight.device == device and is_paged(weight) == ("OFFLOAD_RUN" in os.environ)
        return plain(checkpoints.passes(model))


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """Wide enough that its packed weights are paged by default."""
    pytest.importorskip("bitsandbytes")
    checkpoints.save("bf16", folder := tmp_path_factory.mktemp("model"), width=256, layers=1)
    return folder


@pytest.mark.on_accelerator
def test_a_model_goes_to_the_device_that_its_library_chooses(source, tmp_path):
    actual = under_run(load_without_a_device_map, ACCELERATORS[-1], tmp_path, source)
    assert_same(actual, load_without_a_device_map(ACCELERATORS[-1], source))


def qlora(accelerator, source, tokenizer, output):  # noqa: F811
    import datasets
    import peft
    import trl

    device = resolve_accelerator(accelerator).device

    def train(checkpoint=None):
        transformers.set_seed(0)
        arguments = trl.SFTConfig(
            str(output),
            max_steps=3,
            save_steps=2,
            logging_steps=1,
            per_device_train_batch_size=2,
            learning_rate=1e-3,
            optim="paged_adamw_8bit",
            gradient_checkpointing=True,
            bf16=device.type == "cpu",
            use_cpu=device.type == "cpu",
            dataloader_pin_memory=False,
            report_to=[],
            model_init_kwargs={"device_map": {"": str(device)}, "use_kernels": False},
        )
        trainer = trl.SFTTrainer(
            str(source),
            arguments,
            train_dataset=datasets.Dataset.from_dict({"input_ids": checkpoints.TOKENS.view(4, 8).tolist()}),
            processing_class=tokenizer,
            quantization_config=checkpoints.nf4(bnb_4bit_use_double_quant=True),
            peft_config=peft.LoraConfig(r=128, target_modules="all-linear", task_type="CAUSAL_LM"),
        )
        trainer.train(checkpoint)
        large = [w for w in trainer.model.parameters() if w.nbytes >= 64 << 10]
        large += [s["state1"] for s in trainer.optimizer.state.values() if s["state1"].nbytes >= 64 << 10]
        assert {is_paged(tensor) for tensor in large} == {"OFFLOAD_RUN" in os.environ}
        losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
        return losses, plain(peft.get_peft_model_state_dict(trainer.model))

    with (
        mock.patch.dict(os.environ, ACCELERATE_TORCH_DEVICE=str(device)),
        torch.compiler.set_stance("force_eager"),
    ):
        return train(), train(str(output / "checkpoint-2"))


@pytest.mark.slow
@pytest.mark.usefixtures("fresh_accelerate")
@on_each_accelerator
def test_qlora_trains_saves_and_resumes_in_trl(source, tokenizer, accelerator, tmp_path):  # noqa: F811
    pytest.importorskip("trl")
    actual = under_run(qlora, accelerator, tmp_path, source, tokenizer, tmp_path / "paged")
    assert_same(actual, qlora(accelerator, source, tokenizer, tmp_path / "plain"))
