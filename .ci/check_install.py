"""Checks the offload-core that is installed: its files, and a fine-tune that does not fit its cache."""

import importlib.metadata
import os
import platform
import subprocess
import sysconfig
import tempfile
from pathlib import Path

import tokenizers
import torch
import transformers

PACKAGES = {"accelerators", "aio_kernels", "offload_core"}
SENTENCE = "the quick brown fox jumps over the lazy dog"


def check_files():
    distribution = importlib.metadata.distribution("offload-core")
    files = {str(file) for file in distribution.files if file.parts[0] != ".."}
    folders = {file.split("/")[0] for file in files}
    assert folders == {*PACKAGES, f"offload_core-{distribution.version}.dist-info"}, folders
    suffix = sysconfig.get_config_var("EXT_SUFFIX")
    extensions = {f"aio_kernels/_native{suffix}", "aio_kernels/_native.pyi", f"offload_core/_sigint{suffix}"}
    missing = {*extensions, *(f"{name}/py.typed" for name in PACKAGES)} - files
    assert not missing, missing
    sources = [file for file in files if file.endswith((".cpp", ".h"))]
    assert not sources, sources


def save_tiny_model(folder):
    vocabulary = {word: number for number, word in enumerate(["?", *sorted(set(SENTENCE.split()))])}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="?"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="?").save_pretrained(folder)
    config = transformers.GPT2Config(
        vocab_size=len(vocabulary), n_embd=128, n_layer=2, n_head=4, bos_token_id=0, eos_token_id=0
    )
    transformers.GPT2LMHeadModel(config).save_pretrained(folder)


def loss_in_plain_transformers(folder):
    tokens = transformers.AutoTokenizer.from_pretrained(folder).encode(SENTENCE, return_tensors="pt")
    return transformers.AutoModelForCausalLM.from_pretrained(folder)(tokens, labels=tokens).loss.item()


def check_finetune(folder):
    save_tiny_model(folder / "tiny")
    (folder / "data.txt").write_text(f"{SENTENCE}\n" * 500)
    # The training state is 8 MiB.
    options = (
        "--data data.txt --steps 20 --learning-rate 1e-3 --host-memory 2MiB --nvme-path swap --output tuned"
    )
    command = [Path(sysconfig.get_path("scripts"), "offload"), "finetune", "tiny", *options.split()]
    environment = {**os.environ, "HF_HUB_OFFLINE": "1"}
    subprocess.run(command, cwd=folder, env=environment, stdout=subprocess.DEVNULL, timeout=600, check=True)
    before, after = (loss_in_plain_transformers(folder / name) for name in ("tiny", "tuned"))
    print(f"Python {platform.python_version()}, torch {torch.__version__}: loss {before:.4f} -> {after:.4f}")
    assert after < 0.75 * before


if __name__ == "__main__":
    torch.manual_seed(0)
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    check_files()
    with tempfile.TemporaryDirectory() as scratch:
        check_finetune(Path(scratch))
