"""The passes from a traced graph to a program, in their order.

1. `Lowering` finds dead rows, loops and attention in a forward and its backwards together, and decomposes them.
2. `without_saved_logits` moves the gradients that pass through logits into the forward.
3. A partitioner chooses what the forward saves (`partition/`). Under a budget, it rearranges schedules after step 4.
4. `schedule_of` simplifies and rewrites each graph, gives logits and masks their subgraphs, and fuses it all.
5. `program_of` moves updates of parameters up, lets each backend put in its library kernels, overlaps collectives with
   other work, and writes the program.

`plans/` applies them to a trace, and caches what they give.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor

from foregrad import backends
from foregrad.backends.program import Program, execute
from foregrad.backends.reference import attention_as_call
from foregrad.backends.watching import Watch
from foregrad.backends.writer import write_program
from foregrad.ir import prims
from foregrad.ir.graph import Graph, Node, Value
from foregrad.ir.kinds import Kinds
from foregrad.ir.schedule import Schedule, with_bodies
from foregrad.ir.sizes import Values
from foregrad.operators.matmuls import dot_on_aten
from foregrad.passes import rewrites  # noqa: F401  (it registers the rules)
from foregrad.passes.attention import FusedAttention
from foregrad.passes.dead_rows.masking import without_dead_rows
from foregrad.passes.decompose import decompose, with_image_layouts
from foregrad.passes.early_updates import update_early
from foregrad.passes.fuse import fuse, unfused
from foregrad.passes.logits.tiling import tile_logits
from foregrad.passes.loops.roll import RolledLoops
from foregrad.passes.masks.subgraph import with_mask_subgraphs, with_transient_masks
from foregrad.passes.overlap import overlap_collectives
from foregrad.passes.repeat import repeat_cheap_work
from foregrad.passes.rewriter import rewrite
from foregrad.passes.simplify import simplify
from foregrad.passes.widened_weights import with_transient_weights


class Lowering:
    """Of a forward and its likeliest backwards, and later of any other backward.

    `forward` is not decomposed yet, since what it must compute depends on what the decomposed backwards read.
    """

    def __init__(
        self, forward: Graph, backwards: Sequence[Graph], repeatable: bool, rolls_loops: bool, kinds: Kinds
    ) -> None:
        forward = without_dead_rows(forward, backwards)
        self.repeatable, self.loops = repeatable, RolledLoops(forward, backwards, rolls_loops, kinds)
        rolled = [*map(self.loops.backward, backwards)]
        self.attention = FusedAttention(self.loops.forward, rolled)
        self.forward = self.attention.forward
        self.backwards = [decompose(self.attention.backward(graph), repeatable) for graph in rolled]

    def lowered(self, forward: Graph, keeps_inputs: bool = False) -> Graph:
        forward = with_transient_masks(with_image_layouts(decompose(forward, self.repeatable)))
        return with_transient_weights(forward, keeps_inputs)

    def backward(self, graph: Graph) -> Graph:
        return decompose(self.attention.backward(self.loops.backward(graph)), self.repeatable)


def schedule_of(graph: Graph, hidden: int = 0, replays: bool = False) -> Schedule:
    """`graph` must be decomposed. Its last `hidden` outputs are only for the backward."""
    graph = with_mask_subgraphs(tile_logits(rewrite(graph, hidden), hidden, replays), hidden)
    schedule = repeat_cheap_work(fuse(graph))
    return with_bodies(schedule, _schedule_of_body)


def _schedule_of_body(loop: Any) -> Schedule:
    return with_bodies(repeat_cheap_work(fuse(rewrite(_with_new_outputs(loop.body)))), _schedule_of_body)


def _with_new_outputs(body: Graph) -> Graph:
    """A native loop says where each one goes, so none may be an input or another output."""
    copies = [Node(prims.COPY, (value,), (Value(value.type),)) for value in body.outputs]
    return Graph(body.inputs, (*body.nodes, *copies), tuple(copy.output for copy in copies))


def program_of(
    graph: Graph,
    updates: Mapping[int, Value],
    hidden: int = 0,
    watch: Watch | None = None,
    private: Collection[Value] = (),
    replays: bool = False,
    backend: str | None = None,
    spare_bytes: int | None = None,
) -> Program:
    """An output whose position is in `updates` may be stored straight into that input. As a rule, nobody else holds the
    `private` inputs. Under a budget, overlapping collectives may take `spare_bytes`."""
    schedule = update_early(schedule_of(graph, hidden, replays), updates)
    schedule = backends.finished(schedule, updates, replays and not watch, backend)
    return write_program(overlap_collectives(schedule, spare_bytes), updates, private, watch, backend)


def aten_program(graph: Graph) -> Program:
    """One with no kernels."""
    return write_program(_on_aten(graph), {})


def _on_aten(graph: Graph) -> Schedule:
    graph = replace(graph, nodes=tuple(dot_on_aten(attention_as_call(node)) for node in graph.nodes))
    return with_bodies(unfused(simplify(graph)), lambda loop: _on_aten(loop.body))


def interpret(graph: Graph, inputs: list[Tensor], values: Values) -> list[Tensor]:
    return execute(aten_program(graph).link(), inputs, values)
