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
from torch.nn.utils.rnn import pack_padded_sequence, pad_sequence
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

import foregrad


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


@pytest.mark.parametrize(
    ("kind", "options", "is_packed"),
    [
        ("RNN", {"nonlinearity": "relu", "dropout": 0.5}, False),
        pytest.param("RNN", {"dropout": 0.5, "bias": False}, True, marks=pytest.mark.slow),
        pytest.param("GRU", {"dropout": 0.5, "batch_first": True}, False, marks=pytest.mark.slow),
        pytest.param("LSTM", {"dropout": 0.5, "bidirectional": True}, False, marks=pytest.mark.slow),
        pytest.param("LSTM", {"dropout": 0.5, "proj_size": 2}, True, marks=pytest.mark.slow),
        pytest.param("LSTM", {}, False, marks=pytest.mark.slow),
    ],
)
def test_recurrent_layers(kind, options, is_packed):
    def scenario(wrap):
        layer, seen = getattr(torch.nn, kind)(3, 4, 2, **options), []
        compiled = wrap(layer)
        for size in (4, 5):
            x = torch.randn((size, 2, 3) if layer.batch_first else (2, size, 3))
            x = pack_padded_sequence(x, [2] * (size - 1) + [1]) if is_packed else x
            results = [item for item in tree_leaves(compiled(x)) if item is not None and item.requires_grad]
            loss = sum(result.square().sum() for result in results)
            seen.append(
                (results, [result.stride() for result in results], torch.autograd.grad(loss, [*layer.parameters()]))
            )
        return seen

    count_compilations(scenario, "direct")


def with_a_write(first, second):
    """Shows whether the two share memory."""
    first.add_(1)
    return second


# For symbolic sizes torch has other versions of these, in Python.
REPLACED = {
    "attention": lambda x: F.scaled_dot_product_attention(*[x[None]] * 3, dropout_p=0.5),
    "broadcast_tensors": lambda x: with_a_write(y := x * 2, torch.broadcast_tensors(y, x[0])[0]),
    "matmul": lambda x: torch.stack([x, x * 2], 1).transpose(0, 1) @ x.t() + x @ x[0] + x.t()[None].mT @ x[1, :, None],
    "one_hot": lambda x: F.one_hot(x.argmax(1), 6) * x,
    "pad_sequence": lambda x: pad_sequence([x, x[1:]], padding_value=0.5, padding_side="left"),
    "stft": lambda x: torch.istft(
        torch.stft(x, 4, window=(hann := torch.hann_window(4)), return_complex=True), 4, window=hann
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", REPLACED)
def test_an_operator_that_torch_replaces(name):
    count_compilations(over_shapes(REPLACED[name], [(5, 6), (7, 6)]), "direct")


def test_a_size_that_is_stored_or_returned_is_an_int():
    class Remembers(torch.nn.Module):
        def forward(self, x):
            self.rows, self.shape, self.label = x.shape[0], x.shape, [x.shape[0] / 2, x.shape[0] > 5]
            self.part = slice(1, x.shape[0])
            return x * 2, self.part

    def scenario(wrap):
        compiled = wrap(module := Remembers())
        return [
            (compiled(leaf(rows, 3)), repr([module.rows, module.shape, module.label, module.part]))
            for rows in (6, 9, 7)
        ]

    assert count_compilations(scenario, "direct") == 1


class Branches(torch.nn.Module):
    def forward(self, x, count):
        return ((x * 2 if x.shape[0] > 4 and x.is_contiguous() else x.sin()).squeeze(1) * count / x.shape[1],)


@pytest.mark.parametrize("dynamic", [False, True])
def test_an_exported_graph_refuses_what_it_was_not_traced_for(dynamic):
    model, x = Branches(), torch.randn(6, 3)
    exported, _ = foregrad.aot_export_module(model, (x, 2), trace_joint=False, dynamic_shapes=dynamic)
    varied = [(torch.randn(9, 5), 2), (x, 3)]
    refused = [(x[:3], 2), (torch.randn(6, 1), 2), (x[0], 2), (torch.randn(3, 6).t(), 2), *varied * (not dynamic)]
    for module in (exported, copy.deepcopy(exported)):
        for args in [(x, 2), *varied * dynamic]:
            torch.testing.assert_close(module(*args), model(*args))
        for args in refused:
            with pytest.raises(foregrad.ForegradError, match=r"needs .*arg[01]_1"):
                module(*args)
    torch.testing.assert_close(torch.fx.symbolic_trace(exported)(x, 2), model(x, 2))
