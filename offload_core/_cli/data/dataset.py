"""Data files as a stream of examples. They are never whole in memory."""

import itertools
import logging
import random
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TypeVar

import xxhash

from offload_core._cli.data.entries import Place, format_of
from offload_core._cli.data.records import Chat, Completion, Document, Record, read_records
from offload_core._cli.data.splits import Split, files_of
from offload_core._cli.data.text import read_trimmed
from offload_core._cli.data.tokens import Encoder, Example
from offload_core._cli.jobs import DataFormat
from offload_core._errors import ConfigError

logger = logging.getLogger(__name__)

_SHUFFLED_EXAMPLES = 4096

T = TypeVar("T")


class Dataset:
    """Making one reads all of it, so that a bad record is reported before training, not hours in."""

    def __init__(
        self, source: Path | Split | None, data_format: DataFormat, encoder: Encoder, length: int
    ) -> None:
        self._source, self._encoder, self._length = source, encoder, length
        self._has_warned = False
        paths = files_of(source) if isinstance(source, Split) else [source] if source else []
        self._files = [(path, format_of(path, data_format)) for path in paths]
        checksum, is_blank = xxhash.xxh3_64(), True
        for content in self._checked_content():
            checksum.update(content.encode())
            is_blank = is_blank and not content.strip()
        if is_blank:
            raise ConfigError(f"{source} has no text in it.")
        self.checksum = checksum.hexdigest()
        if next(self.in_order(), None) is None:
            raise ConfigError(
                f"{source} has nothing to learn from: fewer than two tokens, or no answer within the first "
                f"{length} tokens of any record. Add text, or raise --sequence-length."
            )

    def in_order(self) -> Iterator[Example]:
        """One epoch. Text and documents are packed end to end; an answer and its prompt stay alone."""
        packed: list[int] = []
        for piece in self._pieces():
            if isinstance(piece, Example):
                yield piece
                continue
            packed += piece
            whole = len(packed) - len(packed) % self._length
            for start in range(0, whole, self._length):
                yield Example.of(packed[start : start + self._length])
            del packed[:whole]
        if len(packed) > 1:
            yield Example.of(packed)

    def shuffled(self, seed: int) -> Iterator[Example]:
        """Epoch after epoch, in an order that depends only on the seed."""
        return itertools.chain.from_iterable(self._epochs(seed))

    def steps(self, seed: int, size: int, *, ends_epochs: bool) -> Iterator[list[Example]]:
        """The examples of each step. With `ends_epochs`, no step reaches into the next epoch."""
        for stream in self._epochs(seed) if ends_epochs else [self.shuffled(seed)]:
            yield from batched(stream, size)

    def _epochs(self, seed: int) -> Iterator[Iterator[Example]]:
        return map(self._epoch, itertools.repeat(random.Random(seed)))

    def _epoch(self, shuffler: random.Random) -> Iterator[Example]:
        window = None
        for window in batched(self.in_order(), _SHUFFLED_EXAMPLES):
            shuffler.shuffle(window)
            yield from window
        if window is None:
            raise ConfigError(f"{self._source} was emptied during training. Put it back, and start again.")

    def _contents(self) -> Iterator[str | tuple[Place, Record]]:
        """Pieces of plain text, and records."""
        if self._source is None:
            yield from read_trimmed(None)
        for path, data_format in self._files:
            if data_format is not DataFormat.TEXT:
                yield from read_records(path, data_format, self._encoder.can_chat)
                continue
            yield from read_trimmed(path)
            if len(self._files) > 1:
                yield "\n"

    def _checked_content(self) -> Iterator[str]:
        for content in self._contents():
            if isinstance(content, str):
                yield content
                continue
            place, record = content
            if isinstance(record, Chat):
                with place.blamed():
                    self._encoder.render(*record)
            yield ascii(record)

    def _pieces(self) -> Iterator[list[int] | Example]:
        for content in self._contents():
            if isinstance(content, str):
                yield self._encoder.text(content)
                continue
            place, record = content
            if isinstance(record, Document):
                if record.text.strip():
                    yield from self._encoder.document(record.text)
                continue
            with place.blamed():
                if isinstance(record, Completion):
                    examples = [self._encoder.completion(record)]
                else:
                    examples = list(self._encoder.answers(record, self._length))
            yield from (cut for example in examples if (cut := self._cut(example, place)).target_count)

    def _cut(self, example: Example, place: Place) -> Example:
        if len(example.tokens) > self._length and not self._has_warned:
            self._has_warned = True
            logger.warning(
                "%s, has %d tokens. Records like it are cut to --sequence-length %d, and skipped if no answer "
                "is left.",
                *(place, len(example.tokens), self._length),
            )
        # Copies, or the examples that wait to be shuffled would keep all that was cut off.
        return Example(example.tokens[: self._length].copy(), example.labels[: self._length].copy())


def batched(items: Iterable[T], size: int) -> Iterator[list[T]]:
    stream = iter(items)
    while batch := list(itertools.islice(stream, size)):
        yield batch
