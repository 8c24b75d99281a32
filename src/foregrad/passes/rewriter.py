"""Applies the rules in rewrites/ to a graph of primitives, until none of them matches."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from foregrad.ir.graph import Graph, Node, live_nodes, producers
from foregrad.passes.simplify import simplify

# It gives nodes that define the same outputs, from any values that were defined before them. None if it does not match.
Rule = Callable[[Node, "Context"], Sequence[Node] | None]
RULES: defaultdict[str, list[Rule]] = defaultdict(list)  # by the operator at the root of each one's pattern
MAX_ROUNDS = 16
Facts = TypeVar("Facts")


def rewrites(*ops: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        for op in ops:
            RULES[op].append(rule)
        return rule

    return register


class Context:
    """What a rule may ask of the simplified graph that its node is in."""

    def __init__(self, graph: Graph) -> None:
        self.graph, self.made_by = graph, producers(graph.nodes)
        self.uses = Counter([*graph.outputs, *(value for node in graph.nodes for value in node.inputs)])
        self._analyses: dict[Any, Any] = {}

    def analysis(self, analyse: Callable[[Context], Facts]) -> Facts:
        """For a pattern of any depth, which one walk finds more quickly than a search from each node."""
        if analyse not in self._analyses:
            self._analyses[analyse] = analyse(self)
        return self._analyses[analyse]


def rewrite(graph: Graph, hidden: int = 0) -> Graph:
    """The result is simplified. `hidden` is as for `simplify`."""
    for _ in range(MAX_ROUNDS):
        if not (rewritten := _round(graph := simplify(graph, hidden))):
            return graph
        graph = rewritten
    raise AssertionError("some rewrites undo each other")


def _round(graph: Graph) -> Graph | None:
    """From the outputs back, so that the largest match wins, and no rule runs on what that has made dead."""
    context, needed, parts, has_changed = Context(graph), set(graph.outputs), list[Sequence[Node]](), False
    for node in reversed(graph.nodes):
        if node.ordered or not needed.isdisjoint(node.outputs):
            matched = next(filter(None, (rule(node, context) for rule in RULES.get(node.op, ()))), None)
            has_changed |= matched is not None
            parts.append(matched or (node,))
            for part in parts[-1]:
                needed.update(part.inputs)
    nodes = [node for part in reversed(parts) for node in part] if has_changed else None
    return replace(graph, nodes=tuple(live_nodes(nodes, graph.outputs))) if nodes else None
