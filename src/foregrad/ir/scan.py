"""The arguments and results of `prim.scan`."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from foregrad.ir import prims
from foregrad.ir.graph import Graph, Node, Origin, Value
from foregrad.ir.types import TensorType


class Scan(NamedTuple):
    """The body takes the carries, an element of each sequence and the shared values. It gives new carries of the same
    types, and then its results, which are all dense.

    The node gives the last carries, the history of each, and the stacked results. Any of the first two kinds may be
    None. A history has one element more than a sequence: each step lies between its carry and its new one.
    """

    body: Graph
    length: Any
    is_reversed: bool
    carries: tuple[Value, ...]
    sequences: tuple[Value, ...]
    shared: tuple[Value, ...]

    def node(self, outputs: Sequence[Value | None], origin: Origin) -> Node:
        is_ordered = any(node.ordered for node in self.body.nodes)
        return Node(prims.SCAN, tuple(self), tuple(outputs), origin, ordered=is_ordered)

    def split_inputs(self, items: Sequence[Any]) -> tuple[Any, Any, Any]:
        """Into carries, elements and shared values."""
        first, second = len(self.carries), len(self.carries) + len(self.sequences)
        return items[:first], items[first:second], items[second:]

    def split_outputs(self, items: Sequence[Any]) -> tuple[Any, Any, Any]:
        """Into last carries, histories and stacked results."""
        count = len(self.carries)
        return items[:count], items[count : 2 * count], items[2 * count :]


def stacked_type(element: TensorType, length: Any) -> TensorType:
    return element._replace(shape=(length, *element.shape), strides=(element.extent, *element.strides))


def element_type(sequence: TensorType) -> TensorType:
    return sequence._replace(shape=sequence.shape[1:], strides=sequence.strides[1:])
