"""Rewrites the ATen operators that we fuse into primitives. Every value keeps its identity and its type."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from foregrad import torch_compat
from foregrad.ir import prims
from foregrad.ir.graph import Graph, Node, Scalar, Value, live_nodes, map_values
from foregrad.ir.sizes import Undecided
from foregrad.ir.types import BOOL
from foregrad.ir.verify import checked
from foregrad.operators import RULES, RULES_IN_LAYOUT, Call, Rules
from foregrad.operators.bodies import evaluate_entry, fits
from foregrad.operators.random import fused_rng_op
from foregrad.operators.terms import Builder, Term
from foregrad.passes.channels_last import prefer_channels_last
from foregrad.passes.templates import once_for_each_kind
from foregrad.table.loader import builtin_table
from foregrad.targets import has_kernels, is_on_one_device, target_of


def decompose(graph: Graph, repeatable: bool = True) -> Graph:
    """With `repeatable`, no sum is taken in an order that can change from run to run."""
    return _rewritten(graph, once_for_each_kind(lambda node: _decompose(node, repeatable)))


def with_image_layouts(graph: Graph) -> Graph:
    """Chooses them in a decomposed graph, and decomposes the operators that had to wait for that."""
    graph = prefer_channels_last(graph)
    if all(node.op not in RULES_IN_LAYOUT for node in graph.nodes):
        return graph
    return _rewritten(
        graph, lambda node: _decompose(node, True, RULES_IN_LAYOUT) if node.op in RULES_IN_LAYOUT else None
    )


def _rewritten(graph: Graph, parts_of: Callable[[Node], list[Node] | None]) -> Graph:
    nodes = [part for node in graph.nodes for part in parts_of(node) or [node]]
    return checked(Graph(graph.inputs, tuple(live_nodes(nodes, graph.outputs)), graph.outputs))


def _decompose(node: Node, repeatable: bool, rules: Rules = RULES) -> list[Node] | None:
    """None leaves the operator to ATen, as when its rule would have to know a number that comes at run time."""
    if "generator" in node.writes:
        return None
    if node.body:
        return [replace(node, args=(decompose(node.body, repeatable), *node.args[1:]))]
    try:
        nodes = _primitives(node, rules)
    except Undecided:
        return None
    is_atomic = any(part.op == prims.SCATTER and target_of(part.output.type.device).has_atomics for part in nodes or ())
    return None if repeatable and is_atomic else nodes


def _primitives(node: Node, rules: Rules) -> list[Node] | None:
    if (
        node.origin.fuses_rng
        and all(has_kernels(value.type) for value in node.results)
        and (nodes := fused_rng_op(node))
    ):
        return nodes
    if node.op == "aten.bernoulli_.float":
        return _mask_as_bool(node)
    table = builtin_table()
    entry, rule = table.operators.get(node.op), rules.get(node.op)
    if not (entry or rule) or not node.results:
        return None
    result = node.results[0].type
    if not all(has_kernels(value.type) or _is_unread(node, value) for value in (*node.inputs, *node.results)):
        return None
    if not is_on_one_device(node) or any(isinstance(item, complex) for item in (*node.args, *node.kwargs.values())):
        return None
    if "softmax_backward_data" in node.op and node.args[0].type.dtype != node.args[1].type.dtype:
        return None  # ATen refuses it
    builder = Builder(node.origin, result.device)
    builder.default_dtype = result.dtype.computed_in
    call = node.with_inputs(lambda value: Term(builder, value))
    if entry:
        results = evaluate_entry(entry, table, builder, entry.schema.bind(call.args, call.kwargs), result)
    elif rule:
        results = rule(Call(builder, result, node), *torch_compat.bind(node.op, call.args, call.kwargs).values())
    if results is NotImplemented:
        return None
    for value, term in zip(node.outputs, results if isinstance(results, tuple) else [results], strict=True):
        if value is not None and value.type.numel == 0:
            builder.nodes.append(Node(prims.COPY, (Scalar(0, value.type.dtype),), (value,), node.origin))
        elif value is not None:
            builder.define(value, term, is_only_result=len(node.outputs) == 1)
    literals = (item for part in builder.nodes for item in part.args if isinstance(item, Scalar))
    # ATen has its own ways of wrapping or refusing a number that is out of range.
    return builder.nodes if all(fits(literal.value, literal.dtype) for literal in literals) else None


def _is_unread(node: Node, value: Value) -> bool:
    """Some operators pass an empty tensor for one that they do without, as batch norm does outside training."""
    if node.op == "aten._embedding_bag_backward.default":
        return value is node.args[3] and value.type.shape == (0,)
    return (
        node.op.startswith("aten.native_batch_norm") and value.type.shape == (0,) and 0 not in node.args[0].type.shape
    )


def _mask_as_bool(node: Node) -> list[Node] | None:
    """A dropout mask is kept as bytes. ATen's random numbers depend on the tensor's layout, but not on its dtype."""
    (drawn,) = node.results
    type = drawn.type
    if not has_kernels(type) or type.dtype == BOOL:
        return None
    blank, mask = Value(type._replace(dtype=BOOL)), Value(type._replace(dtype=BOOL))
    args: Any = map_values(lambda _: blank, node.args)
    return [
        Node(prims.EMPTY, (), (blank,), node.origin),
        Node(node.op, args, (None, mask), node.origin, node.kwargs, node.writes, node.ordered),
        Node(prims.COPY, (mask,), (drawn,), node.origin),
    ]
