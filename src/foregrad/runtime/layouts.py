"""Matches real tensors with types whose sizes may be formulas."""

import operator
from collections.abc import Callable, Hashable, Mapping, Sequence

from torch import Tensor

from foregrad.backends.source import SourceWriter
from foregrad.capture.inputs import Edge
from foregrad.capture.subclasses import Scaled, WrapperType, is_wrapper, parts_of, shell_of
from foregrad.capture.variants import Variants
from foregrad.ir.sizes import Values, evaluate, is_symbolic
from foregrad.ir.types import Shape, TensorType, dense_strides
from foregrad.tensor_types import to_torch_dtype, type_of, without_broadcast


def strides_guard(types: Sequence[TensorType]) -> Callable[[Sequence[Tensor], Values], bool]:
    """A check that tensors have the strides that the types have for a call's sizes, where those are formulas."""
    writer = SourceWriter()
    varying = [(position, type) for position, type in enumerate(types) if is_symbolic(type.strides)]
    tests = [f"inputs[{position}].stride() == {type.strides}" for position, type in varying]
    writer.lines.append(f"return {' and '.join(tests) or True}")
    return writer.define("guard")


def layout_guard(types: Mapping[int, TensorType]) -> Callable[[Sequence[Tensor], Values], bool]:
    """A check that the tensors at these positions have their types' shapes, strides and dtypes."""
    writer, tests = SourceWriter(), list[str]()
    for at, type in types.items():
        tests += f"inputs[{at}].shape == {type.shape}", f"inputs[{at}].stride() == {type.strides}"
        tests.append(f"inputs[{at}].dtype is {writer.bind(to_torch_dtype(type.dtype))}")
    writer.lines.append(f"return {' and '.join(tests) or True}")
    return writer.define("guard")


class TangentLayouts:
    """Tells apart the tangents that need different variants of a backward."""

    def __init__(self, variants: Variants) -> None:
        self.variants, likely = variants, variants.finals[0].tangents if variants.finals else {}
        self.part_shapes = [
            part.shape for type in likely.values() if isinstance(type, WrapperType) for part in type.parts
        ]

    def classify(self, tangents: dict[Edge, Tensor], sizes: Values) -> tuple[dict[Edge, Tensor], list[Hashable]]:
        """The tangents as they are to be passed, and a key for each."""
        if sizes is not None:
            tangents = {edge: _packed(tangent) for edge, tangent in tangents.items()}
        layout = Tensor.stride if sizes is None else _pattern
        return tangents, [
            (edge, self.type_of(edge, tangent, sizes) if is_wrapper(tangent) else layout(tangent))
            for edge, tangent in tangents.items()
        ]

    def type_of(self, edge: Edge, tangent: Tensor, sizes: Values) -> TensorType | WrapperType:
        shell, types = shell_of(tangent), [*map(type_of, parts_of(tangent))]
        if sizes is not None:
            shapes = [] if tangent.is_nested else [self.variants.tangent_shape(edge)]
            if shell and type(shell.layout) is Scaled:
                shapes = [tuple(map(operator.floordiv, shapes[0], shell.layout.factors))]
            types = [_in_symbols(type, [*shapes, *self.part_shapes], sizes) for type in types]
        return WrapperType(shell, tuple(types)) if shell else types[0]

    def dense_type(self, edge: Edge, tangent: Tensor) -> TensorType:
        """For a tangent whose own layout plays no part."""
        shape = self.variants.tangent_shape(edge)
        return type_of(tangent)._replace(shape=shape, strides=dense_strides(shape))


def _packed(tangent: Tensor) -> Tensor:
    """With no gaps between its elements, so that its `_pattern` and its shape tell its strides."""
    is_packed = all(part.is_contiguous() or type_of(without_broadcast(part)).is_dense for part in parts_of(tangent))
    return tangent if is_packed else tangent.contiguous()


def _pattern(tangent: Tensor) -> Hashable:
    return None if tangent.is_contiguous() else (*type_of(tangent).dim_order, *map(bool, tangent.stride()))


def _in_symbols(type: TensorType, shapes: list[Shape], sizes: Values) -> TensorType:
    shape = next((shape for shape in shapes if evaluate(shape, sizes) == type.shape), type.shape)
    if not type.numel or type.same_layout(type._replace(strides=dense_strides(type.shape))):
        return type._replace(shape=shape, strides=dense_strides(shape))
    packed = dense_strides(
        [size if stride else 1 for size, stride in zip(shape, type.strides, strict=True)], type.dim_order
    )
    strides = tuple(new if old else 0 for new, old in zip(packed, type.strides, strict=True))
    symbolic = type._replace(shape=shape, strides=strides)
    return symbolic if evaluate(symbolic, sizes).same_layout(type) else type
