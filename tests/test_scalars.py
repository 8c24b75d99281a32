"""A number is rounded to a tensor's dtype where eager rounds it, and nowhere else."""

import contextlib
import functools

import pytest
import torch
import torch.nn.functional as F
from oracle import as_eager, compiled_variants, strict

from foregrad import torch_compat
from foregrad.table.loader import builtin_table

LENGTH = 256  # ATen's vector loops leave no tail, which would round more often
USUAL = {"min_val": -8, "max_val": 8, "threshold": 4, "reduction": 0, "correction": 1, "dim": None}
# ATen rounds inside these, or forms their terms in another order.
INEXACT = ("aten.lerp.", "aten.huber_loss.", "aten.smooth_l1_loss.", "addmm", "norm")


def with_number(name, place, x, y, number):
    """The operator on x, and on y if it takes more tensors."""
    op, tensors, args, kwargs = torch_compat.operator_named(name), [x, y, y], [], {}
    for parameter in op._schema.arguments:
        if parameter.name == place:
            item = number
        elif "Tensor" in str(parameter.type):
            item = {"mask": y > 0, "grad_output": y, "target": x * 0}.get(parameter.name)
            item = tensors.pop(0) if item is None else item
        else:
            item = USUAL.get(parameter.name, parameter.default_value if parameter.has_default_value() else 1)
        kwargs.update({parameter.name: item}) if parameter.kwarg_only else args.append(item)
    return torch_compat.callable_for(name, args)(*args, **kwargs)


def takes_number(name, parameter):
    is_wrapped = parameter.name == "other" and name in [f"aten.{own}.Tensor" for own in ("add", "sub", "mul", "div")]
    return is_wrapped or parameter.type.base in ("Scalar", "float")


def table_calls(dtype):
    return {
        f"{name}({parameter.name})": functools.partial(with_number, name, parameter.name)
        for name, entry in builtin_table().operators.items()
        for parameter in entry.schema.parameters
        if dtype in entry.dtypes and takes_number(name, parameter)
    }


CALLS = table_calls("float32") | {
    "arange": lambda x, y, number: torch.arange(number, 9, number, dtype=x.dtype)[:4].double(),
    "addmm": lambda x, y, number: torch.addmm(x[:8], x[:8].diag(), (y[:8] > 0).to(x).diag(), beta=number, alpha=number),
    "norm": lambda x, y, number: F.layer_norm(x.view(-1, 32), (32,), eps=number),
    "full": lambda x, y, number: torch.full_like(x, number).double(),
    "scalar_tensor": lambda x, y, number: x.double() - torch.scalar_tensor(number, dtype=x.dtype),
    "where": lambda x, y, number: torch.where(y > 0, number, y).double(),
    "pad": lambda x, y, number: F.pad(x, (1, 1), value=number).double(),
    "scatter": lambda x, y, number: x.view(-1, 32).scatter(0, (y[:32] > 0).long()[None], number).double(),
    "index_add": lambda x, y, number: x.view(-1, 32).index_add(0, torch.arange(8), y.view(-1, 32), alpha=number),
    "float32 tensor": lambda x, y, number: torch.stack([x * (own := torch.tensor(number)), own * x, x + own, x > own]),
}


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


# In each dtype one of the numbers rounds up, and the other down.
@pytest.mark.parametrize(("number", "varies"), [(0.9, False), slow(1.7, False), slow(0.9, True)])
@pytest.mark.parametrize("dtype", [torch.bfloat16, slow(torch.float16), slow(torch.float32)], ids=str)
def test_every_fused_operator_at_its_number(dtype, number, varies):
    def function(x, y, numbers):
        return {name: call(x, y, numbers[name]) for name, call in CALLS.items()}

    torch.manual_seed(0)
    at = torch.tensor(number, dtype=dtype)
    near = torch.stack([at, at.nextafter(at * 2), at.nextafter(at * 0)])
    x, y = torch.randn(2, LENGTH).to(dtype)
    x[:48] = torch.cat([near, -near]).repeat(8)
    args = torch.nn.Parameter(x, False), torch.nn.Parameter(y, False), dict.fromkeys(CALLS, number)  # sizes stay
    with compiled_variants() as variants:
        expected, results, close = function(*args), strict(function, dynamic=varies)(*args), 2 * torch.finfo(dtype).eps
    symbols = variants[0].made_from[0].trace.symbols
    assert not varies or len(symbols.readings.keys() - symbols.replacements.keys()) > len(CALLS) // 2
    for name in CALLS:
        error = close if dtype == torch.float32 or name.startswith(INEXACT) else 0
        torch.testing.assert_close(
            results[name], expected[name], rtol=error, atol=error, equal_nan=True, msg=f"{name}: {{}}".format
        )


@pytest.mark.parametrize(
    ("dtype", "number"),
    [(torch.int8, 200), slow(torch.uint8, -3), slow(torch.int32, 2.5), slow(torch.int64, 2**53 + 1)],
    ids=str,
)
def test_every_fused_operator_on_integers_at_a_number_that_they_or_a_float_cannot_hold(dtype, number):
    x = (int(number) + torch.arange(-2, 2)).repeat(LENGTH // 4).to(dtype)
    y, calls, expected = torch.randint(1, 4, (LENGTH,)).to(dtype), table_calls(str(dtype).removeprefix("torch.")), {}
    for name, call in calls.items():
        with contextlib.suppress(RuntimeError):
            expected[name] = call(x, y, number)
    results = strict(lambda x, y: {name: calls[name](x, y, number) for name in expected})(x, y)
    assert len(results) > 20
    for name in expected:
        torch.testing.assert_close(results[name], expected[name], equal_nan=True, msg=f"{name}: {{}}".format)


@as_eager
def test_a_bound_that_bfloat16_cannot_hold_keeps_the_gradient(wrap):
    x = torch.full((64,), 0.9, dtype=torch.bfloat16, requires_grad=True)
    wrap(lambda x: F.hardtanh(x, -0.9, 0.9))(x).sum().backward()
    return x.grad
