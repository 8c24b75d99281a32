"""Traces one call of a function."""

import contextlib
import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from foregrad import torch_compat
from foregrad.backends import link_replaying
from foregrad.backends.watching import Watcher
from foregrad.capture.compiler_paths import Site, is_plainer
from foregrad.capture.lifting import Lifting
from foregrad.capture.subclasses import Shell, shell_of, with_parts
from foregrad.capture.symbols import Labels, Symbols
from foregrad.capture.trace import Division, Trace, trace
from foregrad.capture.tracer import Tracer
from foregrad.capture.transforms import Form, Stack, Transforms
from foregrad.device_types import default_generators
from foregrad.errors import Unsupported, at_line
from foregrad.ir.graph import Source
from foregrad.ir.sizes import Undecided, symbols_in
from foregrad.options import Options
from foregrad.partition import min_cut_partition
from foregrad.pipeline import interpret
from foregrad.plans.faults import LateFallback
from foregrad.plans.handover import plan_with_handover
from foregrad.plans.plan import FusedPlan, Partitioner, Plan
from foregrad.runtime import trees, watching
from foregrad.runtime.guards import Guard
from foregrad.runtime.profile import Stopwatch
from foregrad.runtime.transforms import parts_of_all
from foregrad.runtime.wrappers import Deduplicate, Flat, SyntheticBases
from foregrad.state.guard import Constants, State
from foregrad.state.kinds import Kind, items_of, kind_of, same
from foregrad.state.recording import Recorder, Recording

MAX_TRACES = 4
_Traced = tuple[Trace, trees.Tree, Recording | None]


@dataclass(frozen=True)
class Toolchain:
    """What compiles a trace, and what it needs of the trace."""

    plan: "Callable[[Capture], Plan]" = lambda captured: captured.fused_plan()
    decompositions: Mapping[Any, Callable[..., Any]] = field(default_factory=dict)
    division: Division = Division.FINE
    for_fx: bool = False
    exports: bool = False  # then the graph returns no tensor that the function only stores
    prepared: Callable[[Callable[..., Any]], Callable[..., Any]] = lambda function: function  # to be traced


@dataclass(frozen=True)
class Request:
    function: Callable[..., Any]
    arguments: trees.Tree | None  # None if they are all positional tensors
    tensors: list[Tensor]
    python: Recorder | None  # None if Dynamo has already made the state into arguments and guards
    caller: Source | None
    options: Options
    toolchain: Toolchain
    labels: Sequence[Labels]  # for each tensor and each part of one, if any size may vary
    denied: Collection[Site] = ()  # where the function is not told that it is being compiled
    checkpoints_time: bool = False  # in scans, since the memory budget could not be kept otherwise
    assumes_branches: bool = False  # on computed data
    stack: Stack | None = None  # if it is called inside transforms


@dataclass(frozen=True)
class Capture:
    """A trace, and how a call's tensors become its inputs."""

    trace: Trace
    results: trees.Tree
    state: State | None
    guard: Guard
    bases: SyntheticBases
    shells: Sequence[Shell | None]  # for each tensor, if any is a wrapper
    options: Options = field(default_factory=Options)
    forms: tuple[Sequence[Form], Sequence[Form]] | None = None  # inside transforms, of its tensors and its results

    def fused_plan(self, partitioner: Partitioner = min_cut_partition) -> FusedPlan:
        watcher: Watcher | None = Stopwatch(is_reported=True) if self.options.profile else None
        if observer := watching.observer():
            watcher = observer.watcher(self.trace, self.options)
        settings: dict[str, Any] = {"partitioner": partitioner, "watcher": watcher, "backend": self.options.gpu_backend}
        settings["late_fallback"] = LateFallback() if self.options.fallback else None
        if (budget := self.options.memory_budget) is not None:  # a replayed step would keep all its memory
            from foregrad.plans.budgeted import BudgetedPlan  # most programs need no planner

            return BudgetedPlan(self.trace, budget, **settings)
        if self.options.cuda_graphs:
            return FusedPlan(self.trace, link=link_replaying, replays=True, **settings)
        return FusedPlan(self.trace, **settings) if self.forms else plan_with_handover(self.trace, **settings)

    @property
    def is_plain(self) -> bool:
        return not (self.shells or self.guard.overlaps or self.forms)


def capture(request: Request, symbols: Symbols) -> Capture:
    traced, results, recording = _plainest_trace(request, symbols)
    # Only now is it known which other tensors the function reaches, and which ones it writes.
    tracer: Any = traced.tracer
    reached = [real for real in tracer.reals or () if id(real) in tracer.reached]
    if request.stack:
        return _capture_inside_transforms(request, traced, results, recording, reached)
    given = [*request.tensors, *reached]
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
        if recording and recording.gradients.are_used:
            raise Unsupported(at_line(request.caller, "uses .grad, and writes to an input that overlaps another."))
        if any(guard.hooks.values()):
            raise Unsupported(
                at_line(request.caller, "calls an input's hook, and writes to an input that overlaps another.")
            )
        if symbols.enabled and symbols.in_use:
            raise Undecided("how inputs overlap")
        traced, results, recording = _trace(request, Symbols(enabled=False), tensors, [unique, bases])
        if len(traced.metadata.inputs) != len(bases.inputs(unique.inputs(tensors))):
            raise Unsupported(
                at_line(request.caller, "writes to an input that overlaps one that it made from an array.")
            )
        bases.check(traced)
    if traced.regions and torch.is_inference_mode_enabled():
        raise Unsupported(at_line(request.caller, "turns grad mode on inside inference mode."))
    if tracer.leaves_inference and any(info.is_mutated for info in traced.metadata.inputs):
        raise Unsupported(at_line(request.caller, "turns inference mode off, and writes to one of its inputs."))
    state: State | None = recording.state(reached) if recording else Constants(reached) if reached else None
    return Capture(traced, results, state, guard, bases, shells * any(shells), request.options)


def _capture_inside_transforms(
    request: Request, traced: Trace, results: trees.Tree, recording: Recording | None, parts: list[Tensor]
) -> Capture:
    tracer: Any = traced.tracer
    reached = [real for real in tracer.transforms.wholes(parts) if not any(real is given for given in request.tensors)]
    forms, tensors = parts_of_all(tracer.transforms.outer, [*request.tensors, *reached])
    is_in_order = [*map(id, Deduplicate(tensors).inputs(tensors))] == [*map(id, tracer.reals)]
    is_guarded = not recording or all(map(recording.inputs.is_guarded, reached))
    if not (is_in_order and is_guarded) or any(map(shell_of, tensors)) or (recording and recording.gradients.are_used):
        raise Unsupported(at_line(request.caller, "uses a subclass, .grad or a hidden tensor inside a transform."))
    guard, is_written = Guard(tensors, traced), any(info.is_mutated for info in traced.metadata.inputs)
    if guard.overlaps or (is_written and tracer.transforms.outer.grad):
        raise Unsupported(at_line(request.caller, "writes to one of its inputs inside a transform."))
    state: State | None = recording.state(reached) if recording else Constants(reached) if reached else None
    bases, both = SyntheticBases((), ()), (forms, tracer.transforms.results)
    return Capture(traced, results, state, guard, bases, (), request.options, both)


def _plainest_trace(request: Request, symbols: Symbols) -> _Traced:
    first = _settled_trace(request, symbols)
    assert first[0].tracer
    if not (request.python and (sites := first[0].tracer.questions.compiler_paths.hiding)):
        return first
    with contextlib.suppress(Unsupported):
        second = _settled_trace(replace(request, denied=sites), symbols)
        if is_plainer(second[0].forward, than=first[0].forward):
            return second
    return _settled_trace(request, symbols)  # the symbols are those of the latest trace


def _settled_trace(request: Request, symbols: Symbols) -> _Traced:
    """Traces again while that shows symbols to be needless, or brings up GPUs that were not being watched."""
    attempt = functools.partial(_trace, request, symbols, request.tensors, [Deduplicate(request.tensors)])
    for _ in range(MAX_TRACES - 1):
        devices = len(default_generators())
        try:
            traced = attempt()
            if not (symbols.has_learnt or _fixes_numbers(request, traced[0])) and devices == len(default_generators()):
                return traced
        except Unsupported:
            if not symbols.has_learnt:
                raise
    return attempt()


def _fixes_numbers(request: Request, traced: Trace) -> bool:
    """An FX graph has no input for a number in Python state, so one that an operator takes becomes a constant."""
    symbols = traced.symbols
    if not (request.python and request.toolchain.for_fx and symbols.in_state):
        return False
    graphs = traced.forward, *(backward.graph for backward in traced.backwards.values())
    nodes = [node for graph in graphs for node in graph.nodes]
    used = symbols_in(tuple((node.args, *node.kwargs.values()) for node in nodes))
    used |= symbols_in(tuple(value.type for node in nodes for value in node.outputs if value))
    read = {*traced.forward.outputs, *(value for node in nodes for value in node.inputs)}
    used |= {name for name, (at, *_) in symbols.readings.items() if traced.metadata.inputs[at].input.value in read}
    paths = {path for name, path in symbols.in_state.items() if name in used}
    request.python.history.fixed |= paths
    return bool(paths)


def _trace(
    request: Request, symbols: Symbols, known: Sequence[Tensor], wrappers: Sequence[Deduplicate | SyntheticBases]
) -> _Traced:
    """`known` are the tensors that the function takes, starting with its arguments. It may reach more."""
    symbols.start_trace()
    labels = dict(zip(map(id, with_parts(request.tensors)), request.labels, strict=False))
    toolchain, result_trees = request.toolchain, []
    fuses_rng = request.options.random == "fused"
    tracer = Tracer(symbols, labels, interpret, fuses_rng, toolchain.decompositions, toolchain.for_fx)
    tracer.questions.compiler_paths.denied = request.denied
    tracer.checkpoints_time = request.checkpoints_time or request.options.memory_budget == "min"
    tracer.assumes_branches = request.assumes_branches
    tracer.transforms = transforms = Transforms(tracer, request.stack) if request.stack else None
    recording = request.python.record(tracer, request.tensors, labels) if request.python else None

    def flat(placeholders: list[Any]) -> list[Tensor]:
        if not request.stack:
            tracer.lifted |= {id(real): placeholder for real, placeholder in zip(known, placeholders, strict=True)}
        tracer.reached.clear()
        result = _call(request, recording, tracer, placeholders[: len(request.tensors)])
        tree = trees.flatten(result, results := list[Tensor]())
        is_plain = all(leaf.is_constant for leaf in tree.literals())
        stored = recording.take_effects(result, is_plain, toolchain.exports) if recording else []
        if recording and recording.effects.result:
            tree, results = trees.flatten((), []), []
        result_trees.append(tree)
        return results + stored

    function: Flat = flat
    inputs = known
    for wrapper in wrappers:
        function, inputs = wrapper.before(function), wrapper.inputs(inputs)

    def whole() -> list[Tensor]:
        return transforms.run(flat, known) if transforms else function([*map(tracer.lift, inputs)])

    try:
        traced = trace(tracer, whole, request.caller, toolchain.division)
    finally:
        if recording:
            recording.writes.undo()
    return traced, result_trees[0], recording


def _call(request: Request, recording: Recording | None, tracer: Tracer, placeholders: list[Tensor]) -> Any:
    tree = request.arguments or trees.flatten((tuple(placeholders), {}), [])
    if recording and not (request.stack or tracer.for_fx):
        placeholders = [*map(recording.inputs.argument, request.tensors, placeholders)]
    args, kwargs = trees.unflatten(tree, iter(placeholders), iter(recording.call.objects if recording else ()))
    if not recording:
        with Lifting(tracer):
            return request.function(*args, **kwargs)
    whole, given = {*map(id, recording.call.objects)}, (*args, *kwargs.values())
    copies = [
        part for item in given if id(item) not in whole for part in trees.mutable_parts(item) if id(part) not in whole
    ]
    before = _contents(copies)
    with Lifting(tracer, recording.observer.enter, recording.gradients), torch_compat.under_modes(recording.call.modes):
        result = torch_compat.without_dynamo(functools.partial(recording.run, request.function, args, kwargs, copies))
    originals = trees.mutable_parts((*recording.call.args, *recording.call.kwargs.values())) if copies else ()
    if not same(_contents(copies), before) or any(map(recording.has_written, originals)):
        raise recording.inputs.needs_references("changes a list, dict or object among its arguments.")
    return result


def _contents(parts: list[Any]) -> tuple[Any, ...]:
    """What each of these lists, dicts and objects holds."""
    return tuple(tuple(items_of(part if kind_of(part) is Kind.CONTAINER else vars(part))) for part in parts)
