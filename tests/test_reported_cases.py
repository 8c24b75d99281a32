import pitfall_cases
import pytest
import reported_cases
import torch
from oracle import ENTRIES, check_scenario

CASES = reported_cases.CASES | pitfall_cases.CASES
BROKEN_BY_DYNAMO = reported_cases.BROKEN_BY_DYNAMO | pitfall_cases.BROKEN_BY_DYNAMO
# Dynamo hands a backend no graph for these, so only their results can be checked behind it.
SKIPPED_BY_DYNAMO = {"retained_grad_of_returned_intermediate", "layers_dropped_by_python_random"}
DIRECT_ONLY = set(BROKEN_BY_DYNAMO)
if torch.__version__ >= "2.14":
    DIRECT_ONLY |= {"dual_input_keeps_tangent"}  # Dynamo hands over no graph for a dual input
# On a GPU, eager stops the process at a bad index, and its own variance overflows.
CPU_ONLY = {"bad_indices_are_rejected", "deviation_at_extreme_scales"}
RUNS = [
    pytest.param(name, entry, marks=[pytest.mark.cpu_only] * (name in CPU_ONLY))
    for name in CASES
    for entry in ENTRIES
    if entry == "direct" or name not in DIRECT_ONLY
]


@pytest.mark.parametrize(("name", "entry"), RUNS)
def test_case(name, entry):
    check_scenario(CASES[name], entry, fallback=entry == "dynamo" and name in SKIPPED_BY_DYNAMO)
