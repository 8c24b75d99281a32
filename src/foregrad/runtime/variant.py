"""Traces and compiles one call of a function."""

import contextlib
import functools
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from foregrad import torch_private
from foregrad.capture.lifting import Lifting
from foregrad.capture.numbers import take_back_numbers
from foregrad.capture.subclasses import Shell, shell_of, with_parts
from foregrad.capture.symbols import Labels, Symbols
from foregrad.capture.trace import Trace, trace
from foregrad.capture.tracer import Tracer
from foregrad.errors import CompilerMissing, Unsupported, at_line
from foregrad.ir.graph import Source
from foregrad.ir.sizes import Undecided
from foregrad.native.compiler import find_compiler
from foregrad.runtime import trees
from foregrad.runtime.executor import interpret
from foregrad.runtime.guards import Guard
from foregrad.runtime.options import Options
from foregrad.runtime.program import Flat, compile_trace
from foregrad.runtime.state import State
from foregrad.runtime.support import Miss
from foregrad.runtime.wrappers import Deduplicate, SyntheticBases

MAX_TRACES = 4
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Variant:
    state: State | None
    guard: Guard
    run: Flat | None  # None if such calls run eagerly
    results: trees.Tree | None = None  # None if they are a tuple of tensors
    shells: Sequence[Shell | None] = ()  # for each tensor, if any is a wrapper

    def inputs(self, arguments: list[Tensor]) -> list[Tensor] | None:
        """All the tensors that it takes, or None if it was compiled for other Python state."""
        if self.state:
            if (fetched := self.state.fetch()) is None:
                return None
            arguments = arguments + fetched
        if not self.shells:
            return arguments
        return with_parts(arguments) if [*map(shell_of, arguments)] == self.shells else None


@dataclass(frozen=True)
class Request:
    function: Callable[..., Any]
    arguments: trees.Tree | None  # None if they are all positional tensors
    tensors: list[Tensor]
    watches_state: bool  # Dynamo has already made the state into arguments and guards
    caller: Source | None
    options: Options
    labels: Sequence[Labels]  # for each tensor and each part of one, if any size may vary


def compile_variant(request: Request) -> Variant:
    find_compiler()  # a backward is built when it is first needed, which is too late to fall back
    symbols = Symbols(has_integers=any(label is not None for labels in request.labels for label in labels))
    try:
        return _compile_or_undo(request, symbols)
    except (Unsupported, Undecided) as error:
        if not symbols.in_use or isinstance(error, CompilerMissing):
            raise
        log.info("Compiling for today's sizes alone. %s", error, exc_info=error.__cause__)
    return _compile_or_undo(request, Symbols(enabled=False))


def _compile_or_undo(request: Request, symbols: Symbols) -> Variant:
    state = State()
    try:
        return _compile(request, state, symbols)
    except BaseException:
        state.undo()
        raise


def _compile(request: Request, state: State, symbols: Symbols) -> Variant:
    traced, results = _settled_trace(request, state, symbols)
    # Only now is it known which other tensors the function reaches, and which ones it writes.
    tracer = traced.tracer
    given = [*request.tensors, *state.locate(real for real in tracer.reals or () if id(real) in tracer.reached)]
    tensors, shells = with_parts(given), [*map(shell_of, given)]
    if [*map(id, Deduplicate(tensors).inputs(tensors))] != [*map(id, tracer.reals or ())]:
        raise Unsupported(at_line(request.caller, "changes which tensors a subclass among its inputs holds."))
    unique, guard = Deduplicate(tensors), Guard(tensors, traced)
    bases = SyntheticBases(unique.inputs(tensors), guard.overlaps)
    if guard.overlaps:
        if any(shells):
            raise Unsupported(
                at_line(request.caller, "takes a subclass, and writes to an input that overlaps another.")
            )
        if symbols.enabled and symbols.in_use:
            raise Undecided("how inputs overlap")
        state.undo()
        traced, results = _trace(request, state, Symbols(enabled=False), tensors, [unique, bases])
    if traced.regions and torch.is_inference_mode_enabled():
        raise Unsupported(at_line(request.caller, "turns grad mode on inside inference mode."))
    run = state.after(unique.after(bases.after(_setting_grad_mode(_rewinding(compile_trace(traced), traced), traced))))
    traced.tracer.forget_reals()
    state.settle()
    is_stateful = request.watches_state or state.sources
    return Variant(
        state if is_stateful else None,
        guard,
        run,
        None if results.is_tuple_of_tensors else results,
        shells * any(shells),
    )


def _settled_trace(request: Request, state: State, symbols: Symbols) -> tuple[Trace, trees.Tree]:
    """Traces again while that shows symbols to be needless."""
    attempt = functools.partial(_trace, request, state, symbols, request.tensors, [Deduplicate(request.tensors)])
    for _ in range(MAX_TRACES - 1):
        try:
            traced = attempt()
            if not symbols.has_learnt:
                return traced
        except Unsupported:
            if not symbols.has_learnt:
                raise
        state.undo()
    return attempt()


def _trace(
    request: Request,
    state: State,
    symbols: Symbols,
    known: Sequence[Tensor],
    wrappers: Sequence[Deduplicate | SyntheticBases],
) -> tuple[Trace, trees.Tree]:
    """`known` are the tensors that the function takes, starting with its arguments. It may reach more."""
    symbols.start_trace()
    labels = dict(zip(map(id, with_parts(request.tensors)), request.labels, strict=False))
    tracer, result_trees = Tracer(symbols, labels, interpret, request.options.random == "fused"), []

    def flat(placeholders: list[Any]) -> list[Tensor]:
        tracer.lifted |= {id(real): placeholder for real, placeholder in zip(known, placeholders, strict=True)}
        tracer.reached.clear()
        results: list[Tensor] = []
        result_trees.append(trees.flatten(_call(request, state, tracer, placeholders[: len(request.tensors)]), results))
        if request.watches_state and take_back_numbers(symbols):
            raise tracer.refuse_reading("to store the value of a tensor")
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
    before = _contents((args, kwargs))
    roots = [request.function, *(literal.value for literal in tree.literals())]
    with state.watching(roots) if request.watches_state else contextlib.nullcontext(), Lifting(tracer):
        call = functools.partial(request.function, *args, **kwargs)
        result = torch_private.without_dynamo(call) if request.watches_state else call()
    if _contents((args, kwargs)) != before:
        raise Unsupported(at_line(request.caller, "changes a list, dict or object among its arguments."))
    return result


def _contents(arguments: Any) -> Any:
    tensors: list[Tensor] = []
    tree = trees.flatten(arguments, tensors)
    return tree, [*map(id, tree.without_numbers(tensors))]


def _rewinding(compiled: Flat, traced: Trace) -> Flat:
    """A call that is given up must leave its random numbers for the next attempt."""

    def rewinding(tensors: list[Tensor]) -> list[Tensor]:
        state = torch.default_generator.get_state()
        try:
            return compiled(tensors)
        except Miss:
            torch.default_generator.set_state(state)
            raise

    return rewinding if traced.tracer.symbols.measured and traced.tracer.draws.nodes else compiled


def _setting_grad_mode(compiled: Flat, traced: Trace) -> Flat:
    """A function may leave grad mode changed, as a graph does that Dynamo cut inside `no_grad`."""
    final = traced.tracer.leaves_grad_enabled

    def setting(tensors: list[Tensor]) -> list[Tensor]:
        results = compiled(tensors)
        torch_private.set_grad_enabled(final)
        return results

    return compiled if final == traced.grad_enabled else setting
