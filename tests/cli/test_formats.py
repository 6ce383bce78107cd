"""The same records in each kind of file, and the forms of record that other trainers use."""

import csv
import gzip
import json
import tracemalloc
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest

from offload_core import ConfigError
from offload_core._cli.data import entries, text
from offload_core._cli.data.entries import format_of
from offload_core._cli.data.records import Chat, Completion, _warn_of_text, read_records
from offload_core._cli.jobs import DataFormat
from tests.cli.support import SLOW, write, write_records
from tests.cli.test_data import CHAT, SAVERS

# What a reader that guesses types would change.
PAIRS = [("NA", "007"), ("null", "2020-01-01"), ("1e3", "true"), ('Grüße,\n"世界" ]', "[1, 2] ")]
ROWS = [{"id": n, "prompt": prompt, "completion": answer} for n, (prompt, answer) in enumerate(PAIRS)]


def records(path, **options):
    return [
        record for _, record in read_records(Path(path), format_of(Path(path), DataFormat.AUTO), **options)
    ]


def save(name, rows):
    if "parquet" in name:
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), name)
    elif "csv" in name:
        with open(name, "w", newline="") as file:
            writer = csv.DictWriter(file, rows[0])
            writer.writeheader()
            writer.writerows(
                {k: json.dumps(v) if isinstance(v, list) else v for k, v in r.items()} for r in rows
            )
    elif "jsonl" in name:
        write_records(name, *rows)
    else:
        write(name, json.dumps(rows, indent=2))
    if "gz" in name:
        Path(name).write_bytes(gzip.compress(Path(name).read_bytes()))
    return Path(name)


@pytest.mark.parametrize("name", ["d.parquet", "parquet", "d.json", "list", "d.csv", "d.jsonl"])
@pytest.mark.parametrize("packed", ["", ".gz", "_gz"])
def test_text_stays_text_in_every_format(name, packed):
    assert records(save(name + packed, ROWS)) == PAIRS


def test_packed_text_is_the_text(read):
    Path("d.txt.gz").write_bytes(gzip.compress("Grüße\r\n".encode("utf-8-sig")) + gzip.compress(b"again"))
    assert read("d.txt.gz") == [("Grüße\nagain",) * 2]


@pytest.mark.parametrize("saver", SAVERS)
def test_lists_as_people_save_them(saver):
    joined = json.dumps(ROWS[:1]) + json.dumps(ROWS[1:], indent=1, ensure_ascii=False).replace(
        "}\n]", "},\n]"
    )
    Path("d.json").write_bytes(SAVERS[saver](joined))
    assert records("d.json") == PAIRS


@pytest.mark.parametrize("size", range(1, 12))
def test_a_list_may_be_cut_into_pieces_anywhere(monkeypatch, size):
    rows = [row | {"more": [-float("inf"), False, None, -1.5e-7, "😀"]} for row in ROWS]
    for module in (text, entries):
        monkeypatch.setattr(module, "CHUNK_CHARACTERS", size)
    assert records(write("d.json", json.dumps(rows))) == PAIRS


@pytest.mark.parametrize(
    ("content", "pattern"),
    [
        ('[{"text": "a"},\n{\n"text": "b"\n},\n{"text": 5}]', 'line 5, record 3: "text" must be a string'),
        ('[{"text": "a"}, {"text" "b"}, {"text": "c"}]', "line 1, record 2: this is not JSON"),
        ('[{"text": "a"}, {"text": "b', "record 2: the file ends inside its JSON list"),
        ('[{"text": "a"},\n', "record 2: the file ends inside its JSON list"),
        ('[{"text": "a", "text": "b"}]', "record 1: the key .* has two values"),
        ('["a", "b"]', "record 1: this is not a JSON object"),
        ("[" + '{"a": ' * 200_000, "too deeply"),
    ],
    ids=range(7),
)
def test_a_bad_item_is_named(content, pattern):
    with pytest.raises(ConfigError, match=pattern):
        records(write("d.json", content))


def test_a_huge_item_is_parsed_in_linear_time_up_to_a_limit(monkeypatch):
    path, parsed, parse = write("d.json", json.dumps([{"text": "word " * 4_000_000}])), [], entries._item_at
    monkeypatch.setattr(
        entries, "_item_at", lambda held, at: parsed.append(len(held) - at) or parse(held, at)
    )
    assert len(records(path)[0].text) == 20_000_000 and sum(parsed) < 3 * 20_000_000
    monkeypatch.setattr(entries, "MAX_LINE_CHARACTERS", 100_000)
    with pytest.raises(ConfigError, match="record 1: this is longer than 100,000"):
        records(path)


@pytest.mark.parametrize("name", [SLOW("d.json"), "d.json.gz", "d.parquet"])
def test_a_large_file_is_never_whole(name):
    path, held = save(name, [{"text": (n * 7919).to_bytes(4, "big").hex() * 250} for n in range(10_000)]), 0
    if "parquet" in name:
        pyarrow.parquet.write_table(pyarrow.parquet.read_table(name), name, compression="none")
    tracemalloc.start()
    try:
        for _ in read_records(path, format_of(path, DataFormat.AUTO)):
            held = max(held, pyarrow.total_allocated_bytes())
        assert tracemalloc.get_traced_memory()[1] + held < 20_000_000 / 2
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("name", "damage", "pattern"),
    [
        ("d.jsonl.gz", lambda data: data[:-9], "gzip that is damaged or cut short"),
        ("d.jsonl.gz", lambda data: data[:-8] + bytes(8), "gzip that is damaged"),
        ("d.parquet", lambda data: data[:-9], "cannot be read as Parquet"),
        ("d.parquet", lambda _: b"version https://git-lfs", "cannot be read as Parquet"),
        ("d.csv", lambda data: b"PK\x03\x04" + data, "or a spreadsheet. Unpack it"),
    ],
)
def test_a_damaged_file_is_refused(name, damage, pattern):
    save(name, ROWS).write_bytes(damage(Path(name).read_bytes()))
    with pytest.raises(ConfigError, match=pattern):
        records(name)


@pytest.mark.parametrize(
    ("rows", "pattern"),
    [
        ([{"text": "a"}, {"text": None}], r'd.parquet, record 2: .*"text" \(null\)'),
        ([{"prompt": "a", "completion": 7}], 'record 1: "completion" must be a string, not 7'),
        ([{"text": b"\xff"}], 'record 1: "text" must be a string'),
        ([{"text": "a", "Text": "b"}], "names the column text twice"),
        ([{"question": "a"}], "none of the columns text, .*It has question"),
    ],
)
def test_a_bad_row_is_named(rows, pattern):
    with pytest.raises(ConfigError, match=pattern):
        records(save("d.parquet", rows))


def test_parquet_does_not_give_one_tool_the_parameters_of_another():
    rows = [{"messages": CHAT, "tools": [{"name": name, "parameters": {name: "int"}}]} for name in "ab"]
    assert records(save("d.parquet", rows)) == [Chat(CHAT, row["tools"]) for row in rows]


@pytest.mark.parametrize("name", ["d.json", "d.csv", "d.parquet"])
@pytest.mark.parametrize(
    "record",
    [
        {
            "system": "Be brief",
            "history": [["Hi", "Hello"]],
            "instruction": "2+2?",
            "input": "",
            "output": "4",
        },
        {
            "system": "Be brief",
            "conversations": [
                {"from": speaker, "value": message["content"]}
                for speaker, message in zip(["human", "gpt", "User", "assistant"], CHAT[1:], strict=True)
            ],
            "tools": "",
        },
        {"conversations": CHAT},
    ],
    ids=["Alpaca", "ShareGPT", "ShareGPT with roles"],
)
def test_other_forms_of_a_chat(read, name, record):
    assert read(save(name, [record])) == read(write_records("chat.jsonl", {"messages": CHAT}))


def test_of_a_conversational_prompt_only_the_completion_is_learned(read):
    ((whole, _),) = read(write_records("chat.jsonl", {"messages": CHAT}))
    assert read(save("d.parquet", [{"prompt": CHAT[:4], "completion": CHAT[4:]}])) == [(whole, "4<end>")]


def test_an_instruction_with_and_without_a_chat_template(read):
    path = write("table", "instruction,input,output\nAdd,3 and 4,007\n")
    assert read(path) == [("user:Add\n3 and 4<end>assistant:007<end>", "007<end>")]
    prompt = "### Instruction:\nAdd\n\n### Input:\n3 and 4\n\n### Response:\n"
    assert records(path, can_chat=False) == [Completion(prompt, "007")]


def test_text_that_hides_another_form_is_pointed_out(caplog):
    _warn_of_text.cache_clear()
    assert records(save("d.json", [{"instruction": "a", "output": "b", "text": "ab"}] * 2)) == [("ab",)] * 2
    assert caplog.text.count('remove "text"') == 1


def test_a_sharegpt_turn_keeps_its_other_keys():
    more = {"reasoning_content": "Hm", "tool_calls": [{"function": {"name": "add"}}]}
    turns = [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "", **more}]
    (chat,) = records(save("d.json", [{"conversations": turns}]))
    assert chat.messages[1] == {"role": "assistant", "content": "", **more}


def test_sharegpt_calls_tools():
    tool, call = {"name": "add", "parameters": {}}, {"name": "add", "arguments": {"a": "007"}}
    turns = [("human", "Hi"), ("function_call", json.dumps(call)), ("observation", "7"), ("gpt", "Seven")]
    record = {"conversations": [{"from": a, "value": b} for a, b in turns], "tools": json.dumps([tool])}
    (chat,) = records(save("d.json", [record]))
    assert [message["role"] for message in chat.messages] == ["user", "assistant", "tool", "assistant"]
    assert chat.messages[1]["tool_calls"] == [{"type": "function", "function": call}]
    assert chat.tools == [{"type": "function", "function": tool}] and chat.answers() == [1, 3]


@pytest.mark.parametrize(
    ("record", "pattern"),
    [
        ({"conversations": [{"from": "narrator", "value": "x"}]}, '"from" is "narrator"'),
        ({"conversations": [{"from": "human", "text": "x"}]}, '"value" must be a string'),
        ({"conversations": [{"from": "human", "value": "x"}]}, "no answer"),
        ({"conversations": ["a", "b"]}, '"conversations" must be a list of objects'),
        ({"instruction": None, "output": "b"}, r'"instruction" \(null\)'),
        ({"instruction": "a", "output": 7}, '"output" must be a string'),
        ({"instruction": "a", "output": "b", "history": ["c", "d"]}, "list of pairs"),
        ({"prompt": CHAT[:2], "completion": "b"}, "both be strings, or both lists"),
    ],
)
def test_a_bad_record_of_another_form(record, pattern):
    with pytest.raises(ConfigError, match=f"line 1: .*{pattern}"):
        records(write_records("d.jsonl", record))


def test_prompts_come_from_the_same_formats(offload, llama):
    result = offload("generate", llama, "--prompts", save("p.parquet", ROWS), "--max-new-tokens", 1)
    assert [json.loads(line)["prompt"] for line in result.stdout.splitlines()] == [pair[0] for pair in PAIRS]


def test_messages_may_be_maps_and_their_content_may_be_in_parts():
    messages = [{"role": "user", "content": "ab"}, {"role": "assistant", "content": "c"}]
    kind = pyarrow.list_(pyarrow.map_(pyarrow.string(), pyarrow.string()))
    column = pyarrow.array([[list(message.items()) for message in messages]], kind)
    pyarrow.parquet.write_table(pyarrow.table({"messages": column}), "d.parquet")
    parts = [{**each, "content": [{"type": "text", "text": c} for c in each["content"]]} for each in messages]
    assert records("d.parquet") == records(save("d.jsonl", [{"messages": parts}])) == [Chat(messages, None)]
