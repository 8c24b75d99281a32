"""Cuts a graph from Dynamo at the nodes that Python runs better than a trace can: control flow and torchbind calls."""

import functools
import itertools
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from foregrad import torch_private
from foregrad.capture.control_flow import CONTROL_FLOW
from foregrad.capture.dynamo import higher_order_name

Compiler = Callable[[fx.GraphModule], Callable[..., Any]]


def needs_python(node: fx.Node) -> bool:
    examples = map(torch_private.example_value, node.all_input_nodes)
    takes_object = node.op != "output" and any(map(torch_private.is_torchbind_object, examples))
    return takes_object or higher_order_name(node.target) in CONTROL_FLOW


def compile_in_segments(module: fx.GraphModule, compile: Compiler) -> Callable[..., Any]:
    outer, copies = fx.Graph(), dict[fx.Node, Any]()
    for node in module.graph.find_nodes(op="placeholder"):
        copies[node] = outer.placeholder(node.name)
    calls = [node for node in module.graph.nodes if node.op.startswith("call")]
    for stays_outside, group in itertools.groupby(calls, _stays_outside):
        if stays_outside:
            for node in group:
                copies[node] = _copy(node, outer, copies, compile)
            continue
        segment, inputs, outputs = _extract(module, list(group))
        results = _call(outer, compile(segment), [copies[node] for node in inputs])
        copies |= {node: outer.call_function(operator.getitem, (results, index)) for index, node in enumerate(outputs)}
    _copy(module.graph.output_node(), outer, copies, compile)
    return fx.GraphModule(module, outer).forward


def _stays_outside(node: fx.Node) -> bool:
    """So does a change of mode, such as entering autocast, since it may outlast a segment."""
    if node.target is operator.getitem:
        return isinstance(node.args[0], fx.Node) and needs_python(node.args[0])
    examples, _ = torch_private.tree_flatten([*map(torch_private.example_value, (node, *node.all_input_nodes))])
    return needs_python(node) or not any(isinstance(item, torch.Tensor | torch.SymInt) for item in examples)


def _copy(node: fx.Node, outer: fx.Graph, copies: dict[fx.Node, Any], compile: Compiler) -> fx.Node:
    def argument(item: fx.Node) -> fx.Node:
        if item.op != "get_attr":
            return copies[item]
        attribute = operator.attrgetter(str(item.target))(item.graph.owning_module)
        constant = compile(attribute) if isinstance(attribute, fx.GraphModule) else attribute
        return _call(outer, lambda: constant, [])

    copy = outer.node_copy(node, argument)
    copy.target = CONTROL_FLOW.get(higher_order_name(node.target), node.target)
    return copy


def _call(graph: fx.Graph, function: Callable[..., Any], arguments: list[fx.Node]) -> fx.Node:
    """FX refers to a function by its name."""
    named: Any = functools.partial(function)
    named.__name__, named.__module__ = "compiled", __name__
    return graph.call_function(named, tuple(arguments))


def _extract(module: fx.GraphModule, nodes: list[fx.Node]) -> tuple[fx.GraphModule, list[fx.Node], list[fx.Node]]:
    """The nodes as a module of their own, with the nodes that are its inputs and its outputs."""
    graph, inside = fx.Graph(), set(nodes)
    read = dict.fromkeys(source for node in nodes for source in node.all_input_nodes if source not in inside)
    inputs = [source for source in read if source.op != "get_attr"]
    outputs = [node for node in nodes if not inside.issuperset(node.users)]
    copies = {source: graph.placeholder(source.name) for source in inputs}
    for source in inputs:
        copies[source].meta = source.meta
    for node in [*(source for source in read if source.op == "get_attr"), *nodes]:
        copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output(tuple(copies[node] for node in outputs))
    return fx.GraphModule(module, graph), inputs, outputs
