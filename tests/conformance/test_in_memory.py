from copy import deepcopy

import pytest

from .cases import InMemory, Resumed, load_cases, run_case

CASES = load_cases()


@pytest.mark.parametrize("driver", [InMemory, Resumed])
@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_case(case, driver):
    run_case(case, driver())


def test_the_runner_notices_a_wrong_result():
    case = deepcopy(CASES[0])
    case["steps"][-1]["expect"]["leaves"] = ["elsewhere"]
    with pytest.raises(AssertionError, match="elsewhere"):
        run_case(case, InMemory())
