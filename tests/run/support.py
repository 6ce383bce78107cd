import os
import re
import sys
from pathlib import Path

from tests.cli.support import in_a_process

PROGRAMS = Path(__file__).with_name("programs")
RUN = ["-m", "offload_core", "run", "--host-memory", "256KiB"]
TORCHRUN = ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node", "2"]


def python(*words, cwd=None, input=None, executable=sys.executable, **variables):
    variables = {**os.environ, "PYTHONPATH": str(Path(__file__).parents[2]), **variables}
    return in_a_process(*words, command=[executable], cwd=cwd, input=input, env=variables)


def report_of(result):
    assert result.status == 0, result.stderr
    (line,) = re.findall(r"offload: (?!warning)(.*)", result.stderr)
    return line
