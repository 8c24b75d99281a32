import pytest
from oracle import ENTRIES, check_scenario
from reported_cases import BROKEN_BY_DYNAMO, CASES

import foregrad

FALL_BACK = {"dual_input_keeps_tangent"}
DIRECT_ONLY = BROKEN_BY_DYNAMO | {"retained_grad_of_returned_intermediate"}  # Dynamo hands over no graph for that one
RUNS = [(name, entry) for name in CASES for entry in ENTRIES if entry == "direct" or name not in DIRECT_ONLY]


@pytest.mark.parametrize(("name", "entry"), RUNS)
def test_case(name, entry):
    if name not in FALL_BACK:
        check_scenario(CASES[name], entry)
        return
    with pytest.warns(foregrad.FallbackWarning):
        check_scenario(CASES[name], entry, fallback=True)
