import pytest

from tests.benchmarks.test_commands import output_of


@pytest.mark.usefixtures("uncollected_processes")
def test_two_layers_on_sixteen_gpus_move_the_bytes_that_their_shapes_give():
    options = ["--layers", 2, "--gpus", 16, "--device-memory", "24GiB", "--warm-up", 1]
    title, _, header, *rows = output_of("-m", "benchmarks.projection", *options)
    in_ram, on_drive = (dict(zip(header.split(), row.split(), strict=True)) for row in rows)
    assert title.startswith("Modelled") and (in_ram["state"], on_drive["state"]) == ("RAM", "drive")

    parameters = 2 * (2 * 8192 * (8192 + 1024) + 3 * 8192 * 28672) + 2 * 128256 * 8192
    gigabytes = float(in_ram["GB"])
    # A reduce-scatter in fp32, and one or two all-gathers in bf16.
    assert round(6 * parameters / 1e9) <= gigabytes <= round(8 * parameters / 1e9)
    assert float(in_ram["collective"]) == pytest.approx(gigabytes * 15 / 16 / 200, abs=0.06)
    assert float(in_ram["compute"]) <= float(in_ram["step"]) <= float(on_drive["step"])
