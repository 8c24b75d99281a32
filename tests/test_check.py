"""`foregrad.ops.check` passes sound operators, and says what is wrong with broken ones."""

import numpy as np
import pytest
import torch

from foregrad.errors import ForegradError
from foregrad.toolkit.check import check
from foregrad.toolkit.registration import Library

EVERYTHING = "schema, shape rule, layouts, reverse derivative, forward derivative."


@pytest.fixture
def lib():
    with Library("checktest") as library:
        yield library


def define(lib, kernel=torch.sin, schema="(Tensor x) -> Tensor", meta=None, backward=None, jvp=None):
    """Each rule is a function of the gradient or tangent, and of the first argument."""

    def keep(ctx, inputs, output):
        ctx.save_for_backward(inputs[0])
        ctx.save_for_forward(inputs[0])

    def rule(function):
        return function and (lambda ctx, grad, *_: function(grad, ctx.saved_tensors[0]))

    lib.define(f"f{schema}")
    lib.impl("f", kernel)
    if meta:
        lib.impl("f", meta, "Meta")
    if backward:
        lib.backward("f", rule(backward), setup_context=keep, jvp=rule(jvp))
    return lib.f


def cosine(grad, x):
    return grad * x.cos()


def write_raw(x):
    x.detach().numpy()[...] += 1


def as_if_contiguous(x):
    return x.as_strided((x.numel(),), (1,)).view(x.shape).sin()


VIEW, IN_PLACE = "(Tensor(a) x) -> Tensor(a)", "(Tensor(a!) x) -> Tensor(a!)"
BROKEN = {
    "writes to 'x', which the schema does not": {"kernel": lambda x: x.sin_().clone()},
    "writes to 'x', which": {"kernel": write_raw, "schema": "(Tensor x) -> ()"},
    "writes to 'xs'": {"kernel": lambda xs: write_raw(xs[1]), "schema": "(Tensor[] xs) -> ()"},
    "result shares memory with 'x'": {"kernel": lambda x: torch.from_numpy(x.numpy()[...])},
    "result 1 shares memory with result 0": {
        "kernel": lambda x: ((y := x.sin()), y[...]),
        "schema": "(Tensor x) -> (Tensor, Tensor)",
    },
    "never shares its memory": {"kernel": torch.clone, "schema": VIEW},
    "version counter of its own": {"kernel": lambda x: torch.from_numpy(x.numpy()), "schema": VIEW},
    "declared to be 'x', but is another": {"kernel": lambda x: x.sin_().clone(), "schema": IN_PLACE},
    "gives the result the shape": {"meta": lambda x: x.new_empty(x.numel())},
    "gives the result the dtype": {"meta": lambda x: torch.empty_like(x, dtype=torch.float16)},
    "gives the result the strides": {"meta": lambda x: x.new_empty(x.shape)},
    "shape rule raises IndexError": {"meta": lambda x: x.new_empty(x.shape[7])},
    "other values than with contiguous": {"kernel": as_if_contiguous},
    "reverse derivative for 'x' is wrong": {"backward": lambda grad, x: grad * x.cos() * 1.002},
    "the reverse derivative for 'x' is": {"backward": lambda grad, x: None},
    "reverse derivative for 'x' raises TypeError": {"backward": lambda grad, x: grad * "cos"},
    "forward derivative for 'x' is wrong": {"backward": cosine, "jvp": lambda tangent, x: tangent * x.sin()},
}


@pytest.mark.parametrize("problem", BROKEN)
def test_a_broken_operator_is_caught(lib, problem):
    op = define(lib, **BROKEN[problem])
    with pytest.raises(ForegradError, match=problem) as caught:
        check(op, [torch.randn(3), torch.randn(3)] if "xs" in problem else torch.randn(3, 4))
    assert "has 1 problem:" in str(caught.value)


def test_made_examples_find_every_problem_and_tell_each_once(lib):
    op = define(lib, as_if_contiguous, meta=torch.empty_like, backward=lambda grad, x: grad * x.cos().abs())
    with pytest.raises(ForegradError, match="has 4 problems") as caught:
        check(op)
    assert all(word in str(caught.value) for word in ("the strides", "the dtype", "other values", "reverse derivative"))


def test_made_examples_vary_the_defaults(lib):
    schema = "(Tensor x, *, Scalar beta=1) -> Tensor"
    op = define(lib, lambda x, beta=1: (x * beta).sin(), schema, backward=cosine)
    assert "reverse derivative." in check(op, torch.randn(3))
    with pytest.raises(ForegradError, match=r"(?s)reverse derivative.*beta=0\.375"):
        check(op)


def test_a_backward_that_assumes_a_contiguous_gradient_is_caught(lib):
    op = define(lib, backward=lambda grad, x: grad.as_strided(x.shape, x.stride()) * x.cos())
    with pytest.raises(ForegradError, match="reverse derivative"):
        check(op, torch.randn(5))


def test_stock_registrations_that_are_silently_wrong_are_caught():
    with torch.library._scoped_library("checkstock", "FRAGMENT") as stock:
        stock.define("bump(Tensor(a!) x) -> ()")
        stock.impl("bump", write_raw, "CPU")
        stock.define("sine(Tensor x) -> Tensor")
        stock.impl("sine", lambda x: torch.from_numpy(np.sin(x.detach().numpy())), "CPU")
        with pytest.raises(ForegradError, match="without bumping its version counter"):
            check("checkstock::bump", torch.randn(3))
        with pytest.raises(ForegradError, match="reverse derivative for 'x' is wrong"):
            check("checkstock::sine", torch.randn(3))


def test_a_custom_op_with_a_wrong_derivative_fails_where_opcheck_passes():
    @torch.library.custom_op("checkcustom::triple", mutates_args=())
    def triple(x: torch.Tensor) -> torch.Tensor:
        return x * 3

    triple.register_fake(lambda x: x * 3)
    triple.register_autograd(lambda ctx, grad: grad * 3)
    x = torch.randn(3, requires_grad=True)
    with pytest.warns(UserWarning, match="jvp silently gives zeros"):
        assert check(triple, x).endswith("reverse derivative. Not checked: forward derivative.")
    triple.register_autograd(lambda ctx, grad: grad * 2)
    torch.library.opcheck(triple, (x,), test_utils=("test_schema", "test_autograd_registration", "test_faketensor"))
    with pytest.raises(ForegradError, match="reverse derivative"):
        check(triple, x)


def test_a_sound_operator_passes(lib):
    assert check(define(lib, meta=torch.sin, backward=cosine, jvp=cosine)).endswith(EVERYTHING)
    assert check(define(lib), torch.ones(2, 2)).endswith("checked: shape rule, reverse derivative, forward derivative.")


@pytest.mark.parametrize("refuses_double", [False, True])
def test_single_precision_kernels_are_judged_fairly(lib, refuses_double):
    def kernel(x):
        assert not refuses_double or x.dtype == torch.float32
        return x.float().sin().to(x.dtype)

    assert "forward derivative." in check(define(lib, kernel, backward=cosine, jvp=cosine))
    with pytest.raises(ForegradError, match="reverse derivative"):
        check(define(lib, kernel, backward=lambda grad, x: 1.1 * cosine(grad, x)), torch.randn(8))


def test_derivatives_can_be_skipped(lib):
    op = define(lib, torch.round, backward=lambda grad, x: grad)
    with pytest.raises(ForegradError, match="reverse derivative"):
        check(op, torch.randn(4))
    assert "Not checked: shape rule, reverse" in check(op, torch.randn(4), derivatives=False)


@pytest.mark.parametrize(
    "name", ["relu.default", "add_.Tensor", "mm.default", "split.Tensor", "cat.default", "log.default", "sort.default"]
)
def test_atens_pass_on_made_examples(name):
    if name == "split.Tensor" and torch.__version__ < "2.12":
        pytest.skip("torch 2.11 has no shape rule for splitting an empty tensor, and `check` rightly says so")
    assert check(f"aten::{name}").endswith(EVERYTHING)


def test_atens_pass_on_awkward_examples():
    aten = torch.ops.aten
    assert check(aten.relu.default, torch.tensor([[0.0, 1.0], [-1.0, 0.0]])).endswith(EVERYTHING)
    assert check(aten.reshape, torch.randn(3, 4).t(), [12]).endswith(EVERYTHING)
    assert EVERYTHING in check(aten.native_layer_norm, torch.randn(3, 4), [4], torch.randn(4), None, eps=1e-5)
    assert EVERYTHING in check(aten.sin.default, torch.randn(3, dtype=torch.complex64))
    assert "passed" in check(aten.pow.Tensor_Tensor, torch.randn(3, 4), torch.randn(4))
    assert "passed" in check(aten.add.out, torch.randn(3, 4), torch.randn(3, 4), out=torch.empty(0))
    assert "passed" in check(aten.relu.default, torch.randn(3, 4).to_sparse())
    assert "passed" in check(aten.bernoulli.default, torch.rand(3, 4), derivatives=False)


def test_a_packet_checks_each_overload(lib):
    define(lib)
    lib.define("f.pair(Tensor x, Tensor y) -> Tensor")
    lib.impl("f.pair", lambda x, y: y)
    assert "f.pair was not checked" in check(lib.f, torch.randn(2))
    with pytest.raises(ForegradError, match=r"(?s)f\.pair.*shares memory with 'y'"):
        check(lib.f)


def test_the_examples_and_the_generator_are_left_alone():
    x, y = torch.randn(3, 4), torch.randn(4, requires_grad=True)
    before, state = x.clone(), torch.get_rng_state()
    check(torch.ops.aten.mul_.Tensor, x, y)
    assert torch.equal(x, before) and (x._version, x.requires_grad, y.grad) == (0, False, None)
    assert torch.equal(state, torch.get_rng_state())


def test_misuse_is_explained(lib):
    op = define(lib, lambda x: x.view(11, 13).clone())
    with pytest.raises(ForegradError, match=r"(?s)rejected every example.*Pass arguments.*\[11, 13\]"):
        check(op)
    with pytest.raises(ForegradError, match="rejected the example"):
        check(op, torch.ones(143), 1)
    with pytest.raises(ForegradError, match="Did you mean aten::relu"):
        check("aten::rellu")
    with pytest.raises(ForegradError, match="not an operator"):
        check(torch.relu)
