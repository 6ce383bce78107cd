"""The replay's arithmetic, on traces that are short enough to work out by hand."""

import dataclasses

import pytest
from offload_sim import Command

from benchmarks.machines import MACHINES, Machine
from benchmarks.replay import replay

FREE_CALLS = {field.name: 0 for field in dataclasses.fields(Machine) if field.name.endswith("_seconds")}
MACHINE = dataclasses.replace(
    MACHINES["h200"],
    product_rate=100,
    device_memory_rate=10,
    one_way_rate=4,
    both_ways_rate=2,
    unpinned_rate=1,
    host_memory_rate=1,
    **FREE_CALLS,
)
UP, DOWN = 1, 2


def kernel(seconds, stream=0):
    return Command("kernel", stream=stream, nbytes=10 * seconds)


def host_op(seconds):
    return Command("host op", nbytes=seconds)


def upload(nbytes, stream=UP):
    return Command("upload", "Stream.copy", stream, nbytes=nbytes)


def download(nbytes):
    return Command("download", "Stream.copy", DOWN, nbytes=nbytes)


def after(earlier, later, event=1):
    return Command("record", stream=earlier, event=event), Command("wait", stream=later, event=event)


@pytest.mark.parametrize(
    ("commands", "seconds"),
    [
        pytest.param([kernel(1), kernel(2)], 3, id="a stream runs in order"),
        pytest.param([Command("product", nbytes=10, flops=500)], 5, id="bound by arithmetic"),
        pytest.param([Command("product", nbytes=70, flops=500)], 7, id="bound by memory"),
        pytest.param([kernel(3), upload(8), host_op(2)], 3, id="compute, link and host overlap"),
        pytest.param([upload(8), *after(UP, 0), kernel(3)], 5, id="an event orders streams"),
        pytest.param([*after(UP, 0), upload(8), kernel(3)], 3, id="an event covers no later work"),
        pytest.param([Command("wait", event=9), kernel(3)], 3, id="an event from before is done"),
        pytest.param([upload(8), download(4)], 2 + 1, id="both ways at once, then one"),
        pytest.param([upload(8), upload(8, stream=3)], 4, id="streams share a direction"),
        pytest.param([kernel(1), kernel(2, stream=3)], 3, id="streams share the cores"),
        pytest.param([Command("upload", "unpinned", nbytes=8)], 8, id="unpinned memory is slow"),
        pytest.param([host_op(2), kernel(1)], 3, id="nothing runs before it is launched"),
        pytest.param([kernel(2), upload(40), Command("synchronize stream"), host_op(9)], 11, id="stream"),
        pytest.param([kernel(2), upload(40), Command("synchronize device"), host_op(9)], 19, id="device"),
        pytest.param(
            [
                kernel(2),
                Command("record", event=1),
                kernel(4),
                Command("synchronize event", event=1),
                host_op(5),
            ],
            7,
            id="event",
        ),
    ],
)
def test_step_time(commands, seconds):
    assert replay(commands, MACHINE).seconds == pytest.approx(seconds)


@pytest.mark.parametrize(
    ("gpus", "op", "seconds"),
    [
        (4, "all_gather_into_tensor", 2 + 3 * (1 + 4)),
        (4, "all_reduce", 2 + 6 * (1 + 4)),
        (16, "broadcast", 4 + 15 * (1 + 2)),
    ],
)
def test_a_collective_takes_a_round_trip_and_then_goes_round_the_ring_beside_compute(gpus, op, seconds):
    rates = {"nvlink_rate": 2, "network_rate": 1, "hop_seconds": 1, "round_trip_seconds": 1}
    commands = [kernel(5), Command("collective", op, stream=3, nbytes=32), *after(3, 0), kernel(1)]
    step = replay(commands, dataclasses.replace(MACHINE, gpus=gpus, **rates))
    assert step.seconds == pytest.approx(seconds + 1)
    assert step.busy_seconds("stall", name="collective") == pytest.approx(seconds - 5)


def test_a_drive_reads_and_writes_in_turn():
    step = replay([upload(8), download(3)], dataclasses.replace(MACHINE, drive_rates=(2, 1)))
    assert step.seconds == pytest.approx(4 + 3)


def test_a_full_queue_blocks_the_host():
    step = replay([*[kernel(1)] * 5, host_op(10)], dataclasses.replace(MACHINE, queue_length=2))
    assert (step.seconds, step.launch_seconds, step.busy_seconds("host wait")) == (13, 10, 3)


def test_calls_and_launches_cost_the_launching_thread():
    machine = dataclasses.replace(MACHINE, call_seconds=0.5, launch_seconds=2, start_seconds=0.25)
    step = replay([kernel(1)._replace(calls=4)] * 2, machine)
    assert (step.calls, step.launch_seconds, step.seconds) == (8, 8, 9.25)


def test_a_stall_is_blamed_on_what_is_running_at_the_end_of_the_waits():
    commands = [Command("mark", "a"), host_op(1), download(8), *after(DOWN, UP), upload(12), *after(UP, 0, 2)]
    step = replay(
        [*commands, Command("mark", "b"), kernel(4), Command("synchronize stream", "item")], MACHINE
    )
    assert [step.busy_seconds("stall", name=cause) for cause in ("host", "download", "upload")] == [1, 2, 3]
    assert [span[1:4] for span in step.spans if span.lane == "phase"] == [("a", 0, 6), ("b", 6, 10)]
    assert (step.nbytes("upload"), step.nbytes("download"), step.host_waits) == (12, 8, {"item": 1})


@pytest.mark.parametrize(
    ("mib", "both_ways", "measured"), [(64, False, 54e9), (4, True, 46e9), (1, True, 24e9)]
)
def test_the_h200s_link_comes_out_as_measured(mib, both_ways, measured):
    """Small copies have no rate of their own: launching them is what takes the time."""
    copies = [upload(mib << 20), download(mib << 20)][: 1 + both_ways] * 100
    assert 100 * (mib << 20) / replay(copies, MACHINES["h200"]).seconds == pytest.approx(measured, rel=0.05)
