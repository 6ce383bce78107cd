"""Turns text and chats into tokens. Text that spells a special token stays text."""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jinja2
import numpy
import xxhash
from numpy.typing import NDArray

from offload_core._cli.records import Chat, Completion, Message
from offload_core._errors import ConfigError

IGNORED = -100  # the label that torch's losses skip
# Sets off the spelling of a special token in a message. No message holds one of its own.
_FENCE = "\0"


class Example(NamedTuple):
    tokens: NDArray[numpy.int32]
    labels: NDArray[numpy.int32]

    @classmethod
    def of(cls, tokens: Sequence[int], learned: Sequence[slice] = (slice(None),)) -> "Example":
        array = numpy.array(tokens, dtype=numpy.int32)
        labels = numpy.full_like(array, IGNORED)
        for span in learned:
            labels[span] = array[span]
        return cls(array, labels)

    @property
    def target_count(self) -> int:
        """Nothing predicts the first token."""
        return int((self.labels[1:] != IGNORED).sum())


class Encoder:
    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        special = {*tokenizer.all_special_tokens}
        special |= {str(token) for token in tokenizer.added_tokens_decoder.values() if token.special}
        self._special = re.compile("|".join(map(re.escape, sorted(special, key=len, reverse=True))) or _FENCE)
        self._end = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
        begins = self._encode("a", add_special_tokens=True)[0] == tokenizer.bos_token_id
        self._beginning = [tokenizer.bos_token_id] if begins else []

    @property
    def can_chat(self) -> bool:
        return bool(self.tokenizer.chat_template)

    def checksum(self) -> str:
        identity = [self.tokenizer.get_vocab(), self.tokenizer.chat_template, self._beginning, self._end]
        return xxhash.xxh3_64_hexdigest(json.dumps(identity, sort_keys=True).encode())

    def text(self, text: str) -> list[int]:
        return self._encode(text)

    def prompt(self, text: str) -> list[int]:
        return self._beginning + self._encode(text)

    def document(self, text: str) -> list[int]:
        return self.prompt(text) + self._end

    def completion(self, record: Completion) -> Example:
        tokens = self.document(record.prompt + record.completion)
        return Example.of(tokens, [slice(_shared_length(self.prompt(record.prompt), tokens), None)])

    def render(self, messages: Sequence[Message], tools: Any = None, *, awaits_answer: bool = False) -> str:
        if not self.can_chat:
            raise ConfigError(
                "The model has no chat template. Use its instruct or chat version, or plain text."
            )
        fenced = [
            {**message, "content": self._special.sub(f"{_FENCE}\\g<0>{_FENCE}", message["content"])}
            for message in messages
        ]
        try:
            return str(
                self.tokenizer.apply_chat_template(
                    fenced, tools=tools, add_generation_prompt=awaits_answer, tokenize=False
                )
            )
        except (jinja2.TemplateError, TypeError, ValueError) as error:
            raise ConfigError(f"The model's chat template refuses these messages: {error}") from error

    def chat(
        self, messages: Sequence[Message], tools: Any = None, *, awaits_answer: bool = False
    ) -> list[int]:
        pieces = self.render(messages, tools, awaits_answer=awaits_answer).split(_FENCE)
        return [
            token
            for index, piece in enumerate(pieces)
            for token in self._encode(piece, split_special_tokens=index % 2 == 1)
        ]

    def answers(self, chat: Chat) -> Iterator[Example]:
        """Examples in which only the answers have labels: one, unless the template rewrites earlier turns."""
        whole, learned = self.chat(*chat), []
        for index in chat.answers():
            question = self.chat(chat.messages[:index], chat.tools, awaits_answer=True)
            answered = self.chat(chat.messages[: index + 1], chat.tools)
            span = slice(_shared_length(question, answered), len(answered))
            if whole[: len(answered)] == answered:
                learned.append(span)
            else:
                yield Example.of(answered, [span])
        if learned:
            yield Example.of(whole[: learned[-1].stop], learned)

    def _encode(
        self, text: str, *, add_special_tokens: bool = False, split_special_tokens: bool = True
    ) -> list[int]:
        tokens: list[int] = self.tokenizer.encode(
            text,
            add_special_tokens=add_special_tokens,
            split_special_tokens=split_special_tokens,
            verbose=False,
        )
        return tokens


def _shared_length(first: Sequence[int], second: Sequence[int]) -> int:
    differences = (index for index, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differences, min(len(first), len(second)))
