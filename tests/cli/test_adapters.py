"""Going on from an adapter, and merging one, against PEFT without an engine."""

import json
import shutil
from pathlib import Path

import peft
import pytest
import torch
import transformers

import accelerators
from offload_core._cli import merge
from tests.cli.support import SLOW, weights, write
from tests.cli.test_finetune import PAIRS, SMALL, load, plain_loss, plain_training, write_pairs
from tests.core.support import MIB, run_script

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")


def save_adapter(base, folder, **options):
    torch.manual_seed(1)
    config = peft.LoraConfig(**{"r": 4, "lora_alpha": 6, "target_modules": "all-linear", **options})
    model = peft.get_peft_model(load(base), config)
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data += torch.randn_like(weight) / 20
    model.save_pretrained(folder)
    return model.eval()


def logits(model):
    return model(input_ids=torch.arange(3, 20)[None]).logits


def test_dropout_gives_pefts_numbers(offload, llama, tokenizer):
    lora = ["--lora-rank", 4, "--lora-dropout", 0.5, "--learning-rate", 0.01, "--steps", 3]
    result = offload("finetune", llama, "--data", write_pairs("d.jsonl", PAIRS[1:2]), *lora, *SMALL, "--json")
    base, config = load(llama), peft.LoraConfig(r=4, lora_dropout=0.5, target_modules="all-linear")
    torch.manual_seed(0)
    plain = peft.get_peft_model(base, config).train()
    torch.manual_seed(0)
    assert result.losses() == pytest.approx(plain_training(plain, tokenizer, 3, 0.01, PAIRS[1:2]), abs=1e-5)


@pytest.mark.parametrize(
    "options", [{}, {"use_dora": True, "modules_to_save": ["lm_head"]}], ids=["lora", "dora"]
)
def test_an_adapter_trains_on_in_its_own_folder_and_is_merged(offload, llama, tokenizer, options):
    plain = save_adapter(llama, "adapter", **options)
    options = ["--data", write_pairs("d.jsonl"), "--steps", 3, "--batch-size", 4, "--learning-rate", 1e-3]
    result = offload(
        "finetune",
        llama,
        "--adapter",
        "adapter",
        "--output",
        "adapter",
        "--merge",
        *options,
        *SMALL,
        "--json",
    )
    assert result.losses() == pytest.approx(plain_training(plain, tokenizer, 3, 1e-3), abs=1e-5)
    (merged,) = result.events("merged")
    for saved in (peft.PeftModel.from_pretrained(load(llama), "adapter"), load(merged["output"])):
        torch.testing.assert_close(plain_loss(saved, tokenizer), plain_loss(plain, tokenizer))
    assert not any("lora" in name for name in weights("adapter/merged")) and not result.stderr


def test_the_embeddings_and_chat_template_of_an_adapter_stay_with_it(offload, llama, tokenizer):
    plain = save_adapter(llama, "adapter")
    plain.get_input_embeddings().weight.data *= 2
    plain.save_pretrained("adapter", save_embedding_layers=True)
    tokenizer.save_pretrained("adapter")
    write("adapter/chat_template.jinja", "Its own")
    assert offload("finetune", llama, "--adapter", "adapter", "--steps", 1, "--learning-rate", 0).status == 0
    torch.testing.assert_close(weights("llama-finetuned"), weights("adapter"), rtol=0, atol=0)
    assert Path("llama-finetuned/chat_template.jinja").read_text() == "Its own"


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {"use_rslora": True, "rank_pattern": {"up_proj": 64}}),
        ("gpt2", {}),
        ("gpt2", {"target_modules": ["lm_head"]}),
        ("gpt2", {"modules_to_save": ["lm_head"]}),
        ("gpt2", {"target_modules": ["wte", "c_fc"]}),
        ("mixtral", {"target_modules": ["q_proj"], "target_parameters": ["gate_up_proj", "down_proj"]}),
    ],
    ids=["llama", "transposed", "tied head", "own head", "tied embedding", "experts"],
)
@pytest.mark.parametrize("accelerator", [SLOW("cpu"), "sim"])
def test_a_merged_model_computes_what_the_adapter_does(
    offload, request, tokenizer, monkeypatch, family, options, accelerator
):
    if family == "mixtral":
        config = transformers.MixtralConfig(
            vocab_size=len(tokenizer),
            hidden_size=64,
            intermediate_size=256,
            num_hidden_layers=1,
            num_local_experts=4,
        )
        transformers.MixtralForCausalLM(config).save_pretrained(base := Path("base"))
        tokenizer.save_pretrained(base)
    else:
        base = request.getfixturevalue(family)
    plain, before = save_adapter(base, "adapter", **options), weights(base)
    monkeypatch.setattr(merge, "_TILE_ELEMENTS", 3000)
    accelerators.set_accelerator(accelerator)
    try:
        result = offload("merge", "adapter", "--output", "out", *SMALL, "--device-memory", "512KiB")
    finally:
        accelerators.set_accelerator(None)
    assert (result.status, result.stderr) == (0, "")
    torch.testing.assert_close(logits(load("out")), logits(plain), rtol=0, atol=2e-5)
    assert load("out").config.tie_word_embeddings == (family == "gpt2" and not options)
    torch.testing.assert_close(weights(base), before, rtol=0, atol=0)
    assert transformers.AutoTokenizer.from_pretrained("out").eos_token == "<end>"


def test_half_precision_is_merged_as_peft_does_it(offload, llama):
    save_adapter(llama, "adapter")
    assert offload("merge", "adapter", "--output", "out", "--dtype", "bf16", *SMALL).status == 0
    plain = peft.PeftModel.from_pretrained(load(llama, dtype=torch.bfloat16), "adapter").merge_and_unload()
    torch.testing.assert_close(weights("out"), dict(plain.state_dict()), rtol=0, atol=0)


@pytest.mark.slow
def test_layers_of_eight_budgets_are_merged_within_the_budget(llama, tokenizer, tmp_path):
    config = transformers.AutoConfig.from_pretrained(llama, intermediate_size=1 << 18, num_hidden_layers=1)
    transformers.LlamaForCausalLM(config).save_pretrained("base")
    tokenizer.save_pretrained("base")
    save_adapter(tmp_path / "base", "large", r=1), save_adapter(llama, "small")
    growth = run_script(
        """
        from offload_core._cli import main
        from offload_core._cli import merge
        peaks, save = [], merge.save_result  # saving is measured in test_budget.py
        merge.save_result = lambda *args, **kwargs: (peaks.append(peak_memory()), save(*args, **kwargs))
        for name in ("small", "large"):  # the first does the imports
            before, folder = reset_peak_memory(), Path(sys.argv[1])
            options = f"--output {folder}/out --nvme-path {folder} --host-memory 8MiB"
            assert main(["merge", str(folder / name), *options.split()]) == 0
        print(peaks[-1] - before)
        """,
        tmp_path,
    )
    assert growth < 64 * MIB  # which is one of the three large layers


def test_adapters_that_cannot_be_used(offload, llama, gpt2):
    shutil.copytree(llama, "base")
    save_adapter(Path("base").absolute(), "adapter")
    offload("finetune", "adapter").assert_one_message("Name its model, .*base.*--adapter")
    offload("finetune", llama, "--adapter", "base").assert_one_message("adapter_config.json is missing")
    offload("finetune", gpt2, "--adapter", "adapter").assert_one_message("Cannot put the adapter")
    offload("merge", "base", "--output", "out").assert_one_message("has no adapter_config.json")
    offload("merge", "adapter", "--output", "adapter").assert_one_message("holds an adapter")
    offload("merge", "adapter", "--output", "base").assert_one_message("the model that the adapter needs")
    shutil.copytree(Path(__file__).parents[1] / "fixtures/finetune-9a12d2c/lora", "stopped")
    offload("merge", "adapter", "--output", "stopped").assert_one_message("holds a run")
    save_adapter(llama, "deeper", layer_replication=[(0, 2), (0, 1)])
    offload("merge", "deeper", "--output", "out").assert_one_message("layer_replication cannot be merged")
    load(llama, num_hidden_layers=1).save_pretrained("base")
    offload("merge", "adapter", "--output", "out").assert_one_message("no place for .*layers.1")
    shutil.rmtree("base")
    offload("merge", "adapter", "--output", "out").assert_one_message("not there.*base_model_name_or_path")
    assert not Path("out").exists()


def test_a_merged_model_is_not_mistaken_for_the_base_or_the_latest(offload, llama):
    save_adapter(llama, "tuned")
    shutil.copytree(llama, "tuned/merged")
    options = ["--adapter", "tuned", "--output", "tuned", "--steps", 1, "--data", write_pairs("d.jsonl")]
    result = offload("finetune", "tuned/merged", *options)
    assert result.status == 0 and f"tuned was trained on {llama}" in result.stderr
    assert "tuned/merged will not have this run's training" in result.stderr


def test_a_run_is_resumed_only_with_the_adapters_own_settings(offload, llama):
    save_adapter(llama, "adapter")
    command = ["finetune", llama, "--steps", 1, "--sequence-length", 8, "--save-every", 1]
    assert offload(*command, "--adapter", "adapter").status == 0
    offload(*command, "--resume", "--lora-rank", 4).assert_one_message("give the --adapter that it started")
    config = Path("adapter/adapter_config.json")
    write(config, json.dumps(json.loads(config.read_text()) | {"lora_alpha": 1}))
    offload(*command, "--resume", "--adapter", "adapter").assert_one_message("give the --adapter")
