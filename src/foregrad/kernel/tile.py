"""Cuts a row into tiles that count as rows of their own, so that a few long rows can be shared among threads."""

from typing import Any

from foregrad.ir.sizes import Size
from foregrad.kernel import ir
from foregrad.kernel.ir import Function, Loop, Role, Var


def tile_rows(function: Function, counter: Var, length: Size, tile: int) -> Function:
    """`counter` is the only one along the row, and no total may be of one row."""
    begin = Var("begin")
    part = ir.Range(counter, begin, ir.minimum(ir.add(begin, tile), length))

    def cut(loop: Any) -> list[Loop] | None:
        if type(loop) is not Loop:
            return None
        ranges = (part,) if loop.role is Role.WALK else (*loop.ranges, ir.Range(begin, 0, length, tile))
        return [loop._replace(ranges=ranges)]

    return function._replace(body=ir.rewritten(function.body, cut))
