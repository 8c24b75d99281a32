"""Moves work out of scans, and drops their unused results."""

from foregrad.ir import prims
from foregrad.ir.graph import Node
from foregrad.passes.loops.motion import moved_out
from foregrad.passes.loops.rng import with_rng_ops_first
from foregrad.passes.rewriter import Context, rewrites


@rewrites(prims.SCAN)
def hoist_rng_ops(node: Node, context: Context) -> list[Node] | None:
    return with_rng_ops_first(node) if node.ordered else None


@rewrites(prims.SCAN)
def move_work_out_of_loop(node: Node, context: Context) -> list[Node] | None:
    return moved_out(node, context.uses)
