"""The tests that `make gpu-check` runs on the GPU, and what became of them."""

import collections
import importlib.util
import json
import sys
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
OPINFO = "tests/gpu/test_gpu_opinfo.py"
# Those with long tests come first, so that the workers end together.
SCENARIOS = [
    f"tests/test_{name}.py"
    for name in (
        *("properties", "models", "dynamic_shapes", "numerics", "fusion", "higher_order", "optimizers", "whole_step"),
        *("autograd", "mutation", "direct", "fused_random", "data_dependence", "control_flow", "effects"),
        *("flex_attention", "reported_cases", "saved"),
    )
]


def files_of(part: str, device: str) -> list[str]:
    if part == "opinfo":
        return [OPINFO]
    own = sorted(str(path.relative_to(ROOT)) for path in ROOT.glob("tests/gpu/test_*.py")) if device == "cuda" else []
    return [file for file in own if file != OPINFO] + SCENARIOS


def command_for(files: list[str], device: str, jobs: int, outcomes: Path, keyword: str | None) -> list[str]:
    if not all(map(importlib.util.find_spec, ("pytest", "xdist", "hypothesis"))):
        print("Without pytest, pytest-xdist and hypothesis, only kernels and replays are tested.", flush=True)
        return [sys.executable, "tests/gpu/without_pytest.py", device, str(outcomes), keyword or ""]
    command = [sys.executable, "-m", "pytest", *files, f"--device={device}", f"--outcomes={outcomes}"]
    command += ["-q", "--tb=short", "--disable-warnings", "--durations=15", "--continue-on-collection-errors"]
    command += ["-p", "no:cacheprovider", f"--numprocesses={jobs}", "--maxschedchunk=2"]
    return command + ["-k", keyword] * bool(keyword)


def read_outcomes(path: Path) -> dict[str, dict[str, Any]]:
    """By test. A test that took its worker down is reported twice, and its first failure says why."""
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    outcomes: dict[str, dict[str, Any]] = {}
    for outcome in map(json.loads, lines):
        if outcomes.get(outcome["test"], {}).get("outcome") != "failed":
            outcomes[outcome["test"]] = outcome
    return outcomes


def summarise(outcomes: dict[str, dict[str, Any]], part: str) -> dict[str, Any]:
    own = [outcome for test, outcome in outcomes.items() if test.startswith(OPINFO) == (part == "opinfo")]
    counts = collections.Counter(outcome["outcome"] for outcome in own)
    return {
        **{name: counts[name] for name in ("passed", "failed", "skipped")},
        "failures": {outcome["test"]: outcome["message"] for outcome in own if outcome["outcome"] == "failed"},
        "skips": {outcome["test"]: outcome["message"] for outcome in own if outcome["outcome"] == "skipped"},
    }
