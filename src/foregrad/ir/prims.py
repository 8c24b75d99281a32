"""The primitives: the few operators that targets implement, and that everything fusable is reduced to.

Operands of a pointwise primitive are values or `Scalar`s of one computing type, and broadcast to its output.
"""

import math

from foregrad.ir.graph import Node, Scalar, Value
from foregrad.ir.types import BOOL, DType

VIEW = "prim.view"  # (root, offset): the memory of root, from its first element plus offset, as the output's type
WRITE = "prim.write"  # (root, source, type, offset): root, with the view at (type, offset) replaced by source
DUPLICATE = "prim.duplicate"  # (root): a copy of all the memory that root spans, with the same strides
ASSEMBLE = "prim.assemble"  # (pieces, offsets): the pieces, which tile the output, each placed at its offset
CONSTANT = "prim.constant"  # (tensor)
EMPTY = "prim.empty"  # (): uninitialised memory
IOTA = "prim.iota"  # (): 0, 1, 2, ...
COPY = "prim.copy"  # (x): x in the output's shape, layout and dtype
CHECK = "prim.check"  # (x, ok, error): x; raises ERRORS[error] unless ok holds everywhere
WHERE = "prim.where"
MEASURE = "prim.measure"  # (x, dim, symbol): from here on the symbol is that size of x, or with no dim its one element
ASSUME = "prim.assume"  # (condition): gives the call up, for another variant, unless the condition holds
BARRIER = "prim.barrier"  # (): work before it is neither shared nor fused with work after it. It never runs
CALL = "prim.call"  # (function, ...): a Python call, for its effect
WAIT = "prim.wait"  # (values): until here a collective may still use them. Only schedules have it
PHILOX = "prim.philox"  # (counter, stream, key): 32 random bits
# In these two, operands have the output's rank, and broadcast along every dimension but `dim`.
GATHER = "prim.gather"  # (x, index, dim): x, with index in place of the position along dim
SCATTER = "prim.scatter"  # (x, index, addends, dim): x, with each addend added where GATHER would read it
DOT = "prim.dot"  # (left, right, addend): see ir/dot.py
# (x, dims): a reduction to the sum of squared differences from the mean, in one pass. It is only for GPUs
DEVIATIONS = "prim.deviations"
# (body, live, matrices, shared, totals, symbol, height): runs the body on tiles of the matrices' live rows, with the
# symbol as each tile's height. The body also takes `shared`, and then that many totals, which start as zeros. It gives
# rows of the first results, whose other rows are zeros, and then the totals. With no height there is one tile, and the
# body takes no totals
MAP_ROWS = "prim.map_rows"
SCAN = "prim.scan"  # see ir/scan.py
# (body, goes_on, carries, shared): while the condition holds, the body maps the carries and `shared` to new carries and
# a new condition. It gives the last carries, and the number of trips
WHILE = "prim.while_loop"
LOOPS = frozenset({MAP_ROWS, SCAN, WHILE})
FENCES = frozenset({MEASURE, ASSUME})  # no work moves across them

ERRORS: dict[str, tuple[type[Exception], str]] = {
    "zero_division": (RuntimeError, "ZeroDivisionError"),
    "bad_target": (IndexError, "Target is out of bounds."),
    "bad_index": (IndexError, "An index is out of range."),
    "bad_position": (RuntimeError, "An index is out of bounds."),
    "bad_probability": (RuntimeError, "all elements of input and target should be between 0 and 1"),
    "failed_check": (RuntimeError, "The function checks a tensor with `if` or `assert`, and that check failed."),
}


def _prims(names: str) -> frozenset[str]:
    return frozenset(f"prim.{name}" for name in names.split())


MATH = _prims(
    "exp exp2 expm1 log log2 log10 log1p sin cos tan tanh sinh cosh asin acos atan atan2 asinh acosh atanh "
    "erf erfc pow sigmoid"
)
EXPENSIVE = MATH | _prims("div sqrt fmod truncdiv") | {PHILOX}
PREDICATES = _prims("eq ne lt le gt ge signbit")
POINTWISE = (
    EXPENSIVE
    | PREDICATES
    | _prims("add sub mul neg abs fma maximum minimum floor ceil trunc round copysign")
    | _prims("bitwise_and bitwise_or bitwise_xor bitwise_not bitwise_left_shift bitwise_right_shift")
    | {COPY, CHECK, WHERE, IOTA}
)
# (x, dims): reduced dimensions stay, with size 1. Each maps to the pointwise function that combines two elements.
REDUCTIONS = {"prim.sum": "add", "prim.prod": "mul", "prim.amax": "maximum", "prim.amin": "minimum"}
REDUCTIONS[DEVIATIONS] = "moments"
FUSABLE = POINTWISE | REDUCTIONS.keys()
ALL = FUSABLE | FENCES | LOOPS | {BARRIER, CALL, WAIT, DOT, GATHER, SCATTER}
ALL |= {VIEW, WRITE, DUPLICATE, ASSEMBLE, CONSTANT, EMPTY}


def identity(function: str, dtype: DType) -> float:
    """What a reduction by that function starts from."""
    lowest: float = -math.inf if dtype.is_float else -(2 ** (8 * dtype.itemsize - 1))
    lowest, highest = (0, 1) if dtype == BOOL else (lowest, -lowest - 1)
    return {"add": 0, "mul": 1, "maximum": lowest, "minimum": highest}[function]


def fills_with_zero(node: Node) -> bool:
    """Not with -0.0."""
    return node.op == COPY and isinstance(fill := node.args[0], Scalar) and repr(fill.value) in ("0", "0.0")


def has_barrier(nodes: tuple[Node, ...]) -> bool:
    """As has the lowered graph of a function that calls `backward` itself."""
    return any(node.op == BARRIER for node in nodes)


def view_roots(nodes: tuple[Node, ...] | list[Node]) -> dict[Value, Value]:
    """For each view, the value that owns its memory."""
    roots: dict[Value, Value] = {}
    for node in nodes:
        if node.op == VIEW:
            roots[node.output] = roots.get(node.args[0], node.args[0])
    return roots
