"""Follows a value of a traced graph back through views, copies and multiplications."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from foregrad.ir import prims
from foregrad.ir.graph import Node, Value
from foregrad.ir.types import BOOL, FLOAT32, Shape, TensorType, dense_strides

COPIES = (prims.COPY, "aten.clone.default")
_POWERS = {"aten.mul.Scalar": 1, "aten.mul.Tensor": 1, "aten.div.Scalar": -1, "aten.div.Tensor": -1}


class Place(NamedTuple):
    """Where a view lies in the value that owns its memory. A dimension of size 1 has stride 0."""

    root: Value
    offset: Any
    shape: Shape
    strides: Shape

    @property
    def transposed(self) -> "Place":
        return self._replace(shape=_last_swapped(self.shape), strides=_last_swapped(self.strides))

    @property
    def unexpanded(self) -> "Place":
        """With size 1 where it only repeats."""
        return self._replace(
            shape=tuple(n if stride else 1 for n, stride in zip(self.shape, self.strides, strict=True))
        )

    def split(self, batch: Any, heads: Any) -> "Place":
        """A batch of matrices, with four dimensions."""
        stride, *inner = self.strides
        return _place(self.root, self.offset, (batch, heads, *self.shape[1:]), (stride * heads, stride, *inner))


class Multiple(NamedTuple):
    """`base * factor * keep`, element by element in the order of memory."""

    base: Value
    factor: float = 1.0
    keep: Value | None = None


class Provenance:
    def __init__(self, made_by: Mapping[Value, Node]) -> None:
        self.made_by = dict(made_by)

    def place_of(self, value: Value) -> Place:
        root, offset = value, 0
        while (node := self.made_by.get(root)) and node.op == prims.VIEW and _is_alike(node.args[0], value):
            root, offset = node.args[0], offset + node.args[1]
        return _place(root, offset, value.type.shape, value.type.strides)

    def source(self, place: Place, may_scale: bool, may_narrow: bool = False) -> tuple[Place, float]:
        """The same elements before they were copied or widened, and what they have been multiplied by since."""
        node, type = self.made_by.get(place.root), place.root.type
        if not (node and node.inputs and place.offset == 0):
            return place, 1.0
        is_widened = may_narrow and _is_widening(node)
        factor = 1.0 if node.op in COPIES or is_widened else factor_of(node) if may_scale else None
        if not (factor and (is_widened or _is_alike(node.args[0], place.root))):
            return place, 1.0
        source, wanted = self.place_of(node.args[0]), [*zip(place.shape, place.strides, strict=True)]
        strides = _runs(type, source.strides) if source.shape == type.shape else {}
        if not all(run in strides for run in wanted):
            return place, 1.0
        source = source._replace(shape=place.shape, strides=tuple(strides[run] for run in wanted))
        source, earlier = self.source(source, may_scale and factor == 1 and not is_widened, may_narrow)
        return source, factor * earlier

    def multiple(self, value: Value) -> Multiple:
        node = self.made_by.get(value)
        if not (node and node.inputs and is_flat(value) and is_flat(first := node.inputs[0])):
            return Multiple(value)
        is_kept_whole = first.type.numel == value.type.numel and first.type.dtype in (BOOL, value.type.dtype)
        if not is_kept_whole or value.type.dtype not in (BOOL, FLOAT32) or first.type.device != value.type.device:
            return Multiple(value)
        if node.op in COPIES or (node.op == prims.VIEW and node.args[1] == 0 and _is_alike(first, value)):
            return self.multiple(first)
        if factor := factor_of(node):
            scaled = self.multiple(first)
            return scaled._replace(factor=scaled.factor * factor)
        if node.op == "aten.mul.Tensor" and len(node.inputs) == 2 and node.inputs[1].type.shape == value.type.shape:
            scaled, noise = map(self.multiple, node.inputs)
            if noise.base.type.dtype == BOOL and is_flat(noise.base) and not (scaled.keep or noise.keep):
                return Multiple(scaled.base, scaled.factor * noise.factor, noise.base)
        return Multiple(value)


def factor_of(node: Node) -> float | None:
    """What the node multiplies its first argument by, unless that is extreme or not known yet."""
    if node.op not in _POWERS or node.kwargs or type(node.args[1]) not in (int, float):
        return None
    return float(node.args[1]) ** _POWERS[node.op] if 1e-4 < node.args[1] < 1e4 else None


def _is_widening(node: Node) -> bool:
    narrow, wide = node.inputs[0].type, node.results[0].type
    is_cast = node.op in (*COPIES, "aten._to_copy.default") and narrow.device == wide.device
    return is_cast and narrow.dtype.name in ("float16", "bfloat16") and wide.dtype == FLOAT32


def _runs(copy: TensorType, strides: Shape) -> dict[tuple[Any, Any], Any]:
    """The stride in a copy's source, by the size and stride of each run of its dimensions that is one in both."""
    runs, dims = {(1, 0): 0}, [dim for dim in reversed(copy.dim_order) if copy.shape[dim] != 1]
    for position, first in enumerate(dims):
        size = 1
        for dim in dims[position:]:
            if (copy.strides[dim], strides[dim]) != (copy.strides[first] * size, strides[first] * size):
                break
            size *= copy.shape[dim]
            runs[size, copy.strides[first]] = strides[first]
    return runs


def _place(root: Value, offset: Any, shape: Shape, strides: Shape) -> Place:
    return Place(root, offset, shape, tuple(0 if n == 1 else stride for n, stride in zip(shape, strides, strict=True)))


def _last_swapped(items: Shape) -> Shape:
    return (*items[:-2], items[-1], items[-2])


def _is_alike(first: Any, second: Value) -> bool:
    return isinstance(first, Value) and first.type[2:] == second.type[2:]


def is_flat(value: Value) -> bool:
    return value.type.same_layout(value.type._replace(strides=dense_strides(value.type.shape)))
