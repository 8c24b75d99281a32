"""Operators written in C and C++, and the strided iterator under them."""

import ctypes
import itertools
import random
import re
import weakref
from pathlib import Path

import pytest
import torch
from torch.autograd import forward_ad
from torch.testing import assert_close

import foregrad
from foregrad import ForegradError
from foregrad.errors import CompilerMissing
from foregrad.ir.types import BOOL, FLOAT64, INT64, DType
from foregrad.tensor_types import type_of
from foregrad.toolkit import elementwise
from foregrad.toolkit.sources import load_inline, load_sources

ROOT = Path(__file__).parents[1]
HEADER = '#include "foregrad_op.h"\n'
DTYPES = [
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
]

SOURCE = r"""
#include "foregrad_op.h"

#define ADD(S, V) FG_LOOP(add, S) { \
    FG_VECTORS(i, n) store_##S(out + i, 1, n, add_##V(load_##S(in[0] + i, 1, n), load_##S(in[1] + i, 1, n))); }
FG_FLOATS(ADD) FG_INTEGERS(ADD)
FG_LOOP(add, bool) { for (i64 i = 0; i < count; i++) out[i] = in[0][i] | in[1][i]; }
FG_OPERATOR("add(Tensor a, Tensor b) -> Tensor", .loops = add);
FG_OPERATOR("add.out(Tensor a, Tensor b, *, Tensor(a!) out) -> Tensor(a!)", .loops = add);
FG_OPERATOR("add_(Tensor(a!) a, Tensor b) -> Tensor(a!)", .loops = add);
FG_OPERATOR("accumulate(Tensor(a!) a, Tensor b) -> ()", .loops = add);
FG_OPERATOR("half_known(Tensor a, Tensor b) -> Tensor", .loops = add, .derivatives = "a: grad");

FG_LOOP(root, f32) {
    for (i64 i = 0; i < count; i++) {
        FG_CHECK(in[0][i] >= 0, "%g is negative", in[0][i]);
        out[i] = __builtin_sqrtf(in[0][i]);
    }
}
FG_OPERATOR("root(Tensor x) -> Tensor", .loops = root, .derivatives = "x: grad / (2 * result)");

static void affine_meta(fg_call *call) {
    const fg_tensor *x = &call->args[0].tensor;
    FG_CHECK(x->rank == 1, "x must be a vector");
    fg_result(call, 0, FG_f64, 1, &call->args[1].list.length);
    fg_result(call, 1, FG_i64, 0, 0);
}
static void affine(fg_call *call) {
    fg_contiguous(call, 0);
    const f64 *x = call->args[0].tensor.data, *shift = call->args[2].tensor.data;
    for (i64 k = 0; k < call->args[1].list.length; k++) {
        f64 value = x[call->args[1].list.items[k]] * call->args[3].number + (shift ? *shift : 0);
        ((f64 *)call->results[0].data)[k] = call->args[5].integer ? -value : value;
    }
    *(i64 *)call->results[1].data = call->args[4].integer;
}
FG_OPERATOR("affine(Tensor x, int[] at, Tensor? shift=None, float scale=1, *, int tag=7, bool negate=False)"
            " -> (Tensor, Tensor)", .meta = affine_meta, .kernel = affine);

static void reverse_meta(fg_call *call) { fg_result(call, 0, FG_f32, 1, &call->args[0].tensor.numel); }
static void reverse_part(const fg_call *call, i64 begin, i64 end) {
    const fg_tensor *x = &call->args[0].tensor;
    for (i64 i = begin; i < end; i++) ((f32 *)call->results[0].data)[i] = ((f32 *)x->data)[x->numel - 1 - i];
}
static void reverse(fg_call *call) {
    fg_contiguous(call, 0);
    fg_split(call, call->args[0].tensor.numel, 1, reverse_part);
}
FG_OPERATOR("reverse(Tensor x, *, Tensor(a!) out) -> Tensor(a!)", .meta = reverse_meta, .kernel = reverse);

static void nothing(fg_call *call) {}
FG_OPERATOR("forgetful(Tensor x) -> Tensor", .meta = nothing, .kernel = nothing);
"""


@pytest.fixture(scope="module")
def c():
    return load_inline(SOURCE, namespace="c_tests")


@pytest.fixture(scope="module")
def my():
    return load_sources([ROOT / "examples/operators/my_ops.c"], namespace="c_example")


@pytest.fixture
def namespace(request):
    return re.sub(r"\W", "_", request.node.name)


def scaling(factor, schema="f(Tensor x) -> Tensor", more=""):
    loop = f"FG_LOOP(loops, f32) {{ for (i64 i = 0; i < count; i++) out[i] = in[0][i] * {factor}; }}\n"
    return f'{HEADER}{loop}FG_OPERATOR("{schema}", .loops = loops{more});\n'


def scattered(rng, shape, dtype):
    """Of this shape, with its dimensions in any order and with gaps."""
    order, steps = rng.sample(range(len(shape)), len(shape)), [rng.choice([1, 1, 1, 2]) for _ in shape]
    whole = torch.randint(0, 50, [shape[dim] * steps[dim] + rng.choice([0, 0, 1]) for dim in order]).to(dtype)
    whole = whole.permute([order.index(dim) for dim in range(len(shape))])
    return whole[tuple(slice(0, size * step, step) for size, step in zip(shape, steps, strict=True))]


# The iterator


@pytest.mark.parametrize("dtype", [torch.int8, torch.float16, torch.float32, torch.float64], ids=str)
def test_any_layout(c, dtype):
    rng = random.Random(0)
    for _ in range(300):
        shape = [rng.choice([0, *[1, 2, 3, 5, 17] * 4]) for _ in range(rng.randrange(4))]
        if rng.random() < 0.8:
            shape.insert(rng.randint(0, len(shape)), rng.choice([31, 32, 65, 700]))
        a, b = (scattered(rng, [n if rng.random() < 0.8 else 1 for n in shape], dtype) for _ in "ab")
        a, b = rng.choice([(a, b), (a.expand(shape), b), (a, b[0] if b.ndim and len(b) else b)])
        expected, result = a + b, c.add(a, b)
        assert torch.equal(result, expected)
        models = [own for own in map(type_of, (a, b)) if own.shape == result.shape and not own.is_broadcast]
        assert result.stride() == models[0].densified().strides if models else result.is_contiguous()
        out = scattered(rng, expected.shape, dtype)
        whole = out.as_strided([out.untyped_storage().nbytes() // out.itemsize], [1])
        wanted = whole.clone()
        wanted.as_strided(out.shape, out.stride()).copy_(expected)
        assert c.add(a, b, out=out) is out
        assert torch.equal(whole, wanted)


@pytest.mark.parametrize("shape", [(100_003,), (7, 20_011), (20_011, 7), (5, 3001, 9)])
def test_threads_start_anywhere(c, shape):
    rng, before = random.Random(1), torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        for _ in range(4):
            a, b = scattered(rng, shape, torch.float32), scattered(rng, shape[-1:], torch.float32)
            assert torch.equal(c.add(a, b), a + b)
            expected = a + b
            assert torch.equal(c.add_(a, b), expected)
    finally:
        torch.set_num_threads(before)


def test_promotion(c):
    for first, second, shapes in itertools.product(DTYPES, DTYPES, [((3,), (3,)), ((3,), ()), ((), (3,)), ((), ())]):
        a, b = torch.randint(0, 50, shapes[0]).to(first), torch.randint(0, 50, shapes[1]).to(second)
        assert_close(c.add(a, b), a + b, rtol=0, atol=0)


def test_lazy_views_are_resolved(c):
    a = torch.randn(5, dtype=torch.complex64).conj().imag
    assert a.is_neg()
    assert torch.equal(c.add(a, a), a + a)


def test_out_is_resized_and_cast_as_in_torch(c, capfd, recwarn):
    a = torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last)
    for dtype in (torch.float32, torch.float64):
        ours, theirs = (add(a, a, out=torch.empty(0, dtype=dtype)) for add in (c.add, torch.add))
        assert_close(ours, theirs, check_stride=True)
    assert torch.equal(c.add(a, a, out=torch.empty(7)), a + a)
    # Older releases of torch.ops print every warning from native code.
    assert "was resized" in capfd.readouterr().err + "".join(str(own.message) for own in recwarn)
    with pytest.raises(RuntimeError, match="float32 cannot be written to a tensor of dtype int64"):
        c.add(a, a, out=torch.empty(0, dtype=torch.int64))


def test_resizing_may_move_an_input(c):
    whole = torch.arange(4.0)
    assert torch.equal(c.add(whole[:2], torch.zeros(5000, 1), out=whole[4:]), torch.arange(2.0).expand(5000, 2))


@pytest.mark.parametrize(
    "call",
    [
        lambda add, x: add(x[:-1], x[:-1], out=x[1:]),
        lambda add, x: add(x, x, out=torch.empty(1).expand(6)),
        lambda add, x: add(x, torch.ones(2, 6), out=x),
        lambda add, x: add(x, x[:4]),
    ],
    ids=["partial overlap", "internal overlap", "input would grow", "no broadcast"],
)
def test_refuses_what_torch_refuses(c, call):
    x = torch.arange(6.0)
    for add in (torch.add, c.add):
        with pytest.raises(RuntimeError):
            call(add, x)
    assert torch.equal(x, torch.arange(6.0))


# Kernels with shapes of their own


def test_every_type_of_argument(c):
    x, shift = torch.arange(10.0, dtype=torch.float64)[::2], torch.tensor(0.5, dtype=torch.float64)
    assert_close(c.affine(x, [3, 1]), (x[[3, 1]], torch.tensor(7)))
    assert_close(c.affine(x, [4], shift, 3, tag=-(2**40), negate=True), (-(x[4:] * 3 + 0.5), torch.tensor(-(2**40))))
    assert c.affine(x, [])[0].shape == (0,)


def test_a_kernel_sees_a_contiguous_result_apart_from_its_inputs(c):
    x = torch.randn(100_000)
    expected = x.flip(0)
    for out in (torch.empty(0), torch.empty(200_000)[::2], torch.empty(100_000, dtype=torch.float64), x):
        assert torch.equal(c.reverse(x, out=out).float(), expected)


def test_the_manual_s_sources(namespace):
    first, second = re.findall(r"```c\n(.*?)```", (ROOT / "docs/c-operators.md").read_text(), re.DOTALL)
    myops = load_inline([first, second], namespace=namespace)
    x = torch.randn(30, 20).T.requires_grad_()
    for ours, theirs in ((myops.leaky(x, 0.1), torch.nn.functional.leaky_relu(x, 0.1)), (myops.row_sums(x), x.sum(1))):
        assert_close(ours, theirs)
        assert_close(*(torch.autograd.grad(result.square().sum(), x) for result in (ours, theirs)))


# Errors in a call


def test_errors_are_exceptions(c):
    late = torch.ones(200_000)
    late[-1] = -2
    freed = torch.ones(3)
    freed.untyped_storage().resize_(0)
    for call, message in [
        (lambda: c.root(late), "c_tests::root: -2 is negative"),
        (lambda: c.root(torch.ones(2).long()), "no loop for int64"),
        (lambda: c.root(torch.ones(2, dtype=torch.complex64)), "C operators take bool"),
        (lambda: c.root(freed), "has no memory"),
        (lambda: c.add(late, None), "argument 1 must be a tensor"),
        (lambda: c.add(late[:1].expand(2**30, 1), late[:1].expand(2**30)), "out of memory"),
        (lambda: c.affine(torch.ones(2, 2), [0]), "x must be a vector"),
        (lambda: c.forgetful(late), "did not declare result 0"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            call()


def test_a_failed_call_lets_go_of_its_arguments(c):
    x, shift = torch.ones(2, 2), torch.ones(())
    references = [weakref.ref(x), weakref.ref(shift)]
    for call in (lambda x, shift: c.affine(x, [0], shift), lambda x, shift: c.add(x, x, out=shift.expand(2, 2))):
        with pytest.raises(RuntimeError):
            call(x, shift)
    del x, shift
    assert [reference() for reference in references] == [None, None]


@pytest.mark.skipif(not hasattr(ctypes.CDLL(None), "mallinfo2"), reason="needs glibc's statistics")
def test_a_failed_call_frees_its_results(c):
    statistics = ctypes.CDLL(None).mallinfo2
    statistics.restype = type("Statistics", (ctypes.Structure,), {"_fields_": [("items", ctypes.c_size_t * 10)]})
    x = -torch.ones(2**18)
    before = statistics().items
    for _ in range(100):
        with pytest.raises(RuntimeError):
            c.root(x)
    after = statistics().items
    assert sum(after[field] - before[field] for field in (4, 7)) < 10 * x.nbytes  # mapped bytes, and others in use


# Autograd


@pytest.mark.parametrize("name", ["add_", "accumulate", "out"])
def test_a_write_bumps_the_version(c, name):
    weight, x = torch.ones(3, requires_grad=True), torch.ones(3)
    loss = (weight * x).sum()
    c.add(x, x, out=x) if name == "out" else getattr(c, name)(x, x)
    assert x.tolist() == [2, 2, 2]
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_inference_tensors(c):
    with torch.inference_mode():
        x = c.add_(torch.ones(3), torch.ones(3))
    with pytest.raises(RuntimeError, match="inference tensor"):
        c.add_(x, x)
    assert x.tolist() == [2, 2, 2]


def test_a_missing_derivative_is_an_error(c):
    x, plain = torch.ones(3, requires_grad=True), torch.ones(3)
    written = c.add_(x * 1, plain), c.add_(plain.clone(), x), c.add(x, x, out=plain.clone())
    for result in (c.add(x, plain), c.half_known(plain, x), *written):
        with pytest.raises(RuntimeError, match="derivative"):
            (result + x).sum().backward()
    for write in (lambda: c.accumulate(x * 1, plain), lambda: c.add_(x, plain)):
        with pytest.raises(RuntimeError, match=r"requires? grad"):
            write()
    with torch.no_grad():
        c.accumulate(x, plain)
    assert x.tolist() == [2, 2, 2]


@pytest.mark.parametrize("name", ["add", "half_known", "accumulate"])
def test_a_tangent_is_not_dropped(c, name):
    x, op = torch.ones(3), getattr(c, name)
    with forward_ad.dual_level(), pytest.raises(RuntimeError, match="forward"):
        op(forward_ad.make_dual(x.clone(), x), x)
    with pytest.raises(RuntimeError, match="forward"):
        torch.func.jvp(lambda a: op(a * 1, x), (x,), (x,))


def test_stated_derivatives(c, my):
    x, bias = (torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in [(3, 4), (4,)])

    def layer(x, bias):
        return my.my_relu(my.my_add(x, bias, alpha=3)) ** 2

    assert torch.autograd.gradcheck(layer, (x, bias))
    assert torch.autograd.gradgradcheck(layer, (x, bias))
    y = torch.rand(5, requires_grad=True)
    assert_close(torch.autograd.grad(c.root(y).sum(), y), torch.autograd.grad(y.sqrt().sum(), y))


def test_the_example_on_special_values(my):
    for dtype in DTYPES[6:]:
        x = torch.tensor([0.0, -1, 2, torch.nan, torch.inf, -torch.inf], dtype=dtype, requires_grad=True)
        ours, theirs = my.my_relu(x), x.relu()
        assert_close(ours, theirs, equal_nan=True)
        assert_close(*(torch.autograd.grad(result, x, torch.ones_like(x)) for result in (ours, theirs)))


# Tracing


def test_meta_tensors(c):
    a, b = torch.empty(4, 3, device="meta").T, torch.empty(4, device="meta", dtype=torch.float64)
    assert type_of(c.add(a, b)) == type_of(a + b)
    assert c.add(a, b, out=torch.empty(0, device="meta")).stride() == (1, 3)
    assert [result.shape for result in c.affine(b, [0, 1])] == [(2,), ()]
    with pytest.raises(RuntimeError, match="x must be a vector"):
        c.affine(a, [0])


def test_opcheck(c, my):
    torch.library.opcheck(my.my_add.default, (torch.randn(4, 3, requires_grad=True).T, torch.randn(4)), {"alpha": 2.0})
    torch.library.opcheck(c.accumulate.default, (torch.randn(3), torch.randn(3)))
    torch.library.opcheck(c.affine.default, (torch.randn(5, dtype=torch.float64), [1, 3]))


@pytest.mark.parametrize("front_end", ["direct", "dynamo"])
def test_under_foregrad(c, my, front_end):
    def step(x, bias, total):
        c.accumulate(total, bias.detach())
        return (my.my_relu(my.my_add(x.T + 1, bias, alpha=2)) * total).sum()

    options = {"fallback": False}
    if front_end == "direct":
        compiled = foregrad.aot_function(step, options=options)
    else:
        compiled = torch.compile(step, backend="foregrad", fullgraph=True, options=options)
    for size in (3, 5, 6):
        x, bias = torch.randn(size, 4, requires_grad=True), torch.randn(size, requires_grad=True)
        outcomes = []
        for function in (compiled, step):
            loss = function(x, bias, total := torch.ones(size))
            outcomes.append((loss, total, torch.autograd.grad(loss, (x, bias))))
        assert_close(*outcomes)


def test_a_pointwise_operator_keeps_sizes_symbolic(my):
    graphs = []
    compiled = torch.compile(
        lambda x, bias: my.my_add(x.T, bias), backend=lambda graph, _: graphs.append(graph) or graph, dynamic=True
    )
    for rows, columns in ((3, 4), (5, 7), (8, 2)):
        x, bias = torch.randn(rows, columns), torch.randn(rows)
        assert_close(compiled(x, bias), x.T + bias, check_stride=True)
    assert len(graphs) == 1


# Loading


def test_loading_again_replaces(namespace):
    x = torch.ones(2)
    held = load_inline(scaling(2), namespace=namespace).f
    load_inline(scaling(5, "other(Tensor x) -> Tensor"), namespace=namespace)
    myops = load_inline(scaling(3), namespace=namespace)
    assert [myops.f(x)[0], held(x)[0], myops.other(x)[0]] == [3, 3, 5]
    load_inline(scaling("call->args[1].integer", "f(Tensor x, int factor) -> Tensor"), namespace=namespace)
    assert myops.f(x, 4)[0] == 4
    with pytest.raises(RuntimeError, match="factor"):
        held(x)


def test_edited_files_and_headers(namespace, tmp_path):
    folder = tmp_path / 'odd "name" é'
    folder.mkdir()
    main, helper, header = folder / "main.c", folder / "helper.c", tmp_path / "factor.h"
    main.write_text("float factor(void);\n" + scaling("factor()"))
    helper.write_text('#include <math.h>\n#include "../factor.h"\nfloat factor(void) { return fabsf(FACTOR); }')
    for factor in (2, 3):
        header.write_text(f"#define FACTOR -{factor}")
        myops = load_sources([main, helper], namespace=namespace)
        assert myops.f(torch.ones(1)) == factor
    held = myops.f.default
    main.write_text(scaling(7, "g(Tensor x) -> Tensor"))
    assert load_sources([main, helper], namespace=namespace).g(torch.ones(1)) == 7
    assert not hasattr(myops, "f")
    with pytest.raises(RuntimeError):
        held(torch.ones(1))


@pytest.mark.parametrize("way", ["-I", "CPATH", "-include", "macro", "absolute", "linked"])
def test_an_edited_file_that_is_no_source_is_built_again(namespace, tmp_path, monkeypatch, way):
    (outer := tmp_path / "outer.h").write_text('#include "inner.h"\nfloat factor(void) { return FACTOR; }')
    (linked := tmp_path / "linked.c").write_text('#include "outer.h"')
    head, flags = {
        "-I": ("#include <outer.h>", [f"-I{tmp_path}"]),
        "CPATH": ('#include "outer.h"', []),
        "-include": ("", ["-include", str(outer)]),
        "macro": ("#include NAMED", ["-DNAMED=<outer.h>", "-isystem", str(tmp_path)]),
        "absolute": (f'#include "{outer}"', []),
        "linked": ("float factor(void);", [str(linked)]),
    }[way]
    if way == "CPATH":
        monkeypatch.setenv("CPATH", str(tmp_path))
    for factor in (2, 3):
        (tmp_path / "inner.h").write_text(f"#define FACTOR {factor}")
        assert (
            load_inline(f"{head}\n{scaling('factor()')}", namespace=namespace, flags=flags).f(torch.ones(1)) == factor
        )


def test_sources_as_windows_saves_them(namespace, tmp_path):
    (tmp_path / "factor.h").write_text("#define FACTOR 2")
    text, path = f'#include "factor.h"\n{scaling("FACTOR")}'.replace("\n", "\r\n"), tmp_path / "main.c"
    path.write_bytes(text.encode("utf-8-sig"))
    assert load_sources([path], namespace=namespace).f(torch.ones(1)) == 2
    path.write_bytes(text.encode("utf-16"))
    with pytest.raises(ForegradError, match=r"main.c is UTF-16"):
        load_sources([path], namespace=namespace)


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ("int x = y;", r"(?s)do not compile.*inline.c:4:.*int x = y"),
        ("void absent(void); void call(void) { absent(); }", "absent"),
        ('FG_OPERATOR("g(Tensor x, Scalar s) -> Tensor", .loops = loops);', "inline.c:4: .*`float` or `int` for a"),
        ('FG_OPERATOR("g(Tensor x", .loops = loops);', "cannot be read"),
        ('FG_OPERATOR("ns::g(Tensor x) -> Tensor", .loops = loops);', "names a namespace"),
        ('FG_OPERATOR("g(Tensor(a) x) -> Tensor(a)", .loops = loops);', "alias annotation"),
        ('FG_OPERATOR("g(Tensor x) -> int", .loops = loops);', "returns only tensors"),
        ('FG_OPERATOR("g(Tensor x) -> Tensor");', "either `.kernel` or `.loops`"),
        ('FG_OPERATOR("f(Tensor y) -> Tensor", .loops = loops);', "defined twice"),
        ('FG_OPERATOR("taken(Tensor x) -> Tensor", .loops = loops);', "already defined"),
        ('FG_OPERATOR("g(Tensor x) -> Tensor", .loops = loops, .derivatives = "x: gard");', "Did you mean 'grad'"),
        ('FG_OPERATOR("g(Tensor x) -> Tensor", .loops = loops, .derivatives = "x: print(x)");', "is no operator"),
    ],
    ids=itertools.count(),
)
def test_a_wrong_source_changes_nothing(namespace, wrong, message):
    myops = load_inline(scaling(2), namespace=namespace)
    torch.library.define(f"{namespace}::taken", "(Tensor x) -> Tensor")
    with pytest.raises(ForegradError, match=message):
        load_inline(scaling(3) + wrong, namespace=namespace)
    assert myops.f(torch.ones(1)) == 2
    assert not hasattr(myops, "g")


@pytest.mark.parametrize("name", ["aten", "my ops", "a::b", "", "load_library"])
def test_wrong_namespaces(name):
    with pytest.raises(ForegradError, match="cannot be a namespace"):
        load_inline(scaling(2), namespace=name)


def test_a_built_source_needs_no_second_build(namespace, monkeypatch):
    load_inline(scaling("K"), namespace=namespace, flags=["-DK=11"])
    monkeypatch.setattr("foregrad.native.compiler.run", None)
    assert load_inline(scaling("K"), namespace=f"{namespace}2", flags=["-DK=11"]).f(torch.ones(1)) == 11


@pytest.mark.slow
def test_cpp_with_torch_library():
    source = """
        #include <Python.h>
        #include <ATen/ops/add.h>
        #include <torch/library.h>
        at::Tensor twice(const at::Tensor &x) { return at::add(x, x); }
        TORCH_LIBRARY(cpp_tests, m) { m.def("twice(Tensor x) -> Tensor"); }
        TORCH_LIBRARY_IMPL(cpp_tests, CPU, m) { m.impl("twice", twice); }
        PyModuleDef module = {PyModuleDef_HEAD_INIT, "cpp_tests", "its own text"};
        PyMODINIT_FUNC PyInit_cpp_tests() { return PyModule_Create(&module); }
    """
    load_inline(scaling(3, "twice(Tensor x) -> Tensor"), namespace="cpp_tests")
    for _ in range(2):  # torch itself aborts on a second TORCH_LIBRARY for one namespace
        assert load_inline(source, namespace="cpp_tests").twice(torch.ones(1)) == 2
    assert load_inline(source, name="cpp_tests", is_python_module=False).twice(torch.ones(1)) == 2
    assert load_inline(source, name="cpp_tests").__doc__ == "its own text"
    assert load_inline(scaling(3, "twice(Tensor x) -> Tensor"), namespace="cpp_tests").twice(torch.ones(1)) == 3


# Loops from statements


def test_a_loop_of_mixed_types():
    statements = ("vf32 t0 = mul_f32(x1, cast_f64_f32(a0));", "vf32 result = where_f32(x0 & a2, t0, cast_i64_f32(a1));")
    half = DType("bfloat16", 2)
    loop = elementwise.Loop((BOOL, half), (FLOAT64, INT64, BOOL), half, statements)
    fresh, into = elementwise.operator(loop)
    assert elementwise.operator(loop) == (fresh, into)
    mask, x = torch.rand(37) < 0.5, torch.randn(37, 5).bfloat16().T
    expected = torch.where(mask, x * 2, 9)
    assert_close(fresh(mask, x, 2.0, 9, True), expected)
    assert into(mask, x, 2.0, 9, True, x) is None
    assert_close(x, expected)
    assert x._version == 1
    with pytest.raises(RuntimeError, match="operand 1 must be bfloat16"):
        fresh(mask, x.float(), 2.0, 9, True)


def test_a_loop_with_no_compiler(monkeypatch):
    loop = elementwise.Loop((FLOAT64,), (), FLOAT64, ("vf64 result = tanh_f64(neg_f64(x0));",))
    with monkeypatch.context() as patch, pytest.raises(CompilerMissing):
        patch.setenv("CC", "no-compiler")
        elementwise.operator(loop)
    x = torch.randn(21, dtype=torch.float64)
    assert_close(elementwise.operator(loop)[0](x), torch.tanh(-x))
