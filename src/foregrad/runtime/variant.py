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


def compile_variant(request: Request) -> Variant:
    find_compiler()  # a backward is built when it is first needed, which is too late to fall back
    state = State()
    try:
        return _compile(request, state)
    except BaseException:
        state.undo()
        raise


def _compile(request: Request, state: State) -> Variant:
    traced, results = _trace(request, state, request.tensors, [Deduplicate(request.tensors)])
    # Only now is it known which other tensors the function reaches, and which ones it writes.
    tracer = traced.tracer
    tensors = [*request.tensors, *state.locate(real for real in tracer.reals or () if id(real) in tracer.reached)]
    unique, guard = Deduplicate(tensors), Guard(tensors, traced)
    bases = SyntheticBases(unique.inputs(tensors), guard.overlaps)
    if guard.overlaps:
        state.undo()
        traced, results = _trace(request, state, tensors, [unique, bases])
    if traced.regions and torch.is_inference_mode_enabled():
        raise Unsupported(at_line(request.caller, "turns grad mode on inside inference mode."))
    run = state.after(unique.after(bases.after(_setting_grad_mode(compile_trace(traced), traced))))
    traced.tracer.forget_reals()
    state.settle()
    is_stateful = request.watches_state or state.sources
    return Variant(state if is_stateful else None, guard, run, None if results.is_tuple_of_tensors else results)


def _trace(
    request: Request, state: State, known: Sequence[Tensor], wrappers: Sequence[Deduplicate | SyntheticBases]
) -> tuple[Trace, trees.Tree]:
    """`known` are the tensors that the function takes, starting with its arguments. It may reach more."""
    tracer, result_trees = Tracer(), []

    def flat(placeholders: list[Any]) -> list[Tensor]:
        tracer.lifted |= {id(real): placeholder for real, placeholder in zip(known, placeholders, strict=True)}
        tracer.reached.clear()
        results: list[Tensor] = []
        result_trees.append(trees.flatten(_call(request, state, tracer, placeholders[: len(request.tensors)]), results))
        for literal in result_trees[0].literals():
            if literal.may_hide_tensors:
                problem = f"returns a {type(literal.value).__name__}, which cannot be rebuilt on each call."
                raise Unsupported(at_line(request.caller, problem, "Return tensors, or plain containers of them."))
        return results + state.take_assignments()

    function: Flat = flat
    inputs = known
    for wrapper in wrappers:
        function, inputs = wrapper.before(function), wrapper.inputs(inputs)
    return trace(tracer, lambda: function([*map(tracer.lift, inputs)]), request.caller), result_trees[0]


def _call(request: Request, state: State, tracer: Tracer, placeholders: list[Tensor]) -> Any:
    tree = request.arguments or trees.flatten((tuple(placeholders), {}), [])
    args, kwargs = trees.unflatten(tree, iter(placeholders))
    roots = [request.function, *(literal.value for literal in tree.literals())]
    with state.watching(roots) if request.watches_state else contextlib.nullcontext(), Lifting(tracer):
        result = request.function(*args, **kwargs)
    afterwards: list[Tensor] = []
    if trees.flatten((args, kwargs), afterwards) != tree or [*map(id, afterwards)] != [*map(id, placeholders)]:
        raise Unsupported(at_line(request.caller, "changes a list, dict or object among its arguments."))
    return result


def _setting_grad_mode(compiled: Flat, traced: Trace) -> Flat:
    """A function may leave grad mode changed, as a graph does that Dynamo cut inside `no_grad`."""
    final = traced.tracer.leaves_grad_enabled

    def setting(tensors: list[Tensor]) -> list[Tensor]:
        results = compiled(tensors)
        torch_private.set_grad_enabled(final)
        return results

    return compiled if final == traced.grad_enabled else setting
