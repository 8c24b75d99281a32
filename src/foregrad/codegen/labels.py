"""What profiles call a step of a schedule."""

from collections import Counter

from foregrad.codegen.fuse import Kernel
from foregrad.ir import prims
from foregrad.ir.graph import Node, Origin

_NOTABLE = prims.EXPENSIVE | prims.REDUCTIONS.keys() | {prims.GATHER, prims.SCATTER}
MAX_WORDS = 4


def name_of(step: Kernel | Node) -> str:
    """For our own kernels it is an identifier."""
    if isinstance(step, Kernel):
        ops = sorted(dict.fromkeys(member.node.op for member in step.nest.members), key=lambda op: op not in _NOTABLE)
        return "_".join(["foregrad", *(op.removeprefix("prim.") for op in ops[:MAX_WORDS])])
    if step.op == prims.ROUTINE:
        return "foregrad_" + step.args[0].rpartition('#include "')[2].partition(".")[0]
    return step.op


def origin_of(step: Kernel | Node) -> Origin:
    """A kernel goes by the line that most of its work came from, and is of the backward if any of that work is."""
    if isinstance(step, Node):
        return step.origin
    origins = [member.node.origin for member in step.nest.members]
    sources = Counter(origin.source for origin in origins if origin.source).most_common(1)
    return Origin(
        sources[0][0] if sources else None, min((origin.phase for origin in origins), key=lambda own: own.value)
    )
