"""Each script in examples/, run as a user runs it, against plain PyTorch."""

import contextlib
import os
import re
import runpy
import subprocess
import sys
from pathlib import Path
from pydoc_data.topics import topics

import peft
import PIL.Image
import pytest
import tokenizers
import torch
import transformers
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.formats import pipelines
from tests.ranks.launch import _processes as processes
from tests.ranks.launch import launch, slow
from tests.trainers.support import as_under_torchrun

EXAMPLES = Path(__file__).parents[1] / "examples"
TORCHRUN = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
FORKED_RANKS = "forked ranks"


@pytest.fixture(scope="module")
def tiny_model(tmp_path_factory):
    """1.9 MiB of weights, no dropout, and a token for each byte."""
    folder = tmp_path_factory.mktemp("tiny")
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({key: n for n, key in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=256, hidden_size=128, intermediate_size=384, num_hidden_layers=2, num_attention_heads=4
    )
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    return folder


def as_main(argv, folder, variables, output_path):
    """In a process that has done the slow imports."""
    os.chdir(folder)
    os.environ.update(variables)
    sys.argv = list(map(str, argv))
    with open(output_path, "w") as output, contextlib.redirect_stdout(output):
        runpy.run_path(sys.argv[0], run_name="__main__")


def as_a_rank(rank, argv, variables):
    as_under_torchrun(rank, leaves_group=True)
    output = Path(f"{rank.folder}.{rank.number}.out")
    as_main(argv, rank.folder, variables, output)
    return output.read_text()


@pytest.fixture
def run(tmp_path):
    settings = {
        "GLOO_SOCKET_IFNAME": "lo",
        "HF_HUB_OFFLINE": "1",
        "OFFLOAD_ACCELERATOR": "cpu",
        "OMP_NUM_THREADS": "1",
        "XDG_CACHE_HOME": str(tmp_path),
    }

    def run_example(name, *arguments, launcher=()):
        if launcher == FORKED_RANKS:
            return launch(2, tmp_path, as_a_rank, argv=[EXAMPLES / name, *arguments], variables=settings)[0]
        if not launcher:
            script = processes.Process(
                target=as_main, args=([EXAMPLES / name, *arguments], tmp_path, settings, f"{tmp_path}.out")
            )
            script.start()
            script.join()
            assert script.exitcode == 0
            return Path(f"{tmp_path}.out").read_bytes().decode()
        command = [sys.executable, *launcher, EXAMPLES / name, *arguments]
        result = subprocess.run(
            command, cwd=tmp_path, env={**os.environ, **settings}, capture_output=True, check=False
        )
        assert result.returncode == 0, result.stderr.decode()
        return result.stdout.decode()

    return run_example


@pytest.fixture
def run_paged(run, tiny_model):
    def run_example(name, **options):
        printed = run(name, tiny_model, "--host-memory", "1MiB", **options)
        bytes_read = int(re.search(r"([\d,]+) bytes were read", printed)[1].replace(",", ""))
        assert bytes_read > 2 * (tiny_model / "model.safetensors").stat().st_size
        return printed

    return run_example


def sequences(folder):
    return torch.tensor(AutoTokenizer.from_pretrained(folder).encode(topics["assignment"])[:1024]).view(
        16, 64
    )


@pytest.mark.parametrize(
    ("name", "launcher", "output"),
    [
        ("plain_loop.py", [], "plain-loop"),
        ("several_ranks.py", FORKED_RANKS, "several-ranks"),
        slow("several_ranks.py", TORCHRUN, "several-ranks"),
    ],
    ids=["plain_loop", "several_ranks", "torchrun"],
)
def test_full_fine_tuning(run_paged, tiny_model, tmp_path, name, launcher, output):
    run_paged(name, launcher=launcher)
    model = AutoModelForCausalLM.from_pretrained(tiny_model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    for batch in sequences(tiny_model).split(2):
        model(batch, labels=batch).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    saved = AutoModelForCausalLM.from_pretrained(tmp_path / "build" / output)
    # One step moves a weight by up to 1e-4.
    torch.testing.assert_close(saved.state_dict(), model.state_dict(), rtol=0, atol=2e-5)


def test_trainer_lora(run_paged, tiny_model, tmp_path):
    run_paged("trainer_lora.py")
    base = AutoModelForCausalLM.from_pretrained(tiny_model)
    batch = sequences(tiny_model)
    before = base(batch, labels=batch).loss
    tuned = peft.PeftModel.from_pretrained(base, tmp_path / "build/trainer-lora")
    assert tuned(batch, labels=batch).loss < before - 0.05


def test_generation(run_paged, tiny_model):
    tokenizer = AutoTokenizer.from_pretrained(tiny_model)
    inputs = tokenizer("Virtual memory is", return_tensors="pt")
    tokens = AutoModelForCausalLM.from_pretrained(tiny_model).generate(**inputs, max_new_tokens=20)
    assert run_paged("generation.py").startswith(tokenizer.decode(tokens[0]) + "\n")


def test_diffusion(tmp_path, monkeypatch, capsys):
    """In this process, since importing diffusers takes longer than drawing."""
    torch.manual_seed(0)
    (pipe := pipelines.unet_pipeline()).save_pretrained(tmp_path / "tiny")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(sys, "argv", ["diffusion.py", "tiny", "--host-memory", "256KiB", "--steps", "2"])
    runpy.run_path(str(EXAMPLES / "diffusion.py"), run_name="__main__")
    assert re.match(r"[1-9][\d,]+ bytes were read", capsys.readouterr().out)
    pipe.text_encoder.eval()
    (expected,) = pipe(
        pipelines.PROMPT, num_inference_steps=2, generator=torch.Generator().manual_seed(0)
    ).images
    drawn = PIL.Image.open("build/diffusion.png")
    assert list(drawn.tobytes()) == pytest.approx(list(expected.tobytes()), abs=1)


def test_tensor_io(run, tmp_path):
    assert "4 of 4 tensors came back the same" in run("tensor_io.py")
    assert not list(tmp_path.iterdir())


def test_the_sample_in_the_readme(run, tiny_model, tmp_path):
    (sample,) = re.findall(r"```python\n(.*?)```", (EXAMPLES.parent / "README.md").read_text(), re.DOTALL)
    (tmp_path / "sample.py").write_text(sample.replace("openai-community/gpt2", str(tiny_model)))
    run(tmp_path / "sample.py")
    before, after = (AutoModelForCausalLM.from_pretrained(path) for path in (tiny_model, tmp_path / "tuned"))
    assert 0 < (after.lm_head.weight - before.lm_head.weight).abs().max() < 1e-3
    assert len(AutoTokenizer.from_pretrained(tmp_path / "tuned")) == 256
