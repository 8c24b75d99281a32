"""Traces and compiles one call of a function."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from foregrad import torch_private
from foregrad.capture.lifting import Lifting
from foregrad.capture.trace import Trace, trace
from foregrad.capture.tracer import Tracer
from foregrad.errors import Unsupported, at_line
from foregrad.ir.graph import Source
from foregrad.native.compiler import find_compiler
from foregrad.runtime import trees
from foregrad.runtime.guards import Guard
from foregrad.runtime.program import Flat, compile_trace
from foregrad.runtime.state import State
from foregrad.runtime.wrappers import Deduplicate, SyntheticBases


@dataclass(frozen=True)
class Variant:
    state: State | None
    guard: Guard
    run: Flat | None  # None if such calls run eagerly
    results: trees.Tree | None = None  # None if they are a tuple of tensors


@dataclass(frozen=True)
class Request:
    function: Callable[..., Any]
    arguments: trees.Tree | None  # None if they are all positional tensors
    tensors: list[Tensor]
    watches_state: bool  # Dynamo has already made the state into arguments and guards
    caller: Source | None


class _Attempt:
    """One trace. `known` are the tensors that it takes, which start with the arguments; it may reach more."""

    def __init__(
        self, request: Request, known: Sequence[Tensor], wrappers: Sequence[Deduplicate | SyntheticBases]
    ) -> None:
        self.request, self.known = request, known
        self.tracer, self.state = Tracer(), State()
        function: Flat = self._call
        for wrapper in wrappers:
            function = wrapper.before(function)
        try:
            lift = self.tracer.lift
            self.trace: Trace = trace(self.tracer, lambda: function([*map(lift, wrappers[-1].inputs)]), request.caller)
        except BaseException:
            self.state.undo()
            raise

    def _call(self, placeholders: list[Tensor]) -> list[Tensor]:
        request, tracer = self.request, self.tracer
        tracer.lifted |= {id(real): placeholder for real, placeholder in zip(self.known, placeholders, strict=True)}  # type: ignore[misc]
        tracer.reached.clear()
        given = placeholders[: len(request.tensors)]
        call = trees.unflatten(request.arguments, iter(given)) if request.arguments else (given, {})
        roots = [
            request.function,
            *(literal.value for literal in (request.arguments.literals() if request.arguments else ())),
        ]
        with self.state.watching(roots) if request.watches_state else contextlib.nullcontext(), Lifting(tracer):
            result = request.function(*call[0], **call[1])
        afterwards: list[Tensor] = []
        if request.arguments and (trees.flatten(call, afterwards), [*map(id, afterwards)]) != (
            request.arguments,
            [*map(id, given)],
        ):
            raise Unsupported(at_line(request.caller, "changes a list, dict or object among its arguments."))
        results: list[Tensor] = []
        self.results = trees.flatten(result, results)
        for literal in self.results.literals():
            if literal.may_hide_tensors:
                raise Unsupported(
                    at_line(request.caller, f"returns a {type(literal.value).__name__}, which cannot be rebuilt.")
                )
        return results + self.state.take_assignments()


def compile_variant(request: Request) -> Variant:
    find_compiler()  # a backward is built when it is first needed, which is too late to fall back
    attempt = _Attempt(request, request.tensors, [Deduplicate(request.tensors)])
    try:
        return _compile(request, attempt)
    except BaseException:
        attempt.state.undo()
        raise


def _compile(request: Request, attempt: _Attempt) -> Variant:
    tracer, state, traced = attempt.tracer, attempt.state, attempt.trace
    assert tracer.reals is not None
    reached = [real for real in tracer.reals if id(real) in tracer.reached]
    tensors = [*request.tensors, *state.locate(reached)]
    unique, guard = Deduplicate(tensors), Guard(tensors)
    for position, (tensor, info) in enumerate(zip(unique.inputs, traced.inputs, strict=True)):
        guard.assume(position, tensor, info.input)
        if info.data or info.input.written_in_backward:
            guard.written.add(position)
    guard.overlaps = guard.find_overlaps(tensors) if guard.written else []
    bases = SyntheticBases(unique.inputs, guard.overlaps)
    if guard.overlaps:
        state.undo()
        attempt = _Attempt(request, tensors, [unique, bases])
        traced = attempt.trace
    if traced.regions and torch.is_inference_mode_enabled():
        raise Unsupported(at_line(request.caller, "turns grad mode on inside inference mode."))
    run = state.after(unique.after(bases.after(_setting_grad_mode(compile_trace(traced), traced))))
    # The compiled function must not keep this call's tensors alive.
    traced.tracer.forget_reals()
    unique.inputs = bases.inputs = []
    state.settle()
    results = None if attempt.results.is_tuple_of_tensors else attempt.results
    return Variant(state if request.watches_state or state.sources else None, guard, run, results)


def _setting_grad_mode(compiled: Flat, traced: Trace) -> Flat:
    """A function may leave grad mode changed, as a graph does that Dynamo cut inside `no_grad`."""
    final = traced.tracer.leaves_grad_enabled

    def setting(tensors: list[Tensor]) -> list[Tensor]:
        results = compiled(tensors)
        torch_private.set_grad_enabled(final)
        return results

    return compiled if final == traced.grad_enabled else setting
