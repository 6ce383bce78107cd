"""JSON Lines: each line is a document, a prompt with its completion, or a chat."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from offload_core._cli.text import find_non_text, read_lines, read_text
from offload_core._errors import ConfigError

_SUFFIXES = (".jsonl", ".ndjson", ".json")
_ROLES = ("system", "developer", "user", "assistant", "tool")
_BYTE_ORDER_MARK = "\ufeff"

Message = dict[str, Any]


class Document(NamedTuple):
    text: str


class Completion(NamedTuple):
    prompt: str
    completion: str


class Chat(NamedTuple):
    messages: list[Message]
    tools: Any = None

    def answers(self) -> list[int]:
        """The positions of the messages to learn from."""
        return [
            index
            for index, message in enumerate(self.messages)
            if index > 0 and message["role"] == "assistant" and message.get("weight") != 0
        ]


Record = Document | Completion | Chat


def looks_like_records(path: Path) -> bool:
    return path.suffix.lower() in _SUFFIXES or next(read_text(path), "").lstrip().startswith(('{"', '{ "'))


def read_records(path: Path) -> Iterator[tuple[int, Record]]:
    """Each record, with the number of its line."""
    for number, line in read_lines(path):
        # Files that were joined with `cat` have a mark at each seam.
        text = line.strip().lstrip(_BYTE_ORDER_MARK)
        if text.startswith("["):
            raise ConfigError(
                f"{path}, line {number}, starts a list, not a JSON object. Write one object on each line, "
                "as `jq -c '.[]'` does with a list."
            )
        try:
            record = _record(json.loads(text, strict=False))
        except (json.JSONDecodeError, RecursionError) as error:
            detail = (
                f"{error.msg}, column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
            )
            raise ConfigError(
                f"{path}, line {number}, is not JSON ({detail}). Write one whole object on each line, "
                "or pass --data-format text."
            ) from error
        except ValueError as error:
            raise ConfigError(f"{path}, line {number}: {error}") from error
        yield number, record


def _record(value: Any) -> Record:
    if not isinstance(value, dict):
        raise ValueError("this is not a JSON object. Write one object on each line.")
    # An exported table has every column in every row, with null for those that do not apply.
    fields = {name: field for name, field in value.items() if field is not None}
    if "messages" in fields:
        return _chat(fields["messages"], fields.get("tools"))
    if "prompt" in fields and "completion" in fields:
        return Completion(_text(fields["prompt"], "prompt"), _text(fields["completion"], "completion"))
    if "text" in fields:
        return Document(_text(fields["text"], "text"))
    found = ", ".join(json.dumps(name) + ("" if name in fields else " (null)") for name in value)
    raise ValueError(
        f'a record needs "text", "messages", or "prompt" and "completion", and this has {found or "no keys"}.'
    )


def _chat(messages: Any, tools: Any) -> Chat:
    if not isinstance(messages, list) or not all(isinstance(message, dict) for message in messages):
        raise ValueError('"messages" must be a list of objects, each with a "role" and a "content".')
    chat = Chat([_message(message) for message in messages], tools)
    if not chat.answers():
        raise ValueError(
            'the chat has no answer to learn from. End it with a message whose role is "assistant".'
        )
    return chat


def _message(message: Message) -> Message:
    role, content = str(message.get("role")).strip().lower(), message.get("content")
    if role not in _ROLES:
        raise ValueError(f'a "role" is {json.dumps(message.get("role"))}. Use one of {", ".join(_ROLES)}.')
    if isinstance(content, list) and all(isinstance(part, dict) and "text" in part for part in content):
        content = "".join(_text(part["text"], "text") for part in content)
    elif content is None and message.get("tool_calls"):
        content = ""
    others = {name: field for name, field in message.items() if field is not None}
    return {**others, "role": role, "content": _text(content, "content")}


def _text(value: Any, name: str) -> str:
    if not isinstance(value, str):
        raise ValueError(f'"{name}" must be a string, not {json.dumps(value)[:40]}.')
    if (position := find_non_text(value)) >= 0:
        raise ValueError(f'"{name}" holds {json.dumps(value[position])}, which is not text. Remove it.')
    return value
