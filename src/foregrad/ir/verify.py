"""Checks the invariants of a graph. With FOREGRAD_VERIFY set, as in the tests, that happens after every pass."""

import os

from foregrad.ir import prims
from foregrad.ir.dot import Dot
from foregrad.ir.graph import Graph, Node, Scalar, Value
from foregrad.ir.scan import Scan, element_type
from foregrad.ir.sizes import evaluate
from foregrad.ir.types import BOOL, TensorType, broadcasts_to


class InvalidGraph(AssertionError):
    pass


def is_verifying() -> bool:
    return bool(os.environ.get("FOREGRAD_VERIFY"))


def checked(graph: Graph) -> Graph:
    if is_verifying():
        verify(graph)
    return graph


def verify(graph: Graph) -> None:
    defined = set(graph.inputs)
    if len(defined) != len(graph.inputs):
        raise InvalidGraph(f"an input is listed twice in\n{graph}")
    for position, node in enumerate(graph.nodes):
        if problem := _problem(node, defined):
            raise InvalidGraph(f"node {position} ({node.op}) {problem} in\n{graph}")
        defined.update(node.results)
    if not defined.issuperset(graph.outputs):
        raise InvalidGraph(f"an output is undefined in\n{graph}")


def _problem(node: Node, defined: set[Value]) -> str | None:
    if not defined.issuperset(node.inputs):
        return "reads a value before it is defined"
    if not defined.isdisjoint(node.results):
        return "defines a value again"
    if not node.op.startswith("prim."):
        return None
    if node.op not in prims.ALL:
        return "is no primitive"
    if node.op in (*prims.FENCES, prims.CALL, prims.BARRIER):
        return None if node.ordered else "is not ordered"
    if node.body:
        verify(node.body)
        return _scan_problem(node) if node.op == prims.SCAN else None
    output = node.output.type
    if node.op == prims.WRITE:
        root, source, region, _ = node.args
        return None if root.type == output and source.type.shape == region.shape else "does not fit its root"
    if node.op in (prims.VIEW, prims.DUPLICATE, prims.CONSTANT, prims.EMPTY):
        return None
    if output.is_broadcast:
        return "has an output whose elements overlap"
    if node.op == prims.DOT:
        return _dot_problem(Dot(*node.args), output)
    if node.op == prims.ASSEMBLE:
        return None if sum(piece.type.numel for piece in node.args[0]) == output.numel else "does not tile its output"
    if node.op in (prims.GATHER, prims.SCATTER):
        is_aligned = all(len(value.type.shape) == len(output.shape) for value in node.inputs)
        return None if is_aligned and node.args[0].type.dtype == output.dtype else "has the wrong rank or dtype"
    if node.op in prims.REDUCTIONS:
        operand, dims = node.args
        kept = tuple(1 if dim in dims else size for dim, size in enumerate(operand.type.shape))
        return None if (kept, operand.type.dtype) == (output.shape, output.dtype) else "has the wrong output type"
    return _pointwise_problem(node, output)


def _scan_problem(node: Node) -> str | None:
    scan = Scan(*node.args)
    carries = [carry.type for carry in scan.carries]
    given = [*carries, *(element_type(value.type) for value in scan.sequences), *(value.type for value in scan.shared)]
    if given != [value.type for value in scan.body.inputs]:
        return "gives its body inputs of other types"
    made = [value.type for value in scan.body.outputs]
    stacked = [element_type(value.type) for value in scan.split_outputs(node.outputs)[2]]
    return None if made == [*carries, *stacked] else "takes results of other types from its body"


def _dot_problem(dot: Dot, output: TensorType) -> str | None:
    """At the sizes that were traced, since equal ones may differ in form."""
    left, right, addend, result = (evaluate(value.type if value else output) for value in (*dot, None))
    (*batch, rows, columns), k = result.shape, left.shape[-1]
    fit = (left.shape, right.shape) == ((*batch, rows, k), (*batch, k, columns))
    if not (fit and broadcasts_to(addend.shape, result.shape)):
        return "has operands whose shapes do not fit"
    return None if left.dtype == right.dtype == addend.dtype == output.dtype else "has operands of several dtypes"


def _pointwise_problem(node: Node, output: TensorType) -> str | None:
    if not all(broadcasts_to(value.type.shape, output.shape) for value in node.inputs):
        return "has an operand that does not broadcast to its output"
    if node.op in (prims.COPY, prims.IOTA):
        return None
    dtypes = [arg.dtype if isinstance(arg, Scalar) else arg.type.dtype for arg in node.args if not isinstance(arg, str)]
    if node.op in (prims.WHERE, prims.CHECK) and dtypes.pop(node.op == prims.CHECK) != BOOL:
        return "has a condition that is not bool"
    if len(set(dtypes)) != 1 or dtypes[0] != dtypes[0].computed_in:
        return "has operands that are not of one computing type"
    return None if output.dtype == (BOOL if node.op in prims.PREDICATES else dtypes[0]) else "has the wrong dtype"
