"""A variant: the compiled form of a function for one kind of call."""

import contextlib
import functools
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

import torch
from torch import Tensor

from foregrad import torch_compat
from foregrad.capture.subclasses import Shell, shell_of, with_parts
from foregrad.capture.symbols import Symbols
from foregrad.capture.trace import Trace
from foregrad.errors import CompilerMissing, MemoryBudgetError, Unsupported
from foregrad.ir.sizes import Undecided
from foregrad.jit.compiling import compiling
from foregrad.jit.request import Capture, Request, capture
from foregrad.jit.rewinding import with_rewinding
from foregrad.jit.runtime_wrapper import write_call
from foregrad.native.compiler import find_compiler
from foregrad.plans.handover import HandoverPlan
from foregrad.plans.plan import Plan
from foregrad.runtime import trees
from foregrad.runtime.guards import Guard
from foregrad.runtime.transforms import guard_inside_transforms, run_inside_transforms
from foregrad.runtime.wrappers import Flat
from foregrad.state.guard import Call, State

log = logging.getLogger(__name__)
Result = TypeVar("Result")
_SPENT = (
    "Trying to backward through the graph a second time. The compiled function has called backward itself, which freed "
    "its saved tensors. Give that call retain_graph=True."
)


@dataclass(frozen=True)
class Variant:
    state: State | None
    guard: Guard
    run: Flat | None  # None if such calls run eagerly
    results: trees.Tree | None = None  # None if they are a tuple of tensors
    shells: Sequence[Shell | None] = ()  # for each tensor, if any is a wrapper
    made_from: tuple[Capture, Plan] | None = None
    shapes: Sequence[tuple[int, ...]] = ()  # of the arguments, if it is tried before a variant that takes them too

    @property
    def is_bare(self) -> bool:
        """Whether it maps plain tensors to a tuple of them, and never gives a call up."""
        may_miss = not self.made_from or self.made_from[1].trace.symbols.measured
        return self.run is not None and self.results is None and not (self.shells or may_miss)

    @property
    def has_only_aten(self) -> bool:
        """Whether it holds however custom operators are defined."""
        tracer = self.made_from and self.made_from[1].trace.tracer
        return bool(tracer and not tracer.has_custom_operators)

    def inputs(self, arguments: list[Tensor], call: Call) -> list[Tensor] | None:
        """All the tensors that it takes, or None if it was compiled for other Python state."""
        if self.state:
            if (fetched := self.state.fetch(arguments, call)) is None:
                return None
            arguments = arguments + fetched
        if not self.shells:
            return arguments
        return with_parts(arguments) if [*map(shell_of, arguments)] == self.shells else None


def compile_variant(request: Request) -> Variant:
    if not request.toolchain.for_fx:
        find_compiler()  # a backward is built when it is first needed, which is too late to fall back
    name = f"{request.caller.file}:{request.caller.line}" if request.caller else "a function"
    with compiling(name), request.stack.at(0) if request.stack else contextlib.nullcontext():
        return with_capture(request, functools.partial(_planned, request))


def _planned(request: Request, captured: Capture) -> Variant:
    try:
        return assemble(captured, request.toolchain.plan(captured))
    except MemoryBudgetError:
        if not (tracer := captured.trace.tracer) or tracer.checkpoints_time or not tracer.has_scans:
            raise
    request = replace(request, checkpoints_time=True)
    return with_capture(request, functools.partial(_planned, request))


def with_capture(request: Request, finish: Callable[[Capture], Result]) -> Result:
    """If symbols are in the way of tracing or of `finish`, both are tried again without any."""
    symbols = Symbols(has_integers=any(label is not None for labels in request.labels for label in labels))
    try:
        return _finished(capture(request, symbols), finish)
    except (Unsupported, Undecided) as error:
        if not symbols.in_use or isinstance(error, CompilerMissing):
            raise
        log.info("Compiling for this call's sizes alone. %s", error, exc_info=error.__cause__)
    return _finished(capture(request, Symbols(enabled=False)), finish)


def _finished(captured: Capture, finish: Callable[[Capture], Result]) -> Result:
    result = finish(captured)
    if captured.trace.tracer:
        captured.trace.tracer.forget_reals()
    return result


def assemble(captured: Capture, plan: Plan) -> Variant:
    traced, state, guard, results = captured.trace, captured.state, captured.guard, captured.results
    guard.assume(traced, plan.conditions)
    run = _marking_spent(with_rewinding(_call_of(plan), traced), traced)
    run = _setting_grad_mode(_leaving_inference(run, traced), traced)
    run = guard.unique.after(captured.bases.after(run))
    if captured.forms:
        guard, run = guard_inside_transforms(guard, captured.forms[0]), run_inside_transforms(run, captured.forms[1])
    return Variant(
        state, guard, run, None if results.is_tuple_of_tensors else results, captured.shells, (captured, plan)
    )


def _call_of(plan: Plan) -> Flat:
    first = write_call(plan)
    if not isinstance(plan, HandoverPlan):
        return first

    @functools.cache
    def second() -> Flat:
        with compiling("a forward whose logits have a gradient of their own"):
            return write_call(plan.plain())

    def call(tensors: list[Tensor]) -> list[Tensor]:
        # A checkpoint around the call must get the same saved tensors when it repeats it.
        return (second() if plan.is_in_vain or torch_compat.has_saved_tensor_hooks() else first)(tensors)

    return call


def _marking_spent(compiled: Flat, traced: Trace) -> Flat:
    """As in eager, those results require grad, and another backward through them raises."""

    def marking(tensors: list[Tensor]) -> list[Tensor]:
        results, marked = compiled(tensors), dict[int, Tensor]()
        for position, sources in traced.spent.items():
            if id(result := results[position]) not in marked:
                marked[id(result)] = torch_compat.with_failing_backward(result, [tensors[at] for at in sources], _SPENT)
            results[position] = marked[id(result)]
        return results

    return marking if traced.spent else compiled


def _leaving_inference(compiled: Flat, traced: Trace) -> Flat:
    """A function that turns inference mode off may make a tensor, such as a cache, that training later saves."""

    def leaving(tensors: list[Tensor]) -> list[Tensor]:
        with torch.inference_mode(False), torch.no_grad():
            return compiled(tensors)

    return leaving if traced.tracer and traced.tracer.leaves_inference else compiled


def _setting_grad_mode(compiled: Flat, traced: Trace) -> Flat:
    """A function may leave grad mode changed, as a graph does that Dynamo cut inside `no_grad`."""
    initial, final = traced.grad_enabled

    def setting(tensors: list[Tensor]) -> list[Tensor]:
        results = compiled(tensors)
        torch_compat.set_grad_enabled(final)
        return results

    return compiled if final == initial else setting
