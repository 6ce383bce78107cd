from tests.cli.conftest import gpt2, in_an_empty_folder, llama, offload, tokenizer

__all__ = ["gpt2", "in_an_empty_folder", "llama", "offload", "tokenizer"]
