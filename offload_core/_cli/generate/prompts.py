"""What `offload generate` is asked: from the command line, standard input or a file."""

import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from offload_core._cli.data.entries import Place, format_of, read_entries
from offload_core._cli.data.records import Chat, checked_messages, checked_text, unpacked
from offload_core._cli.data.text import find_non_text, read_lines
from offload_core._cli.data.tokens import Encoder
from offload_core._cli.jobs import DataFormat, Generate
from offload_core._errors import ConfigError

_FIELDS = ("prompt", "messages", "text", "system", "tools")


class Prompt(NamedTuple):
    content: str | Chat
    system: str | None = None
    line: int | None = None
    place: str = ""  # begins a message about it

    def encode(self, job: Generate, encoder: Encoder) -> list[int]:
        system = job.system if self.system is None else self.system
        is_chat = isinstance(self.content, Chat) or system is not None
        if job.chat is False and is_chat:
            raise ConfigError('"messages" and "system" make a chat. Leave out --no-chat.')
        if not isinstance(self.content, str):
            messages, tools = self.content
        elif is_chat or (encoder.can_chat if job.chat is None else job.chat):
            messages, tools = [{"role": "user", "content": self.content}], None
        else:
            return encoder.prompt(self.content)
        if system is not None and messages[0]["role"] not in ("system", "developer"):
            messages = [{"role": "system", "content": system}, *messages]
        return encoder.chat(messages, tools, awaits_answer=True)

    def echo(self) -> dict[str, Any]:
        """Tells which prompt an answer is to."""
        line = {} if self.line is None else {"line": self.line}
        if isinstance(self.content, Chat):
            return {**line, "messages": self.content.messages}
        return {**line, "prompt": self.content}


def read_prompts(job: Generate) -> list[Prompt]:
    if find_non_text(job.system or "") >= 0:
        raise ConfigError("The system message is not UTF-8 text. Convert it to UTF-8.")
    if job.prompt:
        prefix = "--prompt number {}: " if len(job.prompt) > 1 else ""
        return [_from_argument(text, prefix.format(n)) for n, text in enumerate(job.prompt, 1)]
    assert job.prompts
    path = job.prompts[0]
    entries = _from_file(path, format_of(path, job.data_format))
    if prompts := [prompt._replace(line=place.line, place=f"{place}: ") for place, prompt in entries]:
        return prompts
    raise ConfigError(f"{path} has no prompts. Write one on each line.")


def _from_argument(text: str, place: str) -> Prompt:
    if text == "-":
        text = sys.stdin.buffer.read().decode("utf-8-sig", "surrogateescape")
        text = text.replace("\r\n", "\n").removesuffix("\n")
    if not text:
        raise ConfigError(f"{place}The prompt is empty. Give --prompt some text.")
    if find_non_text(text) >= 0:
        raise ConfigError(f"{place}The prompt is not UTF-8 text. Convert it to UTF-8.")
    return Prompt(text, place=place)


def _from_file(path: Path, data_format: DataFormat) -> Iterator[tuple[Place, Prompt]]:
    if data_format is DataFormat.TEXT:
        return (
            (Place(path, number), Prompt(line.removesuffix("\n")))
            for number, line in read_lines(path)
            if line.strip()
        )
    return read_entries(path, data_format, _FIELDS, _from_record)


def _from_record(value: Any) -> Prompt:
    if not isinstance(value, dict):
        raise ValueError('this is not a JSON object. Write {"prompt": "..."} on each line.')
    fields = {name: field for name, field in value.items() if field is not None}
    system = checked_text(fields["system"], "system") if "system" in fields else None
    if "messages" in fields:
        messages = checked_messages(fields, "messages")
        if not messages or messages[-1]["role"] not in ("user", "tool"):
            raise ValueError('the chat has nothing to answer. End it with a message whose role is "user".')
        if not isinstance(tools := unpacked(fields, "tools"), list | None):
            raise ValueError('"tools" must be a JSON list.')
        return Prompt(Chat(messages, tools), system)
    name = "prompt" if "prompt" in value or "text" not in value else "text"
    if name not in value:
        found = ", ".join(map(json.dumps, value)) or "no keys"
        raise ValueError(f'a record needs "prompt" or "messages", and this has {found}.')
    if not (text := checked_text(fields.get(name, ""), name)):
        raise ValueError(f'"{name}" is empty. Give it some text, or remove the line.')
    return Prompt(text, system)
