"""The graph: pure operators over values, in the order that they run."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum
from types import MappingProxyType
from typing import Any, NamedTuple

from foregrad.ir.sizes import Formula, exact_repr
from foregrad.ir.types import DType, TensorType


@dataclass(frozen=True, eq=False, slots=True)
class Value:
    """A tensor that is defined once and never changes. Passes keep a value's identity where they keep its meaning."""

    type: TensorType
    layout_copy_of: Value | None = None  # that has the same elements in another layout


@dataclass(frozen=True, slots=True)
class Scalar:
    """A typed number as an operand of a primitive."""

    value: bool | int | float | Formula = field(compare=False)
    dtype: DType
    _text: str = field(init=False)  # compared in place of the value, which would equate 0.0 and -0.0

    def __post_init__(self) -> None:
        object.__setattr__(self, "_text", exact_repr(self.value))


class Source(NamedTuple):
    file: str
    line: int


class Phase(Enum):
    FORWARD = "forward"
    BACKWARD = "backward"


class Origin(NamedTuple):
    """Where a node came from. Nodes derived from it inherit this."""

    source: Source | None = None
    phase: Phase = Phase.FORWARD
    recompute: bool = False  # inside the user's checkpoint region
    fuses_rng: bool = False  # random numbers need not be those that eager draws
    is_sensitive: bool = False  # in the derivative of a matrix factorisation, which can magnify rounding many times
    is_transient: bool = False  # it exists only in tiles, so it is never saved
    has_zero_rows: bool = False  # many rows of this matmul's left operand may be zeros


@dataclass(frozen=True, eq=False, slots=True)
class Node:
    op: str  # "aten.add.Tensor" for a dispatcher operator, "prim.add" for one of ours
    args: tuple[Any, ...]  # values, literals, and tuples of either
    outputs: tuple[Value | None, ...]
    origin: Origin = field(default_factory=Origin)
    kwargs: Mapping[str, Any] = field(default_factory=lambda: MappingProxyType({}))
    # Positions or names of arguments that the operator overwrites. It is given copies, which end `outputs`.
    writes: tuple[int | str, ...] = ()
    # Draws random numbers or has some other effect: it runs exactly once, in order, whether or not it is read.
    ordered: bool = False
    inputs: tuple[Value, ...] = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "inputs", tuple(values_in((*self.args, *self.kwargs.values()))))

    @property
    def output(self) -> Value:
        (value,) = self.outputs
        assert value is not None
        return value

    @property
    def results(self) -> list[Value]:
        return [value for value in self.outputs if value is not None]

    @property
    def body(self) -> Graph | None:
        """The subgraph of a loop. It reads nothing but its own inputs."""
        return self.args[0] if self.args and type(self.args[0]) is Graph else None

    def argument(self, key: int | str) -> Any:
        return self.args[key] if isinstance(key, int) else self.kwargs[key]

    def with_inputs(self, change: Callable[[Value], Any]) -> Node:
        kwargs = {name: map_values(change, item) for name, item in self.kwargs.items()}
        return Node(
            self.op, map_values(change, self.args), self.outputs, self.origin, kwargs, self.writes, self.ordered
        )


@dataclass(frozen=True, eq=False, repr=False)
class Graph:
    """Outputs share memory with each other or with inputs only where `prim.view` nodes say so."""

    inputs: tuple[Value, ...]
    nodes: tuple[Node, ...]
    outputs: tuple[Value, ...]

    def __repr__(self) -> str:
        from foregrad.ir.printer import print_graph

        return print_graph(self)


def values_in(items: Iterable[Any]) -> Iterator[Value]:
    for item in items:
        if type(item) is Value:
            yield item
        elif type(item) is tuple:
            yield from values_in(item)


def map_values(change: Callable[[Value], Any], item: Any) -> Any:
    if type(item) is Value:
        return change(item)
    return tuple([map_values(change, part) for part in item]) if type(item) is tuple else item


def signature(item: Any, describe: Callable[[Value], Hashable]) -> Any:
    """Of arguments, as a key that tells apart 1, 1.0 and True, and 0.0 and -0.0."""
    kind = type(item)
    if kind is Value:
        return describe(item)
    if kind is int or item is None:
        return item
    if isinstance(item, tuple):
        return tuple([signature(part, describe) for part in item])
    return kind, exact_repr(item) if kind in (float, complex, Formula) else item


def renamed(node: Node, names: Mapping[Value, Value]) -> Node:
    if names.keys().isdisjoint((*node.inputs, *node.outputs)):
        return node
    outputs = tuple(value and names.get(value, value) for value in node.outputs)
    return replace(node.with_inputs(lambda value: names.get(value, value)), outputs=outputs)


def producers(nodes: Iterable[Node]) -> dict[Value, Node]:
    return {value: node for node in nodes for value in node.outputs if value is not None}


def live_nodes(nodes: Sequence[Node], outputs: Iterable[Value]) -> list[Node]:
    """The nodes that are ordered or that `outputs` depend on."""
    needed, live = set(outputs), []
    for node in reversed(nodes):
        if node.ordered or not needed.isdisjoint(node.outputs):
            needed.update(node.inputs)
            live.append(node)
    return live[::-1]


def free_values(nodes: Sequence[Node], outputs: Iterable[Value] = ()) -> list[Value]:
    """The values that `nodes` or `outputs` read but that `nodes` do not define, in order of first use."""
    defined = producers(nodes)
    read = [*(value for node in nodes for value in node.inputs), *outputs]
    return [value for value in dict.fromkeys(read) if value not in defined]


def formulas_in(item: Any) -> Iterator[Formula]:
    """Those in the arguments and types of nodes, but not in their subgraphs."""
    if isinstance(item, Formula):
        yield item
    elif isinstance(item, Node):
        yield from formulas_in((*item.args, *item.kwargs.values(), *item.results))
    elif isinstance(item, Value | Scalar):
        yield from formulas_in(item.type if isinstance(item, Value) else item.value)
    elif isinstance(item, tuple):
        for part in item:
            yield from formulas_in(part)
