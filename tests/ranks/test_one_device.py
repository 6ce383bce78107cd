"""A dry run of what `make gpu-check` runs over NCCL."""

import pytest

from tests.ranks import one_device


@pytest.mark.slow  # test_collectives.py has quicker forms of these cases
@pytest.mark.parametrize("case", ["own-collectives", "different-paths", "async-all-reduce"])
def test_two_ranks_on_one_device_match_one_process(case):
    one_device.main("sim", [case], "forkserver")
