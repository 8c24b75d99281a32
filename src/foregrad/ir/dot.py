"""The operands of `prim.dot`, which every float matmul is decomposed to."""

from typing import NamedTuple

from foregrad.ir import prims
from foregrad.ir.graph import Node, Value
from foregrad.ir.sizes import Size


class Dot(NamedTuple):
    """`left @ right + addend`, summed in float32 or wider and rounded once. The first two are matrices, or equal
    batches of them. The addend broadcasts to the result."""

    left: Value
    right: Value
    addend: Value | None

    @property
    def k(self) -> Size:
        return self.left.type.shape[-1]

    @property
    def is_batched(self) -> bool:
        return len(self.left.type.shape) == 3

    @property
    def is_linear(self) -> bool:
        """Whether it adds at most a bias, which is the same for each row."""
        return not self.addend or self.addend.type.shape == self.right.type.shape[-1:]


def matmul_of(call: object) -> Dot | None:
    """If it is a `prim.dot` of two matrices."""
    is_matmul = isinstance(call, Node) and call.op == prims.DOT and len(call.output.type.shape) == 2
    return Dot(*call.args) if is_matmul else None  # type: ignore[attr-defined]


def is_bare_matmul(node: Node) -> bool:
    """Whether it has no addend either, and so is linear in each operand."""
    return matmul_of(node) is not None and node.args[2] is None
