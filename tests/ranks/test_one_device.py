"""A rehearsal of what `make gpu-check` runs over NCCL."""

from tests.ranks import one_device


def test_two_ranks_on_one_device_match_one_process():
    one_device.main("sim", ["own-collectives", "different-paths", "async-all-reduce"], "forkserver")
