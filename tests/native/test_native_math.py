"""The functions of foregrad_math.h against the error bounds in docs/vector-math.md, and against torch at the edges."""

import functools
import itertools
import math
import re
from pathlib import Path

import mpmath
import pytest
import torch
from native_kernels import DTYPES, Kernels, assert_identical, layouts, map_kernel, strided

DOCUMENT = (Path(__file__).parents[2] / "docs" / "vector-math.md").read_text(encoding="utf-8")
SECTION = DOCUMENT.partition("## Error bounds")[2].partition("\n## ")[0]
BOUNDS = {
    (name, T): float(bound)
    for name, *bounds in re.findall(r"^\| `(\w+)` \| ([\d.]+) \| ([\d.]+) \|", SECTION, re.MULTILINE)
    for T, bound in zip(("f32", "f64"), bounds, strict=True)
}
BINARY = ("atan2", "pow")
EXACT = {
    "exp2": lambda x: mpmath.power(2, x),
    "log2": lambda x: mpmath.log(x, 2),
    "sigmoid": lambda x: 1 / (1 + mpmath.exp(-x)),
    "pow": mpmath.power,
}


def arity(name):
    return 2 if name in BINARY else 1


@pytest.fixture(scope="module", autouse=True)
def one_thread():
    """torch's results are the reference here, and its first threaded call into MKL has been seen to be less exact."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


@pytest.fixture(scope="module")
def libraries():
    text = "".join(
        map_kernel(f"k_{name}_{T}", T, [T] * arity(name), f"{name}_{T}({', '.join('ab'[: arity(name)])})")
        for name, T in BOUNDS
    )
    return {layout: Kernels(layout, text, "foregrad_math.h") for layout in layouts()}


@pytest.fixture(params=layouts(), ids=str)
def kernels(request, libraries):
    return libraries[request.param]


def apply(kernels, name, T, *operands):
    return kernels.map(f"k_{name}_{T}", DTYPES[T], *operands)


def spread(dtype, count, generator):
    """`count` values from each range where some function changes its method, and as many random bit patterns."""
    info = torch.finfo(dtype)
    uniform = torch.rand(count, dtype=torch.float64, generator=generator) * 2 - 1
    scales = [4 * info.tiny, 1e-4, 0.4, 1, 3, 7, 25, 1.2 * math.log(info.max), 1.2 * math.log2(info.max), 2e5, 2e12]
    parts = [uniform * scale for scale in scales]
    parts += [1 + uniform * 1e-3, uniform * 1e-3 - 1, (uniform * 1e4).round() * (math.pi / 2)]
    parts += [math.log(info.max) + uniform, math.log(info.tiny * info.eps) + 5 * uniform]
    noise = torch.randint(256, (count * dtype.itemsize,), dtype=torch.uint8, generator=generator).view(dtype)
    values = torch.cat([torch.cat(parts).to(dtype), noise])
    return values[torch.randperm(len(values), generator=generator)]


def is_ordinary(values):
    return values.isfinite() & (values != 0)


@functools.cache
def cases(name, T):
    """Operands, the results in f64, and how many ULP the true results lie above those."""
    generator = torch.Generator().manual_seed(0)
    operands = [spread(DTYPES[T], 2000 if T == "f32" else 60, generator) for _ in range(arity(name))]
    nearest = getattr(torch, name)(*(strided(operand.double()) for operand in operands))
    if name == "sigmoid":  # 0 once exp(-x) overflows
        nearest = torch.where(operands[0].neg().exp().isinf(), 0, nearest)
    rest = torch.zeros_like(nearest)
    if T == "f64":
        exact = EXACT.get(name) or getattr(mpmath, name)
        with mpmath.workprec(90):
            for i in is_ordinary(nearest).nonzero().flatten().tolist():
                arguments = [mpmath.mpf(operand[i].item()) for operand in operands]
                if not (name in ("erf", "erfc") and abs(arguments[0]) > 30):  # saturated, and too large for mpmath
                    rest[i] = float((exact(*arguments) - nearest[i].item()).real / unit(nearest[i], T).item())
    return operands, nearest, rest


def unit(values, T):
    """The value of the last bit of each number, as a T."""
    info = torch.finfo(DTYPES[T])
    return torch.exp2(torch.frexp(values.abs().clamp_min(info.tiny)).exponent.double() - 1) * info.eps


def test_the_document_bounds_every_function():
    names = "exp exp2 expm1 log log2 log10 log1p sin cos tan tanh sinh cosh asin acos atan atan2 asinh acosh atanh"
    assert {name for name, _ in BOUNDS} == {*names.split(), "erf", "erfc", "pow", "sigmoid"}


def test_error_bounds(kernels):
    for (name, T), bound in BOUNDS.items():
        operands, nearest, rest = cases(name, T)
        actual, rounded = apply(kernels, name, T, *operands), nearest.to(DTYPES[T])
        finite = rounded.isfinite()
        assert_identical(actual[~finite], rounded[~finite], f"{name}_{T}", *(operand[~finite] for operand in operands))
        errors = torch.where(finite, ((actual.double() - nearest) / unit(nearest, T) - rest).abs(), 0)
        worst = [operand[errors.argmax()].item() for operand in operands]
        assert errors.max() <= bound, f"{name}_{T} is off by {errors.max():.2f} ULP at {worst}"


def test_special_values_match_torch(kernels):
    for (name, T), bound in BOUNDS.items():
        info = torch.finfo(DTYPES[T])
        edges = [0, info.tiny / 4, info.tiny, 0.5, 1, 2, 3, 2**24 - 1, 2**53 - 1, info.max, math.inf, math.nan]
        edges = torch.tensor(edges, dtype=DTYPES[T])
        grids = torch.meshgrid([torch.cat([edges, -edges])] * arity(name), indexing="ij")
        operands = [grid.flatten() for grid in grids]
        actual, expected = apply(kernels, name, T, *operands), getattr(torch, name)(*operands)
        # Other results may differ by both sides' rounding errors.
        close = (actual - expected).abs() <= (bound + 2) * unit(expected, T)
        close &= is_ordinary(expected) & (actual.signbit() == expected.signbit())
        assert_identical(torch.where(close, expected, actual), expected, f"{name}_{T}", *operands)


def test_results_that_people_expect_to_be_exact(kernels):
    for T, digits in [("f32", 10), ("f64", 22)]:
        info = torch.finfo(DTYPES[T])
        twos = range(round(math.log2(info.tiny * info.eps)), round(math.log2(info.max)))
        points = [("exp2", [n], 2.0**n) for n in twos] + [("log2", [2.0**n], n) for n in twos]
        points += [("log10", [10.0**n], n) for n in range(digits + 1)]
        points += [("pow", [base, n], base**n) for base in range(-10, 11) for n in range(8)]
        points += [("exp", [0], 1), ("cos", [0], 1), ("sigmoid", [0], 0.5), ("sigmoid", [50], 1)]
        points += [(name, [x], math.copysign(1, x)) for name in ("tanh", "erf") for x in (25, -25, math.inf)]
        for name, group in itertools.groupby(points, key=lambda point: point[0]):
            *operands, expected = torch.tensor([[*inputs, result] for _, inputs, result in group], dtype=DTYPES[T]).T
            assert_identical(apply(kernels, name, T, *operands), expected, f"{name}_{T}", *operands)


def test_bounded_functions_stay_in_range(kernels):
    for name, T in itertools.product(("sin", "cos", "tanh", "erf", "sigmoid"), ("f32", "f64")):
        assert apply(kernels, name, T, torch.linspace(-40, 40, 20001, dtype=DTYPES[T])).abs().max() <= 1


def test_a_lane_ignores_its_neighbours_and_its_position(kernels):
    for name, T in BOUNDS:
        operands = [operand[:1000] for operand in cases(name, T)[0]]
        alone = apply(kernels, name, T, *(operand[:, None].expand(-1, kernels.lanes) for operand in operands))
        assert_identical(alone, apply(kernels, name, T, *operands)[:, None].expand_as(alone), f"{name}_{T}")
