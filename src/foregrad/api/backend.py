"""The `torch.compile` backend. Dynamo finds it through the package's entry point."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import fx

from foregrad.capture.dynamo import run_graph, source_of
from foregrad.runtime.function import Compiled
from foregrad.runtime.options import parse_options


def backend(
    graph: fx.GraphModule, example_inputs: Sequence[Any], *, options: Mapping[str, Any] | None = None, **settings: Any
) -> Callable[..., Any]:
    """The graph is traced when it is first called, with real tensors. `settings` has Dynamo's `mode` and `name`."""
    source = next(filter(None, map(source_of, graph.graph.nodes)), None)
    compiled = Compiled(functools.partial(run_graph, graph), parse_options(options), source, watches_state=False)
    return lambda *args: compiled.call(args, {})
