"""Proves that a traced backward multiplies the dead rows of some values only by zeros.

It need not: a custom Function may read them, or a gradient may reach them through a write under `no_grad`.
"""

from collections.abc import Collection

from foregrad.ir import prims
from foregrad.ir.graph import Graph, Node, Value, producers
from foregrad.operators.matmuls import MM
from foregrad.passes.dead_rows.rows import Selection, has_all_rows, indexed, labelled, row_operands, sliced
from foregrad.passes.provenance import Place, Provenance


def _ops(names: str) -> set[str]:
    return {f"aten.{name}" if "." in name else f"aten.{name}.default" for name in names.split()}


_KEEP_FINITE = _ops("mul.Scalar _to_copy clone") | {prims.COPY}
# A zero row in the first operand gives a zero row, and adds nothing to the gradient of a weight.
_LINEAR = _KEEP_FINITE | _ops("mul.Tensor div.Scalar div.Tensor neg sum.dim_IntList native_layer_norm_backward")
_LINEAR |= _ops("gelu_backward silu_backward tanh_backward sigmoid_backward threshold_backward slice_backward")
_LINEAR |= _ops("_log_softmax_backward_data")


def ignores_dead_rows(backward: Graph, spoilt: Collection[Value], selection: Selection, forward: Provenance) -> bool:
    proof = _Proof(Provenance({**forward.made_by, **producers(backward.nodes)}), {*spoilt}, selection)
    return all(map(proof.admits, backward.nodes)) and not any(map(proof.is_spoilt, backward.outputs))


class _Proof:
    def __init__(self, places: Provenance, spoilt: set[Value], selection: Selection) -> None:
        self.places, self.spoilt, self.selection = places, spoilt, selection
        self.sparse = set[Value]()  # their dead rows are zeros

    def is_spoilt(self, value: Value) -> bool:
        place = self.places.place_of(value)
        return place.root in self.spoilt and sliced(place) != self.selection

    def admits(self, node: Node) -> bool:
        if node.op == prims.VIEW:
            return node.output.type.dtype == node.args[0].type.dtype or not self.is_spoilt(node.args[0])
        spoilt = [*filter(self.is_spoilt, node.inputs)]
        if node.op == MM:
            return self._admits_matmul(node, spoilt)
        is_by_rows = bool(node.outputs and node.outputs[0]) and has_all_rows(self.places.place_of(node.results[0]))
        if is_by_rows and self._selected_by(node) == self.selection:
            self.sparse.add(node.output)
            return not spoilt or node.op == "aten.nll_loss_backward.default"  # which reads only their shape
        aligned = [v for v in (row_operands(node) if is_by_rows else ()) if has_all_rows(self.places.place_of(v))]
        if not {*spoilt} <= {*aligned}:
            return False
        sparse = [value for value in aligned if self.places.place_of(value).root in self.sparse]
        if sparse and _keeps_zeros(node, sparse):
            self.sparse.add(node.results[0])
        elif spoilt:
            self.spoilt.update(node.results)
            return node.op in _KEEP_FINITE or (node.op == "aten.pow.Tensor_Scalar" and node.args[1] in (1, 2, 3))
        return True

    def _admits_matmul(self, node: Node, spoilt: list[Value]) -> bool:
        left, right = map(self.places.place_of, node.args)
        if not spoilt:
            is_sparse = left.root in self.sparse and has_all_rows(left)
            self.sparse.update(node.results if is_sparse else ())
            return True
        is_over_rows = has_all_rows(left.transposed) and has_all_rows(right)
        return is_over_rows and not self.sparse.isdisjoint((left.root, right.root))

    def _selected_by(self, node: Node) -> Selection | None:
        """If it puts a gradient into some rows of zeros."""
        if node.op == "aten.nll_loss_backward.default":
            return labelled(node.args[1], node.args[2], node.args[5], self.places)
        if node.op == "aten.index_put.default" and self._is_zeros(node.args[0]):
            return indexed(node, self.places)
        if node.op not in ("aten.select_backward.default", "aten.slice_backward.default"):
            return None
        (gradient, sizes, dim, start, *rest), strides = node.args, [*node.output.type.strides]
        offset = (start + sizes[dim] if isinstance(start, int) and start < 0 else start) * strides[dim]
        if rest:
            strides[dim] *= rest[-1]
        else:
            del strides[dim]
        return sliced(Place(node.output, offset, gradient.type.shape, (*strides,)))

    def _is_zeros(self, value: Value) -> bool:
        node = self.places.made_by.get(self.places.place_of(value).root)
        if node and node.op == prims.COPY and node.inputs:
            return self._is_zeros(node.args[0])
        return bool(node and node.op == "aten.full.default" and node.args[1] == 0)


def _keeps_zeros(node: Node, sparse: list[Value]) -> bool:
    first, last = node.args[0], len(sparse[0].type.shape) - 1
    if node.op in ("aten.add.Tensor", "aten.sub.Tensor"):
        return all(operand in sparse for operand in node.args)
    is_by_rows = {
        "aten.mul.Tensor": lambda: True,
        "aten.div.Tensor": lambda: len(node.inputs) == 1,
        "aten.slice_backward.default": lambda: first.type.shape == node.output.type.shape,
        "aten.sum.dim_IntList": lambda: node.args[1] in ((-1,), (last,)),
        "aten._log_softmax_backward_data.default": lambda: node.args[2] in (-1, last),
        "aten.native_layer_norm_backward.default": lambda: len(node.args[2]) == 1,
    }
    is_first = first in sparse or node.op == "aten.mul.Tensor"
    return node.op in _LINEAR and is_first and is_by_rows.get(node.op, lambda: True)()
