"""Finds the nodes of a graph of primitives that make or read logits, or anything else of their width."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from foregrad.ir import prims
from foregrad.ir.dot import matmul_of
from foregrad.ir.graph import Node, Value, producers
from foregrad.ir.sizes import Size, evaluate
from foregrad.operators.indexing import gather_as_sum
from foregrad.operators.matmuls import ADDMM, MM
from foregrad.operators.terms import Builder, Term
from foregrad.targets import has_kernels, target_of

GATHER = "aten.gather.default"
MIN_BYTES = 1 << 23  # smaller logits stay in cache


class Region(NamedTuple):
    matmul: Node
    wide: set[Value]  # the buffers with the logits' columns and more than one row
    nodes: set[Node]  # that make or read them, apart from views

    @property
    def rows(self) -> Any:
        return self.matmul.output.type.shape[0]

    @property
    def width(self) -> Any:
        return self.matmul.output.type.shape[1]


def makes_logits(node: Node) -> bool:
    return (dot := matmul_of(node)) is not None and _are_logits(node.output, dot.right)


def will_make_logits(node: Node) -> bool:
    """In a graph that is not decomposed yet."""
    is_plain = node.op in (MM, ADDMM) and not node.kwargs and all(has_kernels(value.type) for value in node.inputs)
    return is_plain and node.output.type.dtype.is_float and _are_logits(node.output, node.args[-1])


def _are_logits(result: Value, weight: Value) -> bool:
    type, k = result.type, weight.type.shape[0]
    if type.strides[1] != 1:
        return False
    is_large = evaluate(type.nbytes) >= MIN_BYTES * target_of(type.device).tile_scale
    return type.shape[0] != 1 and is_large and evaluate(type.shape[1]) > evaluate(k)


def by_rows(nodes: Sequence[Node]) -> list[Node]:
    """Taking one logit of each row, and adding up all of them, each become a sum along the rows."""
    widths = {node.output.type.shape[1] for node in nodes if makes_logits(node)}

    def parts(node: Node) -> Sequence[Node] | None:
        if node.op == prims.GATHER:  # as a GPU has it
            node = replace(node, op=GATHER, args=(node.args[0], node.args[2], node.args[1]))
        shape = node.args[0].type.shape if node.op in (GATHER, "prim.sum") else ()
        if not shape or shape[-1] not in widths:
            return None
        if node.op == GATHER:
            return gather_as_sum(node) if node.args[1] in (-1, len(shape) - 1) else None
        return _in_two_sums(node) if node.args[1][1:] and node.args[1][-1] == len(shape) - 1 else None

    return [part for node in nodes for part in parts(node) or [node]] if widths else [*nodes]


def _in_two_sums(node: Node) -> list[Node]:
    builder, (operand, dims) = Builder(node.origin, node.output.type.device), node.args
    builder.define(node.output, Term(builder, operand).sum(dims[-1]).sum(dims[:-1]), is_only_result=True)
    return builder.nodes


def regions_of(nodes: Sequence[Node]) -> Iterator[Region]:
    """Those that reduce each row, as a loss does. A layer's activations are as wide, and only pass through."""
    matmuls = [*filter(makes_logits, nodes)]
    roots, made_by = prims.view_roots([*nodes] if matmuls else []), producers(nodes if matmuls else ())
    readers = defaultdict[Value, list[Node]](list)
    for node in nodes if matmuls else ():
        for value in node.inputs if node.op != prims.VIEW else ():
            readers[roots.get(value, value)].append(node)
    seen: set[Node] = set()
    for matmul in (node for node in matmuls if node not in seen):
        region, stack = Region(matmul, set(), set()), [matmul.output]
        while stack:
            if (buffer := stack.pop()) in region.wide:
                continue
            if not ((maker := made_by.get(buffer)) and (_is_by_element(maker) or makes_logits(maker))):
                continue  # it is whole anyway, as soft labels are, so its other readers may stay outside
            region.wide.add(buffer)
            region.nodes.update(touching := [maker, *readers[buffer]])
            for node in filter(_is_by_element, touching):
                buffers = (roots.get(value, value) for value in (*node.inputs, node.output))
                stack += [other for other in buffers if _is_wide(other, region.width, made_by.get(other))]
        seen.update(region.nodes)
        if any(node.op in prims.REDUCTIONS and region.width not in node.output.type.shape for node in region.nodes):
            yield region


def _is_by_element(node: Node) -> bool:
    return node.op == prims.ASSEMBLE or (node.op in prims.FUSABLE and node.op != prims.CHECK)


def _is_wide(buffer: Value, width: Size, maker: Node | None) -> bool:
    is_fill = maker and maker.op == prims.COPY and not maker.inputs
    return not is_fill and width in buffer.type.shape and buffer.type.numel != width
