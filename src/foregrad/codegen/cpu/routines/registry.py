from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from foregrad.ir import prims
from foregrad.ir.graph import Node, Value
from foregrad.native.compiler import host_target

Rule = TypeVar("Rule", bound=Callable[..., Any])
RULES: dict[str, Callable[..., Any]] = {}


def replaces(*overloads: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys((f"aten.{overload}.default" for overload in overloads), rule))
        return rule

    return register


def source_of(header: str) -> str:
    includes = "".join(f'#include "{name}.h"\n' for name in ("foregrad", "sequence", "not_finite", header))
    return f"#define FG_LANES {host_target().vector_bytes // 4}\n{includes}"


def routine(
    header: str, like: Node, operands: Sequence[Value | None], numbers: Sequence[Any], outputs: Sequence[Any] = ()
) -> Node:
    """A call of the kernel that native/c/<header>.h defines. Its outputs default to those of `like`."""
    return Node(
        prims.ROUTINE, (source_of(header), tuple(operands), tuple(numbers)), tuple(outputs or like.outputs), like.origin
    )
