"""A tiny model, and what accelerate needs to run on a rank or on sim."""

import functools
import os

import pytest
import tokenizers
import torch
import torch.distributed as dist
import transformers
from accelerate.state import AcceleratorState, GradientState

from tests.core.models import FAMILIES, VOCABULARY

TOKENS = torch.randint(3, VOCABULARY, (48, 12), generator=torch.Generator().manual_seed(0))
_stores = []
ROWS = [{"input_ids": row, "labels": row} for row in TOKENS]
# The library of kernels does not know sim.
load_plain = functools.partial(transformers.AutoModelForCausalLM.from_pretrained, use_kernels=False)


@pytest.fixture(scope="session")
def pretrained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pretrained")
    torch.manual_seed(0)
    config = FAMILIES["llama"][1]()
    config.num_hidden_layers, config.tie_word_embeddings = 1, True
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    words = {word: n for n, word in enumerate(["<pad>", "<s>", "</s>", *map(str, range(3, VOCABULARY))])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, unk_token="<s>"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, pad_token="<pad>", bos_token="<s>", eos_token="</s>"
    ).save_pretrained(folder)
    return folder


@pytest.fixture(autouse=True)
def fresh_accelerate():
    """accelerate keeps its settings for the whole process, some of them in the environment."""
    environment = dict(os.environ)
    os.environ["CI"] = "1"  # or TRL sends telemetry
    forget_accelerate()
    yield
    forget_accelerate()
    os.environ.clear()
    os.environ.update(environment)


def forget_accelerate():
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()


def compute_on(device):
    os.environ["ACCELERATE_TORCH_DEVICE"] = str(device)


def quiet():
    """On sim, accelerate sees other ranks only with `use_cpu`, and one process sees the device only without."""
    use_cpu = "RANK" in os.environ or os.environ.get("ACCELERATE_TORCH_DEVICE", "cpu") == "cpu"
    return {"use_cpu": use_cpu, "report_to": [], "disable_tqdm": True, "dataloader_pin_memory": False}


def as_under_torchrun(rank, leaves_group=False):
    """With `leaves_group`, the ranks have yet to meet, at a store that this test keeps on the loopback interface."""
    if leaves_group:
        store = dist.TCPStore("127.0.0.1", 0, is_master=True) if rank.number == 0 else None
        port = [store and store.port]
        dist.broadcast_object_list(port)
        dist.barrier()
        dist.destroy_process_group()
        _stores.append(store)
        os.environ.update(
            MASTER_ADDR="127.0.0.1", MASTER_PORT=str(*port), TORCHELASTIC_USE_AGENT_STORE="True"
        )
    numbers = {"CI": 1, "RANK": rank.number, "LOCAL_RANK": rank.number}
    numbers |= {"WORLD_SIZE": rank.count, "LOCAL_WORLD_SIZE": rank.count}
    os.environ.update({name: str(number) for name, number in numbers.items()})


def history(trainer, *names):
    return [
        torch.tensor(entry[name]) for entry in trainer.state.log_history for name in names if name in entry
    ]
