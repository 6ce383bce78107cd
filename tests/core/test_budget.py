"""The budget holds by the kernel's own counters. Each run has a process to itself."""

import pytest
import torch
from torch import nn

import offload_core
from offload_core._tensor.large import LargeTensor
from tests.core.support import MIB, assert_same, is_paged, run_script, sample_and_whole, train, twins
from tests.ranks.launch import run_forked, slow

GPT2_STEPS = """
    import gc, transformers
    from pydoc_data.topics import topics
    name, steps = sys.argv[2], int(sys.argv[3])
    text = transformers.AutoTokenizer.from_pretrained(name).encode(topics["specialnames"][:5000])

    def losses(model, optimizer):
        for tokens in torch.tensor(text[: steps * 128]).view(steps, 1, 128):
            loss = model(input_ids=tokens, labels=tokens).loss
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            yield loss.item()

    with offload_core.Engine(nvme_path=sys.argv[1], host_memory="256MiB", accelerator="cpu") as engine:
        model = engine.from_pretrained(name, dtype=torch.float32)
        ours = list(losses(model, offload_core.AdamW(model.parameters(), lr=1e-4)))
        peak, traffic = peak_memory(), [kernel_figure("io", name) for name in ("read_bytes", "write_bytes")]
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    theirs = list(losses(model, torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)))
    print(json.dumps([ours, theirs, peak, traffic]))
    gc.freeze()  # or exiting takes a second
"""


@pytest.mark.timeout(600)
@pytest.mark.parametrize(
    ("name", "steps", "peak_mib", "step_mib"),
    [("distilbert/distilgpt2", 2, 1250, 825), slow("openai-community/gpt2", 5, 1400, 1250)],
)
def test_gpt2_matches_plain_pytorch_in_half_its_memory(tmp_path, name, steps, peak_mib, step_mib):
    ours, theirs, peak, traffic = run_script(GPT2_STEPS, tmp_path, name, steps)
    assert ours == pytest.approx(theirs, abs=1e-5, rel=0)
    cuda_libraries = 320 * MIB if torch.version.cuda else 0  # what importing such a build adds
    assert peak < peak_mib * MIB + cuda_libraries
    assert min(traffic) > (steps - 1) * step_mib * MIB  # the last update is put off


@pytest.mark.slow
def test_sixteen_layers_in_a_budget_of_two(tmp_path):
    growth = run_script(
        """
        engine = offload_core.Engine(sys.argv[1], "32MiB", accelerator="cpu")
        with engine.init():
            model = mlp(16, 2048)
        growth = []
        for autocast in (False, True):
            engine.release()
            before = reset_peak_memory()
            with torch.autocast("cpu", enabled=autocast):
                loss = regression_loss(model, 0, 2048)
            growth.append(peak_memory() - before)
            loss.backward()
        print(json.dumps(growth))
        """,
        tmp_path,
    )
    assert max(growth) < 80 * MIB  # the weights are 256 MiB


@pytest.mark.slow
def test_every_phase_of_a_model_far_larger_than_the_budget(tmp_path):
    growth = run_script(
        """
        import transformers
        from tests.core.models import build, model_loss
        folder, growth = Path(sys.argv[1]), {}
        engine = offload_core.Engine(folder, "32MiB", accelerator="cpu")
        warm_up = engine.offload(build("mixtral"))
        train(warm_up, torch.optim.AdamW(warm_up.parameters()), model_loss, steps=1)
        baseline = reset_peak_memory()

        def measure(phase):
            growth[phase] = (peak_memory() - baseline) // MIB
            reset_peak_memory()

        config = transformers.MixtralConfig(
            vocab_size=2048, hidden_size=512, intermediate_size=768, num_hidden_layers=24, num_attention_heads=8,
            num_local_experts=4,
        )
        with engine.init():
            model = transformers.MixtralForCausalLM(config)
        measure("init")
        train_step = lambda optimizer: (model_loss(model, 0).backward(), optimizer.step(), optimizer.zero_grad())
        train_step(offload_core.AdamW(model.parameters()))
        measure("step")
        train_step(torch.optim.SGD(model.parameters(), momentum=0.9, foreach=True))
        measure("torch step")
        model.save_pretrained(folder / "model")
        measure("save_pretrained")
        model = engine.from_pretrained(folder / "model", dtype=torch.float64)
        measure("merge and convert")
        torch.save(model.float().state_dict(), folder / "model/pytorch_model.bin")
        measure("torch.save")
        engine.from_pretrained(folder / "model", use_safetensors=False)
        measure("bin")
        print(json.dumps(growth))
        """,
        tmp_path,
    )
    assert max(growth.values()) < 300, (
        growth
    )  # the weights are 536 MiB, and the training state four times that


def test_an_embedding_and_head_of_eight_budgets_are_never_whole(tmp_path):
    growth = run_forked(
        """
        from tests.core.test_budget import Wide, wide_loss
        engine = offload_core.Engine(sys.argv[1], "8MiB", accelerator="cpu")
        with engine.init():
            model = Wide(tied=True)
        optimizer = offload_core.AdamW(model.parameters())
        before = reset_peak_memory()
        for step in range(2):
            wide_loss(model, step).backward()
            optimizer.step()
        print(peak_memory() - before)
        """,
        tmp_path,
    )
    assert growth < 48 * MIB


class Wide(nn.Module):
    def __init__(self, tied, rows=65536):
        super().__init__()
        self.embedding, self.head = nn.Embedding(rows, 256, padding_idx=1), nn.Linear(256, rows)
        if tied:
            self.head.weight = self.embedding.weight

    def forward(self, tokens):
        return self.head(self.embedding(tokens).mul_(0.1))


def wide_loss(model, step):
    tokens = torch.randint(len(model.head.bias), (2, 4))
    tokens[0, 0], tokens[1, 1] = 1, tokens[1, 0]
    tokens = tokens.to(model.head.bias.device)
    return nn.functional.cross_entropy(model(tokens).flatten(0, 1).float(), tokens.flip(0).flatten())


@pytest.mark.accelerators_take_turns
@sample_and_whole("tied", True, False)
def test_an_embedding_and_head_of_eight_budgets_train_alike(any_engine, caplog, tied):
    reference, model = twins(any_engine("2560KiB"), Wide(tied, rows=20480))
    actual, expected = (
        train(m, torch.optim.SGD(m.parameters(), lr=1), wide_loss, steps=2, clip=0.1)
        for m in (model, reference)
    )
    assert (
        isinstance(model.head.weight, LargeTensor) and is_paged(model.head.weight.grad) and not caplog.records
    )
    assert_same(actual, expected, 1e-5)


@pytest.mark.parametrize("tied", [True, False])
def test_a_heads_gradient_that_fits_is_computed_in_the_cache(cpu_engine, tied):
    reference, model = twins(cpu_engine("72MiB"), Wide(tied, rows=34000))
    were_paged = []
    model.head.weight.register_hook(lambda gradient: were_paged.append(is_paged(gradient)))
    actual, expected = (
        train(m, offload_core.AdamW(m.parameters()), wide_loss, steps=2) for m in (model, reference)
    )
    assert tied or were_paged[-1]
    assert_same(actual, expected)


def test_large_weights_under_autocast_and_double_backward(cpu_engine):
    def penalty(model, step):
        (gradient,) = torch.autograd.grad(wide_loss(model, step), model.head.weight, create_graph=True)
        return gradient.square().sum()

    def mixed(model, step):
        with torch.autocast("cpu"):
            return wide_loss(model, step)

    models = twins(cpu_engine("16MiB"), Wide(tied=True, rows=17000))
    for loss_of, tolerance in ((penalty, 1e-4), (mixed, 1e-2)):
        assert_same(*(train(m, torch.optim.SGD(m.parameters()), loss_of, steps=1) for m in models), tolerance)
