from pathlib import Path
from pydoc_data import topics

import pytest
import tokenizers
import torch
import transformers

from offload_core._cli import main
from offload_core._cli.data.dataset import Dataset
from offload_core._cli.data.tokens import IGNORED, Encoder
from offload_core._cli.jobs import DataFormat
from tests.cli.support import CHAT_TEMPLATE, Result

torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, tmp_path_factory, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.getbasetemp() / "cache"))


@pytest.fixture(autouse=True)
def short_default_text(monkeypatch):
    """Tokenizing all of it would take longer than the rest of a test."""
    monkeypatch.setattr(topics, "topics", {"for": topics.topics["for"]})


@pytest.fixture
def offload(capsys):
    """Runs the command in this process, which saves importing torch for each test."""

    def run(*arguments):
        capsys.readouterr()
        return Result(main([str(argument) for argument in arguments]), *capsys.readouterr())

    return run


@pytest.fixture
def read(tokenizer):
    """Each example's text, and the part of it that is learned."""

    def examples(path, length=128, data_format=DataFormat.AUTO):
        return [
            (tokenizer.decode(tokens.tolist()), tokenizer.decode(labels[labels != IGNORED].tolist()))
            for tokens, labels in Dataset(Path(path), data_format, Encoder(tokenizer), length).in_order()
        ]

    return examples


@pytest.fixture(scope="session")
def tokenizer():
    """One token for each byte."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({byte: n for n, byte in enumerate(alphabet)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<end>", chat_template=CHAT_TEMPLATE
    )


@pytest.fixture(scope="session")
def llama(tmp_path_factory, tokenizer):
    """A chat model without dropout. Some of its weights are large enough to be paged."""
    config = transformers.LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=64,
        intermediate_size=256,
        num_hidden_layers=2,
        num_attention_heads=2,
        max_position_embeddings=128,
        bos_token_id=None,
        eos_token_id=tokenizer.eos_token_id,
    )
    return _save(config, tokenizer, tmp_path_factory.mktemp("models") / "llama")


@pytest.fixture(scope="session")
def gpt2(tmp_path_factory, tokenizer):
    """A model with dropout and tied weights, and without a chat template."""
    end = tokenizer.eos_token_id
    config = transformers.GPT2Config(
        vocab_size=len(tokenizer),
        n_embd=64,
        n_layer=1,
        n_head=2,
        n_positions=128,
        bos_token_id=end,
        eos_token_id=end,
    )
    folder = _save(config, tokenizer, tmp_path_factory.mktemp("models") / "gpt2")
    (folder / "chat_template.jinja").unlink()
    return folder


def _save(config, tokenizer, folder):
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder
