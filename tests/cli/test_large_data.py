"""Work and memory grow no faster than the data, and the tokens are those of the whole."""

import copy
import io
import itertools
import json
import random

import pytest
import tokenizers
import transformers

from offload_core import ConfigError
from offload_core._cli.data import text, tokens
from offload_core._cli.data.dataset import Dataset
from offload_core._cli.data.records import Chat
from offload_core._cli.data.tokens import IGNORED, Encoder
from offload_core._cli.jobs import DataFormat
from tests.cli.support import CHAT_TEMPLATE, write, write_records

_PROMPT = "{% if add_generation_prompt %}assistant:{% endif %}"
TEMPLATES = {
    "plain": CHAT_TEMPLATE,
    "numbers its turns": "{% for m in messages %}{{ loop.index }} {{ m.role }}:{{ m.content }}<end>{% endfor %}"
    + _PROMPT,
    "forgets thoughts": "{% for m in messages %}{{ m.role }}:"
    "{{ m.content if loop.last else m.content.split('|')[-1] }}<end>{% endfor %}" + _PROMPT,
    "moves the system prompt": "{% for m in messages[1:] %}{{ m.role }}:"
    "{% if m.role == 'user' and loop.revindex < 3 %}{{ messages[0].content }}{% endif %}"
    "{{ m.content }}<end>{% endfor %}" + _PROMPT,
}


class Counting:
    """A tokenizer that notes how much it is given at each call."""

    def __init__(self, tokenizer, template=CHAT_TEMPLATE):
        self.inner, self.characters, self.messages = copy.copy(tokenizer), [], []
        self.inner.chat_template = template

    def __getattr__(self, name):
        return getattr(self.inner, name)

    def encode(self, text, **options):
        self.characters.append(len(text))
        return self.inner.encode(text, **options)

    def apply_chat_template(self, messages, **options):
        self.messages.append(len(messages))
        return self.inner.apply_chat_template(messages, **options)


def chat_of(turns):
    messages = [{"role": "system", "content": "Answer as briefly as you can."}]
    for turn in range(turns):
        answer = {"role": "assistant", "content": f"hm|{turn:04}" if turn % 7 == 3 else f"{turn:04}"}
        messages += [{"role": "user", "content": "next?"}, {**answer, "weight": int(turn % 5 != 2)}]
    return Chat(messages)


def learned_with_context(examples, length):
    return sorted(
        example.tokens[: position + 1].tolist()
        for example in examples
        for position, label in enumerate(example.labels[:length])
        if label != IGNORED
    )


@pytest.mark.parametrize("length", [150, 10_000])
@pytest.mark.parametrize("template", TEMPLATES)
def test_each_answer_is_learned_after_what_the_model_would_be_shown(tokenizer, template, length):
    counting, chat, expected = Counting(tokenizer, TEMPLATES[template]), chat_of(14), []
    for index in chat.answers():
        question = counting.inner.apply_chat_template(
            chat.messages[:index], add_generation_prompt=True, return_dict=False
        )
        answered = counting.inner.apply_chat_template(chat.messages[: index + 1], return_dict=False)
        start = next(
            (n for n, pair in enumerate(zip(question, answered, strict=False)) if pair[0] != pair[1]),
            len(question),
        )
        expected.append(tokens.Example.of(answered, [slice(start, None)]))
    found = Encoder(counting).answers(chat, length)
    assert learned_with_context(found, length) == learned_with_context(expected, length) != []


@pytest.mark.parametrize(
    ("template", "length"), [("plain", 10**6), *((template, 512) for template in list(TEMPLATES)[1:])]
)
def test_ten_times_the_turns_are_ten_times_the_work(tokenizer, template, length):
    def work(turns):
        counting = Counting(tokenizer, TEMPLATES[template])
        assert list(Encoder(counting).answers(chat_of(turns), length))
        return sum(counting.characters), sum(counting.messages)

    assert all(much < 11 * little for little, much in zip(work(40), work(400), strict=True))


@pytest.mark.parametrize("key", ["text", "completion"])
def test_a_huge_record_reaches_the_tokenizer_in_the_pieces_of_a_text_file(tokenizer, key):
    def largest_piece(path):
        counting = Counting(tokenizer)
        next(Dataset(path, DataFormat.AUTO, Encoder(counting), 16).in_order())
        return max(counting.characters)

    words = "word " * (1_000_000 if key == "text" else 50_000)
    record = write_records("d.jsonl", {"prompt": "a", key: words})
    assert largest_piece(record) <= largest_piece(write("d.txt", words))


@pytest.mark.parametrize("splitter", ["ByteLevel", "Metaspace"])
@pytest.mark.parametrize(
    "words", [["the ", "then", "\n\n", "  ", "世界", "1234", "<end>"], ["世界", "你", "好"]]
)
def test_the_pieces_have_the_tokens_of_the_whole(monkeypatch, splitter, words):
    document = "".join(random.Random(0).choices(words, k=8000))
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer = getattr(tokenizers.pre_tokenizers, splitter)()
    backend.train_from_iterator(
        [document], tokenizers.trainers.BpeTrainer(vocab_size=80, show_progress=False)
    )
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend)
    monkeypatch.setattr(tokens, "_PIECE_CHARACTERS", 1000)
    pieces = list(Encoder(tokenizer).document(document))
    assert len(pieces) > 10 and list(itertools.chain(*pieces)) == tokenizer.encode(document)


def test_a_line_of_40_mb_is_read_in_one_piece(monkeypatch):
    path, checked = write("d.jsonl", json.dumps({"text": "word " * 8_000_000})), []
    monkeypatch.setattr(text, "find_non_text", lambda piece: checked.append(len(piece)) or -1)
    assert [len(line) for _, line in text.read_lines(path)] == checked == [path.stat().st_size]


def test_a_line_past_the_limit_is_refused_without_reading_on(tokenizer, monkeypatch):
    class Watched(io.TextIOWrapper):
        def readline(self, limit):
            line = super().readline(limit)
            positions.append(self.buffer.tell())
            return line

    positions = []
    monkeypatch.setattr(text.io, "TextIOWrapper", Watched)
    monkeypatch.setattr(text, "MAX_LINE_CHARACTERS", 100_000)
    path = write_records("d.jsonl", {"text": "fine"}, {"text": "x" * 1_000_000})
    with pytest.raises(ConfigError, match=r"line 2, is longer than 100,000 characters"):
        Dataset(path, DataFormat.AUTO, Encoder(tokenizer), 16)
    assert max(positions) <= 2 * text.CHUNK_CHARACTERS  # which shows whether the file is a list
