"""The dtypes and strides of results and gradients are eager's, over OpInfo. Nothing is built: the trace knows them.

`make opinfo` takes every operator in every dtype, and a plain run a seeded slice.
"""

import os
import random
import warnings
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from opinfo_cases import OPERATORS, Case, laid_out, layout_cases
from oracle import ENTRIES, as_eager, check_scenario, strict
from test_opinfo import FALLS_BACK
from torch.nn.utils.parametrizations import weight_norm
from torch.utils._pytree import tree_leaves

import foregrad
from foregrad.capture import probes, shapes
from foregrad.errors import Unsupported
from foregrad.ir.sizes import evaluate
from foregrad.ir.types import FLOAT64
from foregrad.tensor_types import type_of

FULL = bool(os.environ.get("FOREGRAD_TEST_FULL"))
SAMPLES = {True: 12 if FULL else 2, False: 2}  # for float32, and for each other dtype
SLICE = 12
STRICT = {"fallback": False}


def pairs():
    found = [(name, dtype) for name, op in OPERATORS.items() for dtype in sorted(op.supported_dtypes("cpu"), key=str)]
    if not FULL:
        found = random.Random(0).sample([pair for pair in found if pair[1].is_floating_point], SLICE)
    return [pytest.param(name, dtype, id=f"{name}-{str(dtype).removeprefix('torch.')}") for name, dtype in found]


def types_seen(case, tensors):
    """Of the results and the gradients, as text. Tangents are contiguous or have their results' layouts, by turns.

    Eager's engine adds gradients in place or not by their reference counts, and that shows in strides of size 1.
    """
    results = [item for item in tree_leaves(case.function(*tensors)) if isinstance(item, torch.Tensor)]
    roots, leaves = ([tensor for tensor in group if tensor.requires_grad] for group in (results, tensors))
    seen = [(type.dtype, *type[:2]) for type in map(evaluate, map(type_of, results))]
    if roots and leaves:
        layout = torch.contiguous_format if len(case.label) % 2 else torch.preserve_format
        tangents = [torch.ones_like(root, memory_format=layout) for root in roots]
        gradients = filter(torch.is_tensor, torch.autograd.grad(roots, leaves, tangents, allow_unused=True))
        for shape, strides, dtype, *_ in map(evaluate, map(type_of, gradients)):
            seen.append(
                (dtype, shape, [step * (size > 1 and all(shape)) for size, step in zip(shape, strides, strict=True)])
            )
    return repr(seen)


def mismatches(case, varies=True):
    try:
        expected = types_seen(case, case.tensors)
    except Exception:
        return
    # A large call is probed less readily than these small ones.
    for how, dynamic, small in (("static", False, probes.SMALL), ("as if large", varies, 0)):
        traced = foregrad.aot_function(lambda *tensors: types_seen(case, tensors), dynamic=dynamic, options=STRICT)
        shapes._predict_static.cache_clear()
        try:
            with mock.patch.object(probes, "SMALL", small):
                found = traced(*case.tensors)
        except Unsupported as error:
            if not any(reason in str(error) for reason in FALLS_BACK):
                raise
            return
        finally:
            shapes._predict_static.cache_clear()
        if found != expected:
            given = [tuple(type_of(tensor)[:2]) for tensor in case.tensors]
            yield f"{how}, {case.label}\n  given {given}\n  eager {expected}\n  found {found}"


def without_zeros(tensor):
    return tensor if tensor.dtype == torch.bool else tensor.masked_fill_(tensor == 0, 1)


@pytest.mark.parametrize(("name", "dtype"), pairs())
def test_operator(name, dtype):
    count = SAMPLES[dtype == torch.float32]
    with warnings.catch_warnings(action="ignore"):
        cases = [laid_out(case, torch.resolve_conj) for case in layout_cases(OPERATORS[name], dtype, count)]
        if name in ("prod", "masked.prod"):  # with a zero, eager takes a formula that has another layout
            cases = [laid_out(case, without_zeros) for case in cases]
        cases += [case._replace(tensors=[*map(torch.detach, case.tensors)]) for case in cases if count > 2]
        found = [text for case in cases for text in mismatches(case, varies=FULL)]
    assert not found, "\n".join(found)


def any_layout(shape, chance, dtype=torch.float32):
    """Permuted, with gaps or broadcast, and with any stride where the size is 1."""
    strides, step = [0] * len(shape), 1
    for dim in chance.choice([range(len(shape))[::-1], chance.sample(range(len(shape)), len(shape))]):
        kind = chance.choices(["packed", "gap", "broadcast"], [12, 1 + 4 * (shape[dim] == 1), 1])[0]
        strides[dim] = {"packed": step, "gap": 2 * step, "broadcast": 0}[kind]
        step = max(step, strides[dim] * shape[dim] * (shape[dim] > 1))
    return torch.randn(step, dtype=dtype).as_strided(shape, strides).requires_grad_()


# OpInfo has few images for these. The first are run on miniatures, and the last are never probed.
ON_IMAGES = {
    "unary": lambda x, y: (x.sin(), x.clone(), x > 0, x.double(), torch.zeros_like(x), F.gelu(x), x.clamp(0, 1)),
    "binary": lambda x, y: (x * y, x + y[:1, :, :1], y[0, :, :1, :1] - x, torch.where(x > 0, y, x), x / y.double()),
    "masked": lambda x, y: (x.masked_fill(y > 0, 1), torch.addcmul(x[0], y, x), x.lerp(y, 0.3)),
    "joins": lambda x, y: (torch.cat([x, y], 1), torch.stack([x, y]), x.roll(1, 0), x.flip(2), F.pad(x, (1, 1))),
    "views": lambda x, y: (x.flatten(2), x.reshape(1, -1, 1), x[:, None], x[:1].squeeze(0), x.expand(1, *x.shape)),
    "layers": lambda x, y: (F.conv2d(x, y), F.group_norm(x, 1), x.softmax(1), F.adaptive_avg_pool2d(x, 1)),
    "sums": lambda x, y: (x.sum(1), x.mean((2, 3), keepdim=True), y.sum(0, keepdim=True), y.sum(-1, keepdim=True)),
    "parts": lambda x, y: (x[:, :1], y[:, :, 0], F.embedding((x > 0).long() * 0, y[0, 0])),
    "products": lambda x, y: (
        x @ y.mT,
        F.linear(x, y[0, 0], y[0, 0, :, 0]),
        torch.baddbmm(x[0, :, :, :1], x[0], y[0].mT),
    ),
    "attention": lambda x, y: F.scaled_dot_product_attention(x, y, y),
}


@pytest.mark.parametrize("name", ON_IMAGES)
def test_images_in_any_layout(name):
    chance, found = random.Random(name), []
    for number in range(100 if FULL else 1):
        shape = [chance.choice([1, 2, 3, 4]) for _ in range(4)]
        found += mismatches(Case("x" * (number % 2), ON_IMAGES[name], [any_layout(shape, chance) for _ in "xy"]))
    assert not found, "\n".join(found)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("entry", ENTRIES)
def test_as_strided_sees_the_layout_of_an_intermediate(entry, dynamic):
    def scenario(wrap):
        function = wrap(lambda image: image.roll(1, 0).as_strided((4, 3), (5, 1)) * 1.5)
        return [function(torch.randn(2, 3, rows, 4).contiguous(memory_format=torch.channels_last)) for rows in (2, 5)]

    check_scenario(scenario, entry, dynamic=dynamic)


def test_as_strided_falls_back_where_no_kernel_can_be_probed(request):
    request.addfinalizer(shapes._predict_static.cache_clear)
    image = torch.randn(2, 3, 7, 4).contiguous(memory_format=torch.channels_last)
    with mock.patch.multiple(probes, SMALL=0, LARGEST=0):
        with pytest.raises(Unsupported, match="as_strided on a result"):
            strict(lambda x: x.roll(1, 0).sin().as_strided((4, 3), (5, 1)))(image)
        for change in (torch.sin, lambda x: x.contiguous().roll(1, 0), lambda x: x @ x.mT):
            result = strict(lambda x, change=change: change(x).as_strided((4, 3), (5, 1)))(image)
            torch.testing.assert_close(result, change(image).as_strided((4, 3), (5, 1)))


@as_eager(entries=[*ENTRIES, "fx"], rtol=1e-2, atol=1e-2)
def test_weight_norm_in_float16(wrap):
    layer = weight_norm(torch.nn.Linear(8, 8)).half()
    result = wrap(layer)(torch.randn(2, 8).half())
    return result, torch.autograd.grad(result.sum(), [*layer.parameters()])


@as_eager
def test_an_infinite_gradient_reaches_only_the_maximum(wrap):
    x = torch.tensor([[0.0, -1.0], [-2.0, -3.0]]).t().requires_grad_()
    (gradient,) = torch.autograd.grad(wrap(lambda x: x.max().sqrt())(x), x)
    return gradient, gradient.stride()


@as_eager(rtol=2e-2, atol=2e-2)
def test_operators_that_take_another_path_for_a_subclass(wrap):
    def function(x, classes, weight, bias):
        return F.max_pool1d(x.mT, 2), F.one_hot(classes.T, 3), F.linear(x.bfloat16().transpose(0, 1), weight, bias)

    results = wrap(function)(torch.randn(2, 6, 3), torch.eye(2).long(), torch.randn(5, 3).bfloat16(), torch.randn(5))
    return results, [result.stride() for result in results]


@as_eager
def test_gradients_from_several_outputs_are_added_in_eagers_order(wrap):
    x = torch.randn(3, 3, requires_grad=True)
    (gradient,) = torch.autograd.grad(wrap(lambda x: (x.T.sin(), x.cos()))(x), x, [torch.ones(3, 3)] * 2)
    return gradient, gradient.stride()


def test_a_result_of_another_dtype_than_its_rule_says_is_converted():
    x = torch.randn(7, 13)
    with mock.patch.object(probes, "as_probed", lambda type, real: type._replace(dtype=FLOAT64)):
        result = strict(lambda x: x.logcumsumexp(1).sin())(x)
    shapes._predict_static.cache_clear()
    torch.testing.assert_close(result, x.logcumsumexp(1).double().sin())
