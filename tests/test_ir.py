import ast

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import compiled_graphs, leaf, strict

from foregrad.ir import prims, sizes
from foregrad.ir.formula_text import reader
from foregrad.ir.graph import Graph, Node, Scalar, Value
from foregrad.ir.printer import print_graph
from foregrad.ir.sizes import Scope, Undecided, compare, evaluate
from foregrad.ir.types import BOOL, FLOAT32, TensorType, dense_strides
from foregrad.ir.verify import InvalidGraph, verify

SCOPE = Scope()
n, m = SCOPE.symbol("n", 5, lowest=2), SCOPE.symbol("m", 7, lowest=2)


def value(*shape, dtype=FLOAT32):
    return Value(TensorType(shape, dense_strides(shape), dtype))


def test_sizes_have_a_normal_form():
    assert (n + 1) * (n - 1) == n * n - 1
    assert n * m == m * n
    assert n - n == 0 and type(n - n) is int
    assert (4 * n * m + 8 * n) // (2 * n) == 2 * m + 4
    assert (6 * n) % 3 == 0
    assert repr(2 * n * m - n + 3) == "2*m*n - 1*n + 3"


def test_outside_a_trace_only_what_can_be_proved_is_decided():
    assert n * m > n and n + 1 > 2 and not n < 2
    assert compare("==", n, 1) is False
    with pytest.raises(Undecided):
        _ = n < m


FORMULAS = st.recursive(
    st.sampled_from(["n", "m", "1", "2", "6"]),
    lambda inner: st.one_of(
        st.builds("({} {} {})".format, inner, st.sampled_from("+-*"), inner),
        st.builds("({} {} {})".format, inner, st.sampled_from(["//", "%"]), st.sampled_from(["2", "n", "(n + m)"])),
    ),
    max_leaves=8,
)


@settings(derandomize=True, max_examples=200, deadline=None)
@given(FORMULAS, st.integers(1, 50), st.integers(1, 50))
def test_sizes_evaluate_and_print_as_their_formula(formula, n_value, m_value):
    bindings = {"n": n_value, "m": m_value}
    size = eval(formula, {"n": n, "m": m})
    assert evaluate(size, bindings) == eval(formula, dict(bindings)) == eval(repr(size), dict(bindings))


def test_types_take_symbolic_sizes():
    type = value(n, m, 4).type
    assert (type.strides, type.nbytes) == ((4 * m, 4, 1), 16 * n * m)


def test_printed_graph():
    x, y, total = value(n, 3), value(n, 3), value(n, 1)
    nodes = Node("prim.mul", (x, Scalar(float("inf"), FLOAT32)), (y,)), Node("prim.sum", (y, (1,)), (total,))
    graph = Graph((x,), nodes, (total,))
    verify(graph)
    assert print_graph(graph).splitlines() == [
        "def graph(",
        '    v0: "float32[n, 3]",',
        "):",
        '    v1: "float32[n, 3]" = prim.mul(v0, float("inf"))',
        '    v2: "float32[n, 1]" = prim.sum(v1, [1])',
        "    return [v2]",
    ]


def test_real_graphs_print_as_python_with_their_source_lines():
    def model(x, w):
        h = torch.nn.functional.dropout(x @ w, 0.5) + torch.tensor([1.0, 2.0])
        h[0] = 1
        return h.sort(0).values.sum()

    with compiled_graphs() as graphs:
        strict(model)(torch.randn(3, 4), leaf(4, 2)).backward()
    for schedule in graphs:
        ast.parse(repr(schedule.graph))
    assert f"# backward, 'test_ir.py' line {model.__code__.co_firstlineno + 1}" in repr(graphs[1].graph)


@pytest.mark.parametrize(
    ("make", "problem"),
    [
        (lambda x: Node("prim.neg", (value(2),), (value(2),)), "before it is defined"),
        (lambda x: Node("prim.neg", (x,), (x,)), "defines a value again"),
        (lambda x: Node("prim.nope", (x,), (value(2),)), "no primitive"),
        (lambda x: Node("prim.neg", (x,), (value(3),)), "does not broadcast"),
        (lambda x: Node("prim.lt", (x, x), (value(2),)), "wrong dtype"),
        (lambda x: Node("prim.add", (x, Scalar(True, BOOL)), (value(2),)), "one computing type"),
        (lambda x: Node(prims.WHERE, (x, x, x), (value(2),)), "not bool"),
        (lambda x: Node("prim.sum", (x, (0,)), (value(2),)), "wrong output type"),
    ],
)
def test_verifier_rejects(make, problem):
    x = value(2)
    with pytest.raises(InvalidGraph, match=problem):
        verify(Graph((x,), (make(x),), ()))


@pytest.mark.parametrize(
    "text",
    [
        "-4*s0*s1 + 8*s0 - 1 + ((s1 + 1) // (2))*((s0) % (3))",
        "(not ((((s0) << (2)) | (((s1) >> (1)) ^ (s0 & 3))) <= ((2) ** (s0))))",
        "(repr(((float(s0)) / (-inf))) == '-0.0')",
        "max(1, min(math.ceil(math.pow(s1, 0.5)), abs(round(s2, None))))",
        "((s2).is_integer() != (nan >= nan))",
        " + ".join(["s0"] * 1500),
    ],
    ids=range(6),
)
def test_a_formula_means_what_python_says(text):
    values = {"s0": 5, "s1": 33, "s2": -7.25}
    assert repr(reader(text)(values)) == repr(eval(text, dict(sizes.FUNCTIONS), values))


@pytest.mark.parametrize("text", ["print(s0)", "s0.real", "[s0]", "s0 @ s0", "2 @ s0"])
def test_other_python_is_no_formula(text):
    with pytest.raises(ValueError, match="no formula"):
        reader(text)
