"""A guard's lines mean the same in C as in Python. conftest.py has every other test use both forms."""

import sys
import types

import pytest
import torch
from oracle import compiled_variants, strict

from foregrad.state.native_guard import NoSteps, native_guard
from foregrad.state.reads import Line, are_distinct

CONDITIONS = [
    *("tensors is call", "tensors is not call", "type(tensors) is list", "not tensors", "tensors", "call in tensors"),
    *("call not in tensors", "tensors[0] is call", "len(tensors) == 2", "call.real is call", "(*tensors,) == (1, 2)"),
    *("(it := tensors[0]) is call or equal(it, call)", "distinct(tensors, call, tensors[0])", "tensors[:1]"),
    *("keys.isdisjoint(names)", "table[call] is call"),
]
GIVEN = [([], 1), ([1, 2], 1), ([1.0], 1), (None, None), ({0: "a"}, "b"), (torch.ones(2), 3)]


def outcome(function, *args):
    try:
        return function(*args)
    except Exception as error:
        return type(error)


@pytest.mark.parametrize("condition", CONDITIONS)
def test_each_form_of_condition(condition):
    scope = {"equal": lambda a, b: a == b, "distinct": are_distinct, "names": (0, 1)}
    scope |= {"table": types.MappingProxyType({1: 1, 3: 4}), "keys": {1: 2}.keys()}
    native = native_guard([Line(condition, ""), Line("v1 = str(call)", "", False)], "(v1, 2)", scope)
    python = eval(f"lambda tensors, call: (str(call), 2) if ({condition}) else None", scope)
    assert [outcome(native, *given) for given in GIVEN] == [outcome(python, *given) for given in GIVEN]


@pytest.mark.parametrize("last", ["True", "False", "v1.missing"])
def test_it_keeps_no_reference(last):
    thing = object()
    native = native_guard([Line("type(v1 := tensors[0]) is object", ""), Line(last, "")], "(v1,)", {})
    before = sys.getrefcount(thing)
    for _ in range(5):
        outcome(native, [thing], None)
    assert sys.getrefcount(thing) == before


def test_an_interrupt_gets_through():
    def interrupt():
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        native_guard([Line("stop()", "")], "1", {"stop": interrupt})([], None)


def test_other_statements_stay_in_python():
    with pytest.raises(NoSteps):
        native_guard([Line("call.x = 1", "", False)], "1", {})


def test_a_module_in_steady_use_is_guarded_in_c():
    model = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.LeakyReLU(0.1))
    compiled, x = strict(model), torch.randn(4, 3)
    with compiled_variants() as variants:
        for _ in range(3):
            compiled(x)
        assert not hasattr(variants[0].state._check, "__code__")
        model[1] = torch.nn.Tanh()
        torch.testing.assert_close(compiled(x), model(x))
