import torch
from oracle import leaf

from foregrad.capture.metadata import OutputKind
from foregrad.capture.symbols import Symbols
from foregrad.capture.trace import trace
from foregrad.capture.tracer import Tracer
from foregrad.pipeline import interpret


def traced(function, *inputs):
    tracer = Tracer(Symbols(), {}, interpret)
    return trace(tracer, lambda: function(*map(tracer.lift, inputs)), None)


def test_each_output_is_classified():
    def function(x):
        hidden = x * 2
        return x.sin(), x, x[1:], hidden, hidden.t(), x.cos().view(-1)

    assert [info.kind for info in traced(function, leaf(2, 3)).metadata.outputs] == [
        OutputKind.FRESH,
        OutputKind.INPUT,
        OutputKind.VIEW_OF_INPUT,
        OutputKind.FRESH,
        OutputKind.VIEW_OF_INTERMEDIATE,
        OutputKind.FRESH,  # nothing else shows its memory
    ]


def test_each_input_is_classified():
    def function(untouched, differentiated, unrecorded, unversioned, transposed):
        differentiated[0].mul_(untouched[0])
        with torch.no_grad():
            unrecorded.add_(1)
        unversioned.data.add_(1)
        transposed.t_()
        return []

    inputs = traced(function, leaf(2, 3), leaf(2, 3) + 1, leaf(2), leaf(2), torch.ones(2, 3)).metadata.inputs
    assert [(bool(i.data), bool(i.history), i.bumps_version, bool(i.restrides)) for i in inputs] == [
        (False, False, False, False),
        (True, True, True, False),
        (True, False, True, False),
        (True, False, False, False),
        (False, False, True, True),
    ]


def test_the_graph_is_pure():
    def function(x):
        x.t()[0].add_(1)
        return [x.relu_().clone()]

    operators = {node.op for node in traced(function, torch.ones(2, 3)).forward.nodes}
    assert {op for op in operators if op.startswith("aten")} == {
        "aten.add.Tensor",
        "aten.relu.default",
        "aten.clone.default",
    }
