from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, TypeVar

from foregrad.ir.graph import Node
from foregrad.ir.types import TensorType
from foregrad.operators.terms import Builder

Rule = TypeVar("Rule", bound=Callable[..., Any])
Rules = dict[str, Callable[..., Any]]
RULES: Rules = {}
RULES_IN_LAYOUT: Rules = {}  # for after the layouts of images are chosen


class Call(NamedTuple):
    builder: Builder
    result: TensorType  # of the first output
    node: Node


def _registers(rules: Rules, *overloads: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        for overload in overloads:
            rules[f"aten.{overload}" if "." in overload else f"aten.{overload}.default"] = rule
        return rule

    return register


decomposes = partial(_registers, RULES)
decomposes_in_layout = partial(_registers, RULES_IN_LAYOUT)
