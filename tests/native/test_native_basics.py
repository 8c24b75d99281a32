"""The functions of foregrad.h against torch, for each target and lane count."""

import ctypes
import itertools
import math
import mmap

import numpy as np
import pytest
import torch
from native_kernels import DTYPES, Kernels, assert_identical, layouts, map_kernel, strided

INTEGERS = ("i32", "i64")
FLOATS = ("f32", "f64")
NUMBERS = INTEGERS + FLOATS
REGISTERS = ("bool", *NUMBERS)
REGISTER_OF = {S: S for S in REGISTERS} | {"u8": "i32", "i8": "i32", "i16": "i32", "f16": "f32", "bf16": "f32"}
NARROW = [S for S in DTYPES if S not in REGISTERS]


def truncdiv(a, b):
    may_trap = (b == 0) | (b == -1)
    quotient = torch.div(a, torch.where(may_trap, 1, b), rounding_mode="trunc")
    return torch.where(b == 0, 0, torch.where(b == -1, -a, quotient))


def fmod(a, b):
    if a.is_floating_point():
        return torch.fmod(strided(a), strided(b))
    return torch.fmod(a, torch.where((b == 0) | (b == -1), 1, b))


def sqrt(a):
    with np.errstate(invalid="ignore"):  # ATen's own, from MKL, is not always correctly rounded
        return torch.from_numpy(np.sqrt(a.numpy()))


def from_torch(names):
    return {name: getattr(torch, name) for name in names.split()}


# (types, number of operands, references by name)
LANEWISE = [
    (REGISTERS, 2, from_torch("eq ne lt le gt ge add mul maximum minimum")),
    (NUMBERS, 1, from_torch("neg abs")),
    (NUMBERS, 2, {"sub": torch.sub, "fmod": fmod}),
    (INTEGERS, 2, {"truncdiv": truncdiv} | from_torch("pow bitwise_left_shift bitwise_right_shift")),
    (("bool", *INTEGERS), 1, from_torch("bitwise_not")),
    (("bool", *INTEGERS), 2, from_torch("bitwise_and bitwise_or bitwise_xor")),
    (FLOATS, 1, {"sqrt": sqrt} | from_torch("floor ceil trunc round signbit")),
    (FLOATS, 2, from_torch("div copysign")),
]
PREDICATES = {"eq", "ne", "lt", "le", "gt", "ge", "signbit"}
REDUCTIONS = {"add": torch.sum, "mul": torch.prod, "maximum": torch.amax, "minimum": torch.amin}
# Constant arguments take other paths than run-time ones.
MOVES = {"any": ("*(i64 *)p[2]", "n"), "whole": ("1", "FG_LANES"), "one": ("1", "1")}


def library_text():
    kernels = []
    for types, arity, references in LANEWISE:
        for T, name in itertools.product(types, references):
            call = f"{name}_{T}({', '.join('ab'[:arity])})"
            kernels.append(map_kernel(f"k_{name}_{T}", "bool" if name in PREDICATES else T, [T] * arity, call))
    for T, U in itertools.permutations(REGISTERS, 2):
        kernels.append(map_kernel(f"k_cast_{T}_{U}", U, [T], f"cast_{T}_{U}(a)"))
    for T in REGISTERS:
        kernels.append(map_kernel(f"k_where_{T}", T, ["bool", T, T], f"where_{T}(a, b, c)"))
        kernels.append(map_kernel(f"k_splat_{T}", T, [], f"splat_{T}(*({'u8' if T == 'bool' else T} *)p[1])"))
        kernels += [map_kernel(f"k_reduce_{name}_{T}", T, [T], f"reduce_{name}_{T}(a)") for name in REDUCTIONS]
    for S in NARROW:
        T = REGISTER_OF[S]
        kernels.append(map_kernel(f"k_narrow_{S}", T, [T], f"narrow_{S}(a)"))
        kernels.append(map_kernel(f"k_load_{S}", T, [S], "a"))
        kernels.append(map_kernel(f"k_store_{S}", S, [T], "a"))
    for S, (kind, (stride, n)) in itertools.product(DTYPES, MOVES.items()):
        read = f"load_{S}(p[1], {'*(i64 *)p[3]' if kind == 'any' else stride}, {n})"
        kernels.append(f"void k_move_{kind}_{S}(void **p, i64 n) {{ store_{S}(p[0], {stride}, {n}, {read}); }}")
    kernels += [map_kernel(f"k_fma_{T}", T, [T] * 3, f"fma_{T}(a, b, c)") for T in FLOATS]
    kernels += [map_kernel(f"k_unfused_{T}", T, [T] * 3, f"add_{T}(mul_{T}(a, b), c)") for T in FLOATS]
    kernels += [map_kernel(f"k_iota_{T}", T, [], f"iota_{T}(*(i64 *)p[1] - 3 * i, -3)") for T in INTEGERS]
    kernels.append("void k_first_lanes(void **p, i64 n) { store_bool(p[0], 1, FG_LANES, first_lanes(n)); }")
    kernels.append(map_kernel("k_any_zero", "bool", ["i32"], "splat_bool(any_lane(eq_i32(a, splat_i32(0))))"))
    return "\n".join(kernels)


@pytest.fixture(scope="module")
def libraries():
    return {layout: Kernels(layout, library_text()) for layout in layouts()}  # all start now, and build side by side


@pytest.fixture(params=layouts(), ids=str)
def kernels(request, libraries):
    torch.manual_seed(0)
    return libraries[request.param]


def samples(S):
    """Edge cases, small values and random bit patterns."""
    dtype = DTYPES[S]
    if dtype == torch.bool:
        return torch.rand(11) < 0.5
    noise = torch.randint(256, (40 * dtype.itemsize,), dtype=torch.uint8).view(dtype)
    if dtype.is_floating_point:
        info = torch.finfo(dtype)
        edges = [0, 0.5, 1, 1.5, 2.5, 3, 2**23 + 1, 2**31, info.tiny, info.tiny / 8, info.max, math.inf, math.nan]
        edges = torch.tensor(edges, dtype=torch.float64).to(dtype)
        return torch.cat([edges, -edges, noise, (torch.randn(21) * 10).to(dtype)])
    info = torch.iinfo(dtype)
    # The last one becomes another f32 if it is rounded to f64 first.
    edges = [info.min, info.min + 1, info.max, 31, 32, 33, 63, 64, 65, -32, -64, 2**60 + 2**36 + 1]
    return torch.cat([torch.tensor(edges).to(dtype), torch.arange(-5, 6).to(dtype), noise])


def test_lanewise_functions(kernels):
    for types, arity, references in LANEWISE:
        for T, (name, reference) in itertools.product(types, references.items()):
            operands = [grid.flatten() for grid in torch.meshgrid([samples(T)] * arity, indexing="ij")]
            expected = reference(*operands)
            actual = kernels.map(f"k_{name}_{T}", expected.dtype, *operands)
            if name in ("maximum", "minimum") and T in FLOATS:  # torch leaves open which of 0.0 and -0.0 it returns
                actual, expected = actual + 0.0, expected + 0.0
            assert_identical(actual, expected, f"{name}_{T}", *operands)


def test_casts(kernels):
    for T, U in itertools.permutations(REGISTERS, 2):
        a = samples(T)
        if T in FLOATS and U in INTEGERS:  # out of range, the result depends on the CPU
            a = a[a.abs() < torch.iinfo(DTYPES[U]).max // 2 * 2.0]
        assert_identical(kernels.map(f"k_cast_{T}_{U}", DTYPES[U], a), a.to(DTYPES[U]), f"cast_{T}_{U}", a)


def test_where_and_splat(kernels):
    for T in REGISTERS:
        a = samples(T)
        mask, b = torch.rand(a.shape) < 0.5, a.flip(0)
        assert_identical(kernels.map(f"k_where_{T}", a.dtype, mask, a, b), torch.where(mask, a, b), f"where_{T}")
        for value in a:
            out = torch.empty(kernels.lanes, dtype=a.dtype)
            kernels.call(f"k_splat_{T}", [out, value], kernels.lanes)
            assert_identical(out, value.expand_as(out), f"splat_{T}")


def test_only_fma_rounds_once(kernels):
    for T in FLOATS:
        epsilon = torch.finfo(DTYPES[T]).eps
        a, b, c = (torch.full((19,), value, dtype=DTYPES[T]) for value in (1 + epsilon, 1 - epsilon, -1))
        assert (kernels.map(f"k_fma_{T}", a.dtype, a, b, c) == -(epsilon**2)).all()
        assert (kernels.map(f"k_unfused_{T}", a.dtype, a, b, c) == 0).all()


def test_reductions_fill_every_lane(kernels):
    for T, (name, reference) in itertools.product(REGISTERS, REDUCTIONS.items()):
        one_hot = torch.eye(kernels.lanes)
        # Small integers, so that the order of the operations cannot matter.
        rows = [one_hot, 1 - one_hot, one_hot * 0, one_hot * 0 + 1, torch.randint(1, 3, one_hot.shape) * -1.0]
        if T in FLOATS:
            rows.append(torch.where(one_hot == 1, math.nan, 1))
        a = torch.cat(rows).to(DTYPES[T])
        expected = reference(a, 1, keepdim=True).to(a.dtype).expand_as(a)
        assert_identical(kernels.map(f"k_reduce_{name}_{T}", a.dtype, a), expected, f"reduce_{name}_{T}")


def test_loads_widen_every_value(kernels):
    for S in NARROW:
        a = torch.arange(2**16).to(torch.int16).view(DTYPES[S])
        expected = a.to(DTYPES[REGISTER_OF[S]])
        assert_identical(kernels.map(f"k_load_{S}", expected.dtype, a), expected, f"load_{S}", a)


def test_stores_and_narrowing_round_or_wrap(kernels):
    for S in NARROW:
        a = samples(REGISTER_OF[S])
        if a.is_floating_point():  # every tie of either format, and both its neighbours
            ties = torch.arange(2**20, dtype=torch.int32) << 12
            a = torch.cat([a, torch.cat([ties - 1, ties, ties + 1]).view(torch.float32)])
        expected = a.to(DTYPES[S])
        assert_identical(kernels.map(f"k_store_{S}", expected.dtype, a), expected, f"store_{S}", a)
        assert_identical(kernels.map(f"k_narrow_{S}", a.dtype, a), expected.to(a.dtype), f"narrow_{S}", a)


def test_any_byte_but_zero_is_true(kernels):
    a = torch.arange(256).to(torch.uint8)
    assert_identical(kernels.map("k_bitwise_not_bool", torch.uint8, a), (a == 0).to(torch.uint8), "load_bool")


def test_moves_touch_only_their_lanes(kernels):
    lanes = kernels.lanes
    cases = [("whole", 1, 1, lanes), ("one", 1, 1, 1)]
    for strides in [(1, 1), (1, 0), (3, 1), (1, 2), (-2, -1)]:
        cases += [("any", *strides, n) for n in range(1, lanes + 1)]
    middle = 3 * lanes + 1  # odd, so that the pointers are aligned to an element only
    for (S, dtype), (kind, store_stride, load_stride, n) in itertools.product(DTYPES.items(), cases):
        source, out = (torch.randint(2 if S == "bool" else 100, (2 * middle,)).to(dtype) for _ in range(2))
        expected = out.clone()
        expected[middle + store_stride * torch.arange(n)] = source[middle + load_stride * torch.arange(n)]
        arguments = [out[middle:], source[middle:], torch.tensor(store_stride), torch.tensor(load_stride)]
        kernels.call(f"k_move_{kind}_{S}", arguments, n)
        assert torch.equal(out, expected), (S, kind, store_stride, load_stride, n)


def test_a_tail_may_end_where_memory_ends(kernels):
    memory = mmap.mmap(-1, 2 * mmap.PAGESIZE)
    page = torch.frombuffer(memory, dtype=torch.uint8)[: mmap.PAGESIZE]
    next_page = ctypes.c_void_p(page.data_ptr() + mmap.PAGESIZE)
    assert ctypes.CDLL(None).mprotect(next_page, ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
    one = torch.tensor(1)
    for (S, dtype), n in itertools.product(DTYPES.items(), range(1, kernels.lanes + 1)):
        tail = page.view(dtype)[-n:].fill_(1)
        kernels.call(f"k_move_any_{S}", [tail, tail, one, one], n)
        assert (tail == 1).all()


def test_lane_numbers(kernels):
    for T, start in [("i32", 7), ("i64", 2**40)]:
        out = torch.empty(48, dtype=DTYPES[T])
        kernels.call(f"k_iota_{T}", [out, torch.tensor(start)], len(out))
        assert out.tolist() == [start - 3 * i for i in range(len(out))]
    for n in range(kernels.lanes + 1):
        out = torch.empty(kernels.lanes, dtype=torch.bool)
        kernels.call("k_first_lanes", [out], n)
        assert out.tolist() == [i < n for i in range(kernels.lanes)]


def test_any_lane_sees_every_lane_and_no_more(kernels):
    a = torch.cat([1 - torch.eye(kernels.lanes), torch.ones(1, kernels.lanes)]).int()
    assert torch.equal(kernels.map("k_any_zero", torch.bool, a), (a == 0).any(1, keepdim=True).expand_as(a))
