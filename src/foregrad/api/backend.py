"""The `torch.compile` backend. Dynamo finds it through the package's entry point."""

import dataclasses
import functools
import itertools
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor, fx

from foregrad import torch_compat
from foregrad.api import dynamo_streams
from foregrad.api.segments import compile_in_segments, needs_python
from foregrad.capture.dynamo import ASKED, run_graph, source_of
from foregrad.capture.subclasses import with_parts
from foregrad.capture.traced_backwards import note_inlined_code
from foregrad.errors import at_line
from foregrad.ir.graph import Source
from foregrad.jit.function import Compiled
from foregrad.jit.request import Toolchain
from foregrad.options import Options, options_for_mode, parse_options
from foregrad.runtime import usage
from foregrad.state.numbers import as_tensor

_BUDGET_IS_PER_GRAPH = (
    "splits the model into graphs. Each keeps within the memory budget on its own, so the peak can exceed it by what "
    "the earlier ones hold.",
    "Remove the break, which fullgraph=True explains, or use foregrad.aot_module, or lower the budget.",
)
# What Dynamo skips whole and in silence, by how its reason begins.
_SKIPPED = {
    "HOP: Unsafe side effect": ("a checkpointed block", "skip_fwd_side_effects_in_bwd_under_checkpoint"),
    "Attempted to wrap RNN": ("a recurrent layer", "allow_rnn"),
}
_reported: set[str] = set()


def backend(
    graph: fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
    **settings: Any,
) -> Callable[..., Any]:
    """The graph is traced when it is first called, with real tensors. `settings` has Dynamo's `name`."""
    chosen = parse_options({**options_for_mode(mode or "default"), **(options or {})})
    _warn_of_skipped_code()
    return compile_whole(graph, chosen, Toolchain(), example_inputs)


def _warn_of_skipped_code() -> None:
    for start, (what, setting) in _SKIPPED.items():
        if start not in _reported and any(reason.startswith(start) for reason in torch_compat.dynamo_gave_up_on()):
            _reported.add(start)
            remedy = f"Use foregrad.compile, or set torch._dynamo.config.{setting} = True."
            warnings.warn(f"Dynamo has left {what} eager. {remedy}", stacklevel=1)


def compile_whole(
    graph: fx.GraphModule, options: Options, toolchain: Toolchain, examples: Sequence[Any]
) -> Callable[..., Any]:
    note_inlined_code(graph)
    graph.meta[ASKED] = torch_compat.asked_if_compiling()
    notes = [f"Dynamo compiled it again: {reason}" for reason in torch_compat.failed_dynamo_guards()]
    if found := torch_compat.graph_break_of(graph):
        frames, cause = found
        source = Source(frames[-1].filename, frames[-1].lineno) if frames else None
        notes.append(at_line(source, "ends this graph with a graph break.", cause.strip().partition("\n")[0]))
        if options.memory_budget not in (None, "min"):
            warnings.warn(at_line(source, *_BUDGET_IS_PER_GRAPH), stacklevel=1)
    if dynamo_streams.occur_in(graph, options.fallback):
        # A replay would not wait for another stream that still reads its last outputs, as the allocator does.
        options = dataclasses.replace(options, cuda_graphs=False)
    return _compile(graph, options, toolchain, examples, notes)


def _compile(
    graph: fx.GraphModule,
    options: Options,
    toolchain: Toolchain,
    examples: Sequence[Any] = (),
    notes: Sequence[str] = (),
) -> Callable[..., Any]:
    if any(needs_python(node) or dynamo_streams.concern(node) for node in graph.graph.nodes):
        return compile_in_segments(
            graph, functools.partial(_compile, options=options, toolchain=toolchain, notes=notes)
        )
    source = next(filter(None, (source_of(node, is_outermost=True) for node in graph.graph.nodes)), None)
    inputs = _Inputs(graph, examples)
    function = functools.partial(inputs.call, toolchain.prepared(functools.partial(run_graph, graph)))
    compiled = Compiled(function, options, source, watches_state=False, dynamic=inputs.labels, toolchain=toolchain)
    compiled.history.extend(notes)
    call = compiled.positional()
    if usage.current:
        call = functools.partial(_counted, compiled, call)
    return (lambda *args: call(*inputs.without_numbers(args))) if inputs.sizes or inputs.numbers else call


@torch_compat.hidden_from_dynamo
def _counted(compiled: Compiled, call: Callable[..., Any], *args: Any) -> Any:
    return usage.current.call(compiled, call, *args) if usage.current else call(*args)


class _Inputs:
    """Dynamo passes each number that varies. Most are sizes, and are dropped. The others travel as tensors."""

    def __init__(self, graph: fx.GraphModule, examples: Sequence[Any]) -> None:
        pairs = itertools.zip_longest(graph.graph.find_nodes(op="placeholder"), examples)
        examples = [*itertools.starmap(torch_compat.example_value, pairs)]
        labels = [*map(torch_compat.dynamo_symbols, examples)]
        tensors = [position for position, example in enumerate(examples) if isinstance(example, Tensor)]
        owners = {label: (position, dim) for position in tensors for dim, label in enumerate(labels[position])}
        varying = {position: label[0] for position, label in enumerate(labels) if position not in tensors and label[0]}
        self.sizes = {position: owners[label] for position, label in varying.items() if label in owners}
        self.numbers = [position for position in varying if position not in self.sizes]
        self.kept = [position for position in range(len(labels)) if position not in varying]
        leaves = (leaf for leaf in torch_compat.tree_flatten(examples)[0] if isinstance(leaf, Tensor))
        self.labels = [*map(torch_compat.dynamo_symbols, with_parts(leaves))]

    def without_numbers(self, args: Sequence[Any]) -> tuple[Any, ...]:
        return *[args[position] for position in self.kept], *[as_tensor(args[position]) for position in self.numbers]

    def call(self, function: Callable[..., Any], *given: Any) -> Any:
        args = dict(zip([*self.kept, *self.numbers], given, strict=True))
        args |= {position: args[position].item() for position in self.numbers}
        args |= {position: args[owner].size(dim) for position, (owner, dim) in self.sizes.items()}
        return function(*map(args.get, range(len(args))))
