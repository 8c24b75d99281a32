"""Moves work out of scans, and drops their unused results."""

from foregrad.ir import prims
from foregrad.ir.graph import Node
from foregrad.passes.loops.motion import moved_out
from foregrad.passes.rewriter import Context, rewrites


@rewrites(prims.SCAN)
def move_work_out_of_loop(node: Node, context: Context) -> list[Node] | None:
    return moved_out(node, context.uses)
