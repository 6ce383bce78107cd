import pytest

from accelerators import resolve_accelerator
from tests.core.conftest import ACCELERATORS
from tests.core.support import assert_same
from tests.run.programs import habits
from tests.run.server import SMALL, offloaded
from tests.run.support import report_of

*OTHERS, DEVICE = ACCELERATORS


@pytest.fixture(
    scope="module", params=[DEVICE, *(pytest.param(name, marks=pytest.mark.slow) for name in OTHERS)]
)
def run(request, llama, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    options, variables = (
        {**SMALL, "nvme_path": [str(folder / "swap")]},
        {"OFFLOAD_ACCELERATOR": request.param},
    )
    (outcomes,), log = offloaded(habits.outcomes, llama, options=options, variables=variables)
    return resolve_accelerator(request.param).device, outcomes, report_of(log), folder


@pytest.mark.parametrize("name", habits.CASES)
def test_a_model_is_paged_and_gives_the_numbers_that_it_gives_under_python(run, llama, name):
    device, outcomes, *_ = run
    assert not isinstance(outcomes[name], str), outcomes[name]
    numbers, are_paged = outcomes[name]
    # A product that exceeds the budget, and an update in tiles, may round differently.
    assert_same(numbers, habits.outcome_of(name, llama, device)[0], 1e-6)
    assert all(are_paged)


def test_one_line_says_what_was_paged_and_where(run):
    device, _, line, folder = run
    assert "(LlamaForCausalLM)" in line and f"256.0 KiB of RAM and {folder / 'swap'}" in line
    assert (str(device) in line) == (device.type != "cpu")
