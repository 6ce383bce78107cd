"""Makes a command of a dataclass, whose fields are its options. typer has no groups of options to share."""

import dataclasses
import inspect
import json
import math
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import typer

from offload_core._errors import ConfigError
from offload_core._settings import check_io
from offload_core._sizes import parse_size

Parse = Callable[[str, str], Any]  # takes the text, and the option's name for a ConfigError

_ALIASES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}


def option(
    default: Any, metavar: str, text: str, *names: str, parse: Parse | None = None, **settings: Any
) -> Any:
    """With `...` as its default, it is required. `settings` are those of `typer.Option`."""
    info = typer.Option(default, *names, metavar=metavar, help=text, case_sensitive=False, **settings)
    return dataclasses.field(default=default, metadata={"info": info, "parse": parse})


def flag(name: str, text: str, **settings: Any) -> Any:
    # Without the empty metavar, the help shows `--json <bool>`, as if it took a value.
    return option(False, "", text, name, **settings)


def argument(default: Any, metavar: str, text: str, *, parse: Parse | None = None) -> Any:
    info = typer.Argument(default, metavar=metavar, help=text)
    return dataclasses.field(default=default, metadata={"info": info, "parse": parse})


def as_command(job_type: Any, run: Callable[[Any], int | None]) -> Callable[..., int | None]:
    """A function for typer, which reads the options into a `job_type` and runs that."""
    fields = dataclasses.fields(job_type)

    def command(**values: Any) -> int | None:
        try:
            job = job_type(**{field.name: _read(field, values[field.name]) for field in fields})
        except ConfigError as error:
            raise typer.BadParameter(str(error)) from error
        return run(job)

    command.__annotations__ = {field.name: str if field.metadata["parse"] else field.type for field in fields}
    command.__signature__ = inspect.Signature(  # type: ignore[attr-defined]
        [
            inspect.Parameter(f.name, inspect.Parameter.KEYWORD_ONLY, default=f.metadata["info"])
            for f in fields
        ]
    )
    return command


def option_name(field: str) -> str:
    return f"--{field.replace('_', '-')}"


def _read(field: dataclasses.Field[Any], value: Any) -> Any:
    if isinstance(value, list):
        return [_read(field, each) for each in value] or None
    if isinstance(value, Path):
        return Path(os.path.expanduser(value))
    if isinstance(value, float) and not math.isfinite(value):
        raise ConfigError(f"{option_name(field.name)}={value} is not a finite number")
    parse = field.metadata["parse"]
    return value if parse is None or value is None else parse(value, option_name(field.name))


def refuse(*mistakes: tuple[object, str]) -> None:
    """Each is whether the mistake was made, and what to say if so."""
    for is_made, problem in mistakes:
        if is_made:
            raise ConfigError(problem)


def one_of(*choices: str) -> Parse:
    def parse(text: str, name: str) -> str:
        choice = text.strip().lower().removeprefix("torch.")
        if (choice := _ALIASES.get(choice, choice)) not in choices:
            raise ConfigError(f"{name}={text!r} is not one of {', '.join(choices)}")
        return choice

    return parse


def parse_name(text: str, _: str) -> str:
    """A folder, or a name on the Hub."""
    return os.path.expanduser(text)


def parse_speed(text: str, name: str) -> int:
    if (rate := parse_size(text.removesuffix("/s"), name)) == 0:
        raise ConfigError(f"{name} must be above 0")
    return rate


def parse_io(text: str, name: str) -> dict[str, int]:
    """Either of the forms that `offload tune` prints."""
    try:
        if text.lstrip().startswith("{"):
            settings = json.loads(text)
        else:
            settings = dict(re.split(r"\s*=\s*", part.strip()) for part in text.split(","))
    except ValueError as error:
        raise ConfigError(
            f"{name}={text!r} is not a list of settings. Write it as block_size=1MiB,queue_depth=32."
        ) from error
    return {key: parse_size(value, f"{name} {key}") for key, value in check_io(settings, name).items()}
