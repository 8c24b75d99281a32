"""Our own matmul, and what the compiler makes of several."""

import contextlib
import itertools
import random

import pytest
import torch
import torch.nn.functional as F
from kernel_cases import check_against_eager
from oracle import compare, compiled_graphs, leaf, sampled, steps, strict, unrolled

import foregrad
from foregrad import torch_compat
from foregrad.backends.cpu.library.instructions import matrix_instruction

LAYOUTS = {
    "rows": lambda rows, columns: torch.randn(rows, columns),
    "columns": lambda rows, columns: torch.randn(columns, rows).t(),
    "gaps": lambda rows, columns: torch.randn(rows, 2 * columns + 3)[:, 3::2],
    "part": lambda rows, columns: torch.randn(columns + 1, rows + 200).t()[1 : rows + 1, 1:],
    "broadcast": lambda rows, columns: torch.randn(columns).expand(rows, columns),
}
SIZES = [1, 4, 5, 7, 8, 15, 16, 17, 50, 64, 97, 130, 257, 600]


def kernels_of(function, *inputs, **options):
    """Checks results and gradients, and gives the number of calls of each kernel."""
    foregrad.kernel_times()
    check_against_eager(function, inputs, strict(function, profile=True, **options))
    return {(row.phase, row.kernel): row.calls for row in foregrad.kernel_times()}


def is_all_ours(kernels):
    return any("matmul" in name for _, name in kernels) and not any("aten" in name for _, name in kernels)


@contextlib.contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


@pytest.mark.parametrize("seed", range(4))
def test_any_sizes_and_layouts(seed):
    choose = random.Random(seed).choice
    for _ in range(12):
        rows, k, columns = choose(SIZES), choose(SIZES), choose(SIZES[1:])
        left, right = (choose([*LAYOUTS.values()])(*shape) for shape in ((rows, k), (k, columns)))
        addend = torch.randn(choose([(columns,), (rows, columns)]))
        truth = torch.addmm(addend.double(), left.double(), right.double())
        with threads(choose([1, 2, 3])):
            got = strict(lambda *operands: torch.addmm(*operands), profile=True)(addend, left, right)
        torch.testing.assert_close(got.double(), truth, rtol=0, atol=1e-5 * k**0.5 + 1e-6 * k)
    assert sum(row.calls for row in foregrad.kernel_times() if "matmul" in row.kernel) >= 10


@pytest.mark.parametrize("thin", [1, 2, 3])
def test_few_rows_or_columns(thin):
    choose = random.Random(thin).choice
    for k, long in (1, 40), (2, 1100), (4500, 3), (4100, 70), (70, 2100), (7, 9):
        for rows, columns in (thin, long), (long, thin):
            left, right = (choose([*LAYOUTS.values()])(*shape) for shape in ((rows, k), (k, columns)))
            addend, matmul, results = torch.randn(columns), strict(torch.addmm, profile=True), []
            foregrad.kernel_times()
            for count in (1, 3):
                with threads(count):
                    results.append(matmul(addend, left, right))
            assert [row.kernel.partition("[")[0] for row in foregrad.kernel_times()] == ["foregrad_matmul"]
            assert torch.equal(*results)
            truth = torch.addmm(addend.double(), left.double(), right.double())
            torch.testing.assert_close(results[0].double(), truth, rtol=0, atol=1e-5 * k**0.5 + 1e-6 * k)


@pytest.mark.usefixtures("our_narrow_matmul")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_batches_of_small_matrices(dtype):
    choose = random.Random(str(dtype)).choice
    sizes = [(3, 3, 3), (4, 4, 1), (1, 4, 4), (1, 70, 1), (5, 1, 19), (8, 16, 8), (2, 17, 2), (12, 12, 12), (20, 9, 33)]
    foregrad.kernel_times()
    for (rows, k, columns), count in itertools.product(sizes, (1, 1003)):
        left, right = (choose([*LAYOUTS.values()])(count * a, b) for a, b in ((rows, k), (columns, k)))
        left, right = left.unflatten(0, (count, rows)), right.unflatten(0, (count, columns)).mT
        addend = torch.empty(choose([(columns,), (count, rows, columns)]))
        operands = [small_integers(t, dtype) for t in (addend, left, choose([right, right.contiguous()]))]
        with threads(choose([1, 3])):
            got = strict(lambda *operands: torch.baddbmm(*operands), profile=True)(*operands)
        assert torch.equal(got, torch.baddbmm(*(t.float() for t in operands)).to(dtype))
    assert all("matmul" in row.kernel for row in foregrad.kernel_times())


@pytest.mark.parametrize("operator", [torch.linalg.inv, lambda x: torch.linalg.qr(x).Q, torch.linalg.svdvals])
def test_the_derivative_of_a_factorisation_multiplies_as_eager_does(operator):
    def function(left, right):
        return operator(left @ right)

    left, right = small_integers(torch.empty(24, 24), torch.float32), torch.eye(24, requires_grad=True)
    kernels = kernels_of(function, left, right)
    assert {("forward", "foregrad_matmul[24, 24]"), ("backward", "aten.mm.default[24, 24]")} <= kernels.keys()
    assert kernels["backward", "foregrad_matmul[24, 24]"] == 1


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_layer_and_a_batch_of_matmuls(dynamic):
    assert is_all_ours(kernels_of(F.linear, leaf(3, 70, 300), leaf(530, 300), leaf(530), dynamic=dynamic))
    assert is_all_ours(kernels_of(lambda a, b: a @ b.mT, leaf(2, 3, 40, 24), leaf(3, 33, 24), dynamic=dynamic))


@pytest.fixture(params=["widened", "paired"])
def our_narrow_matmul(request, monkeypatch):
    """Gives how many elements a step along K takes."""
    monkeypatch.setattr(torch_compat, "has_amx", lambda: False)
    if request.param == "widened":
        monkeypatch.setattr(torch_compat, "has_avx512_bf16", lambda: False)
    elif matrix_instruction("bfloat16").step_elements == 1:
        pytest.skip("this processor multiplies no pairs of bfloat16")
    return matrix_instruction("bfloat16").step_elements


def small_integers(like, dtype):
    """With the same layout. Sums of their products are exact in float32."""
    return (
        torch.randint(-9, 10, (like.untyped_storage().nbytes() // 4,)).to(dtype).as_strided(like.shape, like.stride())
    )


@pytest.mark.usefixtures("our_narrow_matmul")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_narrow_types_are_rounded_once(dtype):
    choose = random.Random(str(dtype)).choice
    sizes = [[choose(SIZES) for _ in range(3)] for _ in range(16)]
    foregrad.kernel_times()
    for rows, k, columns in (*sizes, (1100, 270, 520), (97, 1031, 130), (2, 4100, 70), (70, 300, 3)):
        layouts = [choose([*LAYOUTS.values()])(*shape) for shape in ((rows, k), (k, columns))]
        addend = torch.empty(choose([(columns,), (rows, columns)]))
        operands = [small_integers(t, dtype) for t in (addend, *layouts)]
        with threads(choose([1, 3])):
            got = strict(lambda *operands: torch.addmm(*operands), profile=True)(*operands)
        assert torch.equal(got, torch.addmm(*(t.float() for t in operands)).to(dtype))
    assert all("matmul" in row.kernel for row in foregrad.kernel_times())


def test_a_narrow_weight_is_packed_once(our_narrow_matmul):
    xs, weight = (small_integers(torch.empty(shape), torch.bfloat16) for shape in ((2, 9, 300), (70, 300)))
    foregrad.kernel_times()
    got = strict(lambda xs, weight: [F.linear(x, weight) for x in xs], profile=True)(xs, weight)
    assert torch.equal(torch.stack(got), F.linear(xs.float(), weight.float()).bfloat16())
    assert f"foregrad_matmul_bf16[{38400 // our_narrow_matmul}]" in [row.kernel for row in foregrad.kernel_times()]


@pytest.mark.parametrize(("rows", "is_ours"), [(32, True), (128, False)])
def test_with_amx_only_small_matmuls_are_ours(rows, is_ours, monkeypatch):
    monkeypatch.setattr(torch_compat, "has_amx", lambda: True)
    left, right = (small_integers(torch.empty(shape), torch.bfloat16) for shape in ((rows, 128), (128, 512)))
    foregrad.kernel_times()
    got = strict(lambda left, right: left @ right, profile=True)(left, right)
    assert torch.equal(got, (left.float() @ right.float()).bfloat16())
    assert ["foregrad_matmul" in row.kernel for row in foregrad.kernel_times()] == [is_ours]


@pytest.mark.parametrize("sizes", [(4, 1024, 4), (20, 8195, 33), (64, 4111, 250), (130, 2049, 7), (256, 9000, 256)])
def test_a_matmul_with_a_large_k_has_each_term_once(sizes):
    (rows, k, columns), choose = sizes, random.Random(sizes[1]).choice
    foregrad.kernel_times()
    for left in LAYOUTS.values():
        layouts = torch.empty(choose([(columns,), (rows, columns)])), left(rows, k)
        right = choose([*LAYOUTS.values()])(k, columns)
        operands = [small_integers(t, torch.float32) for t in (*layouts, right)]
        with threads(choose([1, 2, 3])):
            assert torch.equal(strict(torch.addmm, profile=True)(*operands), torch.addmm(*operands))
    assert all("matmul" in row.kernel for row in foregrad.kernel_times())


@pytest.mark.parametrize(("rows", "k", "columns"), [(300, 700, 900), (40, 9001, 70)])
def test_the_result_does_not_depend_on_the_threads(rows, k, columns):
    left, right, matmul, results = torch.randn(rows, k), torch.randn(k, columns), strict(torch.mm), []
    for count in (1, 2, 5):
        with threads(count):
            results.append(matmul(left, right))
    assert all(torch.equal(results[0], result) for result in results)


@pytest.mark.parametrize("layout", ["rows", "columns"])
@pytest.mark.parametrize("rows", [3, 20])
def test_infinities_and_nan_stay_in_their_rows_and_columns(rows, layout):
    left, right = torch.randn(rows, 30), LAYOUTS[layout](30, 21)
    left[1, 4], left[-1, 29], right[5, 20] = torch.inf, torch.nan, -torch.inf
    compare(left @ right, strict(torch.mm)(left, right))


def recurrent(xs, weight):
    state = xs[0]
    for x in xs[1:]:
        state = (F.linear(state, weight) + x).tanh()
    return state


def test_a_weight_that_a_loop_uses_is_packed_once_and_gets_its_gradient_from_one_matmul():
    weight = (torch.randn(70, 70) / 8).requires_grad_()
    assert (
        kernels_of(recurrent, leaf(7, 5, 70), weight).items()
        >= {
            ("forward", "foregrad_matmul[8960]"): 1,
            ("forward", "foregrad_matmul_tanh_add[5, 70]"): 6,
            ("backward", "foregrad_matmul[70, 70]"): 1,
        }.items()
    )


def test_a_long_loop_gets_it_from_a_few():
    weight = (torch.randn(100, 100) / 12).requires_grad_()
    with compiled_graphs() as graphs, unrolled():
        check_against_eager(recurrent, [leaf(61, 40, 100), weight], strict(recurrent))
    assert steps(graphs[1]).count("prim.dot") == 60 + 3


def test_so_does_a_loop_in_bfloat16():
    x, weight = leaf(61, 40, 100), (torch.randn(100, 100) / 12).requires_grad_()
    function = torch.autocast("cpu", torch.bfloat16)(recurrent)
    with compiled_graphs() as graphs:
        truth, want, got = (
            torch.autograd.grad(run(x, weight).sum(), weight)[0] for run in (recurrent, function, strict(function))
        )
    assert steps(graphs[1]).count("prim.dot") <= 60 + 3
    assert (got - truth).norm() <= 1.1 * (want - truth).norm()


def test_a_matmul_that_is_also_a_result_stays_on_its_own():
    def function(a, b):
        terms = [a[i] @ b[i] for i in range(5)]
        return terms[0] + terms[1] + terms[2].t() + terms[3] + terms[4], terms[3]

    assert is_all_ours(kernels_of(function, leaf(5, 40, 6), leaf(5, 6, 40)))


ACTIVATIONS = {
    "gelu": lambda y, residual, scale: F.gelu(y),
    "a gate, a row and a column": lambda y, residual, scale: F.silu(y) * residual + scale + residual[..., 1:2],
    "another dtype": lambda y, residual, scale: y.double().tanh(),
}


@pytest.mark.parametrize(("rows", "dynamic"), [((3, 20), False), ((3, 20), True), ((1,), False)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_linear_with_gelu_is_one_kernel(dtype, rows, dynamic):
    inputs = leaf(*rows, 48, dtype=dtype), leaf(72, 48, dtype=dtype), leaf(72, dtype=dtype)
    kernels = kernels_of(lambda *operands: F.gelu(F.linear(*operands)), *inputs, dynamic=dynamic)
    ((name, calls),) = [(name, calls) for (phase, name), calls in kernels.items() if phase == "forward"]
    assert calls == 1 and name.startswith("foregrad_matmul") and "erf" in name


@pytest.mark.parametrize("needs_grad", [False, True])
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_an_epilogue_covers_every_tile(name, needs_grad):
    def function(x, weight, residual, scale):
        return ACTIVATIONS[name](x @ weight, residual, scale)

    compiled, names = strict(function, dynamic=True, profile=True), set()
    foregrad.kernel_times()
    # Tiles of every kind, several blocks of K, parts of K, few rows, few columns, and a tiny matmul.
    for rows, k, columns in (
        (61, 40, 1100),
        (130, 600, 70),
        (17, 9000, 20),
        (2, 64, 300),
        (1, 64, 300),
        (50, 64, 2),
        (3, 4, 5),
    ):
        inputs = (
            torch.randn(rows, k) / k**0.5,
            torch.randn(k, columns),
            torch.randn(rows, columns),
            torch.randn(columns),
        )
        with threads(3):
            got = compiled(inputs[0].requires_grad_(needs_grad), *inputs[1:])
        torch.testing.assert_close(got, function(*inputs), rtol=1e-4, atol=1e-4)
        names |= {row.kernel.partition("[")[0] for row in foregrad.kernel_times()}
    assert any(name.startswith("foregrad_matmul_") for name in names)


SEPARATE_OPERANDS = {
    "flash": (F.scaled_dot_product_attention, [(2, 3, 70, 32)] * 3),
    "spelt out": (lambda q, k, v: (q @ k.mT / 4).softmax(-1) @ v, [(2, 3, 70, 32)] * 3),
    "3x3": (lambda x, w: F.conv2d(x, w, padding=1), [(4, 16, 20, 20), (32, 16, 3, 3)]),
    "depthwise": (lambda x, w: F.conv2d(x, w, padding=1, groups=16), [(4, 16, 20, 20), (16, 1, 3, 3)]),
    "1-D": (lambda x, w: F.conv1d(x, w, padding=1), [(4, 16, 64), (32, 16, 3)]),
}


@pytest.mark.parametrize("name", sampled(SEPARATE_OPERANDS, 3))
def test_sizes_that_vary_get_the_same_library_kernels(name):
    function, shapes = SEPARATE_OPERANDS[name]

    def names(dynamic):
        kernels = kernels_of(function, *(leaf(*shape) for shape in shapes), dynamic=dynamic)
        return {(phase, name.partition("[")[0]) for phase, name in kernels if "copy" not in name}

    assert names(dynamic=True) == names(dynamic=False)


ZERO_ROWS = {
    "scattered": lambda rows: torch.rand(rows) < 0.6,
    "runs": lambda rows: torch.arange(rows) % 100 > 40,
    "first": lambda rows: torch.arange(rows) < rows // 2,
    "all": lambda rows: torch.ones(rows, dtype=torch.bool),
}


@pytest.mark.usefixtures("our_narrow_matmul")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("is_transposed", [False, True])
def test_zero_rows_of_a_gradient_are_skipped_and_keep_their_nans(dtype, is_transposed):
    def layer(x, weight):
        return x.relu() @ (weight.t() if is_transposed else weight)

    compiled = strict(layer)
    for name, poisoned, count in itertools.product(ZERO_ROWS, (None, 0, 1), (1, 3)):
        shapes = (333, 290), (270, 290) if is_transposed else (290, 270), (333, 270)
        *operands, tangent = (small_integers(torch.empty(shape), dtype) for shape in shapes)
        tangent[is_zero := ZERO_ROWS[name](333)] = 0
        tangent[~is_zero, :40] = 0
        if poisoned is not None:
            operands[poisoned][int(is_zero.nonzero()[-1]) if not poisoned else 7, 5] = torch.inf
        wide = [operand.float().requires_grad_() for operand in operands]
        wanted = torch.autograd.grad(layer(*wide), wide, tangent.float())
        with threads(count):
            got = torch.autograd.grad(compiled(*(x.requires_grad_() for x in operands)), operands, tangent)
        compare([gradient.to(dtype) for gradient in wanted], got, rtol=0, atol=0)


@pytest.mark.skipif(not matrix_instruction().beats_aten, reason="matmuls stay with ATen")
@pytest.mark.parametrize("sizes", [(200, 300, 531), (2, 37, 70), (130, 1100, 16)])
def test_a_frozen_bfloat16_weight_is_not_widened_into_a_copy(sizes):
    def adapted(x, weight, down, up):
        return F.linear(x, weight[1:].to(x.dtype)) + x @ down @ up

    (rows, k, columns), saved = sizes, []
    inputs = leaf(rows, k), (torch.randn(columns + 1, k) / 30).bfloat16(), leaf(k, 4), leaf(4, columns)
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor):
        strict(adapted)(*inputs)
    assert torch.bfloat16 in {tensor.dtype for tensor in saved}
    assert not any(
        f"copy[{k * columns}]" in name for phase, name in kernels_of(adapted, *inputs) if phase == "backward"
    )


@pytest.mark.skipif(not matrix_instruction().beats_aten, reason="matmuls stay with ATen")
@pytest.mark.usefixtures("our_narrow_matmul")
@pytest.mark.parametrize("sizes", [(200, 300, 531), (4, 1037, 70)])
def test_a_whole_step_casts_its_weights_as_it_reads_them(sizes):
    def step(x, weight, tangent):
        with torch.autocast("cpu"):
            result = F.linear(x, weight[1:])
        return result.detach(), *torch.autograd.grad(result, [x, weight], tangent)

    rows, k, columns = sizes
    x, tangent = (small_integers(torch.empty(rows, n), torch.bfloat16) for n in (k, columns))
    inputs = x.requires_grad_(), (torch.randint(-3, 4, (columns + 1, k)) * 1.001).requires_grad_(), tangent
    foregrad.kernel_times()
    compare(step(*inputs), strict(step, profile=True)(*inputs))
    copies = [row.calls for row in foregrad.kernel_times() if row.kernel == f"foregrad_copy[{k * columns}]"]
    assert copies == [1]  # of its gradient


@pytest.mark.skipif(not matrix_instruction().beats_aten, reason="matmuls stay with ATen")
@pytest.mark.usefixtures("our_narrow_matmul")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("rows", "k", "columns", "rank"), [(333, 290, 270, 8), (530, 1100, 1050, 64), (301, 300, 301, 3)]
)
def test_an_adapter_rides_in_its_base_matmul(rows, k, columns, rank, dtype):
    def adapted(x, down, up, weight, bias):
        return F.linear(x, weight, bias) + F.linear(F.linear(x, down), up) * 0.5

    shapes = (1, rows, k), (rank, k), (columns, rank), (columns, k), (columns,), (1, rows, columns)
    *inputs, tangent = (torch.randint(-1, 2, shape).to(dtype) * (torch.rand(shape) < 0.1) for shape in shapes)
    tangent[:, rows // 3 :] = 0
    wanted, compiled = [x.requires_grad_() for x in inputs[:3]], strict(adapted, profile=True)
    for count, poison in (1, 0), (3, 0), (2, torch.inf):
        inputs[1].detach()[1, 1], _ = poison, foregrad.kernel_times()
        with threads(count):
            want, got = (((y := run(*inputs)), torch.autograd.grad(y, wanted, tangent)) for run in (adapted, compiled))
        compare(want, got, rtol=0, atol=0)
    wide = f"{rows}, {columns}]", f"{rows}, {k}]", f"[{rows * columns}]", f"[{rows * k}]"
    kernels = [(row.phase, row.kernel) for row in foregrad.kernel_times() if row.kernel.endswith(wide)]
    assert sorted(phase for phase, _ in kernels) == ["backward", "forward"], kernels


@pytest.mark.parametrize(
    ("dtype", "combine"),
    [
        (torch.float32, lambda base, branch: base + (branch + torch.arange(320))),
        (torch.float32, lambda base, branch: branch + torch.arange(256.0)[:, None] + base),
        (torch.float32, lambda base, branch: (base / 7).bfloat16().float() + branch),
        (torch.float32, lambda base, branch: base.half().float() + branch),
        (torch.bfloat16, lambda base, branch: base.float() + branch.float() / 1024),
        (torch.float16, lambda base, branch: base.float() + branch.float()),
    ],
)
def test_sums_that_only_look_like_an_adapter(dtype, combine):
    def function(x, weight, down, up):
        return combine(x @ weight, x @ down @ up)

    shapes = (256, 64), (64, 320), (64, 4), (4, 320)
    inputs = [torch.randint(0, 16 if at < 2 else 2, shape).to(dtype) for at, shape in enumerate(shapes)]
    compare(function(*inputs), strict(function)(*inputs), rtol=0, atol=0)


def test_many_factors_before_a_thin_matmul():
    def function(x, thin):
        for step in range(20):
            x = x * (1 + step / 100)
        return x @ thin

    compare(function(*(inputs := (torch.rand(512, 256), torch.rand(256, 4)))), strict(function)(*inputs))


@pytest.mark.parametrize("count", [1, 3, 16, 64])
def test_any_number_of_threads_gives_repeatable_results(count):
    def function(x, first, second, scale):
        hidden = ((x @ first).tanh() @ first).tanh()
        return F.layer_norm(hidden @ second, (1100,), scale, scale).sin().mean()

    inputs = leaf(12288, 16), leaf(16, 16), leaf(16, 1100), leaf(1100)
    want = torch.autograd.grad(function(*(tensor.double() for tensor in inputs)), inputs[1:])
    with threads(count):
        compiled = strict(function)
        first, second = (torch.autograd.grad(compiled(*inputs), inputs[1:]) for _ in range(2))
    compare(want, first, rtol=1e-3, atol=1e-6)
    assert all(map(torch.equal, first, second))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("m", "k", "n"), [(20, 16, 1), (1, 33, 7), (1, 5, 1), (6, 1, 9)])
def test_a_batch_of_products_with_vectors_is_fused(m, k, n, dtype):
    def function(left, right):
        product = torch.bmm(left.mT, right)
        return product.detach(), torch.autograd.grad(product, (left, right), product.detach())

    inputs = [torch.randint(-2, 3, (5, k, size)).to(dtype).requires_grad_() for size in (m, n)]
    with compiled_graphs() as graphs:
        compare(function(*inputs), strict(function)(*inputs), rtol=0, atol=0)
    assert {op for graph in graphs for op in steps(graph)} == {"kernel"}


def test_an_outer_product_has_no_negative_zeros():
    left, right = torch.zeros(2, 3, 1), -torch.ones(2, 1, 3)
    compare(torch.bmm(left, right).signbit(), strict(lambda *operands: torch.bmm(*operands).signbit())(left, right))


@pytest.mark.parametrize("sizes", [(9, 5, 7, 3), (4, 1, 6, 1), (1, 3, 1, 2)])
def test_a_bilinear_layer_becomes_matmuls(sizes):
    batch, first, second, outputs = sizes
    operands = leaf(first, batch).detach().t().requires_grad_(), leaf(batch, second), leaf(outputs, first, second)
    with compiled_graphs() as graphs:
        check_against_eager(F.bilinear, operands, strict(lambda *operands: F.bilinear(*operands)))
    assert {op for graph in graphs for op in steps(graph)} == {"kernel", "prim.dot"}
