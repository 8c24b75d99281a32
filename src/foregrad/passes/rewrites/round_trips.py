"""A value that is widened only to be narrowed again is itself, as max pooling's positions are."""

from foregrad.ir import prims
from foregrad.ir.graph import Node, Value
from foregrad.ir.types import DType
from foregrad.passes.rewriter import Context, rewrites


@rewrites(prims.COPY)
def skip_widening(node: Node, context: Context) -> list[Node] | None:
    type, source = node.output.type, node.args[0]
    if not (isinstance(source, Value) and source.type.dtype != type.dtype):
        return None
    while source.type.dtype != type.dtype:
        copy = context.made_by.get(source)
        is_wider = _is_wider(source.type.dtype, type.dtype) and context.uses[source] == 1
        if not (is_wider and copy and copy.op == prims.COPY and copy.inputs):
            return None
        source = copy.inputs[0]
    return [Node(prims.COPY, (source,), node.outputs, node.origin)] if source.type.device == type.device else None


def _is_wider(wide: DType, narrow: DType) -> bool:
    is_alike = (wide.is_integer and narrow.is_integer) or (wide.is_float and narrow.is_float)
    return is_alike and wide.itemsize > narrow.itemsize
