import json
import re
from pathlib import Path

import pytest
import torch

import offload_core.deepspeed as deepspeed
from offload_core import ConfigError
from offload_core.deepspeed._config import Config
from offload_core.deepspeed._keys import REFUSED
from offload_core.deepspeed._placement import engine_options
from tests.core.support import MIB
from tests.deepspeed import key_table
from tests.deepspeed.support import SAMPLE, config, new_model, start, train, zero

TEXT = SAMPLE.read_text()
SMALL = {"param_persistence_threshold": 1000}


def nested(key, value):
    for name in reversed(key.split(".")):
        value = {name: value}
    return value


def written(content):
    path = Path("mine.json")
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


SPELLINGS = {
    "comments": lambda text: "// mine\n" + text.replace(",\n", ", # why\n").replace("{\n", "{ /* a\nb */\n"),
    "comment keys": lambda text: text.replace("{\n", '{"_note": 1, "_note": 2, "comment": "x",\n'),
    "trailing commas": lambda text: text.replace("}", ",}").replace("]", ",]"),
    "no commas": lambda text: text.replace(",\n", "\n"),
    "bare keys": lambda text: re.sub(r'"(\w+)":', r"\1:", text),
    "bare values": lambda text: text.replace('"AdamW"', "AdamW").replace('"swap"', "swap,\n"),
    "mark and CRLF": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "UTF-16": lambda text: text.encode("utf-16"),
    "exponent": lambda text: text.replace("500000", "5e5").replace(": 8", ": 8.0"),
    "quoted numbers": lambda text: re.sub(r"(?<=[ \[])([\d.]+)", r'"\1"', text).replace("500000", "5e5"),
    "quoted switch": lambda text: text.replace("true", '"True"'),
    "letter case": lambda text: re.sub('"(nvme|AdamW|WarmupLR|linear)"', lambda m: m[0].upper(), text),
    "old names": lambda text: text.replace("bf16", "bfloat16").replace(
        "intra_op_parallelism", "thread_count"
    ),
    "no prefix": lambda text: text.replace("stage3_", ""),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_a_file_means_the_same_however_it_is_written(spelling):
    given = Config(written(SPELLINGS[spelling](TEXT))).given
    assert given == Config(json.loads(TEXT)).given
    assert given["zero_optimization.sub_group_size"] == 500_000 and given["bf16.enabled"] is True


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("", "no settings"),
        ("[1, 2]", "no settings"),
        (TEXT[:100], "line 5"),
        ('{"train_batch_size": 8 /* never ends', "mine.json"),
        ('{"train_batch_size": 8, "train_batch_size": 4}', "'train_batch_size' twice"),
        ('{"a": ' * 20_000, "too deeply"),
        (" " * MIB, "larger than"),
        (bytes(range(256)), "mine.json"),
        ('{"train_batch_size": ' + "9" * 10_000 + "}", "mine.json"),
        ('{"zero_optimization": {"stage": 4}}', "mine.json', 'zero_optimization.stage' cannot be 4"),
        (TEXT.replace("swap", "données").encode("cp1252"), "is not UTF-8 at line 18. Save the file as UTF-8"),
        (TEXT.encode("utf-16")[:-1], "is not UTF-16"),
        (TEXT.replace('"swap"', "swap # the fast disk\n"), "plain quotes"),
        (TEXT.replace('"swap"', "\u201cswap\u201d\n"), "plain quotes"),
        (TEXT.replace("swap", "disks\\nvme"), "plain quotes"),
        (TEXT.replace("swap", "$SCRATCH/swap"), "a variable"),
        (TEXT.replace("swap", " /mnt/swap"), "a stray space"),
    ],
    ids=range(17),
)
def test_a_bad_file_is_named(content, words):
    with pytest.raises(ConfigError, match=re.escape(words)):
        Config(written(content))


@pytest.mark.parametrize("path", ["missing.json", ".", "/dev/zero"])
def test_a_path_that_is_no_config(path):
    with pytest.raises(ConfigError, match=re.escape(repr(path))):
        Config(path)


@pytest.mark.parametrize(
    ("key", "value", "words"),
    [
        ("gradient_cliping", 1, "nearest is 'gradient_clipping'"),
        ("stage", 3, "nearest is 'zero_optimization.stage'"),
        ("gradient_clipping", -1, "greater than or equal to 0"),
        ("gradient_clipping", "nan", "finite"),
        ("gradient_clipping", None, "Write 0"),
        ("gradient_clipping", True, "a number is needed"),
        ("gradient_clipping", "auto", "resolve_auto"),
        ("gradient_accumulation_steps", 1.5, "valid integer"),
        ("gradient_accumulation_steps", "auto", "resolve_auto"),
        ("train_batch_size", 6, "must be train_micro_batch_size_per_gpu (4)"),
        ("aio.thread_count", 1000, "256"),
        ("aio.block_size", 2**40, "less than"),
        ("bf16", True, "a section in braces"),
        ("bf16.enabled", "auto", "resolve_auto"),
        ("data_types.param_dtype", "bf16", "disagrees"),
        ("optimizer.type", "Lamb", "pass your own optimizer"),
        ("scheduler.type", "Warmup", "WarmupLR"),
        ("zero_optimization.offload_param.device", "disk", "'none', 'cpu' or 'nvme'"),
    ],
)
def test_an_error_names_the_key_and_the_fix(key, value, words):
    with pytest.raises(ConfigError) as caught:
        start(**nested(key, value))
    assert repr(key) in str(caught.value) and words in str(caught.value)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"bf16": {"enabled": True}, "fp16": {"enabled": True}}, "both true"),
        ({"bf16": {"enabled": True}, "bfloat16": {"enabled": False}}, "contradicts 'bf16.enabled'"),
        ({"optimizer": {"type": "SGD", "params": {"momentun": 0.9}}}, "nearest is 'momentum'"),
        ({"optimizer": {"params": {"lr": 1}}}, "'optimizer.type' is missing"),
        ({"scheduler": {"type": "WarmupDecayLR"}}, "total_num_steps"),
    ],
)
def test_keys_that_do_not_go_together(changes, words):
    with pytest.raises(ConfigError, match=words):
        start(**changes)


def test_keys_that_ask_for_nothing_we_lack(caplog):
    speed = {"reflow": {}, "offload_optimizer": {"device": "cpu", "super_offload": True}}
    strays = {"comms_config": {"enabled": False}, "cuda_visible_devices": "0", "\x1b[2J": 1}
    optimizer = {"type": "AdamW", "params": {"lr": 0.01, "bias_correction": True}}
    engine = start(tensor_parallel={"autotp_size": 1}, zero_optimization=speed, optimizer=optimizer, **strays)
    assert train(engine, range(3)) == pytest.approx(train(start(), range(3)))
    assert "ignored as by DeepSpeed: 'comms_config', 'cuda_visible_devices'" in caplog.text
    assert "\x1b" not in caplog.text


@pytest.mark.parametrize(
    ("key", "words"),
    [
        ("zero_optimisation", "nearest is 'zero_optimization'"),
        ("Gradient-Clipping", "nearest is 'gradient_clipping'"),
        ("gradient_clip", "nearest is 'gradient_clipping'"),
        ("bf_16", "nearest is 'bf16'"),
        ("offload_optimiser", "nearest is 'zero_optimization.offload_optimizer'"),
        ("optimizer.parameters", "nearest is 'optimizer.params'"),
        ("zero_optimization.anything", "not a known key"),
        ("zero_optimization.stage3_stage", "not a known key"),
        (
            "zero_optimization.stage3_max_live_params",
            "nearest is 'zero_optimization.stage3_max_live_parameters'",
        ),
        ("tensor_parallel.autotp_size", "Only data parallelism"),
    ],
)
def test_a_near_miss_is_no_stray_key(key, words):
    with pytest.raises(ConfigError, match=words):
        Config(nested(key, 2))


def test_a_small_sub_group_leaves_room_for_the_weights():
    settings = {"stage": 3, "sub_group_size": 100, "offload_optimizer": {"device": "nvme", "nvme_path": "a"}}
    engine = start(torch.nn.Sequential(*map(new_model, range(16))), zero_optimization={**settings, **SMALL})
    train(engine, range(2))
    stats = engine.offload_engine.stats()
    assert stats.paged_bytes > MIB and stats.bytes_read == 0


def test_messages_carry_no_escape_codes():
    for content in (
        {"fp16": {"\x1b[2J": 1}},
        {"gradient_clipping": "\x1b[2J"},
        {"optimizer": {"type": "\x1b[2J"}},
    ):
        with pytest.raises(ConfigError) as caught:
            start(**content)
        assert str(caught.value).isprintable()


def test_each_refused_key_is_refused_unless_it_asks_for_nothing():
    for key, group in REFUSED.items():
        for harmless in (group.unless, {"enabled": False}):
            Config(nested(key, harmless))
        for value in (7, {"enabled": True}):
            with pytest.raises(ConfigError, match=f"'{key}' is not supported"):
                Config(nested(key, value))


def test_keys_without_effect_are_reported_once(caplog):
    for _ in range(2):
        Config({"steps_per_print": 10, "zero_optimization": {"overlap_comm": True, "stage": 2}})
    (message,) = caplog.messages
    assert message.endswith("no effect here: steps_per_print, zero_optimization.overlap_comm.")


@pytest.mark.parametrize(
    ("total", "micro", "steps", "expected"),
    [
        (24, 4, None, (4, 3)),
        (24, None, 3, (4, 3)),
        ("auto", 4, 3, (4, 3)),
        (24, 4, "auto", (4, 3)),
        (24, None, None, (12, 1)),
        (None, 4, None, (4, 1)),
    ],
)
def test_two_batch_keys_give_the_third(total, micro, steps, expected):
    keys = {"train_batch_size": total, "train_micro_batch_size_per_gpu": micro}
    assert Config({**keys, "gradient_accumulation_steps": steps}).batch(2, is_training=True) == expected


def test_old_switches():
    old = Config({"zero_optimization": {"cpu_offload": "true", "cpu_offload_params": False}})
    assert old.given == {"zero_optimization.offload_optimizer.device": "cpu"}
    assert Config({"zero_optimization": True})["zero_optimization.stage"] == 1


def test_budgets_follow_from_the_buffer_keys():
    param = {"device": "nvme", "nvme_path": "a", "buffer_count": 3, "buffer_size": 1e6, "max_in_cpu": 5e5}
    sections = {"offload_param": param, "offload_optimizer": {"device": "nvme", "nvme_path": "b"}}
    sizes = {"sub_group_size": 1e5, "max_live_parameters": 1e6, "stage3_prefetch_bucket_size": "auto"}
    options = engine_options(Config({"bf16": {"enabled": True}, "zero_optimization": {**sections, **sizes}}))
    assert options["host_memory"] == 2 * 3_500_000 + 4 * 4 * 100_000
    assert options["device_memory"] == 2 * 51_000_000
    assert (options["nvme_path"], options["min_paged_bytes"]) == (["a", "b"], 200_000)


def test_the_state_goes_to_the_folder_within_the_budget():
    model = new_model()
    model.extend(new_model(seed) for seed in range(16))
    engine = start(model, zero_optimization=zero(folder="drive"), aio={"block_size": 65536})
    train(engine, range(2))
    stats = engine.offload_engine.stats()
    assert stats.host_bytes <= MIB < stats.paged_bytes and stats.bytes_read > 0
    assert Path("drive").is_dir() and not Path("cache").exists()


def test_auto_does_no_harm_in_sections_that_are_not_used():
    model = new_model()
    optimizer = deepspeed.ops.adam.FusedAdam(model.parameters(), lr=0.25)
    unused = config(optimizer={"type": "AdamW", "params": {"lr": "auto"}})
    assert deepspeed.initialize(model=model, optimizer=optimizer, config=unused)[0].get_lr() == [0.25]


def test_the_documented_table_is_current():
    text = key_table.PAGE.read_text()
    assert text == key_table.updated(text), "Run python -m tests.deepspeed.key_table"
