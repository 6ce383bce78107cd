"""A user can see where a step's time goes."""

import json

import pytest

import offload_core
from offload_core._sizes import format_size
from tests.core.support import adamw, assert_same, mlp, train, twins


def test_the_timeline_accounts_for_all_traffic_and_changes_no_number(any_engine, tmp_path):
    engine = any_engine("128KiB")
    reference, model = twins(engine, mlp())
    engine.release()
    before = engine.stats()
    with engine.timeline(tmp_path / "trace.json"):
        result = train(model, adamw(model.parameters()))
        engine.release()
    after = engine.stats()
    assert_same(result, train(reference, adamw(reference.parameters())))

    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    begun = {event["id2"]["local"]: event for event in events if event["ph"] == "b"}
    ended = {event["id2"]["local"]: event for event in events if event["ph"] == "e"}
    assert begun.keys() == ended.keys()
    assert all(ended[serial]["ts"] >= event["ts"] for serial, event in begun.items())
    for name, figure in (("read", "bytes_read"), ("write", "bytes_written")):
        moved = sum(event["args"]["bytes"] for event in begun.values() if event["name"] == name)
        assert moved == after[figure] - before[figure] > 0

    def spans(category):
        return [event for event in events if event.get("cat") == category]

    assert [event["name"] for event in spans("pass")] == ["forward", "backward", "step"] * 3
    assert {"aten.addmm.default", "adamw"} <= {event["name"] for event in spans("compute")}
    assert sum(event["dur"] for event in spans("stall")) > 0


def test_a_timeline_is_written_when_the_block_raises_and_refuses_bad_use(cpu_engine, tmp_path):
    engine = cpu_engine()
    model = engine.offload(mlp())
    with (
        pytest.raises(offload_core.ConfigError, match="folder that exists"),
        engine.timeline(tmp_path / "a/b"),
    ):
        pass
    with pytest.raises(offload_core.ConfigError, match="already recording"), engine.timeline(tmp_path / "t"):
        model[0][0].weight.sum()
        with engine.timeline(tmp_path / "inner"):
            pass
    assert "aten.sum.default" in (tmp_path / "t").read_text()


def test_a_timeline_on_a_full_disk(cpu_engine):
    with pytest.raises(offload_core.OffloadError, match="No space left"), cpu_engine().timeline("/dev/full"):
        pass


def test_stats_print_as_a_table(cpu_engine):
    engine = cpu_engine()
    model = engine.offload(mlp())
    train(model, offload_core.AdamW(model.parameters()))
    stats = engine.stats()
    assert f"{format_size(stats.bytes_read)} read, {format_size(stats.bytes_written)} written" in str(stats)
    assert "network" not in str(stats)
