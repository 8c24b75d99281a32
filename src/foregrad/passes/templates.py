"""Expands each kind of node once. Equal layers and time steps get the same parts with other values.

Equal layers do not become a loop, which would stop fusion between them and need their weights stacked.
"""

from collections.abc import Callable, Hashable

from foregrad.ir.graph import Node, Value, map_values, signature

Expand = Callable[[Node], list[Node] | None]


def once_for_each_kind(expand: Expand) -> Expand:
    """`expand` may look at nothing but the node, and its parts must take that node's line."""
    known: dict[Hashable, tuple[tuple[Value, ...], list[Node] | None]] = {}

    def expanded(node: Node) -> list[Node] | None:
        if not node.op.startswith("aten."):
            return expand(node)
        positions = dict[Value, int]()
        items = node.args, (*node.kwargs.items(),), node.outputs
        facts = signature(items, lambda value: (positions.setdefault(value, len(positions)), value.type))
        key = node.op, node.origin[1:], node.writes, node.ordered, facts
        if key not in known:
            known[key] = (*positions,), expand(node)
            return known[key][1]
        values, parts = known[key]
        return parts and _copied(parts, dict(zip(values, positions, strict=True)), node)

    return expanded


def _copied(parts: list[Node], names: dict[Value, Value], like: Node) -> list[Node]:
    def name(value: Value) -> Value:
        return names.get(value) or names.setdefault(value, Value(value.type))

    copies = []
    for part in parts:
        kwargs = part.kwargs and {key: map_values(name, item) for key, item in part.kwargs.items()}
        args, outputs = map_values(name, part.args), map_values(name, part.outputs)
        origin = like.origin if part.origin[1:] == like.origin[1:] else part.origin._replace(source=like.origin.source)
        copies.append(Node(part.op, args, outputs, origin, kwargs, part.writes, part.ordered))
    return copies
