"""Turns text and chats into tokens. Text that spells a special token stays text."""

import itertools
import json
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jinja2
import numpy
import xxhash
from numpy.typing import NDArray

from offload_core._cli.data.records import Chat, Completion, Message
from offload_core._errors import ConfigError

IGNORED = -100  # the label that torch's losses skip
# Sets off the spelling of a special token in a chat. Around nothing, it stands for itself. Unicode reserves it
# for such uses, and a template's `tojson` lets it through.
_FENCE = "\ufdd0"
# A tokenizer takes some 200 bytes for each character that it is given.
_PIECE_CHARACTERS = 1 << 16
_CONTEXT_CHARACTERS = 256
_CUTS_TRIED = 64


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
        self._special = re.compile(
            "|".join(map(re.escape, [*sorted(special, key=len, reverse=True), _FENCE]))
        )
        self._end = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
        begins = tokenizer.encode("a")[0] == tokenizer.bos_token_id
        self._beginning = [tokenizer.bos_token_id] if begins else []

    @property
    def can_chat(self) -> bool:
        return bool(self.tokenizer.chat_template)

    def checksum(self) -> str:
        identity = [self.tokenizer.get_vocab(), self.tokenizer.chat_template, self._beginning, self._end]
        return xxhash.xxh3_64_hexdigest(json.dumps(identity, sort_keys=True).encode())

    def text(self, text: str, *, is_text: bool = True) -> list[int]:
        return list(itertools.chain.from_iterable(self._encode_in_pieces(text, is_text)))

    def prompt(self, text: str) -> list[int]:
        return self._beginning + self.text(text)

    def document(self, text: str) -> Iterator[list[int]]:
        """In pieces."""
        yield self._beginning
        yield from self._encode_in_pieces(text, True)
        yield self._end

    def completion(self, record: Completion) -> Example:
        tokens = self.prompt(record.prompt + record.completion) + self._end
        return Example.of(tokens, [slice(_shared_length(self.prompt(record.prompt), tokens), None)])

    def render(self, messages: Sequence[Message], tools: Any = None, *, awaits_answer: bool = False) -> str:
        if not self.can_chat:
            raise ConfigError(
                "The model has no chat template. Use its instruct or chat version, or plain text."
            )
        try:
            return str(
                self.tokenizer.apply_chat_template(
                    self._fenced(list(messages)),
                    tools=self._fenced(tools),
                    add_generation_prompt=awaits_answer,
                    tokenize=False,
                )
            )
        except (jinja2.TemplateError, RecursionError, TypeError, ValueError) as error:
            raise ConfigError(f"The model's chat template refuses these messages: {error}") from error

    def chat(
        self, messages: Sequence[Message], tools: Any = None, *, awaits_answer: bool = False
    ) -> list[int]:
        pieces = self.render(messages, tools, awaits_answer=awaits_answer).split(_FENCE)
        return [
            token
            for index, piece in enumerate(pieces)
            for token in (self.text(piece or _FENCE) if index % 2 else self.text(piece, is_text=False))
        ]

    def answers(self, chat: Chat, length: int) -> Iterator[Example]:
        """Examples in which only the answers have labels: one, unless the template rewrites earlier turns.

        Answers that begin after `length` tokens may be left out.
        """
        whole, learned = self.chat(*chat), list[slice]()
        opening, previous = _opening(chat), None  # the last answer, if `whole` begins with the chat up to it
        for index in chat.answers():
            span = None
            if previous is not None:
                span = self._span_after(opening, chat.messages[previous : index + 1], whole, learned[-1].stop)
            if span is None:
                answered, span = self._last_answer(chat.messages[: index + 1], chat.tools)
                shared = _shared_length(whole, answered)
                if min(shared, span.start) >= length:
                    learned.append(slice(len(whole), len(whole)))  # the caller sees how long the chat is
                    break
                if shared < len(answered):
                    previous = None
                    yield Example.of(answered, [span])
                    continue
            learned.append(span)
            previous = index
        if learned:
            yield Example.of(whole[: learned[-1].stop], learned)

    def _last_answer(self, messages: list[Message], tools: Any) -> tuple[list[int], slice]:
        question, answered = self.chat(messages[:-1], tools, awaits_answer=True), self.chat(messages, tools)
        return answered, slice(_shared_length(question, answered), len(answered))

    def _span_after(self, opening: Chat, turns: list[Message], whole: list[int], start: int) -> slice | None:
        """Where the last of `turns` is in `whole`, given that the first ends at `start`.

        Rendering all that precedes each answer would take quadratic time. So the turns are rendered after the
        opening alone, and None says that this did not add the tokens that `whole` has there.
        """
        try:
            before = self.chat([*opening.messages, turns[0]], opening.tools)
            answered, span = self._last_answer([*opening.messages, *turns], opening.tools)
        except ConfigError:
            return None
        shift = start - len(before)
        if span.start < len(before) or answered != before + whole[start : span.stop + shift]:
            return None
        return slice(span.start + shift, span.stop + shift)

    def _fenced(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._special.sub(lambda match: f"{_FENCE}{match[0].strip(_FENCE)}{_FENCE}", value)
        if isinstance(value, list):
            return [self._fenced(item) for item in value]
        if isinstance(value, dict):
            return {name: item if name == "role" else self._fenced(item) for name, item in value.items()}
        return value

    def _encode_in_pieces(self, text: str, is_text: bool) -> Iterator[list[int]]:
        """The tokens of the whole text: each piece is cut between tokens, and follows the end of the last."""

        def tokens(start: int, stop: int) -> list[int]:
            found: list[int] = self.tokenizer.encode(
                text[start:stop], add_special_tokens=False, split_special_tokens=is_text, verbose=False
            )
            return found

        start = repeated = 0
        while len(text) - start > 2 * _PIECE_CHARACTERS:
            # The start of a word is the likeliest place. Not all languages have one.
            first = max(text.find(" ", start + _PIECE_CHARACTERS, start + 3 * _PIECE_CHARACTERS // 2), 0)
            first = first or start + _PIECE_CHARACTERS
            for cut in range(first, first + _CUTS_TRIED):
                context = tokens(cut - _CONTEXT_CHARACTERS, cut)
                if tokens(cut - _CONTEXT_CHARACTERS, cut + _CONTEXT_CHARACTERS)[: len(context)] == context:
                    yield tokens(start, cut)[repeated:]
                    start, repeated = cut - _CONTEXT_CHARACTERS, len(context)
                    break
            else:
                yield tokens(start, first)[repeated:]
                start, repeated = first, 0
        yield tokens(start, len(text))[repeated:]


def _opening(chat: Chat) -> Chat:
    """A short stand-in for what precedes the first answer. A template may act on a system prompt, or on tools."""
    messages = itertools.takewhile(lambda message: message["role"] != "assistant", chat.messages[1:])
    return Chat(
        [{**message, "content": message["content"][:16]} for message in (chat.messages[0], *messages)],
        chat.tools[:1] if isinstance(chat.tools, list) else chat.tools,
    )


def _shared_length(first: Sequence[int], second: Sequence[int]) -> int:
    differences = (index for index, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differences, min(len(first), len(second)))
