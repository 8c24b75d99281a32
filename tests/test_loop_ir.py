"""Every pass on the loop IR keeps what a kernel computes."""

from unittest import mock

import pytest
import torch
from loop_interpreter import interpret
from oracle import compare

from foregrad import pipeline
from foregrad.backends.cpu import kernels, loops, transposes
from foregrad.capture.symbols import Symbols
from foregrad.capture.trace import trace
from foregrad.capture.tracer import Tracer
from foregrad.ir.types import FLOAT32, FLOAT64
from foregrad.ir.verify import InvalidGraph
from foregrad.kernel import ir
from foregrad.kernel.verify import verify
from foregrad.passes.decompose import decompose
from foregrad.tensor_types import to_torch_dtype

pytestmark = pytest.mark.cpu_only

# Each with the shapes of its arguments, and a word of the last pass's text that shows the case to be met.
CASES = {
    "tiles": (lambda x, y: x.exp() + y, [(75,), (75,)], "begin"),
    "a kept value": (lambda x: (x.sin() * 3).softmax(1), [(3, 21)], "kept"),
    "unrolling": (lambda x: x.tanh().sum(1), [(2, 45)], "_3 = tanh"),
    "a row in each lane": (lambda x: x.exp().softmax(0), [(5, 11)], "kept"),
    "columns": (lambda x: (x.amax(1), (x * x).amax(0), x.sum(0) / 2), [(17, 9)], "columns"),
    "one total": (lambda x: x.abs().sum().sqrt(), [(70,)], "partial"),
    "a total of rows' totals": (lambda x: x.amax(1).sum(), [(6, 9)], "first_lanes(1)"),
    "a value that rows repeat": (lambda x, y: (z := y.neg(), x * z), [(3, 10), (10,)], "i0 == 0"),
    "a counter": (lambda x: x + torch.arange(10), [(3, 10)], "iota"),
    "blocks of rows": (lambda x, y: x + y.t(), [(19, 21), (21, 19)], "first_row"),
    "blocks of lanes": (lambda x, y: (x.t() * x.t().sum(1, True) + y).t() * x, [(17, 32), (32, 17)], "transpose"),
    "a gather": (lambda x: x[torch.tensor([2, 0, 2])] * 2, [(3, 20)], "index("),
    "a scatter": (lambda x, y: x.index_add_(0, torch.tensor([1, 0, 1]), y), [(2, 20), (3, 20)], "owner"),
    "bfloat16": (lambda x: (x.bfloat16() * 3).float().sin(), [(13,)], "bfloat16("),
}


@pytest.fixture(autouse=True)
def small_kernels_get_every_pass():
    with (
        mock.patch.multiple(kernels, TILE=32, WORK_PER_THREAD=1, MIN_UNROLLED=1),
        mock.patch.multiple(transposes, TILE=16, MIN_ELEMENTS=1, MIN_CHUNK=1),
        mock.patch.object(loops, "SERIAL_ELEMENTS", 64),
    ):
        yield


def schedule_for(function, inputs):
    tracer = Tracer(Symbols(enabled=False), {}, pipeline.interpret)

    def traced():
        results = function(*map(tracer.lift, inputs))
        return [*results] if isinstance(results, tuple) else [results]

    return pipeline.schedule_of(decompose(trace(tracer, traced, None).forward))


def run(schedule, inputs, stage):
    """Gives the results, and the text of the functions that ran."""
    memory, texts = {value: x.flatten() for value, x in zip(schedule.graph.inputs, inputs, strict=True)}, []
    for step in schedule.calls:
        if not hasattr(step, "nest"):
            memory[step.output] = step.args[0].flatten()  # a constant
            continue
        for value in step.stored - memory.keys():
            memory[value] = torch.ones(value.type.extent, dtype=to_torch_dtype(value.type.dtype))
        functions = [*kernels.passes(step, 16, {})]
        interpret(function := functions[min(stage, len(functions) - 1)], memory, threads=3)
        texts.append(repr(function))
    places = ((value.type, *schedule.views.get(value, (value, 0))) for value in schedule.graph.outputs)
    return [memory[root].as_strided(type.shape, type.strides, offset) for type, root, offset in places], "".join(texts)


@pytest.mark.parametrize("name", CASES)
def test_each_pass(name):
    function, shapes, word = CASES[name]
    inputs = [torch.randn(shape) for shape in shapes]
    schedule, want = schedule_for(function, inputs), function(*map(torch.clone, inputs))
    for stage in range(6):
        got, text = run(schedule, inputs, stage)
        compare([*want] if isinstance(want, tuple) else [want], got)
    assert word in text, text


def test_the_printer():
    (kernel,) = schedule_for(lambda x: x.sum(1), [torch.ones(3, 5)]).calls
    assert repr(next(kernels.passes(kernel, 16, {}))).splitlines() == [
        "def kernel():",
        "    for i0 in rows[0:3]:",
        "        total1 = accumulator(add)",
        "        for i1 in walk[0:5]:",
        "            t2 = in0[i0 * 5 + i1]",
        "            total1 add= t2",
        "        t3 = finish(total1)",
        "        t4 = float32(t3)",
        "        out1[i0] = t4",
    ]


X, Y, WIDE = ir.Var("x", FLOAT32), ir.Var("y", FLOAT32), ir.Var("wide", FLOAT64)
INPUT = ir.Place(ir.Buffer(None, FLOAT32, 0))
FAULTS = {
    "not defined": [ir.Loop((), (ir.Load(X, INPUT),)), ir.Let(Y, X)],
    "defined twice": [ir.Load(X, INPUT), ir.Load(ir.Var("x", FLOAT32), INPUT)],
    "is no total": [ir.Load(X, INPUT), ir.Accumulate(X, "add", X)],
    "differ in type": [ir.Load(X, INPUT), ir.Load(WIDE, INPUT), ir.Let(Y, ir.Op("add", (X, WIDE), FLOAT32))],
    "an input is written": [ir.Load(X, INPUT), ir.Store(INPUT, X)],
}


@pytest.mark.parametrize("fault", FAULTS)
def test_the_verifier(fault):
    with pytest.raises(InvalidGraph, match=fault):
        verify(ir.Function((*FAULTS[fault],), ()))
