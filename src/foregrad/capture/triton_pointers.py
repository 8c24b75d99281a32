"""Finds which pointers a user's Triton kernel may write through, from its text. In doubt, it may."""

import ast
import functools
import inspect
import textwrap
from collections.abc import Callable
from typing import Any

from foregrad.ir import python_text

_LOADS = frozenset({"load", "gather"})
_PASS_POINTERS_ON = frozenset(
    {"advance", "broadcast_to", "cast", "expand_dims", "make_block_ptr", "make_tensor_descriptor", "max_contiguous"}
    | {"multiple_of", "reshape", "to", "where"}
)


@functools.cache
def written_by(function: Callable[..., Any]) -> frozenset[str]:
    """The names of those parameters."""
    tree = python_text.parse(textwrap.dedent(inspect.getsource(function)))
    flows = _Flows(function)
    while any([flows.assign(node) for node in ast.walk(tree)]):  # noqa: C419  (each round must see every node)
        pass
    calls = (node for node in ast.walk(tree) if isinstance(node, ast.Call))
    escaping = (call for call in calls if flows.builtin(call) not in _LOADS | _PASS_POINTERS_ON)
    return frozenset(name for call in escaping for name in flows.sources(call))


class _Flows:
    def __init__(self, function: Callable[..., Any]) -> None:
        self.scope = function.__globals__
        self.held = {name: {name} for name in inspect.signature(function).parameters}  # by each variable

    def assign(self, node: ast.AST) -> bool:
        """Whether that lets some variable hold more."""
        value = getattr(node, "iter", None) or getattr(node, "value", None)
        targets = getattr(node, "targets", None) or [getattr(node, "target", None)]
        names = [part.id for target in filter(None, targets) for part in ast.walk(target) if isinstance(part, ast.Name)]
        sources = self.sources(value) if names and isinstance(value, ast.AST) else set()
        grown = [name for name in names if not sources <= self.held.setdefault(name, set())]
        for name in grown:
            self.held[name] |= sources
        return bool(grown)

    def sources(self, node: ast.AST) -> set[str]:
        if isinstance(node, ast.Name):
            return self.held.get(node.id, set())
        if isinstance(node, ast.Attribute) and node.attr in ("dtype", "type"):
            return set()
        if isinstance(node, ast.Call) and self.builtin(node) in _LOADS:
            return set()
        return {name for part in ast.iter_child_nodes(node) for name in self.sources(part)}

    def builtin(self, call: ast.Call) -> str | None:
        """The name of the function or method of Triton's own that it calls."""
        if not isinstance(call.func, ast.Attribute):
            return None
        owner = call.func.value
        while isinstance(owner, ast.Attribute):
            owner = owner.value
        is_global = isinstance(owner, ast.Name) and owner.id not in self.held
        module = getattr(self.scope.get(owner.id), "__name__", "") if isinstance(owner, ast.Name) else ""
        return call.func.attr if not is_global or module.partition(".")[0] == "triton" else None
