"""Every operator in PyTorch's OpInfo database, compiled, against eager.

`make opinfo` runs them all, and a plain run takes a seeded slice. Each distinct kernel must be built, so an operator
gets a seeded choice of its samples: see `SAMPLES`. FOREGRAD_TEST_SAMPLES multiplies those numbers.
"""

import collections
import os
import random
import sys

import pytest
import torch
from filelock import FileLock
from opinfo_cases import FUSED, OPERATORS, extreme_cases, laid_out, sample_cases
from opinfo_judge import check

from foregrad.errors import Unsupported

IS_FULL = bool(os.environ.get("FOREGRAD_TEST_FULL"))
SAMPLES = {"float32": 6, "other dtypes": 1, "varying sizes": 2}
SLICE = {"float32": 20, "other dtypes": 20, "extreme values": 16, "varying sizes": 4}  # the tests of a plain run

# An operator is listed if any of its cases falls back. Each key is part of the message that it must give.
FALLS_BACK = {
    "a sparse, nested, quantized or meta tensor": {"sparse.mm.reduce", "sparse.sampled_addmm"},
    "returns a sparse tensor": {"to_sparse"},
    "calls aten.as_strided_scatter": {"as_strided_scatter"},
    "the result of aten._unique": {"index_fill"},
}
COMPILED = [name for name in OPERATORS if all(name not in names for names in FALLS_BACK.values())]
UNINITIALISED = {"empty", "empty_like", "empty_permuted", "empty_strided", "new_empty", "new_empty_strided"}


def chosen(kind, pairs):
    if not IS_FULL:
        pairs = random.Random(0).sample(pairs, SLICE[kind])
    return [pytest.param(name, dtype, id=f"{name}-{str(dtype).removeprefix('torch.')}") for name, dtype in pairs]


def fused_pairs(wanted):
    dtypes = {name: sorted(op.supported_dtypes("cpu"), key=str) for name, op in FUSED.items()}
    return [(name, dtype) for name in FUSED for dtype in dtypes[name] if wanted(name, dtype)]


def has_kernels(dtype):
    return dtype in (torch.bool, torch.uint8) or (dtype.is_signed and not dtype.is_complex and "8_" not in str(dtype))


def limit(kind):
    return SAMPLES[kind] * int(os.environ.get("FOREGRAD_TEST_SAMPLES", 1))


@pytest.mark.parametrize(("name", "dtype"), chosen("float32", [(name, torch.float32) for name in OPERATORS]))
def test_float32(name, dtype, tally):
    check_all(name, sample_cases(OPERATORS[name], dtype, limit("float32")), tally)


@pytest.mark.parametrize(
    ("name", "dtype"), chosen("other dtypes", fused_pairs(lambda _, dtype: dtype != torch.float32))
)
def test_other_dtypes(name, dtype, tally):
    check_all(name, sample_cases(FUSED[name], dtype, limit("other dtypes")), tally)


@pytest.mark.parametrize(("name", "dtype"), chosen("extreme values", fused_pairs(lambda _, dtype: has_kernels(dtype))))
def test_extreme_values(name, dtype, tally):
    check_all(name, extreme_cases(FUSED[name], dtype), tally)


@pytest.mark.parametrize(("name", "dtype"), chosen("varying sizes", [(name, torch.float32) for name in COMPILED]))
def test_with_sizes_that_vary(name, dtype, tally):
    check_all(name, sample_cases(OPERATORS[name], dtype, limit("varying sizes")), tally, dynamic=True)


def check_all(name, cases, tally, dynamic=False):
    reasons = []
    for case in cases:
        if any(tensor.is_conj() for tensor in case.tensors):  # such an input falls back whatever the operator
            with pytest.raises(Unsupported, match="lazily conjugated"):
                check(case)
            case = laid_out(case, torch.resolve_conj)
        try:
            tally["cases compared" if check(case, name in UNINITIALISED, dynamic) else "cases that both reject"] += 1
        except Unsupported as error:
            reasons.append((case.label, str(error)))
    listed = [reason for reason, names in FALLS_BACK.items() if name in names]
    for label, message in reasons:
        assert any(reason in message for reason in listed), f"{label}: falls back: {message}"
    assert reasons or not listed, "it no longer falls back"
    tally["fall back" if reasons else "match" if tally["cases compared"] else "have nothing to compare"] += 1


@pytest.fixture
def tally(request, tmp_path_factory, capfd):
    """Counts in a file that parallel workers share. The one that finishes the last test prints the totals."""
    counts = collections.Counter()
    yield counts
    counts["fail"] += not counts.keys() & {"match", "fall back", "have nothing to compare"}
    folder = tmp_path_factory.getbasetemp()
    ledger = (folder.parent if "PYTEST_XDIST_WORKER" in os.environ else folder) / "opinfo.txt"
    with FileLock(f"{ledger}.lock"), ledger.open("a+") as file:
        print(request.function.__name__, *counts.elements(), sep=",", file=file)
        file.seek(0)
        rows = [line.strip().split(",") for line in file]
    if len(rows) == sum("tally" in item.fixturenames for item in request.session.items):
        with capfd.disabled():
            print("\n" + summary(rows), file=sys.stderr)


def summary(rows):
    lines = []
    for test in sorted({row[0] for row in rows}):
        own = [row[1:] for row in rows if row[0] == test]
        totals = collections.Counter(outcome for row in own for outcome in row)
        parts = ", ".join(f"{count} {outcome}" for outcome, count in sorted(totals.items(), reverse=True))
        lines.append(f"{test}: of {len(own)}, {parts}")
    return "\n".join(lines)
