"""Finds where a library, told that it is being compiled, hides plain operators inside a custom one.

Libraries do that for code that other compilers cannot trace, but nothing can be fused with a custom operator. So the
function is traced again, and those places get eager's answer.
"""

import itertools
import traceback
from collections.abc import Collection
from types import CodeType, FrameType

from foregrad.capture.operators import Facts
from foregrad.ir import prims
from foregrad.ir.graph import Graph

Site = tuple[tuple[CodeType, int], ...]  # the innermost frames, with their lines
DEPTH = 3  # a library asks through a helper, from a predicate, for the function that chooses


class CompilerPaths:
    def __init__(self) -> None:
        self.denied: Collection[Site] = ()  # told that no compiler is at work
        self.hiding: set[Site] = set()  # went straight on to a custom operator
        self._latest: Site | None = None

    def answer(self, frame: FrameType) -> bool:
        self._latest = tuple((at.f_code, line) for at, line in itertools.islice(traceback.walk_stack(frame), DEPTH))
        return self._latest not in self.denied

    def on_operator(self, facts: Facts) -> None:
        if self._latest and not (facts.is_view or facts.packet == "aten._to_copy"):
            if facts.is_foreign:
                self.hiding.add(self._latest)
            self._latest = None


def is_plainer(graph: Graph, than: Graph) -> bool:
    """It has fewer custom operators, and depends no more on its data."""
    custom = [sum(not node.op.startswith(("aten.", "prim.")) for node in each.nodes) for each in (graph, than)]
    reads = [sum(node.op in (prims.MEASURE, prims.ASSUME) for node in each.nodes) for each in (graph, than)]
    return custom[0] < custom[1] and reads[0] <= reads[1]
