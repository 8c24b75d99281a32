"""`foregrad.ops.Library`: operators registered from Python."""

import gc
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch.autograd import forward_ad, gradcheck, gradgradcheck
from torch.utils._python_dispatch import TorchDispatchMode

import foregrad
from foregrad.errors import ForegradError
from foregrad.toolkit.registration import Library


@pytest.fixture
def lib():
    with Library("libtest") as library:
        yield library


def keep_input(ctx, inputs, output):
    ctx.save_for_backward(inputs[0])
    ctx.save_for_forward(inputs[0])
    ctx.scale = inputs[-1]


def slope(ctx, grad, *_):
    return grad * 3 * ctx.scale * ctx.saved_tensors[0] ** 2


def define_cube(lib, backward=True, jvp=None):
    lib.define("cube(Tensor x, *, float scale=2.0) -> Tensor")
    lib.impl("cube", lambda x, scale=2.0: torch.from_numpy(np.asarray(x.contiguous().numpy() ** 3 * scale)))
    lib.impl("cube", lambda x, scale=2.0: x.new_empty(x.shape), "Meta")
    if backward:
        lib.backward("cube", slope, setup_context=keep_input, jvp=jvp)


def cube_in_place(x, scale=2.0):
    x.numpy()[...] = x.numpy() ** 3 * scale
    return x


def double(*shape):
    return torch.randn(*shape, dtype=torch.float64, requires_grad=True)


def test_each_key_has_its_kernel(lib):
    op = lib.define("which(Tensor x) -> Tensor")
    lib.define("which.twice(Tensor x, Tensor y) -> Tensor")
    lib.impl("which.twice", lambda x, y: torch.tensor(4))
    lib.impl(op, lambda x: torch.tensor(1))
    lib.impl("which", "SparseCPU")(lambda x: torch.tensor(2))
    lib.impl("libtest::which", key="Meta")(lambda x: torch.tensor(3))
    x = torch.eye(2)
    assert [lib.which(x), lib.which(x.to_sparse()), lib.which(x.to("meta")), lib.which(x, x)] == [1, 2, 3, 4]
    assert lib.which is torch.ops.libtest.which and op is lib.which.default


def test_operators_outlive_the_object():
    library = Library("libtest")
    define_cube(library)
    del library
    gc.collect()
    assert torch.ops.libtest.cube(torch.tensor(2.0)) == 16
    with Library("libtest") as other:
        define_cube(other)


def test_a_fallback_reaches_only_the_librarys_operators_without_a_kernel(lib):
    with Library("libtest") as other:
        define_cube(other)
        for name in ("early", "own", "generic"):
            lib.define(f"{name}(Tensor x) -> Tensor")
        lib.impl("early", lambda x: x + 1)
        lib.impl("own", lambda x: torch.tensor(-1), "SparseCPU")
        lib.impl("generic", lambda x: torch.tensor(-2), "CompositeExplicitAutograd")

        @lib.fallback("SparseCPU")
        def densely(op, x, **kwargs):
            return op(x.to_dense(), **kwargs)

        define_cube(other)
        lib.define("late(Tensor x, *, int n) -> Tensor")
        lib.impl("late", lambda x, n: x + n)
        x = torch.eye(2).to_sparse()
        assert [lib.early(x).sum(), lib.late(x, n=2).sum(), lib.own(x), lib.generic(x)] == [6, 10, -1, -2]
        with pytest.raises(NotImplementedError, match="SparseCPU"):
            other.cube(x)


@pytest.mark.parametrize("key", ["CPU", "CompositeImplicitAutograd"])
def test_raw_writes_bump_versions(lib, key):
    lib.define("clear(Tensor(a!) x, Tensor(b!)[] more, Tensor read, Tensor(c!)? maybe=None, *, Tensor(d!) out) -> ()")

    @lib.impl("clear", key=key)
    def clear(x, more, read, maybe=None, *, out):
        for tensor in (x, *more, out):
            tensor.numpy()[...] = 0

    x, a, b, read, out = (torch.ones(3) for _ in range(5))
    loss = (torch.ones(3, requires_grad=True) * b).sum()
    lib.clear(x[1:], [a, b], read, out=out)
    assert [tensor._version for tensor in (x, a, b, read, out)] == [1, 1, 1, 0, 1]
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    with torch.inference_mode():
        lib.clear(x, [], read, out=torch.ones(3))
    assert x._version == 2


def test_derivatives_of_every_kind(lib):
    define_cube(lib, jvp=slope)
    x = double(4)
    assert gradcheck(lambda x: lib.cube(x, scale=0.5), x, check_forward_ad=True)
    assert gradgradcheck(lib.cube, x, check_fwd_over_rev=True)
    x = x.detach()
    torch.testing.assert_close(torch.func.jvp(lib.cube, (x,), (x,))[1], 6 * x**3)

    def total(x):
        return (lib.cube(x) ** 2).sum()

    grad = torch.func.grad
    torch.testing.assert_close(grad(lambda x: grad(total)(x).sum())(x), 120 * x**4)
    torch.testing.assert_close(torch.func.hessian(total)(x), torch.diag(120 * x**4))
    with pytest.raises(ForegradError, match="forward mode inside forward mode"):
        torch.func.jacfwd(torch.func.jacfwd(total))(x)


def test_a_missing_derivative_raises(lib):
    define_cube(lib, backward=False)
    x = torch.randn(3)
    result = lib.cube(x.clone().requires_grad_())
    with pytest.raises(ForegradError, match="libtest::cube has no backward"):
        result.sum().backward()
    with pytest.raises(ForegradError, match="no backward"):
        torch.func.grad(lambda x: lib.cube(x).sum())(x)
    define_cube(lib)
    with pytest.raises(ForegradError, match="no forward derivative"):
        torch.func.jvp(lib.cube, (x,), (x,))
    with pytest.raises(ForegradError, match="no forward derivative"):  # the tangent belongs to an outer level
        torch.func.jvp(lambda x: torch.func.grad(lambda y: (y * lib.cube(x)).sum())(x), (x,), (x,))
    with forward_ad.dual_level(), torch.no_grad():
        torch.testing.assert_close(lib.cube(x), 2 * x**3)
        with pytest.raises(ForegradError, match="no forward derivative"):
            lib.cube(forward_ad.make_dual(x, x))


@pytest.mark.parametrize("returns", ["Tensor(a!)", "()"])
def test_a_written_argument_gets_a_new_history(lib, returns):
    lib.define(f"cube_(Tensor(a!) x, float scale=2.0) -> {returns}")
    lib.impl("cube_", lambda x: [cube_in_place(x), None][returns == "()"])

    def function(x):
        y = x * 1
        assert lib.cube_(y[1:]) is not y
        return y

    x = double(4)
    with pytest.raises(ForegradError, match="no backward"):
        function(x).sum().backward()
    lib.backward("cube_", slope, setup_context=keep_input, jvp=slope)
    assert gradcheck(function, x, check_forward_ad=True) and gradgradcheck(function, x)
    before = x.detach().clone()
    with pytest.raises(ForegradError, match="leaf that requires grad"):
        lib.cube_(x)
    assert torch.equal(x, before)


def test_lists_optionals_and_keyword_tensors_are_differentiated(lib):
    lib.define("mix(Tensor[] xs, int[] n, Tensor? unused=None, *, Tensor by) -> (Tensor[], int)")
    lib.impl("mix", lambda xs, n, unused=None, *, by: ([x * by for x in xs], n[0]))

    @lib.backward("mix", setup_context=lambda ctx, inputs, output: ctx.save_for_backward(inputs[3], *inputs[0]))
    def _(ctx, grads, _):
        by, *xs = ctx.saved_tensors
        assert ctx.needs_input_grad == ([True, True], [False], False, True)
        return [grad * by for grad in grads], None, None, sum(grad * x for grad, x in zip(grads, xs, strict=True))

    assert gradcheck(lambda a, b, by: tuple(lib.mix([a, b], [7], by=by)[0]), (double(2), double(2), double(2)))
    lib.backward("mix", lambda ctx, grads, _: (grads,))
    with pytest.raises(ForegradError, match="for each of: xs, n, unused, by"):
        lib.mix([double(2)], [7], by=double(2))[0][0].sum().backward()


def test_a_composite_is_differentiated_through_its_calls(lib):
    lib.define("square(Tensor x) -> Tensor")
    lib.impl("square", lambda x: x * x, "CompositeImplicitAutograd")
    assert gradcheck(lib.square, double(3), check_forward_ad=True)
    with pytest.raises(ForegradError, match="CompositeExplicitAutograd"):
        lib.backward("square", slope)


def behind_dynamo(function):
    torch.compiler.reset()
    return torch.compile(function, backend="foregrad", fullgraph=True, options={"fallback": False})


def direct(function):
    return foregrad.aot_function(function, options={"fallback": False})


@pytest.mark.parametrize("compile", [behind_dynamo, direct])
def test_compiles(lib, compile):
    define_cube(lib)
    lib.define("cube_(Tensor(a!) x, float scale=2.0) -> Tensor(a!)")
    lib.impl("cube_", cube_in_place)
    lib.impl("cube_", lambda x, scale=2.0: x, "Meta")
    lib.backward("cube_", slope, setup_context=keep_input)

    def step(x, state):
        lib.cube_(state)
        return (lib.cube_(lib.cube(x.sin(), scale=0.5) + 1) * state).sum()

    seen = []
    for function in (step, compile(step)):
        x, state = torch.linspace(-1, 1, 6, requires_grad=True), torch.linspace(1, 2, 6)
        loss = function(x, state)
        seen.append((loss, state, state._version > 0, *torch.autograd.grad(loss, x)))
    torch.testing.assert_close(*seen)


@pytest.mark.parametrize("compile", [behind_dynamo, direct])
def test_compiled_without_a_backward_raises(lib, compile):
    define_cube(lib, backward=False)
    compiled, x = compile(lambda x: lib.cube(x).sum()), torch.ones(3)
    assert compiled(x) == 6
    with pytest.raises(RuntimeError, match="no backward"):
        compiled(x.requires_grad_()).backward()


def test_a_compiled_function_follows_a_new_definition(lib):
    define_cube(lib)
    compiled, x = direct(lambda x: lib.cube(x) + 1), torch.ones(3, requires_grad=True)
    assert compiled(x).tolist() == [3, 3, 3]
    lib.define("cube(Tensor x) -> Tensor")
    for key in ("CPU", "Meta"):
        lib.impl("cube", lambda x: x.sum(), key)
    lib.backward("cube", lambda ctx, grad: grad.expand(3))
    assert compiled(x) == 4 and torch.autograd.grad(compiled(x), x)[0].tolist() == [1, 1, 1]


def test_defining_again_replaces(lib):
    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            self.schema = str(op._schema)
            return op(*args, **kwargs or {})

    define_cube(lib)
    x = torch.ones(2, requires_grad=True)
    packet, overload, raw = lib.cube, lib.cube.default, lib.cube.default.op
    with Watch():
        pending = lib.cube(x)
    with Library("libtest") as again:
        again.define("cube(Tensor x, int n) -> Tensor")
        with pytest.raises(NotImplementedError):
            again.cube(x, 1)
        again.impl("cube", lambda x, n: x + n)
        lib.close()
        gc.collect()
        assert [call(x, 4).sum() for call in (again.cube, packet, overload, raw)] == [10] * 4
        with Watch() as watch:
            overload(x, 4)
        assert watch.schema == "libtest::cube(Tensor x, int n) -> Tensor"
        assert torch.autograd.grad(pending.sum(), x)[0].tolist() == [6, 6]
    for call in (packet, overload):
        with pytest.raises(ForegradError, match="no longer defined"):
            call(x, 4)
    with pytest.raises(RuntimeError):
        raw(x, 4)
    assert not hasattr(torch.ops.libtest, "cube") and not hasattr(again, "cube")
    with pytest.raises(ForegradError, match="closed"):
        again.define("f(Tensor x) -> Tensor")


def test_closing_leaves_another_librarys_overload(lib):
    define_cube(lib)
    with Library("libtest") as other:
        other.define("cube.number(int n) -> int")
        other.impl("cube.number", lambda n: n**3, "CompositeExplicitAutograd")
        assert lib.cube(2) == 8
    assert lib.cube.overloads() == ["default"] and lib.cube(torch.tensor(1.0)) == 2


def test_a_process_ends_cleanly_with_a_library_open():
    script = (
        "import torch; from foregrad.toolkit.registration import Library; lib = Library('open')\n"
        "for _ in range(2): lib.define('f(Tensor(a!) x) -> ()'); lib.impl('f', lambda x: None); lib.f(torch.ones(1))"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda lib: lib.define("cube(Tensr x) -> Tensor"), "'Tensr' is not a type. Did you mean 'Tensor'"),
        (lambda lib: lib.define("cube(tensor[] x) -> Tensor"), "Did you mean 'Tensor'"),
        (lambda lib: lib.define("cube(Tensor x, double y) -> Tensor"), "Did you mean 'float'"),
        (lambda lib: lib.define("cube(Tensor x)"), "Write it like"),
        (lambda lib: lib.define(""), "Write it like"),
        (lambda lib: lib.define("cube"), "Write it like"),
        (lambda lib: lib.define("cube(Tensor x, Tensor x) -> Tensor"), "Two arguments are named 'x'"),
        (lambda lib: lib.define("cube(int n=1, Tensor x) -> Tensor"), "Move it up"),
        (lambda lib: lib.define("cube(Tensor x, ...) -> Tensor"), "Use a list"),
        (lambda lib: lib.define("cube(Tensor(a!) x) -> Tensor(b!)"), "aliases no argument"),
        (lambda lib: lib.define("aten::cube(Tensor x) -> Tensor"), "Leave out 'aten::'"),
        (lambda lib: lib.define("name(Tensor x) -> Tensor"), "Rename"),
        (lambda lib: lib.define("cube.op(Tensor x) -> Tensor"), "Rename"),
        (lambda lib: lib.impl("cub", abs), "Did you mean 'cube'"),
        (lambda lib: lib.backward("cub", abs), "Did you mean 'cube'"),
        (lambda lib: lib.cub, "Did you mean 'cube'"),
        (lambda lib: lib.impl("cube", abs, "cpu"), "Did you mean 'CPU'"),
        (lambda lib: lib.fallback(abs, "SparseCUP"), "Did you mean 'SparseC"),
        (lambda lib: lib.impl("cube", abs, "Autograd"), "Library.backward"),
        (lambda lib: lib.impl("cube", 3), "not a function"),
        (lambda lib: Library("my ops"), "not a name"),
        (lambda lib: Library("aten"), "torch's own"),
        (lambda lib: Library("load_library"), "torch's own"),
    ],
)
def test_a_mistake_is_explained_and_changes_nothing(lib, mistake, message):
    define_cube(lib)
    with pytest.raises(ForegradError, match=message):
        mistake(lib)
    assert lib.cube(torch.tensor(1.0)) == 2


def test_another_owners_operator_is_not_replaced(lib):
    with torch.library._scoped_library("libtest", "FRAGMENT") as stock:
        stock.define("theirs(Tensor x) -> Tensor")
        with pytest.raises(ForegradError, match="not by a Library"):
            lib.define("theirs(Tensor x) -> Tensor")
