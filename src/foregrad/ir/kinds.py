"""Sorts the nodes of a trace into kinds, so that a long trace is looked at closely only once for each."""

from collections.abc import Hashable
from operator import attrgetter

from foregrad.ir import prims
from foregrad.ir.graph import Node, signature

_TYPE = attrgetter("type")


class Kinds(dict[Node, int]):
    """Nodes get the same number if they differ only in their origin, and in which values of each type they name."""

    def __init__(self) -> None:
        self.numbers: dict[Hashable, int] = {}

    def __missing__(self, node: Node) -> int:
        key: Hashable = node  # other operators may take any object
        if node.op.startswith(("aten.", "prim.")) and node.op != prims.CALL:
            key = node.op, node.writes, node.ordered, signature((node.args, node.outputs, *node.kwargs.items()), _TYPE)
        number = self[node] = self.numbers.setdefault(key, len(self.numbers))
        return number
