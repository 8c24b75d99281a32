"""A call that fails, or is given up for its data, must leave its random numbers for the next attempt."""

import contextlib
from collections.abc import Sequence

from torch import Tensor

from foregrad.backends.support import Miss
from foregrad.capture.rng import DrawingAhead, generator_states
from foregrad.capture.trace import Trace
from foregrad.device_types import default_generators, is_capturing
from foregrad.ir import prims
from foregrad.ir.graph import Graph
from foregrad.native.frames import current_frames
from foregrad.passes.failures import may_fail
from foregrad.pipeline import interpret
from foregrad.runtime.recovery import effects_before
from foregrad.runtime.wrappers import Flat


def with_rewinding(compiled: Flat, traced: Trace) -> Flat:
    nodes, compiled = traced.forward.nodes, _restoring_generators(compiled, traced)
    end = max((position for position, node in enumerate(nodes) if node.op == prims.ASSUME), default=0)
    if not any(node.ordered and node.results for node in nodes[:end]):
        return compiled
    start = Graph(traced.forward.inputs, nodes[: end + 1], ())

    def rewinding(tensors: list[Tensor]) -> list[Tensor]:
        before = generator_states()
        try:
            return compiled(tensors)
        except Miss:
            # What another thread has drawn meanwhile must not be given out again.
            is_alone = len(current_frames()) == 1
            after = None if is_alone else _states_after(start, traced, tensors, before)
            for device, state in before.items():
                generator = default_generators()[device]
                if after is None or generator.get_state().equal(after[device]):
                    generator.set_state(state)
            raise

    return rewinding


def _restoring_generators(compiled: Flat, traced: Trace) -> Flat:
    def restoring(tensors: list[Tensor]) -> list[Tensor]:
        before = {} if is_capturing() else generator_states()
        try:
            return compiled(tensors)
        except Exception as error:
            if effects_before(error) is not None:
                for device, state in before.items():
                    default_generators()[device].set_state(state)
            raise

    nodes = traced.forward.nodes
    uses_rng = any(node.ordered and node.results and node.op.startswith("aten.") for node in nodes)
    return restoring if uses_rng and any(map(may_fail, nodes)) else compiled


def _states_after(
    start: Graph, traced: Trace, tensors: Sequence[Tensor], states: dict[str, Tensor]
) -> dict[str, Tensor]:
    """Where the call's own RNG ops have left the generators."""
    values = {
        name: getattr(tensors[position], method)(*[] if dim is None else [dim])
        for name, (position, method, dim) in traced.symbols.readings.items()
    }
    with contextlib.suppress(Miss), DrawingAhead(states := dict(states)):
        interpret(start, [*tensors], values)
    return states
