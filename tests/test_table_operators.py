import itertools
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from oracle import ENTRIES, check_scenario, compare, compiled_graphs, leaf, steps, strict
from torch.autograd import forward_ad, gradcheck, gradgradcheck

import foregrad
from foregrad.toolkit import elementwise, tables

EXAMPLES = Path(__file__).with_name("data") / "example_ops.yaml"
_numbers = itertools.count()
REFERENCES = {
    "swiglu": lambda gate, up, beta=1: gate * torch.sigmoid(beta * gate) * up,
    "rms_norm": lambda x, weight: F.rms_norm(x, x.shape[-1:], eps=1e-6) * weight,
    "my_add": torch.add,
}


@pytest.fixture(scope="module")
def ops():
    return foregrad.ops.load(EXAMPLES, namespace="examples")


@pytest.fixture
def load(tmp_path):
    namespace = f"table{next(_numbers)}"

    def load(text, **options):
        (tmp_path / "ops.yaml").write_text(textwrap.dedent(text))
        return foregrad.ops.load(tmp_path / "ops.yaml", namespace=namespace, **options)

    load.space = getattr(torch.ops, namespace)
    return load


def doubles():
    return leaf(3, 4, dtype=torch.float64), leaf(4, dtype=torch.float64)


@pytest.mark.parametrize("name", REFERENCES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_values_and_strides(ops, name, dtype):
    op, big = getattr(ops, name), torch.randn(70, 600).to(dtype)
    for a, b in [(big, big), (big.t(), big[:, 0]), (big[::2, 1::3], big[0, 0]), (big[:0], big[0])]:
        wide = [own.float() if dtype == torch.bfloat16 else own for own in (a, b)]
        compare(REFERENCES[name](*wide).to(dtype), got := op(a, b))
        meta = op(*(torch.empty_strided(own.shape, own.stride(), dtype=dtype, device="meta") for own in (a, b)))
        assert (meta.shape, meta.dtype) == (got.shape, got.dtype) and (meta.stride() == got.stride() or not got.numel())


def test_a_pointwise_body_is_one_native_loop(ops):
    x = torch.randn(5)
    ops.swiglu(x, x, beta=1.5)
    with torch.profiler.profile() as profile:
        result = ops.swiglu(x, x, beta=2.5)
    compare(REFERENCES["swiglu"](x, x, 2.5), result)
    assert not {"aten::mul", "aten::sigmoid"} & {event.name for event in profile.events()}


def test_promotion_and_the_dtypes_of_the_inner_loop(ops):
    whole, real = torch.arange(4, dtype=torch.int32), torch.randn(4)
    for a, b, alpha in [(whole, whole, 3), (whole, real, 0.5), (real, real[0].double(), 2), (real * 1j, real, 2j)]:
        compare(torch.add(a, b, alpha=alpha), ops.my_add(a, b, alpha=alpha))
    compare(REFERENCES["swiglu"](whole, whole), ops.swiglu(whole, whole))
    with pytest.raises(NotImplementedError, match="bool"):
        ops.my_add(real > 0, real > 0)


@pytest.mark.parametrize("name", REFERENCES)
def test_in_place_and_out(ops, name):
    op, in_place, (a, b) = getattr(ops, name), getattr(ops, f"{name}_"), (torch.randn(2, 3), torch.randn(3))
    want = REFERENCES[name](a, b)
    for out in (torch.empty(0), torch.empty(3, 2).t(), torch.empty(2, 3).double(), a.clone()):
        assert op(a, b, out=out) is out and out._version > 0
        compare(want, out.float())
    with pytest.warns(UserWarning, match="resized"):
        compare(want, op(a, b, out=torch.empty(5)))
    with pytest.raises(RuntimeError, match="can't be cast"):
        op(a, b, out=torch.empty(2, 3, dtype=torch.int64))
    with pytest.raises(RuntimeError, match="requires grad"):
        op(leaf(2, 3), b, out=torch.empty(2, 3))
    with pytest.raises(RuntimeError, match="shape"):
        in_place(b.clone(), a)
    with pytest.raises(RuntimeError, match="leaf"):
        in_place(leaf(2, 3), b)
    assert in_place(a, b) is a and a._version > 0
    compare(want, a)
    assert gradcheck(lambda a, b: in_place(a * 1, b), doubles(), check_forward_ad=True)


@pytest.mark.parametrize("name", REFERENCES)
def test_derivatives(ops, name):
    op, checks = getattr(ops, name), {"check_batched_grad": True}
    assert gradcheck(op, doubles(), check_forward_ad=True, check_batched_forward_grad=True, **checks)
    assert gradgradcheck(op, doubles(), check_fwd_over_rev=True, **checks)
    assert gradcheck(lambda x: op(x, x), doubles()[:1])


@pytest.mark.parametrize("name", [*REFERENCES, "round_ste"])
def test_opcheck(ops, name):
    op, inputs = getattr(ops, name), (leaf(3, 4).t(), leaf(3))[: 1 if name == "round_ste" else 2]
    torch.library.opcheck(getattr(op, "Tensor" if name == "my_add" else "default"), inputs)


@pytest.mark.parametrize("name", REFERENCES)
def test_transforms(ops, name):
    def observe(op):
        function, func = lambda x: op(x, weight), torch.func
        return func.vmap(function, 1)(x), func.jacfwd(func.jacfwd(function))(x[0]), func.hessian(function)(x[0])

    x, weight = torch.randn(3, 3), torch.randn(3)
    compare(observe(REFERENCES[name]), observe(getattr(ops, name)))


def test_a_stated_derivative_replaces_the_derived_one_everywhere(ops):
    x, ones = leaf(4), torch.ones(4)
    with forward_ad.dual_level():
        assert torch.equal(ones, forward_ad.unpack_dual(ops.round_ste(forward_ad.make_dual(x, ones))).tangent)
    for function in (
        ops.round_ste,
        lambda x: ops.round_ste_(x * 1),
        *(strict(lambda x: ops.round_ste(x), own) for own in ENTRIES),
    ):
        result = function(x)
        compare([x.round(), ones], [result, *torch.autograd.grad(result.sum(), x)])
    for jacobian in (torch.func.jacrev, torch.func.jacfwd):
        assert torch.equal(torch.eye(4), jacobian(ops.round_ste)(x))


def test_stated_derivatives_of_any_order_beside_derived_ones(load):
    ops = load("""
    - func: grow(Tensor x, Tensor rate, float scale=2) -> Tensor
      body: exp(x * scale) * rate
      derivatives:
        x: grad * result * scale
    - func: twice(Tensor x, Tensor rate) -> Tensor
      body: grow(x, rate, scale=0.5) + grow(x, rate)
    """)
    for op in (ops.grow, ops.twice):
        assert gradcheck(op, doubles(), check_forward_ad=True, check_batched_grad=True, check_batched_forward_grad=True)
        assert gradgradcheck(op, doubles(), check_fwd_over_rev=True)
    x, func = torch.randn(3), torch.func
    for outer, inner in itertools.product([func.jacfwd, func.jacrev], repeat=2):
        compare(func.hessian(lambda x: (x * 2).exp() * x)(x), outer(inner(lambda x: ops.grow(x, x)))(x))


@pytest.mark.parametrize("entry", ENTRIES)
def test_fusion(ops, entry):
    def scenario(wrap):
        x, y = leaf(8, 16), leaf(8, 16)
        result = wrap(lambda x, y: ops.swiglu(x + 1, y).sum())(x, y)
        return result, torch.autograd.grad(result, (x, y))

    assert [*map(steps, check_scenario(scenario, entry))] == [["kernel"], ["kernel"]]


@pytest.mark.parametrize("backend", ["foregrad", pytest.param("inductor", marks=pytest.mark.slow)])
def test_every_form_compiles_as_one_graph(ops, backend):
    def function(x, y):
        out = torch.empty(3, 4)
        ops.my_add(x.detach(), y.detach(), alpha=2, out=out)
        return ops.rms_norm(ops.swiglu_(x * 2, y, beta=0.5), y).my_add(ops.round_ste(x)) + out

    def observe(run):
        return (result := run(x, y)), torch.autograd.grad(result.square().sum(), (x, y))

    torch.compiler.reset()
    x, y, options = leaf(3, 4), leaf(4), {"fallback": False} if backend == "foregrad" else None
    compare(observe(function), observe(torch.compile(function, backend=backend, fullgraph=True, options=options)))


def test_export(ops):
    class Module(torch.nn.Module):
        def forward(self, x, y):
            return ops.rms_norm(ops.swiglu(x, y), y)

    shapes = {0: torch.export.Dim("rows")}, None
    program = torch.export.export(Module(), (torch.randn(3, 4), torch.randn(4)), dynamic_shapes=shapes)
    assert ops.swiglu.default in [node.target for node in program.graph.nodes]
    compare(Module()(x := torch.randn(6, 4), y := torch.randn(4)), program.module()(x, y))


def test_bodies_with_optionals_lists_branches_and_two_results(load):
    ops = load("""
    - func: centre(Tensor x, int[] dims, Tensor? bias=None) -> (Tensor, Tensor)
      body: |
        middle = mean(x, dim=dims)
        (x - middle if bias is None else x - middle + bias), amax(x, dims) - middle
    - func: bend(Tensor x, Tensor mask, Scalar power=2, str kind="tanh") -> Tensor
      body: where(mask, gelu(x, approximate=kind), maximum(x, 0) ** power if power > 1 else erfinv(tanh(x))) * sqrt(2)
    """)
    x, mask = torch.randn(3, 4), torch.rand(4) > 0.5
    middle = x.mean(0, keepdim=True)
    compare([x - middle + x, x.amax(0, keepdim=True) - middle], ops.centre(x, [0], x))
    assert gradcheck(lambda x: ops.centre(x, [1]), doubles()[:1])
    for power, other in [(3, x.relu() ** 3), (1, x.tanh().erfinv())]:
        compare(torch.where(mask, F.gelu(x), other) * 2**0.5, ops.bend(x, mask, power, "none"))


def test_kernels_for_each_dispatch_key(load):
    def fill(x, value):
        x.numpy()[:] = value
        return x

    kernels = {
        "dense": lambda x: x * 2,
        "sparse": lambda x: x * 3,
        "shape": torch.empty_like,
        "fill": fill,
        "plain": abs,
    }
    ops = load(
        """
    - func: scale(Tensor x) -> Tensor
      dispatch:
        CPU, CUDA: dense
        SparseCPU: sparse
        Meta: shape
      tags: pointwise
    - func: fill_(Tensor(a!) x, float value=1) -> Tensor(a!)
      dispatch: {CPU: fill}
    - func: plain(Tensor x) -> Tensor
    """,
        kernels=kernels,
    )
    x = torch.ones(2)
    compare(
        [x * 2, x * 3, x * 2], [ops.scale(x), ops.scale(x.to_sparse()).to_dense(), ops.scale(x, out=torch.empty(0))]
    )
    assert ops.scale(x.to("meta")).is_meta and torch.Tag.pointwise in ops.scale.default.tags
    assert ops.fill_(x, 5).tolist() == [5, 5] and x._version and gradcheck(ops.plain, doubles()[:1])
    with pytest.raises(foregrad.ForegradError, match=r"ops.yaml:2: scale has no derivative for 'x'"):
        ops.scale(leaf(2)).sum().backward()


@pytest.mark.parametrize("shapes", ["structured_inherits: TensorIteratorBase", ""])
def test_a_structured_kernel_gets_its_output_allocated(load, shapes):
    ops = load(
        f"""
    - func: hypot(Tensor a, Tensor b) -> Tensor
      structured_delegate: hypot.out
    - func: hypot_(Tensor(a!) a, Tensor b) -> Tensor(a!)
      structured_delegate: hypot.out
    - func: hypot.out(Tensor a, Tensor b, *, Tensor(a!) out) -> Tensor(a!)
      structured: True
      {shapes}
      dispatch: {{CPU: loop{"" if shapes else ", Meta: shape"}}}
      derivatives:
        a: grad * a / result
        b: grad * b / result
    """,
        kernels={"loop": torch.hypot, "shape": torch.add},
    )
    a, b = torch.randn(2, 3), torch.randn(3)
    compare([torch.hypot(a, b)] * 3, [ops.hypot(a, b), ops.hypot(a, b, out=torch.empty(0)), ops.hypot_(a.clone(), b)])
    assert gradcheck(ops.hypot, doubles(), check_forward_ad=True) and gradgradcheck(ops.hypot, doubles())
    check_scenario(lambda wrap: wrap(lambda a, b: ops.hypot(a, b))(a, b), "direct")


def test_methods(ops, load):
    x = torch.ones(2)
    compare([x * 3, x * 2], [x.my_add(x, alpha=2), x.clone().my_add_(x)])
    relu = torch.Tensor.relu
    with pytest.raises(foregrad.ForegradError, match="Tensor has 'relu' already"):
        load("- {func: 'relu(Tensor self) -> Tensor', body: -self, variants: method}")
    with pytest.warns(UserWarning, match="stays that of examples::my_add"):
        load("- {func: 'my_add(Tensor self) -> Tensor', body: -self, variants: method}")
    assert torch.Tensor.relu is relu and x.my_add(x).tolist() == [2, 2]


@pytest.mark.parametrize(
    ("second", "message"),
    [
        ("body: sigmod(x)", "calls 'sigmod'.*Did you mean 'sigmoid'"),
        ("body: matmul(x, x)", "calls 'matmul'"),
        ("body: sigmoid_(x)", "calls 'sigmoid_'"),
        ("body: sigmoid(x, x, x)", "cannot be computed"),
        ("body: x, x", "gives 2 results"),
        ("body: x * ('a' * 9999999999)", "arithmetic takes tensors and numbers"),
        ("variants: function", "no kernel named 'g'"),
        ("dispatch: {cpu: abs}", "not a dispatch key. Did you mean 'CPU'"),
        ("body: x\n  tags: pointwize", "Did you mean 'pointwise'"),
    ],
)
def test_a_wrong_table_registers_nothing(load, second, message):
    with pytest.raises(foregrad.ForegradError, match=f"ops.yaml:[34]: .*{message}"):
        load(f"- func: f(Tensor x) -> Tensor\n  body: x\n- func: g(Tensor x) -> Tensor\n  {second}")
    assert not hasattr(load.space, "f")


@pytest.mark.parametrize("entry", ENTRIES)
def test_loading_an_edited_table_replaces_its_operators(load, entry):
    text = "- func: f(Tensor x{}) -> Tensor\n  body: {}\n"
    ops, x = load(text.format("", "x + 1") + "- func: gone(Tensor x) -> Tensor\n  body: x"), torch.ones(2)
    held, compiled = ops.f, strict(lambda x: ops.f(x) * 1, entry)
    compare([x + 1] * 2, [held(x), compiled(x)])
    with pytest.raises(foregrad.ForegradError):
        load(text.format("", "y"))
    compare(x + 1, held(x))
    load(text.format(", float scale=5", "x * scale"))
    with compiled_graphs() as graphs:
        compare([x * 5, x * 5, x * 7], [held(x), compiled(x), ops.f(x, 7)])
    assert graphs and not hasattr(ops, "gone")


def test_without_a_compiler_it_runs_on_aten(load, monkeypatch):
    monkeypatch.setenv("CC", "no-such-compiler")
    compare(torch.full((2,), 18.5), load("- func: f(Tensor x) -> Tensor\n  body: x + 17.5").f(torch.ones(2)))


def test_stubs():
    text = foregrad.ops.stubs(EXAMPLES)
    compile(text, "examples.pyi", "exec")
    assert "@overload\ndef swiglu(gate: Tensor, up: Tensor, *, beta: complex = ..., out: Tensor) -> Tensor: ..." in text
    assert "def rms_norm_(x: Tensor, weight: Tensor, eps: float = ...) -> Tensor: ..." in text


def test_the_loops_for_a_wheel_are_those_that_calls_need(ops):
    operands = {(len(loop.operands), loop.result.name) for loop in tables.loops(EXAMPLES)}
    assert {(1, "float32"), (2, "float64"), (2, "bfloat16"), (2, "int64")} <= operands


def test_repeated_calls_still_notice_modes_gradients_and_other_kinds_of_tensor(ops):
    class Counting(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args, kwargs):
            seen.append(op)
            return op(*args, **kwargs)

    a, b, seen = torch.randn(3), torch.randn(3), []
    for _ in range(2):
        compare(a + b, ops.my_add(a, b))
    with Counting():
        ops.my_add(a, b)
    with forward_ad.dual_level():
        compare(b, forward_ad.unpack_dual(ops.my_add(forward_ad.make_dual(a, b), b)).tangent)
    assert seen == [ops.my_add.Tensor] and ops.my_add(leaf(3), b).requires_grad
    for other in (b.double(), b[:1], torch._neg_view(b), torch.randn(6)[::2], b[0], a):
        compare(a + other, ops.my_add(a, other))
    with pytest.raises(RuntimeError, match="Tensor"):
        ops.my_add(a, "b")


def test_check_accepts_every_form_and_finds_a_wrong_stated_derivative(ops):
    assert "reverse derivative, forward derivative" in foregrad.ops.check(ops.swiglu)
    with pytest.raises(foregrad.ForegradError, match="derivative"):
        foregrad.ops.check(ops.round_ste)


def test_check_compares_a_body_with_its_kernel(load):
    text, x = "- func: f(Tensor x, float p=2) -> Tensor\n  body: x * p\n  dispatch: {CPU: kernel}", torch.randn(3, 4)
    assert ", body" in foregrad.ops.check(load(text, kernels={"kernel": lambda x, p: x * p}).f.default, x)
    with pytest.raises(foregrad.ForegradError, match=r"the body gives .* other values than the kernel"):
        foregrad.ops.check(load(text, kernels={"kernel": lambda x, p: x * p + 1}).f.default, x)


def test_dispatch_names_an_operator_of_a_c_source(tmp_path):
    (source := tmp_path / "kernels.c").write_text("""
        #include "foregrad_op.h"
        FG_LOOP(loops, f64) { for (i64 i = 0; i < count; i++) out[i] = in[0][i] * call->args[1].number; }
        FG_OPERATOR("scale_kernel(Tensor x, float factor) -> Tensor", .loops = loops);
    """)
    (table := tmp_path / "ops.yaml").write_text(
        "- func: scale(Tensor x, Scalar factor=3) -> Tensor\n"
        "  dispatch: {'CPU, Meta': scale_kernel}\n"
        "  derivatives: {x: grad * factor}\n"
    )
    scale, (x, _) = foregrad.ops.load([table, source], namespace="table_with_c").scale, doubles()
    compare([x * 3, x * 0.5], [scale(x), scale(x, 0.5)])
    assert gradcheck(scale, [x], check_forward_ad=True)


@pytest.mark.cpu_only
def test_a_loop_works_on_numbers_once(ops):
    x, y = torch.randn(2, 37, dtype=torch.float16)
    compare(torch.add(x, y, alpha=3), ops.my_add(x, y, alpha=3))
    loop = [loop for loop in elementwise._operators if (loop.result.name, len(loop.numbers)) == ("float16", 1)][-1]
    assert "a0" in "".join(loop.setup) and "a0" not in "".join(loop.statements)


@pytest.mark.cpu_only
def test_an_eager_call_does_not_import_dynamo():
    script = """if True:
        import sys, torch, foregrad
        assert foregrad.ops.load(sys.argv[1], namespace="mine").my_add(torch.ones(3), torch.ones(3)).sum() == 6
        assert foregrad.toolkit.elementwise._operators and "torch._dynamo" not in sys.modules
    """
    subprocess.run([sys.executable, "-c", script, EXAMPLES], check=True, timeout=300)
