"""Keeps images channels-last from one convolution to the next, as oneDNN and cuDNN want them.

No value changes its type. Instead it gets a channels-last layout copy, and is converted back from that. Later nodes
read the layout copy, so most conversions are dead. They are marked for recomputation, so that the partitioner saves
the layout copies.
"""

from collections.abc import Container, Sequence
from dataclasses import replace

from foregrad.ir import prims
from foregrad.ir.graph import Graph, Node, Value, live_nodes
from foregrad.ir.sizes import Size
from foregrad.ir.types import CHANNELS_LAST, FLOAT64, TensorType, dense_strides
from foregrad.ir.verify import checked
from foregrad.targets import target_of

# With the position of `groups`.
_CONVOLUTIONS = {"aten.convolution.default": 8, "aten.convolution_backward.default": 9}
# Their results follow the layout of their operands.
_RESAMPLERS = frozenset(
    f"aten.{name}{suffix}.default"
    for name in (
        *("max_pool2d_with_indices", "avg_pool2d", "_adaptive_avg_pool2d", "upsample_nearest2d", "upsample_bilinear2d"),
        *("reflection_pad2d", "replication_pad2d", "constant_pad_nd", "pixel_shuffle", "pixel_unshuffle"),
        *("adaptive_max_pool2d", "channel_shuffle"),
    )
    for suffix in ("", "_backward")
)


def prefer_channels_last(graph: Graph) -> Graph:
    """`graph` must be decomposed."""
    if not any(node.op in _CONVOLUTIONS or _reads_layout_copy(node) for node in graph.nodes):
        return graph
    wanted = {value for node in graph.nodes if _leads(node) for value in {*node.inputs} - _as_they_are(node)}
    copies = _LayoutCopies(wanted)
    for node in graph.nodes:
        copies.add(node)
    return checked(replace(graph, nodes=tuple(live_nodes(copies.nodes, graph.outputs))))


def _is_image(type: TensorType) -> bool:
    return len(type.shape) == 4 and type.numel != 0 and target_of(type.device).has_kernels


def _channels_last(type: TensorType) -> TensorType:
    return type._replace(strides=dense_strides(type.shape, CHANNELS_LAST))


def _reads_layout_copy(node: Node) -> bool:
    if node.op != prims.COPY or not node.inputs or not _is_image(type := node.output.type):
        return False
    return node.inputs[0].type == _channels_last(type) != type


def _leads(node: Node) -> bool:
    if node.op not in _CONVOLUTIONS or not _is_image(type := node.args[0].type):
        return False
    return target_of(type.device).takes_channels_last(node)


def is_grouped(convolution: Node) -> bool:
    return convolution.args[_CONVOLUTIONS[convolution.op]] != 1


def is_single_or_half(convolution: Node) -> bool:
    """In precision. Libraries have channels-last kernels for those."""
    dtype = convolution.args[0].type.dtype
    return dtype.is_float and dtype != FLOAT64


def _as_they_are(node: Node) -> set[Value]:
    return {*target_of(node.args[0].type.device).takes_as_they_are(node)} if _leads(node) else set()


def _first_channels(parts: Sequence[Value], offsets: Sequence[Size], whole: Value) -> tuple[Size, ...]:
    """Where each part starts, if all are ranges of the channels of a contiguous image, as in a skip connection."""
    shape, strides = whole.type.shape, whole.type.strides
    if not _is_image(whole.type) or strides != dense_strides(shape) or any(at % strides[1] != 0 for at in offsets):
        return ()
    are_ranges = all(part.type.shape[:1] + part.type.shape[2:] == (shape[0], *shape[2:]) for part in parts)
    return tuple(at // strides[1] for at in offsets) if are_ranges else ()


def _channels_viewed(view: Node) -> tuple[Size, ...]:
    source, offset = view.args
    is_slice = view.output.type._replace(shape=source.type.shape) == source.type
    return _first_channels([view.output], [offset], source) if is_slice else ()


class _LayoutCopies:
    def __init__(self, wanted: set[Value]) -> None:
        self.wanted = wanted  # by a convolution
        self.nodes: list[Node] = []
        self.copies: dict[Value, Value] = {}

    def add(self, node: Node) -> None:
        follows = not self.copies.keys().isdisjoint(node.inputs)
        if _reads_layout_copy(node):
            self._define(node.output, node.inputs[0], node)
        elif node.op in _CONVOLUTIONS and target_of(node.args[0].type.device).refuses_channels_last(node):
            self.nodes.append(node)
        elif _leads(node) or (follows and (node.op in _RESAMPLERS or node.op in _CONVOLUTIONS)):
            kept = _as_they_are(node)
            self._add_with_copies(node.with_inputs(lambda v: v if v in kept else self._converted(v, node)), kept)
        elif node.op in prims.FUSABLE and (follows or node.output in self.wanted):
            self._add_with_copies(node.with_inputs(lambda value: self.copies.get(value, value)))
        elif (
            node.op == prims.ASSEMBLE
            and follows
            and (starts := _first_channels(node.args[0], node.args[1], node.output))
        ):
            pieces = tuple(self.copies.get(piece, piece) for piece in node.args[0])
            self._add_with_copies(replace(node, args=(pieces, starts)))
        elif node.op == prims.VIEW and follows and (starts := _channels_viewed(node)):
            copy = self.copies[node.args[0]]
            view = Value(copy.type._replace(shape=node.output.type.shape))
            self.nodes += [node, Node(prims.VIEW, (copy, *starts), (view,), node.origin)]
            self.copies[node.output] = view
        else:
            self.nodes.append(node)

    def _converted(self, value: Value, reader: Node) -> Value:
        if value in self.copies or not _is_image(value.type) or value.type == _channels_last(value.type):
            return self.copies.get(value, value)
        self.nodes.append(Node(prims.COPY, (value,), (Value(_channels_last(value.type)),), reader.origin))
        return self.nodes[-1].output

    def _add_with_copies(self, node: Node, kept: Container[Value] = ()) -> None:
        images = [value for value in node.results if _is_image(value.type) and value.type != _channels_last(value.type)]
        made = {value: Value(_channels_last(value.type), value) for value in images if value not in kept}
        self.nodes.append(replace(node, outputs=tuple(value and made.get(value, value) for value in node.outputs)))
        for value, copy in made.items():
            self._define(value, copy, node)

    def _define(self, value: Value, copy: Value, source: Node) -> None:
        self.nodes.append(Node(prims.COPY, (copy,), (value,), source.origin._replace(recompute=True)))
        self.copies[value] = copy
