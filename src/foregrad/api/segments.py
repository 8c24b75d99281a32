"""Cuts a graph from Dynamo where Python does better than a trace can: control flow, torchbind, streams and versions."""

import functools
import itertools
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from foregrad import torch_compat
from foregrad.api import dynamo_streams
from foregrad.capture.control_flow import CONTROL_FLOW, SCANS
from foregrad.capture.dynamo import higher_order_name
from foregrad.targets import target_of
from foregrad.torch_compat.streams import forget_stream, stream_index

Compiler = Callable[[fx.GraphModule], Callable[..., Any]]
_VERSIONS = "prims._tensor_version.default", "prims._unsafe_set_version_counter.default"


def needs_python(node: fx.Node) -> bool:
    examples = map(torch_compat.example_value, node.all_input_nodes)
    takes_object = node.op != "output" and any(map(torch_compat.is_torchbind_object, examples))
    return (
        takes_object
        or _asks_the_real_tensor(node)
        or dynamo_streams.acts(node)
        or (higher_order_name(node.target) in CONTROL_FLOW and not _is_scan(node))
    )


def _asks_the_real_tensor(node: fx.Node) -> bool:
    """A placeholder has a version counter of its own, and no base."""
    reads_base = node.target is getattr and node.args[1] == "_base" and node.all_input_nodes[0].op == "placeholder"
    return reads_base or str(node.target) in _VERSIONS


def _is_scan(node: fx.Node) -> bool:
    """One that a trace can keep as a loop."""
    if higher_order_name(node.target) not in SCANS:
        return False
    body = operator.attrgetter(str(node.all_input_nodes[0].target))(node.graph.owning_module)
    examples = [
        example
        for example in map(torch_compat.example_value, node.all_input_nodes)
        if isinstance(example, torch.Tensor)
    ]
    has_kernels = all(target_of(str(example.device)).has_kernels for example in examples)
    return has_kernels and not any(map(needs_python, body.graph.nodes))


def compile_in_segments(module: fx.GraphModule, compile: Compiler) -> Callable[..., Any]:
    outer, copies = fx.Graph(), dict[fx.Node, Any]()
    for node in module.graph.find_nodes(op="placeholder"):
        copies[node] = outer.placeholder(node.name)
    calls = [node for node in module.graph.nodes if node.op.startswith("call")]
    for (stays_outside, stream), group in itertools.groupby(calls, lambda at: (_stays_outside(at), stream_index(at))):
        if stays_outside:
            for node in group:
                copies[node] = _copy(node, outer, copies, compile)
            continue
        segment, inputs, outputs = _extract(module, list(group))
        results = _call(outer, dynamo_streams.on_stream(stream, compile(segment)), [copies[node] for node in inputs])
        copies |= {node: outer.call_function(operator.getitem, (results, index)) for index, node in enumerate(outputs)}
    if any(map(dynamo_streams.concern, calls)):
        # The user's variables kept memory from being reused while another stream read it. FX would free it at once.
        _call(outer, lambda *values: None, [*copies.values()])
    _copy(module.graph.output_node(), outer, copies, compile)
    return fx.GraphModule(module, outer).forward


def _stays_outside(node: fx.Node) -> bool:
    """So does a change of mode, such as entering autocast, since it may outlast a segment."""
    if node.target is operator.getitem:
        return isinstance(node.args[0], fx.Node) and needs_python(node.args[0])
    examples, _ = torch_compat.tree_flatten([*map(torch_compat.example_value, (node, *node.all_input_nodes))])
    return needs_python(node) or not any(isinstance(item, torch.Tensor | torch.SymInt) for item in examples)


def _copy(node: fx.Node, outer: fx.Graph, copies: dict[fx.Node, Any], compile: Compiler) -> fx.Node:
    def argument(item: fx.Node) -> fx.Node:
        if item.op != "get_attr":
            return copies[item]
        attribute = operator.attrgetter(str(item.target))(item.graph.owning_module)
        constant = compile(attribute) if isinstance(attribute, fx.GraphModule) else attribute
        return _call(outer, lambda: constant, [])

    copy = outer.node_copy(node, argument)
    if node.op == "output":
        return copy
    function = CONTROL_FLOW.get(higher_order_name(node.target)) or dynamo_streams.meaning_of(node)
    if function is not node.target or stream_index(node) is not None:
        copy.op, copy.target = "call_function", _named(dynamo_streams.on_stream(stream_index(node), function))
    return copy


def _call(graph: fx.Graph, function: Callable[..., Any], arguments: list[fx.Node]) -> fx.Node:
    return graph.call_function(_named(function), tuple(arguments))


def _named(function: Callable[..., Any]) -> Callable[..., Any]:
    """FX refers to a function by its name."""
    named: Any = functools.partial(function)
    named.__name__, named.__module__ = "compiled", __name__
    return named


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
        forget_stream(copies[node])
    graph.output(tuple(copies[node] for node in outputs))
    return fx.GraphModule(module, graph), inputs, outputs
