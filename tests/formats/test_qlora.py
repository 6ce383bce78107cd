"""LoRA over packed weights trains as it does without an engine."""

import pytest
import torch

from offload_core._ranks.storage import storage_of
from offload_core._tensor.weights import named_weights
from tests.core.support import adamw, assert_same, is_paged, plain
from tests.formats import checkpoints
from tests.formats.checkpoints import language_loss, large_weights, load_plain, with_lora
from tests.ranks.launch import launch, slow

peft = pytest.importorskip("peft")


def adapter_after_training(model, optimizer=torch.optim.AdamW, steps=2, loss_of=language_loss):
    trained = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    optimizer, losses = optimizer(trained.values()), []
    for _ in range(steps):
        optimizer.zero_grad()
        losses.append(loss_of(model))
        losses[-1].backward()
        optimizer.step()
    return plain({"losses": losses, "weights": trained, "gradients": [w.grad for w in trained.values()]})


@pytest.mark.accelerators_take_turns
@pytest.mark.parametrize("name", ["nf4-nested", slow("int8"), slow("torchao")])
def test_peft_prepares_trains_and_merges(any_engine, saved, name):
    engine = any_engine("256KiB", min_paged_bytes=1024)
    outcomes = []
    for model in engine.from_pretrained(saved(name)), load_plain(saved(name), engine.device):
        model = with_lora(model if name == "torchao" else peft.prepare_model_for_kbit_training(model))
        if not outcomes:
            engine.offload(model)
        trained = adapter_after_training(model)
        with torch.no_grad():
            outcomes.append([trained, language_loss(model.merge_and_unload().eval())])
    assert_same(*outcomes)


def test_resuming_from_a_checkpoint_without_the_frozen_weights(cpu_engine, saved, tmp_path):
    engine = cpu_engine(min_paged_bytes=1024)
    model, resumed = (
        engine.offload(with_lora(engine.from_pretrained(saved("nf4-nested")))) for _ in range(2)
    )
    adapter_after_training(model, adamw)
    engine.save_checkpoint(tmp_path / "saved", model, exclude_frozen=True)
    trained_bytes = sum(weight.nbytes for weight in model.parameters() if weight.requires_grad)
    assert sum(file.stat().st_size for file in (tmp_path / "saved").glob("model*")) < 1.3 * trained_bytes
    engine.load_checkpoint(tmp_path / "saved", resumed, strict=False)
    assert_same(language_loss(resumed), language_loss(model))


def on_a_rank(rank, source):
    def own_loss(model):
        tokens = checkpoints.TOKENS[rank.number, None]
        return model(input_ids=tokens, labels=tokens).loss

    with rank.engine("256KiB", min_paged_bytes=1024) as engine:
        model = engine.offload(with_lora(engine.from_pretrained(source, dtype=torch.float32)))
        assert all(
            storage_of(w)
            for name, w in named_weights(model).items()
            if name.endswith(("qdata", "base_layer.weight")) and is_paged(w)
        )
        gradients = adapter_after_training(model, torch.optim.SGD, 1, own_loss)["gradients"]
        large = large_weights(model)
        assert all(map(is_paged, large.values()))
        packed = [weight for name, weight in large.items() if name.endswith(("qdata", "base_layer.weight"))]
        assert packed and all(map(storage_of, packed))
        return gradients


@pytest.mark.parametrize("name", ["nf4-nested", slow("int8"), slow("torchao")])
def test_two_ranks_average_the_adapters_gradients(saved, name, tmp_path):
    model = with_lora(load_plain(saved(name), dtype=torch.float32))
    for tokens in checkpoints.TOKENS.split(1):
        (model(input_ids=tokens, labels=tokens).loss / 2).backward()
    for gradients in launch(2, tmp_path, on_a_rank, source=saved(name)):
        assert_same(gradients, [weight.grad for weight in model.parameters() if weight.requires_grad], 1e-5)
