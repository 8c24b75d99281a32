"""Which work can raise for the data that it is given.

It runs even if its results are unused. No input is overwritten until all of it is done, so that a call that fails can
be made again eagerly (runtime/recovery.py).
"""

import enum
from collections.abc import Iterable, Sequence

from foregrad import torch_compat
from foregrad.ir import prims
from foregrad.ir.graph import Node, Phase, Value, live_nodes, values_in
from foregrad.ir.schedule import Call, Kernel, LibraryCall
from foregrad.targets import target_of

# How the names of operators begin that check floats, and of those that divide integers.
_CHECKING = (
    *("linalg_eig", "_linalg_eigh", "_linalg_svd", "linalg_lstsq", "linalg_pinv", "linalg_lu_solve", "cholesky"),
    *("binary_cross_entropy.", "histc", "histogram", "masked_scatter", "_ctc_loss", "multinomial", "poisson"),
    *("normal.Tensor", "normal.float_Tensor", "bernoulli.default", "bernoulli_.Tensor"),
)
_DIVIDING = "div.", "floor_divide.", "fmod.", "remainder."
_INDICES = "index", "indices", "target", "offsets", "repeats", "sorter", "lengths"  # names of arguments
READ = "aten._assert_tensor_metadata.default"  # with one argument it does nothing
WAIT = "_c10d_functional.wait_tensor.default"  # a trace leaves it to its program
_COLLECTIVES = ("_c10d_functional", "c10d", "_dtensor")


def is_collective(node: Node) -> bool:
    is_call = node.op == prims.CALL and not isinstance(node.args[0], torch_compat.HigherOrderOperator)
    return is_call or node.op.startswith(_COLLECTIVES)


class Effect(enum.Enum):
    """Those of one kind keep their order."""

    RNG = enum.auto()
    COLLECTIVE = enum.auto()
    ANY = enum.auto()  # so it keeps its place among all others


def effect_of(call: Call) -> Effect | None:
    if isinstance(call, Kernel) or not call.ordered or is_read(call):
        return None
    if is_collective(call):
        return Effect.COLLECTIVE
    return Effect.RNG if call.body or (call.op.startswith("aten.") and call.results) else Effect.ANY


def is_asynchronous(node: Node) -> bool:
    """Whether it can return before its results are there."""
    if node.op == prims.CALL:
        return torch_compat.is_collective_function(node.args[0])
    return node.op.startswith(("_c10d_functional", "_dtensor")) and "wait_tensor" not in node.op


def is_read(call: Call) -> bool:
    """Whether it is there only to keep its operand's work, and so never runs."""
    return isinstance(call, Node) and call.op == READ and len(call.args) == 1 and not call.kwargs


def is_effect(node: Node) -> bool:
    """Whether `skipping_effects` counts it: a print, or another library's operator that neither returns nor writes."""
    is_foreign = not node.op.startswith(("aten.", "prim.", "_foregrad."))
    return not node.outputs and (is_foreign or node.op in (prims.CALL, "aten._print.default"))


def may_fail(call: Call) -> bool:
    """A bad index on a GPU does not count, as nothing can go on after it."""
    if isinstance(call, Kernel):
        has_check = any(member.node.op == prims.CHECK for member in call.nest.members)
        return has_check and target_of(call.nest.device).reports_errors
    if isinstance(call, LibraryCall):
        return any(map(may_fail, call.parts))
    if call.body:
        return any(map(may_fail, call.body.nodes))
    if call.op in prims.ALL or is_read(call):
        return call.op in (prims.CALL, prims.CHECK)
    namespace, _, name = call.op.partition(".")
    if namespace != "aten" or not call.results or name.startswith(_CHECKING):
        return True
    if not any(map(_is_integer, call.inputs)):
        return False
    if name.startswith(_DIVIDING):
        return _is_integer(call.results[0]) and not (isinstance(call.args[1], int) and call.args[1])
    given = torch_compat.bind(call.op, call.args, call.kwargs)
    return any(map(_is_integer, values_in(tuple(map(given.get, _INDICES)))))


def may_give_up(call: Call) -> bool:
    """Whether the call of the function may end here, to be made again eagerly or by another variant."""
    return may_fail(call) or (isinstance(call, Node) and call.op == prims.ASSUME)


def _is_integer(value: Value) -> bool:
    return target_of(value.type.device).reports_errors and value.type.dtype.name.startswith(("int", "uint"))


def with_unused_checks(nodes: Sequence[Node], outputs: Iterable[Value]) -> list[Node]:
    """`live_nodes`, but what may fail is kept too, by a node that reads its result."""
    live, read = set(live_nodes(nodes, outputs := [*outputs])), list[Node]()
    for node in nodes:
        read.append(node)
        is_of_function = node.origin.phase == Phase.FORWARD and not node.origin.is_sensitive  # and not of a derivative
        if node not in live and is_of_function and node.results and may_fail(node):
            read.append(Node(READ, (node.results[0],), (), node.origin, ordered=True))
    return live_nodes(read, outputs)
