"""Prints a graph as a Python function."""

import math
import textwrap
from pathlib import PurePath
from typing import Any

from foregrad.ir.graph import Graph, Node, Origin, Scalar, Value
from foregrad.ir.sizes import Formula
from foregrad.ir.types import TensorType


class Names(dict[Value, str]):
    """Numbers values in the order that they are first asked for."""

    def __missing__(self, value: Value) -> str:
        self[value] = f"v{len(self)}"
        return self[value]


def print_graph(graph: Graph, name: str = "graph", names: Names | None = None) -> str:
    names = Names() if names is None else names
    lines = [f"def {name}(", *(f'    {names[value]}: "{value.type}",' for value in graph.inputs), "):"]
    origin = Origin()
    for node in graph.nodes:
        if node.origin != origin:
            origin = node.origin
            lines.append(f"    # {_describe(origin)}")
        if node.body:
            lines += textwrap.indent(print_graph(node.body, "body", names), "    ").splitlines()
        lines.append(f"    {statement(node, names)}")
    return "\n".join([*lines, f"    return {_literal(graph.outputs, names)}"])


def _describe(origin: Origin) -> str:
    place = f", {PurePath(origin.source.file).name!r} line {origin.source.line}" if origin.source else ""
    return f"{origin.phase.value}{place}{', checkpointed' * origin.recompute}"


def statement(node: Node, names: Names) -> str:
    arguments = [_literal(item, names) for item in node.args]
    arguments += [f"{name}={_literal(item, names)}" for name, item in node.kwargs.items()]
    function = f"on_copies({node.op}, {node.writes})" if node.writes else node.op
    call = f"{function}({', '.join(arguments)})"
    if not node.results:
        return call
    if len(node.outputs) == 1:
        return f'{names[node.output]}: "{node.output.type}" = {call}'
    targets = ", ".join("_" if value is None else names[value] for value in node.outputs)
    return f"{targets} = {call}  # {', '.join(repr(value.type) for value in node.results)}"


def _literal(item: Any, names: Names) -> str:
    match item:
        case Value():
            return names[item]
        case Graph():
            return "body"
        case Scalar():
            return _literal(item.value, names)
        case TensorType():
            return f'"{item}"'
        case tuple():
            return f"[{', '.join(_literal(part, names) for part in item)}]"
        case float() if not math.isfinite(item):
            return f'float("{item}")'
        case None | int() | float() | complex() | str() | Formula():
            return repr(item)
    text = " ".join(str(item).split())
    return text if all(part.isidentifier() for part in text.split(".")) else repr(text)
