"""Forking from a process that has done these imports makes a rank cost a fraction of a second."""

from importlib.metadata import version

from tests.imports import preload

preload(
    "offload_core._engine",
    "offload_core._loading.pretrained",
    "peft",
    "tests.core.models",
    "tests.ranks.launch",
    "tests.trainers.support",
    "transformers.models.gpt2.modeling_gpt2",
    "transformers.models.llama.modeling_llama",
    "transformers.models.mixtral.modeling_mixtral",
    "transformers.trainer",
)
if version("torch").endswith("+cpu"):  # bitsandbytes would start a GPU's driver, which no fork survives
    preload("peft.tuners.lora.bnb")
