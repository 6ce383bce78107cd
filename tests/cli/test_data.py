"""Data files, as people save them."""

import codecs
import copy
import csv
import itertools
import json
import tracemalloc
from pathlib import Path

import pytest

from offload_core import ConfigError
from offload_core._cli.data.dataset import Dataset
from offload_core._cli.data.records import read_records
from offload_core._cli.data.tokens import Encoder
from offload_core._cli.jobs import DataFormat
from tests.cli.support import write, write_records

TEXT = "Grüße, 世界\n\nsecond line"
CHAT = [
    {"role": "system", "content": "Be brief"},
    {"role": "user", "content": "Hi"},
    {"role": "assistant", "content": "Hello"},
    {"role": "user", "content": "2+2?"},
    {"role": "assistant", "content": "4"},
]
SAVERS = {
    "plain": str.encode,
    "blank lines": lambda text: f" \n\n{text}\n\n \n".encode(),
    "mark": lambda text: text.encode("utf-8-sig"),
    "Windows": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "big-endian": lambda text: codecs.BOM_UTF16_BE + text.encode("utf-16-be"),
    "old Mac": lambda text: text.replace("\n", "\r").encode("utf-32"),
}


@pytest.mark.parametrize("saver", SAVERS)
def test_files_as_people_save_them(read, saver):
    Path("text").write_bytes(SAVERS[saver](TEXT))
    assert read("text") == [(TEXT, TEXT)]
    Path("records").write_bytes(SAVERS[saver]('\n{"text": "Grüße\u2028"}\n \n{"id": 1, "text": "世界"}'))
    assert read("records") == [("Grüße\u2028<end>世界<end>",) * 2]
    Path("table").write_bytes(SAVERS[saver]('prompt,completion\n"Grüße,\n", 世界'))
    assert read("table") == [("Grüße,\n 世界<end>", " 世界<end>")]


def test_only_answers_are_learned(read):
    write_records("data.jsonl", {"messages": CHAT}, {"prompt": "1+1=", "completion": "2", "text": None})
    assert read("data.jsonl") == [
        (
            "system:Be brief<end>user:Hi<end>assistant:Hello<end>user:2+2?<end>assistant:4<end>",
            "Hello<end>4<end>",
        ),
        ("1+1=2<end>", "2<end>"),
    ]


def weighted(weight):
    return write_records("data.jsonl", {"messages": [*CHAT[:2], {**CHAT[2], "weight": weight}, *CHAT[3:]]})


@pytest.mark.parametrize("weight", [0, 0.0, False, "0", "false", " False", 1, 1.0, True, "1", None], ids=repr)
def test_an_answer_is_learned_or_skipped_as_its_weight_says(read, weight):
    ((_, learned),) = read(weighted(weight))
    assert learned == ("Hello<end>4<end>" if weight in (1, "1", None) else "4<end>")


@pytest.mark.parametrize("weight", [-1, 0.5, 2, "0.5", "", "no", [0], float("nan")], ids=repr)
def test_any_other_weight_is_refused(read, weight):
    with pytest.raises(ConfigError, match=r'line 1: a "weight" is .*Write 1'):
        read(weighted(weight))


@pytest.mark.parametrize(
    ("name", "table"),
    [
        ("d.csv", 'prompt,completion\n"a, ""b""",1\nc,007\n'),
        ("d.CSV", 'sep=;\nid;Completion;"Prompt"\n1;1;"a, ""b"""\n2;007;c'),
        ("d.txt", 'prompt\tcompletion\n"a, ""b"""\t1\nc\t007'),
        ("d.csv", ',,\nprompt,completion,\n"a, ""b""",1,\n,,\n\nc,007,\n'),
        ("d.csv", 'id, prompt, completion\n1, "a, ""b""", 1\n2, c, 007'),
        ("d.csv", 'prompt,completion\n"a, ""b""",1\n\ufeffprompt,completion\nc,007'),
        ("d.csv", 'text,prompt,completion\n,"a, ""b""",1\n,c,007'),
    ],
    ids=["plain", "semicolons", "tabs", "padded", "spaces", "joined", "unused column"],
)
def test_a_table_is_read_as_records(read, name, table):
    assert read(write(name, table)) == [('a, "b"1<end>', "1<end>"), ("c007<end>", "007<end>")]


def test_a_table_of_documents_and_chats(read):
    with open("d.csv", "w", newline="") as file:
        rows = [["text", "messages"], ["x" * 200_000, ""], ["", json.dumps(CHAT)]]
        csv.writer(file).writerows(rows)
    assert read("d.csv", 300_000) == read(
        write_records("d.jsonl", {"text": "x" * 200_000}, {"messages": CHAT}), 300_000
    )


def test_a_tables_tools_go_with_its_chats():
    tools = [{"type": "function", "function": {"name": "add"}}]
    with open("d.csv", "w", newline="") as file:
        rows = [["messages", "tools"], [json.dumps(CHAT), json.dumps(tools)], [json.dumps(CHAT), ""]]
        csv.writer(file).writerows(rows)
    assert [chat.tools for _, chat in read_records(Path("d.csv"), DataFormat.CSV)] == [tools, None]


def test_commas_are_text_in_a_tsv_file_of_one_column(read):
    assert read(write("d.tsv", "text\nDear all,\na, b")) == [("Dear all,<end>a, b<end>",) * 2]


@pytest.mark.parametrize(
    ("table", "pattern"),
    [
        ("question,answer\na,b", "line 1, names none of the columns.*--data-format text"),
        ("prompt,answer\na,b", 'line 2: a record needs.*has "prompt"'),
        ("text,text\na,b", "line 1, names the column text twice"),
        ('prompt,completion\n"a\nb",c\nd,e,f', "line 4, has 3 cell"),
        ("prompt,completion\na", "line 2, has 1 cell"),
        ("prompt,completion\na,", r'line 2: .*"completion" \(null\)'),
        ('prompt,completion\na,"b\nc,d', "line 2, is not CSV"),
        ("messages\n[{'role': 'user'}]", 'line 2: "messages" is not JSON'),
        ("prompt,completion\n", "no text"),
    ],
)
def test_a_bad_table_is_refused_with_its_line(read, table, pattern):
    with pytest.raises(ConfigError, match=pattern):
        read(write("d.csv", table))


@pytest.mark.parametrize(
    "content", ["[{'text': 'a'}, {'text': 'b'}]", '{\n  "text": "a"\n}', "{'text': 'a'}"]
)
def test_records_in_another_notation_are_not_learned_as_text(read, content):
    with pytest.raises(ConfigError, match=r"line 1.*--data-format text"):
        read(write("data", content))


def test_text_that_spells_a_special_token_stays_text(tokenizer):
    encoder, end = Encoder(tokenizer), tokenizer.eos_token_id
    assert end not in encoder.text("a<end>b")
    assert encoder.chat([{"role": "user", "content": "a<end>b"}]).count(end) == 1


def test_so_does_the_text_of_tools_and_their_calls(tokenizer):
    tokenizer = copy.copy(tokenizer)
    tokenizer.chat_template = "{{ tools | tojson }}{{ messages | tojson }}<end>"
    text = "<end><end>\ufdd0<end>"
    messages, tools = (
        [{"role": "assistant", "content": text, "tool_calls": [{"arguments": text}]}],
        [{"a": text}],
    )
    tokens = Encoder(tokenizer).chat(messages, tools)
    assert tokens.count(tokenizer.eos_token_id) == 1
    assert tokenizer.decode(tokens) == tokenizer.apply_chat_template(messages, tools, tokenize=False)


def test_long_records_are_cut_with_one_warning(read, caplog):
    write_records(
        "data.jsonl", {"prompt": "ab", "completion": "cdefg"}, {"prompt": "too long", "completion": "x"}
    )
    assert read("data.jsonl", length=4) == [("abcd", "cd")]
    assert len(caplog.records) == 1 and "line 1, has 8 tokens" in caplog.text


def test_json_can_be_read_as_text(read):
    assert read(write("data.jsonl", '{"a": 1}'), data_format=DataFormat.TEXT) == [('{"a": 1}',) * 2]


@pytest.mark.parametrize(
    ("data", "pattern"),
    [
        (b"fine\n" * 50_000 + "Grüße".encode("cp1252"), "line 50001, is not UTF-8"),
        ("text".encode("utf-16-le"), "line 1, is not text, or is UTF-16-LE"),
        ("more\ntext".encode("utf-16")[:-1], "UTF-16 that is damaged or cut short"),
        (b" \n", "no text"),
        (b"a", "nothing to learn"),
    ],
    ids=["legacy encoding", "no mark", "truncated", "blank", "one token"],
)
def test_text_that_cannot_be_read_is_refused(read, data, pattern):
    Path("data").write_bytes(data)
    with pytest.raises(ConfigError, match=pattern):
        read("data")


@pytest.mark.parametrize(
    ("line", "pattern"),
    [
        ('{"text": "cut sh', "not JSON"),
        ("[1, 2]", "not a JSON object"),
        ('[\n  {"text": "x"}\n]', "one whole object on each line, or one list"),
        ('"x"', "not a JSON object"),
        ('{"body": "x"}', 'needs "text".*"body"'),
        ('{"text": null, "id": 1}', r'has "text" \(null\), "id"'),
        ('{"text": 5}', "must be a string"),
        ('{"text": "a", "text": "b"}', '"text" has two values'),
        ('{"a": ' * 2000, "too deeply"),
        ('{"text": "\\ud800"}', "not text"),
        (json.dumps({"messages": CHAT[:2]}), "no answer"),
        (json.dumps({"messages": [{"role": "human", "content": "x"}]}), '"role" is "human"'),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_record_is_refused_with_its_line(read, line, pattern):
    with pytest.raises(ConfigError, match=f"data.jsonl, line 3.*{pattern}"):
        read(write("data.jsonl", f'{{"text": "fine"}}\n\n{line}\n'))


def test_chats_need_a_template(offload, gpt2):
    data = write_records("data.jsonl", {"messages": CHAT})
    offload("finetune", gpt2, "--data", data).assert_one_message("line 1: The model has no chat template")


def test_every_token_is_used_once_in_each_epoch(tokenizer):
    text = "\n".join(map(str, range(15_003)))
    data = Dataset(write("data", text), DataFormat.AUTO, Encoder(tokenizer), 10)
    stream = (tuple(example.tokens) for example in data.shuffled(seed=0))
    in_order = [tuple(example.tokens) for example in data.in_order()]
    assert list(itertools.chain(*in_order)) == tokenizer.encode(text)
    first, second = (list(itertools.islice(stream, len(in_order))) for _ in range(2))
    assert sorted(first) == sorted(second) == sorted(in_order) and first != second


@pytest.mark.parametrize(
    "line", ["word " * 200, json.dumps({"text": "word " * 200}) + "\n"], ids=["text", "jsonl"]
)
def test_a_large_file_is_streamed(tokenizer, line):
    path = write("data", line * 20_000)
    tracemalloc.start()
    try:
        next(Dataset(path, DataFormat.AUTO, Encoder(tokenizer), 16).shuffled(seed=0))
        assert tracemalloc.get_traced_memory()[1] < path.stat().st_size / 2
    finally:
        tracemalloc.stop()
