"""Puts a loop over tiles of rows in place of each region whose wide values nothing else reads."""

import contextlib
from dataclasses import replace

from foregrad.ir import prims
from foregrad.ir.dot import is_bare_matmul, matmul_of
from foregrad.ir.graph import Graph, Node, Phase, Value, formulas_in, live_nodes, producers
from foregrad.ir.sizes import Formula, Scope, Undecided, evaluate
from foregrad.operators.terms import Builder, Term
from foregrad.passes.logits.body import Body
from foregrad.passes.logits.liveness import live_rows
from foregrad.passes.logits.region import Region, by_rows, regions_of
from foregrad.passes.simplify import simplify
from foregrad.targets import target_of

TILE_BYTES, MIN_ROWS = 48 << 20, 96  # each tile reads the whole weight, so a lower one would wait for memory


def tile_logits(graph: Graph, hidden: int = 0, replays: bool = False) -> Graph:
    """`graph` must be simplified, and so is the result. A program that may be replayed skips no row."""
    candidate = replace(graph, nodes=tuple(by_rows(graph.nodes)))
    if len(candidate.nodes) > len(graph.nodes):
        candidate = simplify(candidate, hidden)
    for region in regions_of(candidate.nodes):
        with contextlib.suppress(Undecided):
            return tile_logits(simplify(_with_loop(candidate, region, hidden, replays), hidden), hidden, replays)
    return graph


def _with_loop(graph: Graph, region: Region, hidden: int, replays: bool) -> Graph:
    height = _height(region)
    tile_rows = _symbol(graph, f"rows{height}", height)
    body = Body(graph, region, tile_rows, _returned_logits(graph, region, hidden))
    results = sorted(body.results, key=lambda value: not body.tiles[value].rows)
    tiles, inner = [body.tiles[value] for value in results], body.inner
    inputs = (*body.cut, *body.shared)
    terms = simplify(Graph(inputs, tuple(inner.nodes), tuple(tile.term.value for tile in tiles)), len(tiles))
    is_replayed = replays and target_of(inner.device).has_graphs and isinstance(region.rows, int)
    live = None if is_replayed else live_rows(terms, body, [tile.rows for tile in tiles])
    sums, is_cut = (
        [tile.term for tile in tiles if not tile.rows],
        not isinstance(region.rows, int) or region.rows > height,
    )
    totals = [Value(term.type._replace(dtype=term.dtype.computed_in)) for term in sums if is_cut]
    outputs = [tile.term for tile in tiles if tile.rows]
    heights = [Value(term.type._replace(shape=(region.rows, term.shape[1]))) for term in outputs]
    outputs += map(_added, totals, sums) if is_cut else sums
    values = tuple(term.value for term in outputs)
    subgraph = Graph((*inputs, *totals), tuple(live_nodes(inner.nodes, values)), values)
    given = (
        None if live is None else live.value,
        (*body.cut.values(),),
        (*body.shared.values(),),
        len(sums),
        tile_rows.text,
        height if is_cut else None,
    )
    loop = Node(
        prims.MAP_ROWS, (subgraph, *given), (*heights, *(Value(v.type) for v in totals or sums)), region.matmul.origin
    )
    after = Builder(loop.origin, inner.device)
    for value, tile, result in zip(results, tiles, loop.results, strict=True):
        term = tile.rows.taken(Term(after, result)) if tile.rows else Term(after, result)
        after.define(value, term.view(value.type.shape, value.type.strides), is_only_result=False)
    nodes = [*body.before, *body.outer.nodes, loop, *after.nodes, *body.after]
    return replace(graph, nodes=tuple(live_nodes(nodes, graph.outputs)))


def _returned_logits(graph: Graph, region: Region, hidden: int) -> list[Value]:
    """Storing them tile by tile pays only if their gradient is then never whole."""
    matmuls = {node.origin.phase for node in region.nodes if matmul_of(node) and node.output not in region.wide}
    made = region.wide.intersection(producers(node for node in region.nodes if node.origin.phase is Phase.FORWARD))
    roots = prims.view_roots(graph.nodes)
    outputs = graph.outputs[: len(graph.outputs) - hidden] if Phase.BACKWARD in matmuls else ()
    return [value for value in outputs if roots.get(value, value) in made]


def _added(total: Value, term: Term) -> Term:
    """A matmul adds to it in place."""
    maker = next(node for node in term.builder.nodes if term.value in node.outputs)
    if is_bare_matmul(maker) and term.dtype == total.type.dtype:
        return term.builder.emit(prims.DOT, (*maker.inputs, total), total.type)
    return Term(term.builder, total) + term


def _height(region: Region) -> int:
    """If the weight has a gradient, a tile may be as large as that."""
    k, width = evaluate(region.matmul.args[1].type.shape)
    has_total = any(matmul_of(node) and node.output.type.numel == k * region.width for node in region.nodes)
    type = region.matmul.output.type
    rows = max(MIN_ROWS, TILE_BYTES // (width * type.dtype.itemsize))
    return max(rows * target_of(type.device).tile_scale, k * has_total)


def _symbol(graph: Graph, name: str, hint: int) -> Formula:
    """Beside the graph's own symbols, if it has any."""
    return next((formula.scope for formula in formulas_in(graph.nodes)), Scope()).symbol(name, hint)
