"""`offload tune`."""

import ast
import os
import re

import pytest
import torch

import offload_core
from offload_core._cli import disk_speed, tune
from offload_core._cli.options import parse_io

DEFAULT = tune.Settings(1 << 19, 16)


@pytest.fixture(autouse=True)
def small_probe(monkeypatch):
    monkeypatch.setattr(disk_speed, "_PAGE_BYTES", 1 << 18)


def test_both_printed_forms_are_settings_that_an_engine_takes(offload):
    result = offload("tune", ".", "--seconds", 2)
    assert result.status == 0 and "trial 1/" in result.stdout and not os.listdir()
    settings = ast.literal_eval(re.search(r"Engine\(io=(.*)\)", result.stdout)[1])
    assert parse_io(re.search("--io (.*)", result.stdout)[1], "--io") == settings
    layer = torch.nn.Linear(512, 512)
    expected = layer.weight.detach().clone()
    with offload_core.Engine(nvme_path=".", io=settings, accelerator="cpu") as engine:
        engine.offload(layer)
        engine.release()
        assert layer.weight.equal(expected) and engine.stats().bytes_read >= expected.nbytes


def test_json_names_a_setting_that_was_tried(offload):
    run = offload("tune", "not/made", "--seconds", 1, "--json")
    assert "not/made does not exist" in run.stderr and os.getcwd() in run.stderr
    result = run.json()
    assert result["io"] in [trial["io"] for trial in result["trials"]]
    assert result["bytes_per_second"] >= result["default_bytes_per_second"] > 0 and not os.listdir()


@pytest.mark.parametrize(("gain", "depth"), [(2, 256), (1.05, DEFAULT.queue_depth)])
def test_only_a_clear_gain_replaces_the_default(gain, depth):
    found = tune.search(DEFAULT, lambda settings: gain if settings.queue_depth == 256 else 1, lambda: False)
    assert found.settings.queue_depth == depth


def test_one_lucky_trial_does_not_win():
    rates = iter([100])
    assert tune.search(DEFAULT, lambda _: next(rates, 1), lambda: False).settings == DEFAULT


def test_a_search_that_is_out_of_time_keeps_the_default():
    assert tune.search(DEFAULT, lambda _: 7, lambda: True) == (DEFAULT, 7, 7)


def test_a_folder_that_cannot_be_written(offload):
    offload("tune", "/proc/nowhere").assert_one_message("Cannot measure the disk.*writable folder")
