"""Eager PyTorch is the oracle: a scenario runs once plainly and once compiled, and must observe the same things."""

import contextlib
import json
from unittest import mock

import torch

import foregrad
from foregrad import pipeline
from foregrad.api import direct
from foregrad.capture.variants import variants_of
from foregrad.ir.schedule import Kernel
from foregrad.jit import function
from foregrad.jit.request import Toolchain
from foregrad.plans import program_cache
from foregrad.plans.plan import FusedPlan
from foregrad.saving.traces import TraceReader, TraceWriter, read_symbols, write_symbols

ENTRIES = ("direct", "dynamo")


_handed_over = []  # for each `compiled_graphs` that is open, its list


def sampled(cases, count):
    """CI runs the first of these, and `make long-test` the rest."""
    import pytest  # gpu/without_pytest.py uses this module

    return [case if at < count else pytest.param(case, marks=pytest.mark.long) for at, case in enumerate(cases)]


def strict(target, entry="direct", fallback=False, dynamic=None, **options):
    """Beside ENTRIES, "fx" goes through FX graphs, and "stored" through a saved program's format."""
    options["fallback"] = fallback
    if entry == "dynamo":
        return torch.compile(target, backend="foregrad", dynamic=dynamic, options=options)
    compiler = foregrad.aot_module if isinstance(target, torch.nn.Module) else foregrad.aot_function
    if entry == "stored":
        with mock.patch.object(direct, "toolchain_for", return_value=Toolchain(_plan_after_storing)):
            return compiler(target, dynamic=bool(dynamic), options=options)
    return compiler(target, as_it_is if entry == "fx" else None, dynamic=bool(dynamic), options=options)


def as_it_is(module, examples):
    """A compiler that checks what it is given, and changes nothing."""
    module.graph.lint()
    for node in module.graph.nodes:
        assert "val" in node.meta or node.op == "output"
        is_operator = isinstance(node.target, torch._ops.OpOverload)
        assert not (is_operator and node.target._schema.is_mutable) or node.target is torch.ops.aten.copy_.default
    for graphs in _handed_over:
        graphs.append(module)
    return module


def _plan_after_storing(captured):
    trace, writer = captured.trace, TraceWriter()
    if captured.shells:
        return FusedPlan(trace)
    variants = variants_of(trace)
    for alike in variants.values():
        alike.anticipate()
    encoded, others = json.loads(json.dumps([writer.trace(trace), writer.variants(trace, variants)]))
    reader = TraceReader(read_symbols(write_symbols(trace.symbols)), writer.tables())
    return FusedPlan(stored := reader.trace(encoded), reader.variants(stored, lambda: others))


@contextlib.contextmanager
def compiled_variants():
    """Collects every variant of a function that is compiled."""
    variants, compile_variant = [], function.compile_variant

    def spy(request):
        variants.append(compile_variant(request))
        return variants[-1]

    with mock.patch.object(function, "compile_variant", spy):
        yield variants


def uncached():
    """Every step is compiled anew, and none is stored, so that a test may spy on the compiler or alter it."""
    return mock.patch.multiple(program_cache.ProgramCache, get=lambda *args: None, put=lambda *args: None)


def unrolled():
    """Python's loops stay unrolled, as those do that cannot be rolled."""
    return mock.patch.multiple(FusedPlan, rolls_loops=False, is_cached=False)


@contextlib.contextmanager
def compiled_graphs():
    """Collects the schedule of every graph that is compiled."""
    schedules, fuse = [], pipeline.fuse

    def spy(graph):
        schedules.append(fuse(graph))
        return schedules[-1]

    with (
        mock.patch.object(pipeline, "fuse", spy),
        mock.patch.object(program_cache.ProgramCache, "get", return_value=None),
    ):
        _handed_over.append(schedules)
        try:
            yield schedules
        finally:
            _handed_over.pop()


def steps(schedule):
    return ["kernel" if isinstance(step, Kernel) else step.op for step in schedule.calls]


def compare(want, got, **tolerance):
    if isinstance(want, torch.Tensor):
        default = {"rtol": 1e-4, "atol": 1e-5} if want.dtype == torch.float32 else {}
        torch.testing.assert_close(got.detach(), want.detach(), equal_nan=True, **(tolerance or default))
        assert got.requires_grad == want.requires_grad
    elif isinstance(want, dict):
        assert list(got) == list(want)
        compare(list(want.values()), list(got.values()), **tolerance)
    elif isinstance(want, list | tuple):
        for pair in zip(want, got, strict=True):
            compare(*pair, **tolerance)
    else:
        assert type(got) is type(want) and got == want


def check_scenario(scenario, entry, fallback=False, dynamic=None, **tolerance):
    """The scenario takes the function that compiles. Gives the graphs that were compiled."""
    if entry == "dynamo":
        torch.compiler.reset()
    torch.manual_seed(0)
    want = scenario(lambda target: target)
    torch.manual_seed(0)
    with compiled_graphs() as graphs:
        got = scenario(lambda target: strict(target, entry, fallback, dynamic))
    compare(want, got, **tolerance)
    assert graphs or fallback, "nothing was compiled"
    return graphs


def as_eager(scenario=None, *, entries=ENTRIES, **tolerance):
    """Makes a test of a scenario."""
    if scenario is None:
        return lambda scenario: as_eager(scenario, entries=entries, **tolerance)

    import pytest

    @pytest.mark.parametrize("entry", entries)
    def test(entry):
        check_scenario(scenario, entry, **tolerance)

    return test


directly = as_eager(entries=["direct"])
everywhere = as_eager(entries=[*ENTRIES, "fx", "stored"])
without_dynamo = as_eager(entries=["direct", "fx", "stored"])


def outcome(action):
    """What an action gives, or the word "raised"."""
    try:
        return action()
    except (RuntimeError, IndexError):
        return "raised"


def leaf(*shape, dtype=torch.float32):
    return torch.randn(shape, dtype=dtype, requires_grad=True)
