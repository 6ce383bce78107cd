import functools
import json
import re
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest
import safetensors.torch

COMMAND = [sys.executable, "-m", "offload_core"]
CHAT_TEMPLATE = (
    "{% for message in messages %}{{ message.role }}:{{ message.content }}<end>{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
SLOW = functools.partial(pytest.param, marks=pytest.mark.slow)
NUMBERS = " ".join(map(str, range(300)))


class Result(NamedTuple):
    status: int
    stdout: str
    stderr: str

    def json(self):
        assert self.status == 0, self.stderr
        return json.loads(self.stdout)

    def events(self, kind):
        assert self.status == 0, self.stderr
        return [event for event in map(json.loads, self.stdout.splitlines()) if event["event"] == kind]

    def losses(self):
        return [event["loss"] for event in self.events("step")]

    def assert_one_message(self, pattern, status=1):
        assert re.fullmatch(f"offload: error: .*{pattern}.*\n", self.stderr), self.stderr
        assert self.status == status and "loss" not in self.stdout


def in_a_process(*arguments, command=COMMAND, **options):
    done = subprocess.run([*command, *map(str, arguments)], capture_output=True, text=True, **options)
    return Result(done.returncode, done.stdout, done.stderr)


def write(name, text):
    Path(name).write_text(text)
    return Path(name)


def write_records(name, *records):
    return write(name, "".join(f"{json.dumps(record)}\n" for record in records))


def weights(folder):
    (file,) = Path(folder).glob("*.safetensors")
    return safetensors.torch.load_file(file)
