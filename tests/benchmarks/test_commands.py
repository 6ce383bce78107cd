"""The step model and the GPU benchmark. Each has a process of its own, since hollow mode is for good."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

_MODEL_PROGRAM = """
import json, resource, sys
from benchmarks import step_model as model

h200, names = model.MACHINES["h200"], ("2GiB-2k", "2GiB-8k", "2GiB-32k", "lora-8k", "generate-fits")
rows = {name: model.model_plain(model.MEASURED[name][0], h200, 1) for name in names}
figures = {
    "seconds": {name: (row.replay.seconds, model.MEASURED[name][1]) for name, row in rows.items()},
    "peak_gib": rows["2GiB-8k"].peak_bytes / 2**30,
    "fits_24gib": model.model_plain(model.CASES["2GiB-8k"], model.MACHINES["24GiB"], 1) is not None,
}
model.CASES["spills"] = model.Case(model.Workload(layers=1), "2GiB", host_memory="1GiB")
folder = sys.argv[1]
sys.argv[1:] = ["--case", "spills", "2GiB-8k", "--warm-up", "1", "--stalls", "--timeline", folder]
model.main()
print(json.dumps({**figures, "resident_kib": resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss}))
"""


def output_of(*arguments, **environment):
    child = subprocess.run(
        [sys.executable, *map(str, arguments)],
        capture_output=True,
        text=True,
        cwd=Path(__file__).parents[2],
        env={**os.environ, **environment},
    )
    assert child.returncode == 0, child.stdout + child.stderr
    return child.stdout.splitlines()


@pytest.mark.slow
def test_the_step_model_at_the_real_size(tmp_path):
    title, _, spills, row, *stalls, figures = output_of(
        "-c", _MODEL_PROGRAM, tmp_path, XDG_CACHE_HOME=str(tmp_path)
    )
    figures = json.loads(figures)
    for name, (modelled, measured) in figures["seconds"].items():
        assert modelled == pytest.approx(measured, rel=0.2), name
    assert figures["peak_gib"] == pytest.approx(34.0, rel=0.05)  # as measured
    assert not figures["fits_24gib"]
    assert figures["resident_kib"] < 2 << 20  # beside 32 GB of state

    assert "needs the disk" in spills
    assert title.startswith("Modelled") and any("stalled by" in line for line in stalls)
    events = json.loads((tmp_path / "2GiB-8k-ours.json").read_text())["traceEvents"]
    last_stop = max(event["ts"] + event["dur"] for event in events if event["ph"] == "X")
    assert last_stop / 1e6 == pytest.approx(float(row.split()[2]), abs=1e-3)


@pytest.mark.slow
def test_the_gpu_benchmark_on_a_toy_model(tmp_path):
    """It fails if our losses are not plain PyTorch's."""
    cases = ["2GiB-8k", "in-backward-8k", "generate-1GiB"]
    options = ["--tiny", "--warm-up", 1, "--steps", 1, "--folder", tmp_path, "--case", *cases]
    lines = output_of("-m", "benchmarks.gpu", *options, OFFLOAD_ACCELERATOR="sim")
    assert "Skipping fsdp2: it does not run on sim." in lines
    rows = [line.split() for line in lines[-len(cases) :]]
    assert [row[0] for row in rows] == cases
    assert all(float(seconds) > 0 for row in rows for seconds in row[1:3])
