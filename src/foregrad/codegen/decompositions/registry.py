from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from foregrad.codegen.terms import Builder
from foregrad.ir.graph import Node
from foregrad.ir.types import TensorType

Rule = TypeVar("Rule", bound=Callable[..., Any])
RULES: dict[str, Callable[..., Any]] = {}


class Call(NamedTuple):
    builder: Builder
    result: TensorType  # of the first output
    node: Node


def decomposes(*overloads: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        for overload in overloads:
            RULES[f"aten.{overload}" if "." in overload else f"aten.{overload}.default"] = rule
        return rule

    return register
