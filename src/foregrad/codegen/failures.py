"""Which work can raise for the data that it is given.

It runs even if its results are unused. No input is overwritten until all of it is done, so that a call that fails can
be made again eagerly (runtime/recovery.py).
"""

from collections.abc import Iterable, Sequence

from foregrad import torch_private
from foregrad.codegen.fuse import Kernel
from foregrad.codegen.targets import CPU
from foregrad.ir import prims
from foregrad.ir.graph import Node, Phase, Value, live_nodes, values_in

# How the names of operators begin that check floats, and of those that divide integers.
_CHECKING = (
    *("linalg_eig", "_linalg_eigh", "_linalg_svd", "linalg_lstsq", "linalg_pinv", "linalg_lu_solve", "cholesky"),
    *("binary_cross_entropy.", "histc", "histogram", "masked_scatter", "_ctc_loss", "multinomial", "poisson"),
    *("normal.Tensor", "normal.float_Tensor", "bernoulli.default", "bernoulli_.Tensor"),
)
_DIVIDING = "div.", "floor_divide.", "fmod.", "remainder."
_INDICES = "index", "indices", "target", "offsets", "repeats", "sorter", "lengths"  # names of arguments
READ = "aten._assert_tensor_metadata.default"  # with one argument it does nothing


def may_fail(step: Kernel | Node) -> bool:
    """A bad index on a GPU does not count, as nothing can go on after it."""
    if isinstance(step, Kernel):
        return step.nest.device == CPU and any(member.node.op == prims.CHECK for member in step.nest.members)
    if step.op in prims.ALL:
        chain = step.kwargs.get("chain") if step.op == prims.ROUTINE else None
        return any(may_fail(chunk.step) for chunk in chain.chunks) if chain else step.op in (prims.CALL, prims.CHECK)
    namespace, _, name = step.op.partition(".")
    if namespace != "aten" or not step.results or name.startswith(_CHECKING):
        return True
    if not any(map(_is_integer, step.inputs)):
        return False
    if name.startswith(_DIVIDING):
        return _is_integer(step.results[0]) and not (isinstance(step.args[1], int) and step.args[1])
    given = torch_private.bind(step.op, step.args, step.kwargs)
    return any(map(_is_integer, values_in(tuple(map(given.get, _INDICES)))))


def _is_integer(value: Value) -> bool:
    return value.type.device == CPU and value.type.dtype.name.startswith(("int", "uint"))


def with_unused_checks(nodes: Sequence[Node], outputs: Iterable[Value]) -> list[Node]:
    """`live_nodes`, but what may fail is kept too, by a node that reads its result."""
    live, read = set(live_nodes(nodes, outputs := [*outputs])), list[Node]()
    for node in nodes:
        read.append(node)
        is_of_function = node.origin.phase == Phase.FORWARD and not node.origin.is_sensitive  # and not of a derivative
        if node not in live and is_of_function and node.results and may_fail(node):
            read.append(Node(READ, (node.results[0],), (), node.origin, ordered=True))
    return live_nodes(read, outputs)
