"""A size that varies passes for an int, and sends a function down the path that eager takes."""

import copy
import fractions
import numbers

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from oracle import ENTRIES, leaf
from test_dynamic_shapes import count_compilations, over_shapes
from torch.utils.checkpoint import checkpoint


def is_int(x):
    rows, columns = x.shape
    found = (
        rows,
        x.size(1),
        *x.size(),
        x.stride(0),
        x.numel(),
        x.shape[1:][0],
        rows * columns // 2,
        torch.sym_max(rows, 2),
    )
    return x * sum(isinstance(size, int) + isinstance(size, numbers.Integral) for size in found)


def matches(x):
    match x.shape:
        case (int(), int()):
            return x * isinstance(x.shape[0] / 2, float)
    return x


class InBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.rows = x.shape[0]
        return x * isinstance(ctx.rows, int)

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.rows * isinstance(grad.shape[1], int)


def in_inner_backward(x):
    y = x.sin()
    return torch.autograd.grad(InBackward.apply(y).square().sum(), y, create_graph=True)[0]


library = torch.library.Library("plain_sizes", "DEF")
library.define("is_int(Tensor x) -> Tensor")
library.impl("is_int", lambda x: x * isinstance(x.shape[0], int), "CompositeImplicitAutograd")

ASKS_THE_KIND = {
    "isinstance": is_int,
    "match": matches,
    "comparison": lambda x: x * ((x.shape[0] > 1) is True) * isinstance(x.shape[0] == 1, bool),
    "custom Function": InBackward.apply,
    "inner backward": in_inner_backward,
    "operator in Python": torch.ops.plain_sizes.is_int,
    "distribution": lambda x: x * isinstance(torch.distributions.Normal(x, 1, False).batch_shape[0], int),
    "copy": lambda x: x * copy.deepcopy(x.shape)[0] * copy.copy(x.shape[1]),
    "floor division": lambda x: x * (x.shape[0] // 0.1) + x.shape[1] % 0.7,
    "checkpoint": lambda x: checkpoint(lambda x: is_int(x).sin(), x, use_reentrant=False),
    "vmap": torch.vmap(lambda row: row * isinstance(row.shape[0], int)),
}
NEEDS_THE_VALUE = {
    "text": lambda x: x * len(f"{x.shape[0]} {x.shape[1]!r} {x.numel():d} {x.shape}"),
    "key": lambda x: x * {5: 1, 7: 2}.get(x.shape[0], 3),
    "methods": lambda x: x * (n := x.shape[0]).bit_length() * sum(divmod(n, 2)) * ~n * hasattr(n, "real"),
    "other numbers": lambda x: x * float(x.shape[0] * fractions.Fraction(1, 3)),
    "numpy": lambda x: x * len(repr([np.prod(x.shape), np.float32(0.1) * x.shape[0], x.shape[0] * np.int8(2)])),
    "complex": lambda x: (x * (x.shape[0] * 1j)).imag,
}


@pytest.mark.parametrize("name", ASKS_THE_KIND)
def test_asking_for_the_kind_of_a_size_compiles_once(name):
    assert count_compilations(over_shapes(ASKS_THE_KIND[name]), "direct") == 1


@pytest.mark.parametrize("name", NEEDS_THE_VALUE)
def test_using_the_value_of_a_size(name):
    count_compilations(over_shapes(NEEDS_THE_VALUE[name], [(5, 6), (33, 6)]), "direct")


@pytest.mark.parametrize("entry", ENTRIES)
def test_dropout_is_eagers(entry):
    """Out of training it returns its input. In training it rounds its scale to the dtype."""

    def function(x):
        y = x * 2
        F.dropout(y, training=False).add_(1)
        return F.dropout(y.bfloat16(), 0.1).float()

    def scenario(wrap):
        return [wrap(function)(leaf(rows, 9)) for rows in (40, 7)]

    count_compilations(scenario, entry)
