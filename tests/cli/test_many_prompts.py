"""`offload generate` with many prompts, against transformers in memory with one at a time."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers

from offload_core._cli import models
from offload_core._cli.generate.batches import Decoder
from tests.cli.support import write, write_records

SMALL = ["--host-memory", "128KiB", "--max-new-tokens", 12]
PROMPTS = ["Hello", "x" * 125, "a", "Grüße, <end> and more", "y" * 120, "Hello"]


def lines(text):
    return [json.loads(line) for line in text.splitlines()]


def answers(result):
    assert result.status == 0, result.stderr
    return lines(result.stdout)


def alone(model, tokens):
    count = min(12, 128 - len(tokens))
    inputs = torch.tensor([tokens])
    output = model.generate(inputs, attention_mask=torch.ones_like(inputs), max_new_tokens=count)
    return output[0, len(tokens) :].tolist()


@pytest.mark.parametrize(
    ("name", "settings"),
    [("gpt2", {}), ("llama", {"repetition_penalty": 1.5}), ("llama", {"min_length": 20}), ("bart", {})],
)
def test_each_answer_is_what_its_prompt_gets_alone(offload, request, tokenizer, name, settings):
    if name == "bart":  # its positions count padding
        sizes = {"d_model": 32, "decoder_layers": 1, "decoder_ffn_dim": 32, "max_position_embeddings": 128}
        config = transformers.BartConfig(vocab_size=len(tokenizer), forced_eos_token_id=None, **sizes)
    else:
        config = transformers.AutoConfig.from_pretrained(request.getfixturevalue(name))
    torch.manual_seed(0)
    config.initializer_range = config.init_std = 0.3
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    encoded = [tokenizer.encode(prompt, split_special_tokens=True) for prompt in PROMPTS]
    ends = [alone(model, encoded[2])[3], tokenizer.eos_token_id]
    model.generation_config = transformers.GenerationConfig(
        eos_token_id=ends, pad_token_id=ends[0], **settings
    )
    model.save_pretrained("model")
    tokenizer.save_pretrained("model")
    if name == "bart":
        config = json.loads(Path("model/config.json").read_text())
        write("model/config.json", json.dumps({**config, "is_decoder": True, "is_encoder_decoder": False}))

    file = write("prompts.txt", "\n".join(PROMPTS))
    options = ["--no-chat", "--batch-size", 5, "--activation-memory", 0]
    result = offload("generate", "model", "--prompts", file, *options, *SMALL)
    found = answers(result)
    assert [(each["index"], each["prompt"]) for each in found] == list(enumerate(PROMPTS))
    assert [each["tokens"] for each in found] == [alone(model, tokens) for tokens in encoded]
    assert "line 2: The model's context is full, so it could add only 3" in result.stderr
    assert settings or {each["finish_reason"] for each in found} == {"stop", "length"}


def test_a_batch_shares_each_read_of_the_weights(offload, llama):
    def bytes_per_token(count):
        prompts = [word for number in range(count) for word in ("--prompt", f"Number {number}")]
        found = answers(offload("generate", llama, *prompts, *SMALL, "--json"))
        assert len(found) == count
        return found[-1]["bytes_read"] / sum(len(each["tokens"]) for each in found)

    assert bytes_per_token(1) > 24 * bytes_per_token(32) > 0


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("p.txt", "Hi, you\r\n\r\nWhy?\r\n".encode("utf-16")),
        ("p.csv", '\ufeffid;Prompt\r\n1;"Hi, you"\r\n2;Why?\r\n'.encode()),
        (
            "p",
            b'{"prompt": "Hi, you", "completion": "x"}\n\n{"messages": [{"role": "user", "content": "Why?"}]}',
        ),
    ],
)
def test_the_forms_of_a_file(offload, llama, name, content):
    options = ["--system", "Be brief", "--max-new-tokens", 2]
    Path(name).write_bytes(content)
    found = answers(offload("generate", llama, "--prompts", name, *options))
    expected = answers(offload("generate", llama, "--prompt", "Hi, you", "--prompt", "Why?", *options))
    for key in ("tokens", "prompt_tokens"):
        assert [each[key] for each in found] == [each[key] for each in expected]
    assert found[1]["line"] == 3


@pytest.mark.parametrize(
    ("record", "pattern"),
    [
        ({"question": "Why?"}, 'needs "prompt" or "messages", and this has "question"'),
        ({"prompt": ""}, "is empty"),
        ({"prompt": 3}, "must be a string"),
        ({"prompt": "x" * 128}, "has 128 tokens"),
        ({"messages": [{"role": "assistant", "content": "Hi"}]}, "nothing to answer"),
        ({"messages": [{"role": "user", "content": "Hi"}]}, "no chat template"),
    ],
)
def test_a_bad_line_is_named_before_the_model_is_loaded(offload, gpt2, monkeypatch, record, pattern):
    monkeypatch.delattr(models, "load_model")
    file = write_records("p.jsonl", {"prompt": "Hi"}, record)
    result = offload("generate", gpt2, "--prompts", file, "--output", "out.jsonl")
    result.assert_one_message(f"p.jsonl, line 2: .*{pattern}")
    assert list(Path().iterdir()) == [file]


def test_a_failed_run_loses_no_answers_old_or_new(offload, gpt2, monkeypatch):
    file, answer, seen = write("p.txt", "a\nb\nc\n"), Decoder.answer, []
    command = [
        "generate",
        gpt2,
        "--prompts",
        file,
        "--batch-size",
        2,
        "--max-new-tokens",
        2,
        "--output",
        "out",
    ]

    def fail_in_the_second_batch(decoder, prompts):
        if len(prompts) == 1:
            seen.append(len(lines(Path("out").read_text())))
            raise MemoryError
        return answer(decoder, prompts)

    with monkeypatch.context() as patch:
        patch.setattr(Decoder, "answer", fail_in_the_second_batch)
        assert offload(*command).status == 1 and seen == [2]
        shutil.copy("out", "first")
        for number in (1, 2):
            assert f"out.partial-{number}" in offload(*command).stderr
            assert len(lines(Path(f"out.partial-{number}").read_text())) == 2
    assert Path("out").read_text() == Path("first").read_text()
    assert "prompt 3/3" in offload(*command).stdout
    assert [each["prompt"] for each in lines(Path("out").read_text())] == ["a", "b", "c"]
    assert not Path("out.partial-3").exists()


@pytest.mark.parametrize(
    ("options", "pattern", "status"),
    [
        ([], "either --prompt or --prompts", 2),
        (["--prompt", "a", "--prompts", "p.txt"], "either --prompt or --prompts", 2),
        (["--prompt", "-", "--prompt", "-"], "only one --prompt", 2),
        (["--prompt", "a", "--activation-memory", "lots"], "--activation-memory", 2),
        (["--prompt", "a", "--prompt", ""], "--prompt number 2: The prompt is empty", 1),
        (["--prompts", "blank.txt"], "has no prompts", 1),
        (["--prompts", "p.txt", "--output", "./p.txt"], "is the file of prompts", 1),
        (["--prompts", "p.txt", "--output", "."], "not a regular file", 1),
        (["--prompts", "p.txt", "--output", "p.txt/out"], "Cannot write", 1),
    ],
)
def test_wrong_usage(offload, options, pattern, status):
    write("p.txt", "a"), write("blank.txt", "\n \n")
    offload("generate", "no-model", *options).assert_one_message(pattern, status)
