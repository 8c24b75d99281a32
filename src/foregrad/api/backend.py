"""The `torch.compile` backend. Dynamo finds it through the package's entry point."""

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor, fx

from foregrad import torch_private
from foregrad.api.segments import compile_in_segments, needs_python
from foregrad.capture.dynamo import run_graph, source_of
from foregrad.capture.subclasses import with_parts
from foregrad.runtime.function import Compiled
from foregrad.runtime.options import Options, parse_options
from foregrad.runtime.trees import as_tensor


def backend(
    graph: fx.GraphModule, example_inputs: Sequence[Any], *, options: Mapping[str, Any] | None = None, **settings: Any
) -> Callable[..., Any]:
    """The graph is traced when it is first called, with real tensors. `settings` has Dynamo's `mode` and `name`."""
    return _compile(graph, parse_options(options), example_inputs)


def _compile(graph: fx.GraphModule, options: Options, examples: Sequence[Any] = ()) -> Callable[..., Any]:
    if any(map(needs_python, graph.graph.nodes)):
        return compile_in_segments(graph, functools.partial(_compile, options=options))
    source = next(filter(None, map(source_of, graph.graph.nodes)), None)
    inputs = _Inputs(graph, examples)
    function = functools.partial(inputs.call, functools.partial(run_graph, graph))
    compiled = Compiled(function, options, source, watches_state=False, dynamic=inputs.labels)
    if not (inputs.sizes or inputs.numbers):
        return lambda *args: compiled.call(args, {})
    return lambda *args: compiled.call(inputs.without_numbers(args), {})


class _Inputs:
    """Dynamo passes each number that varies. Most are sizes, and are dropped. The others travel as tensors."""

    def __init__(self, graph: fx.GraphModule, examples: Sequence[Any]) -> None:
        pairs = itertools.zip_longest(graph.graph.find_nodes(op="placeholder"), examples)
        examples = [*itertools.starmap(torch_private.example_value, pairs)]
        labels = [*map(torch_private.dynamo_symbols, examples)]
        tensors = [position for position, example in enumerate(examples) if isinstance(example, Tensor)]
        owners = {label: (position, dim) for position in tensors for dim, label in enumerate(labels[position])}
        varying = {position: own[0] for position, own in enumerate(labels) if position not in tensors and own[0]}
        self.sizes = {position: owners[label] for position, label in varying.items() if label in owners}
        self.numbers = [position for position in varying if position not in self.sizes]
        self.kept = [position for position in range(len(labels)) if position not in varying]
        leaves = (leaf for leaf in torch_private.tree_flatten(examples)[0] if isinstance(leaf, Tensor))
        self.labels = [*map(torch_private.dynamo_symbols, with_parts(leaves))]

    def without_numbers(self, args: Sequence[Any]) -> tuple[Any, ...]:
        return *[args[position] for position in self.kept], *[as_tensor(args[position]) for position in self.numbers]

    def call(self, function: Callable[..., Any], *given: Any) -> Any:
        args = dict(zip([*self.kept, *self.numbers], given, strict=True))
        args |= {position: args[position].item() for position in self.numbers}
        args |= {position: args[owner].size(dim) for position, (owner, dim) in self.sizes.items()}
        return function(*map(args.get, range(len(args))))
