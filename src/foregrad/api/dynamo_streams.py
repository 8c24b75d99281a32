"""Streams in a graph from Dynamo.

Dynamo marks each node inside `with torch.cuda.stream(s)`, and makes a node of each wait, event and synchronisation. The
graph is cut at all of these. Each piece then gets its autograd node on its own stream, and so runs its backward there.
"""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from foregrad import torch_compat
from foregrad.capture.dynamo import source_of
from foregrad.errors import FallbackWarning, Unsupported, at_line
from foregrad.torch_compat import streams
from foregrad.torch_compat.streams import stream_index

_fetch: Callable[[Any], Any] = streams.external_object
_OPERATORS: dict[str, Callable[..., Any]] = {
    "record_event": lambda event, stream: _fetch(event).record(_fetch(stream)),
    "wait_event": lambda event, stream: _fetch(event).wait(_fetch(stream)),
    "wait_stream": lambda waiting, awaited: _fetch(waiting).wait_stream(_fetch(awaited)),
}


def acts(node: fx.Node) -> bool:
    """Whether it does something to a stream, an event or a device."""
    if not node.op.startswith("call"):
        return False
    examples = map(torch_compat.example_value, node.all_input_nodes)
    takes_one = any(isinstance(example, torch.Stream | torch.Event) for example in examples)
    return takes_one or bool(streams.stream_operator_name(node.target)) or streams.is_device_call(node.target)


def concern(node: fx.Node, current: int | None = None) -> bool:
    """Whether it acts, or runs on another stream than the one with that index."""
    return acts(node) or (node.op.startswith("call") and stream_index(node) not in (None, current))


def occur_in(module: fx.GraphModule, may_fall_back: bool) -> bool:
    """A checkpoint or a custom Function cannot be cut open, so one with streams of its own is left to Python."""
    for node in module.graph.nodes:
        if inner := _first_inside(node):
            problem = "uses a stream or an event inside a checkpoint, a custom Function or control flow."
            reason = at_line(source_of(inner), problem, "Switch and wait around it instead.")
            if not may_fall_back:
                raise Unsupported(reason)
            warnings.warn(f"foregrad runs this eagerly. {reason}", FallbackWarning, stacklevel=2)
            raise streams.skip_frame(reason)
    return any(map(concern, module.graph.nodes))


def _first_inside(node: fx.Node) -> fx.Node | None:
    owner: Any = node.graph.owning_module
    for argument in node.all_input_nodes:
        body = getattr(owner, str(argument.target), None) if argument.op == "get_attr" else None
        for inner in body.graph.nodes if isinstance(body, fx.GraphModule) else ():
            if found := inner if concern(inner, stream_index(node)) else _first_inside(inner):
                return found
    return None


def meaning_of(node: fx.Node) -> Any:
    """The function that Python calls for the node."""
    target: Any = node.target
    if node.op == "call_method":
        return lambda owner, *args, **kwargs: getattr(owner, target)(*args, **kwargs)
    if node.op == "call_module":
        return node.graph.owning_module.get_submodule(target)  # type: ignore[union-attr]
    return (
        _fetch
        if streams.fetches_external_object(node)
        else _OPERATORS.get(streams.stream_operator_name(target), target)
    )


def on_stream(index: int | None, function: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        with streams.as_current(_fetch(index)):
            return function(*args, **kwargs)

    return function if index is None else call
