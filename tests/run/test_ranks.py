import os

import pytest

from tests.ranks.launch import launch
from tests.run.programs import ranks
from tests.run.server import offloaded
from tests.run.support import report_of
from tests.trainers.support import as_under_torchrun


def plainly(rank, llama):
    as_under_torchrun(rank, leaves_group=True)
    os.chdir(rank.folder)
    return ranks.main(llama)[0]


def test_ranks_share_only_the_model_that_they_wrap(llama, tmp_path):
    expected = launch(2, tmp_path, plainly, llama=llama)
    outcomes, log = offloaded(ranks.main, llama, ranks=2, options={"host_memory": 512 << 10})
    assert "on rank 0 of 2" in report_of(log)
    for (numbers, is_split), plain_numbers in zip(outcomes, expected, strict=True):
        assert numbers == pytest.approx(plain_numbers, rel=1e-5) and is_split
