import json
from pathlib import Path

import pytest

from tests.run.support import PROGRAMS, RUN, TORCHRUN, python, report_of


def outcomes():
    return [json.loads(Path(f"rank{rank}.json").read_text()) for rank in range(2)]


def test_ranks_share_only_the_model_that_they_wrap(llama):
    assert python(*TORCHRUN, PROGRAMS / "ranks.py", llama).status == 0
    expected = outcomes()
    assert "on rank 0 of 2" in report_of(python(*TORCHRUN, *RUN, PROGRAMS / "ranks.py", llama))
    for (numbers, is_split), (plain_numbers, _) in zip(outcomes(), expected, strict=True):
        assert numbers == pytest.approx(plain_numbers, rel=1e-5) and is_split
