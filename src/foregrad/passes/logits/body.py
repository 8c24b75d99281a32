"""Writes a region's work for one tile, in which every value is a matrix with a row for each row of the logits.

`Undecided` is raised wherever that is not possible, or cannot be proved for sizes that vary.
"""

from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple

from foregrad.ir import prims
from foregrad.ir.dot import matmul_of
from foregrad.ir.graph import Graph, Node, Scalar, Value, producers
from foregrad.ir.sizes import Size, Undecided, evaluate
from foregrad.ir.types import BOOL, Shape, TensorType, broadcast_strides, dense_strides
from foregrad.operators.terms import Builder, Term
from foregrad.passes.logits.region import Region
from foregrad.passes.logits.rows import Rows
from foregrad.passes.provenance import Place, Provenance


class Tile(NamedTuple):
    """A buffer of the graph, as the body has it."""

    term: Term
    rows: Rows | None  # None for a sum over all rows
    column_stride: Size | None = None  # in the buffer. None unless it is as wide as the logits


class Walk(NamedTuple):
    """The loop of one node."""

    shape: Shape
    row_dims: Sequence[int]  # in the order of its result's memory
    column: int | None
    rows: Rows


def _require(condition: Any) -> None:
    if not condition:
        raise Undecided("whether it is work on rows")


class Body:
    def __init__(self, graph: Graph, region: Region, tile_rows: Size, returned: Collection[Value] = ()) -> None:
        """Only a wide value that is `returned` to the caller may leave the loop."""
        origin, device = region.matmul.origin, region.matmul.output.type.device
        self.region, self.tile_rows, self.all_rows = region, tile_rows, Rows(region.rows)
        self.inner, self.outer = Builder(origin, device), Builder(origin, device)  # the body, and what prepares for it
        self.places = Provenance(producers(graph.nodes))
        self.tiles: dict[Value, Tile] = {}
        self.cut: dict[Value, Value] = {}  # the body's inputs, with the matrix whose rows each takes
        self.shared: dict[Value, Value] = {}  # those that are the same for each tile
        self.counts: dict[Size, Rows] = {region.rows: self.all_rows}
        self.members: list[Node] = []
        self.before: list[Node] = []
        self.after: list[Node] = []
        roots = prims.view_roots(graph.nodes)
        self.returned = {roots.get(value, value) for value in returned}
        self._note_slices(graph.nodes)
        self._divide(graph.nodes)
        read = (*graph.outputs, *(value for node in self.after if node.op != prims.VIEW for value in node.inputs))
        inside = self.tiles.keys() - self.cut.values()
        self.results = [root for root in dict.fromkeys(roots.get(value, value) for value in read) if root in inside]
        for value in region.wide.intersection(self.results):
            _require(value in self.returned and self.tiles[value][1:] == (self.all_rows, 1))

    def _note_slices(self, nodes: Sequence[Node]) -> None:
        """A value that is made from labels alone may come first, and then only its count says which rows it has."""
        for node in nodes:
            if node in self.region.nodes:
                try:
                    self._add(node)
                except Undecided:
                    continue
        self.tiles, self.cut, self.shared, self.inner.nodes, self.outer.nodes = {}, {}, {}, [], []

    def _divide(self, nodes: Sequence[Node]) -> None:
        late, left, has_late_effect = set[Value](), len(self.region.nodes), False
        for node in nodes:
            reads_tile = any(self.places.place_of(value).root in self.tiles for value in node.inputs)
            waits = not late.isdisjoint(node.inputs) or (node.ordered and (has_late_effect or not left))
            if node in self.region.nodes:
                _require(not waits)
                self._add(node)
                self.members.append(node)
                left -= 1
            elif (
                reads_tile
                and not (waits or has_late_effect)
                and node.op in prims.POINTWISE
                and self._add_if_narrow(node)
            ):
                self.members.append(node)
            elif reads_tile and node.op == prims.VIEW and node.output.type.dtype == node.args[0].type.dtype:
                self.after.append(node)
            elif reads_tile or waits or not (left or (self._is_small(node) and not has_late_effect)):
                self.after.append(node)
                late.update(node.results)
                has_late_effect |= node.ordered
            else:
                self.before.append(node)
            is_wall = node.op in (*prims.FENCES, prims.BARRIER)
            _require(not (is_wall and self.members and left))

    def _is_small(self, node: Node) -> bool:
        is_plain = node.op in prims.POINTWISE or node.op == prims.VIEW
        return is_plain and evaluate(node.output.type.numel) <= evaluate(self.region.rows)

    def _add_if_narrow(self, node: Node) -> bool:
        """Such as the product of each row's loss and a mask, which shows the rows that do not matter."""
        tiles = (self.tiles.get(self.places.place_of(value).root) for value in node.inputs)
        if node.op == prims.CHECK or any(tile and (not tile.rows or tile.term.shape[1] != 1) for tile in tiles):
            return False
        try:
            self._add(node)
        except Undecided:
            return False
        return True

    def _add(self, node: Node) -> None:
        self.inner.origin = self.outer.origin = node.origin
        _require(len(node.outputs) == 1 and node.output.type.is_dense and not node.kwargs)
        if matmul_of(node):
            tile = self._logits(node) if node.output in self.region.wide else self._product(node)
        elif node.op in prims.REDUCTIONS:
            tile = self._reduction(node)
        elif node.op == prims.ASSEMBLE:
            tile = self._padding(node)
        else:
            _require(node.op in prims.POINTWISE and node.op not in (prims.CHECK, prims.IOTA))
            walk = self._walk(node.output.type, node.inputs, node.output in self.region.wide)
            operands = [self._operand(item, walk).value if isinstance(item, Value) else item for item in node.args]
            tile = self._tile(node, operands, walk)
        self.tiles[node.output] = tile

    def _tile(self, node: Node, operands: Iterable[Any], walk: Walk) -> Tile:
        type, is_wide = node.output.type, node.output in self.region.wide
        term = self.inner.emit(node.op, tuple(operands), self._matrix(type, self.region.width if is_wide else 1))
        return Tile(term, walk.rows, type.strides[walk.column] if is_wide and walk.column is not None else None)

    def _matrix(self, like: TensorType, width: Size) -> TensorType:
        return like._replace(shape=(self.tile_rows, width), strides=(width, 1))

    # Matmuls

    def _logits(self, node: Node) -> Tile:
        left, right, *addends = node.inputs
        _require(node.output.type.shape == (self.region.rows, self.region.width))
        _require(all(addend.type.shape == (self.region.width,) for addend in addends))
        if node.output in self.returned:  # so the loop may still skip rows
            self.outer.nodes.append(node)
            return Tile(self._cut(node.output), self.all_rows, 1)
        bias, type = next(map(self._share, addends), None), self._matrix(node.output.type, self.region.width)
        return Tile(self._cut(left).dot(self._share(right), bias, type), self.all_rows, 1)

    def _product(self, node: Node) -> Tile:
        """Of the logits' gradient with the weight, or summed over the rows with the layer's input."""
        _require(len(node.inputs) == 2 and node.output.type.strides[1] == 1)
        (left, right), type = node.inputs, node.output.type
        first, second = map(self.places.place_of, node.inputs)
        rows = None
        if tile := self._whole(first):
            operands, rows, type = (tile.term, self._share(right)), self.all_rows, self._matrix(type, type.shape[1])
        elif tile := self._whole(second):
            operands = self._cut(Term(self.outer, left).swapped().value).swapped(), tile.term
        elif tile := self._whole(first.transposed):
            operands = tile.term.swapped(), self._cut(right)
        else:
            raise Undecided("which rows the matmul reads")
        return Tile(self.inner.emit(node.op, (*(operand.value for operand in operands), None), type), rows)

    def _whole(self, place: Place) -> Tile | None:
        """If it is a wide buffer as a matrix with all the rows."""
        tile, sizes = self.tiles.get(place.root), (self.region.rows, self.region.width)
        is_whole = tile and (*tile[1:], *place[1:]) == (self.all_rows, 1, 0, sizes, (sizes[1], 1))
        return tile if is_whole else None

    # Work on elements

    def _reduction(self, node: Node) -> Tile:
        (operand, dims), result = node.args, node.output.type
        walk = self._walk(result._replace(shape=operand.type.shape), [operand], is_wide=True)
        reduced = {dim for dim in dims if walk.shape[dim] != 1}
        if reduced == {walk.column}:
            return self._tile(node, (self._operand(operand, walk).value, (1,)), walk)
        _require(node.op == "prim.sum" and reduced == {*walk.row_dims} and walk.rows == self.all_rows)
        return Tile(self._operand(operand, walk).sum(0), None)

    def _padding(self, node: Node) -> Tile:
        """The gradient of a slice of the rows."""
        whole, pieces = node.output.type, [*zip(*node.args, strict=True)]
        kept = [(piece, offset) for piece, offset in pieces if not self._is_zeros(piece)]
        _require(len(kept) == 1)
        ((piece, offset),) = kept
        walk = self._walk(whole._replace(shape=piece.type.shape), [piece], is_wide=True)
        parent = walk.rows.parent
        assert walk.column is not None
        _require(parent and parent.length * self.region.width == whole.numel and piece.type.dtype == whole.dtype)
        assert parent
        padded = Tile(self._operand(piece, walk), parent, whole.strides[walk.column])
        _require(self._rows_read(padded, whole.strides, offset, walk) == walk.rows)
        chosen = self.inner.where(self._cut(self.membership(walk.rows).value), padded.term, 0).to(whole.dtype)
        return padded._replace(term=chosen)

    def _is_zeros(self, value: Value) -> bool:
        node = self.places.made_by.get(self.places.place_of(value).root)
        return bool(node and prims.fills_with_zero(node))

    def membership(self, rows: Rows) -> Term:
        return rows.spread(self.outer.full((rows.length, 1), True, BOOL))

    def _walk(self, result: TensorType, operands: Sequence[Value], is_wide: bool) -> Walk:
        shape, column = result.shape, None
        known = [
            (tile, broadcast_strides(value.type, shape), place.offset)
            for value in operands
            if (tile := self.tiles.get((place := self.places.place_of(value)).root))
        ]
        if is_wide:
            wide = [(tile.column_stride, strides) for tile, strides, _ in known if tile.column_stride]
            dims = [dim for dim, size in enumerate(shape) if size == self.region.width]
            dims = [dim for dim in dims if all(strides[dim] == stride for stride, strides in wide)]
            _require(dims)
            column = dims[-1]
        row_dims = [dim for dim in result.dim_order if dim != column and shape[dim] != 1]
        walk = Walk(shape, row_dims, column, self.all_rows)
        if known:
            rows = self._rows_read(*known[0], walk)
            self.counts.setdefault(rows.length, rows)
        else:
            _require((count := result.numel // self.region.width) in self.counts)
            rows = self.counts[count]
        return walk._replace(rows=rows)

    def _rows_read(self, tile: Tile, strides: Shape, offset: Size, walk: Walk) -> Rows:
        """A buffer numbers its rows in the order of its memory, even if its columns are not innermost."""
        _require(tile.rows and (tile.column_stride or tile.term.shape[1] == 1))
        assert tile.rows
        inner, width = (tile.column_stride, self.region.width) if tile.column_stride else (1, 1)
        _require((None if walk.column is None else strides[walk.column] or None) == tile.column_stride)
        _require(offset % (inner * width) == 0)
        is_outer = [strides[dim] % (inner * width) == 0 for dim in walk.row_dims]
        dims = [(walk.shape[dim], strides[dim]) for dim in walk.row_dims]
        within = [dim for dim, outer in zip(dims, is_outer, strict=True) if not outer]
        _require(not within or Rows(inner).select(within, 0) == Rows(inner))
        steps = ((size, step // width if outer else step) for (size, step), outer in zip(dims, is_outer, strict=True))
        return tile.rows.select(steps, offset // width)

    def _operand(self, value: Value, walk: Walk) -> Term:
        place, strides = self.places.place_of(value), broadcast_strides(value.type, walk.shape)
        if tile := self.tiles.get(place.root):
            _require(self._rows_read(tile, strides, place.offset, walk) == walk.rows)
            return tile.term
        sizes, steps = (tuple(numbers[dim] for dim in walk.row_dims) for numbers in (walk.shape, strides))
        term, across = Term(self.outer, value), 0 if walk.column is None else strides[walk.column]
        width, maker = self.region.width if across else 1, self.places.made_by.get(place.root)
        if maker and maker.op == prims.COPY and isinstance(maker.args[0], Scalar):
            return self.inner.emit(prims.COPY, maker.args, value.type._replace(shape=(), strides=()))
        if not any(steps):
            if maker and maker.op == prims.IOTA and (place.offset, across) == (0, 1):
                return self.inner.iota(width, value.type.dtype)
            return self._share(term.view((1, width), (0, across)).value)
        if across:  # such as soft labels
            _require(walk.rows == self.all_rows and (*steps, across) == dense_strides((*sizes, width)))
        matrix = term.view((*sizes, width), (*steps, across or 1)).reshape((walk.rows.length, width))
        return self._cut(walk.rows.spread(matrix).value)

    def _cut(self, matrix: Value) -> Term:
        return self._input(self.cut, matrix, self._matrix(matrix.type, matrix.type.shape[1]))

    def _share(self, value: Value) -> Term:
        return self._input(self.shared, value, value.type)

    def _input(self, inputs: dict[Value, Value], value: Value, type: TensorType) -> Term:
        """Equal views are one input, so that equal work on them is done once."""
        self.places.made_by.update(producers(self.outer.nodes))
        place = self.places.place_of(value)
        _require(place.root not in self.tiles)
        known = (inner for inner, outer in inputs.items() if self.places.place_of(outer) == place)
        inputs.setdefault(inner := next(known, Value(type)), value)
        return Term(self.inner, inner)
