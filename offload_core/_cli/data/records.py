"""What an entry of a data file means: a document, a prompt with its completion, or a chat."""

import functools
import json
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from offload_core._cli.data.entries import Place, parse_json, read_entries
from offload_core._cli.data.text import find_non_text
from offload_core._cli.jobs import DataFormat

logger = logging.getLogger(__name__)

_FIELDS = (
    *("text", "prompt", "completion", "messages", "tools"),
    *("conversations", "system", "instruction", "input", "output", "history"),
)
_IS_LEARNED_BY_WEIGHT = {"1": True, "1.0": True, "true": True, "0": False, "0.0": False, "false": False}
_ROLES = ("system", "developer", "user", "assistant", "tool")
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant", "function_call": "assistant", "observation": "tool"}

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
            if index > 0 and message["role"] == "assistant" and _is_learned(message)
        ]


Record = Document | Completion | Chat


def read_records(
    path: Path, data_format: DataFormat, can_chat: bool = True
) -> Iterator[tuple[Place, Record]]:
    """`can_chat` says whether the model has a chat template."""
    return read_entries(path, data_format, _FIELDS, lambda value: _record(value, can_chat))


def _record(value: Any, can_chat: bool) -> Record:
    if not isinstance(value, dict):
        raise ValueError("this is not a JSON object. Write one object for each record.")
    # An exported table has every column in every row, with null for those that do not apply.
    fields = {name: field for name, field in value.items() if field is not None}
    if "messages" in fields:
        return _chat(checked_messages(fields, "messages"), unpacked(fields, "tools"))
    if "prompt" in fields and "completion" in fields:
        return _completion(fields)
    is_alpaca = "instruction" in value and "output" in fields and {"instruction", "input"} & fields.keys()
    if "text" in fields:
        if is_alpaca or "conversations" in fields:
            _warn_of_text()
        return Document(checked_text(fields["text"], "text"))
    if "conversations" in fields:
        return _sharegpt(fields)
    if is_alpaca:
        return _alpaca(fields, can_chat)
    found = ", ".join(json.dumps(name) + ("" if name in fields else " (null)") for name in value)
    raise ValueError(
        'a record needs "text", "messages", "conversations", "prompt" and "completion", or "instruction" and '
        f'"output", and this has {found or "no keys"}.'
    )


@functools.cache  # once
def _warn_of_text() -> None:
    logger.warning(
        'Some Alpaca or ShareGPT records also have a "text", so all of that is learned in their place. '
        'To learn only the answers, in the chat template, remove "text".'
    )


def _completion(fields: dict[str, Any]) -> Record:
    is_chat = isinstance(fields["prompt"], list)
    if is_chat != isinstance(fields["completion"], list):
        raise ValueError('"prompt" and "completion" must both be strings, or both lists of messages.')
    if not is_chat:
        return Completion(*(checked_text(fields[name], name) for name in Completion._fields))
    prompt = [
        {**message, "weight": 0} if message["role"] == "assistant" else message
        for message in checked_messages(fields, "prompt")
    ]
    return _chat(prompt + checked_messages(fields, "completion"), unpacked(fields, "tools"))


def _sharegpt(fields: dict[str, Any]) -> Chat:
    messages = [
        _message(_from_turn(turn)) for turn in _objects(fields, "conversations", '"from" and a "value"')
    ]
    if fields.get("system") and not (messages and messages[0]["role"] == "system"):
        messages.insert(0, {"role": "system", "content": checked_text(fields["system"], "system")})
    tools = _objects(fields, "tools", '"name"') if fields.get("tools") else []
    return _chat(messages, [_as_function(tool) for tool in tools] or None)


def _from_turn(turn: dict[str, Any]) -> Message:
    if "from" not in turn:
        return turn
    speaker = str(turn["from"]).strip().lower()
    if (role := _SHAREGPT_ROLES.get(speaker, speaker)) not in _ROLES:
        raise ValueError(
            f'a "from" is {_quoted(turn["from"])}. Use one of system, {", ".join(_SHAREGPT_ROLES)}.'
        )
    message = {name: field for name, field in turn.items() if name not in ("from", "value")} | {"role": role}
    if speaker != "function_call":
        return {**message, "content": checked_text(turn.get("value"), "value")}
    calls = unpacked(turn, "value")
    calls = _objects({"value": calls if isinstance(calls, list) else [calls]}, "value", '"name"')
    return {**message, "tool_calls": [_as_function(call) for call in calls]}


def _as_function(tool: dict[str, Any]) -> dict[str, Any]:
    """ShareGPT leaves out the wrapper that chat templates expect around a tool, and around a call."""
    return tool if "function" in tool else {"type": "function", "function": tool}


def _alpaca(fields: dict[str, Any], can_chat: bool) -> Record:
    system, instruction, given, output = (
        checked_text(fields.get(name, ""), name) for name in ("system", "instruction", "input", "output")
    )
    history = unpacked(fields, "history") or []
    if not isinstance(history, list) or not all(
        isinstance(pair, list) and len(pair) == 2 for pair in history
    ):
        raise ValueError('"history" must be a list of pairs, each of an instruction and its output.')
    earlier = [checked_text(text, "history") for pair in history for text in pair]
    if can_chat:
        texts = [*earlier, "\n".join(filter(None, (instruction, given))), output]
        messages = [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]
        return Chat([{"role": "system", "content": system}] * bool(system) + messages)
    sections = [
        system,
        *(
            f"### {('Instruction', 'Response')[n % 2]}:\n{text}"
            for n, text in enumerate([*earlier, instruction])
        ),
        given and f"### Input:\n{given}",
        "### Response:\n",
    ]
    return Completion("\n\n".join(filter(None, sections)), output)


def unpacked(fields: dict[str, Any], name: str) -> Any:
    """A list or an object, which a table holds as JSON in a string."""
    value = fields.get(name)
    if value and isinstance(value, str):
        return parse_json(value, f'"{name}"', "Write it as JSON, with double quotes.")
    return value


def _objects(fields: dict[str, Any], name: str, keys: str) -> list[dict[str, Any]]:
    objects = unpacked(fields, name)
    if not isinstance(objects, list) or not all(isinstance(each, dict) for each in objects):
        raise ValueError(f'"{name}" must be a list of objects, each with a {keys}.')
    return objects


def checked_messages(fields: dict[str, Any], name: str) -> list[Message]:
    return [_message(message) for message in _objects(fields, name, '"role" and a "content"')]


def _chat(messages: list[Message], tools: Any) -> Chat:
    chat = Chat(messages, tools)
    if not chat.answers():
        raise ValueError(
            'the chat has no answer to learn from. End it with a message whose role is "assistant", '
            'and whose "weight" is not 0.'
        )
    return chat


def _message(message: Message) -> Message:
    role, content = str(message.get("role")).strip().lower(), message.get("content")
    if role not in _ROLES:
        raise ValueError(f'a "role" is {_quoted(message.get("role"))}. Use one of {", ".join(_ROLES)}.')
    if isinstance(content, list) and all(isinstance(part, dict) and "text" in part for part in content):
        content = "".join(checked_text(part["text"], "text") for part in content)
    elif content is None and message.get("tool_calls"):
        content = ""
    others = {name: field for name, field in message.items() if field is not None}
    return {**others, "role": role, "content": checked_text(content, "content")}


def _is_learned(answer: Message) -> bool:
    weight = answer.get("weight", 1)
    if (is_learned := _IS_LEARNED_BY_WEIGHT.get(str(weight).strip().lower())) is None:
        raise ValueError(
            f'a "weight" is {_quoted(weight)}. Write 1 to learn from the message, or 0 to skip it.'
        )
    return is_learned


def checked_text(value: Any, name: str) -> str:
    if not isinstance(value, str):
        raise ValueError(f'"{name}" must be a string, not {_quoted(value)}.')
    if (position := find_non_text(value)) >= 0:
        raise ValueError(f'"{name}" holds {json.dumps(value[position])}, which is not text. Remove it.')
    return value


def _quoted(value: Any) -> str:
    return json.dumps(value, default=repr)[:40]
