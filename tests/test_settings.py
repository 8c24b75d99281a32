"""A compiled function follows torch's global flags, and the latest definition of each operator."""

import contextlib
import io
from unittest import mock

import pytest
import torch
from oracle import ENTRIES, as_eager, compare, compiled_variants, leaf, outcome, strict
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import foregrad
from foregrad import torch_compat

pytestmark = pytest.mark.cpu_only


@contextlib.contextmanager
def medium_precision():
    torch.set_float32_matmul_precision("medium")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision("highest")


FLAGS = {
    "attention": lambda: sdpa_kernel(SDPBackend.MATH),
    "mkldnn": lambda: torch.backends.mkldnn.flags(False, None, None, None),
    "nnpack": lambda: torch.backends.nnpack.flags(False),
    "precision": medium_precision,
}


@pytest.mark.parametrize("entry", ENTRIES)
def test_each_flag_has_its_own_variant(entry):
    torch.compiler.reset()
    step, x = strict(lambda x: x.sin(), entry), torch.ones(2)
    with compiled_variants() as variants:
        for flag in [contextlib.nullcontext, *FLAGS.values()] * 2:
            with flag():
                step(x)
    assert len(variants) == 1 + len(FLAGS)


@as_eager
def test_the_attention_backend_decides_the_layout(wrap):
    step, x = wrap(lambda x: F.scaled_dot_product_attention(x, x, x)), torch.randn(1, 3, 2, 4).transpose(1, 2)
    usual = step(x).stride()
    with sdpa_kernel(SDPBackend.MATH):
        assert step(x).stride() != usual
        return usual, step(x).stride()


@as_eager
def test_mkldnn_decides_the_layout_of_a_convolution(wrap):
    step, seen = wrap(lambda x, w: F.conv3d(x, w)), []
    x, w = torch.randn(2, 4, 3, 3, 3).to(memory_format=torch.channels_last_3d), torch.randn(4, 4, 2, 2, 2)
    for flag in (contextlib.nullcontext, FLAGS["mkldnn"], contextlib.nullcontext):
        with flag():
            seen.append(((result := step(x, w)), result.stride()))
    return seen


@pytest.mark.slow
@as_eager(entries=["direct"])
def test_the_attention_backend_decides_the_second_derivative(wrap):
    step, x = wrap(lambda x: F.scaled_dot_product_attention(x, x, x)), leaf(1, 3, 2, 4)

    def second():
        result = step(x.transpose(1, 2))
        (slope,) = torch.autograd.grad(result.square().sum(), x, create_graph=True)
        return result.stride(), torch.autograd.grad(slope.square().sum(), x)

    usual = outcome(second)
    with sdpa_kernel(SDPBackend.MATH):
        return usual, second()


def test_matmuls_are_atens_where_it_may_use_bfloat16():
    def operators():
        with compiled_variants() as variants:
            compare(x @ x, strict(lambda x: x @ x)(x))
        return [name for name, _ in variants[0].made_from[1].programs[0].operators.values()]

    x = torch.ones(8, 8)
    with mock.patch.object(torch_compat.operators, "multiplies_bfloat16", lambda: True):
        usual = operators()
        with medium_precision():
            assert operators() == ["aten.mm.default"]
        assert operators() == usual


def test_a_function_that_asks_for_more_precision_inside_falls_back():
    def exact(x):
        torch.set_float32_matmul_precision("highest")
        result = x @ x
        torch.set_float32_matmul_precision("medium")
        return result

    x = torch.randn(64, 64)
    with medium_precision(), pytest.warns(foregrad.FallbackWarning, match="raises the precision"):
        assert foregrad.aot_function(exact)(x).equal(exact(x))


def observe(step):
    result = step(x := leaf(4))
    return result, torch.autograd.grad(result.sum(), x)


@as_eager
def test_a_custom_op_gets_other_rules(wrap):
    @torch.library.custom_op("test_settings::head", mutates_args=())
    def head(x: torch.Tensor) -> torch.Tensor:
        return x[: count[0]] * 2

    def rules(length, slope):
        count[0] = length
        head.register_fake(lambda x: x.new_empty(length))
        head.register_autograd(lambda ctx, tangent: F.pad(tangent * slope, (0, 4 - length)))

    count, step, seen = [0], wrap(lambda x: head(x).sin()), []
    for length, slope in ((2, 2), (2, 5), (3, 5)):
        rules(length, slope)
        seen.append(observe(step))
    return seen


@as_eager
def test_a_library_defines_an_operator_again(wrap):
    step, seen = wrap(lambda x: torch.ops.test_settings.tail(x).sin()), []
    for start in (1, 2):
        with torch.library._scoped_library("test_settings", "FRAGMENT") as library:
            library.define("tail(Tensor x) -> Tensor")
            library.impl("tail", lambda x, start=start: x[start:] * 2, "CPU")
            torch.library.register_fake("test_settings::tail", lambda x, start=start: x[start:] * 2, lib=library)
            torch.library.register_autograd(
                "test_settings::tail", lambda ctx, tangent, start=start: F.pad(tangent, (start, 0)), lib=library
            )
            seen.append(observe(step))
    return seen


@as_eager
def test_a_composite_operator_gets_another_body(wrap):
    step, seen = wrap(lambda x: torch.ops.test_settings.bend(x) + 1), []
    with torch.library._scoped_library("test_settings", "FRAGMENT") as definitions:
        definitions.define("bend(Tensor x) -> Tensor")
        for body in (torch.sin, torch.cos):
            with torch.library._scoped_library("test_settings", "IMPL") as library:
                library.impl("bend", body, "CompositeImplicitAutograd")
                seen.append(observe(step))
    return seen


@as_eager
def test_a_derivative_goes_away_with_its_library(wrap):
    class Steep(torch.autograd.Function):
        forward, backward = staticmethod(lambda ctx, x: x.sin()), staticmethod(lambda ctx, tangent: tangent * 7)

    step = wrap(lambda x: torch.ops.test_settings.wave(x) + 1)
    with torch.library._scoped_library("test_settings", "FRAGMENT") as definitions:
        definitions.define("wave(Tensor x) -> Tensor")
        definitions.impl("wave", torch.sin, "CompositeImplicitAutograd")
        library = torch.library.Library("test_settings", "IMPL")
        library.impl("wave", Steep.apply, "AutogradCPU")
        first = observe(step)
        del library
        return first, observe(step)


def test_an_operator_that_was_never_traced_makes_nothing_compile_again():
    before = torch_compat.redefinitions
    with torch.library._scoped_library("test_settings", "FRAGMENT") as library:
        library.define("unused(Tensor x) -> Tensor")
        library.impl("unused", torch.sin, "CPU")
    assert torch_compat.redefinitions == before


def test_a_function_without_custom_operators_outlives_their_definitions():
    plain, custom = strict(torch.sin), strict(lambda x: torch.ops.test_settings.turn(x))
    with torch.library._scoped_library("test_settings", "FRAGMENT") as definitions, compiled_variants() as variants:
        definitions.define("turn(Tensor x) -> Tensor")
        for body in (torch.sin, torch.cos):
            with torch.library._scoped_library("test_settings", "IMPL") as library:
                library.impl("turn", body, "CompositeImplicitAutograd")
                compare([body(x := torch.ones(3)), x.sin()], [custom(x), plain(x)])
    assert len(variants) == 3
    foregrad.save(plain, file := io.BytesIO())
    compare(x.sin(), foregrad.load(io.BytesIO(file.getvalue()))(x))
