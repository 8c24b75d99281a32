"""Makes Dynamo's graph of a custom Function's backward serve under `create_graph`.

Dynamo traces that backward with grad mode off. The graph is right with it on too, unless the Python code looked at the
mode, set it, or applied another Function. None of those leaves a node, so the code itself is searched for them.
"""

import functools
import inspect
import itertools
from collections.abc import Callable, Sequence
from types import CodeType
from typing import Any

import torch
from torch import fx
from torch.autograd.function import once_differentiable

from foregrad import torch_compat

_INLINED = "foregrad_inlined_code"  # in a body's meta
_NAMES = {
    *("no_grad", "enable_grad", "set_grad_enabled", "_set_grad_enabled", "is_grad_enabled", "inference_mode"),
    *("requires_grad", "requires_grad_", "grad_fn", "is_leaf", "apply"),
}
_MODES = torch.no_grad, torch.enable_grad, torch.set_grad_enabled, torch.is_grad_enabled, torch.inference_mode
_ONCE, _DECORATED = once_differentiable(len).__code__, torch.no_grad()(lambda: None).__code__

Frames = Callable[[fx.Node], list[tuple[str, int]]]


def note_inlined_code(graph: fx.GraphModule) -> None:
    """Call it while Dynamo compiles the graph."""
    stretches = torch_compat.code_after_custom_forwards()
    for body in graph.modules() if stretches else ():
        if isinstance(body, fx.GraphModule):
            body.meta[_INLINED] = stretches


def with_grad_mode_on(body: fx.GraphModule, frames: Frames) -> tuple[fx.GraphModule, Callable[..., Any]] | None:
    """The graph to run, and the decorator to run it under. None if it may differ from what eager would run."""
    switches = [node for node in body.graph.nodes if node.target is torch_compat.set_grad_enabled]
    backwards = _code_of(body, frames)
    if len(switches) > 2 or not backwards:  # two are Dynamo's own
        return None
    outermost = {codes[-1] for codes in backwards}
    if outermost == {_ONCE}:
        decorator: Any = once_differentiable
    elif outermost == {_DECORATED}:  # any other mode than `no_grad` would have left a node
        decorator = torch.no_grad()
    elif any(map(_may_depend_on_grad_mode, itertools.chain(*backwards))):
        return None
    else:
        decorator = functools.partial
    graph = torch_compat.copy_of_graph(body.graph)
    for node in graph.find_nodes(op="call_function", target=torch_compat.set_grad_enabled):
        graph.erase_node(node)
    return fx.GraphModule(body, graph), decorator


def _code_of(body: fx.GraphModule, frames: Frames) -> list[Sequence[CodeType]]:
    """For each backward that this may be the graph of, the code that it ran, with its outermost function last."""
    stacks = [*filter(None, map(frames, body.graph.nodes))]
    depth = min(map(len, stacks), default=0)  # a tangent's, which ends at the call of `apply`
    entry = next((stack[depth] for stack in stacks if len(stack) > depth), None)

    def is_entry(code: CodeType) -> bool:
        if not entry:  # it only passes tangents on, which no decorator changes
            return code.co_name in ("backward", "vjp")
        return code.co_filename == entry[0] and any(line == entry[1] for *_, line in code.co_lines())

    found = []
    for stretch in body.meta.get(_INLINED, ()):
        if ends := [position for position, code in enumerate(stretch) if is_entry(code)]:
            found.append(stretch[: ends[-1] + 1])
    return found


def _may_depend_on_grad_mode(code: CodeType) -> bool:
    if code is _DECORATED or not _NAMES.isdisjoint(code.co_names):
        return True
    module = inspect.getmodule(code)
    aliases = [getattr(module, name, None) for name in code.co_names]
    return any(item is mode for item in aliases for mode in _MODES) or any(map(_is_apply, aliases))


def _is_apply(item: Any) -> bool:
    owner = getattr(item, "__self__", None)
    return isinstance(owner, type) and issubclass(owner, torch.autograd.Function) and item.__name__ == "apply"
