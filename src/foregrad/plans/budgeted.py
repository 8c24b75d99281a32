"""The plan for `options={"memory_budget": ...}`."""

import logging
import math
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from foregrad.backends.interface import MAX_HELD_BYTES
from foregrad.backends.program import Executable, executing
from foregrad.backends.writer import write_program
from foregrad.capture.backward import Backward
from foregrad.capture.regions import Region
from foregrad.capture.trace import Trace
from foregrad.errors import MemoryBudgetError, at_line
from foregrad.ir import prims
from foregrad.ir.graph import Graph, Value
from foregrad.ir.schedule import Schedule
from foregrad.ir.sizes import Formula, compare, evaluate
from foregrad.options import Budget, bytes_as_text
from foregrad.partition import Partition
from foregrad.partition.budget import MemoryPlan, UsualMemory
from foregrad.passes.failures import is_collective
from foregrad.passes.overlap import overlap_collectives
from foregrad.plans.inner_budget import plan_within
from foregrad.plans.joint import volatile_inputs
from foregrad.plans.plan import Final, FusedPlan
from foregrad.plans.whole_step import backward_part, whole_step

log = logging.getLogger(__name__)

# If it can, a plan leaves room for what is no tensor: the compiler's own memory, and what allocators round up.
RESERVE_BYTES, MAX_RESERVE_SHARE = 80 << 20, 0.5
ROOM_TO_GROW = 1.25  # for sizes that vary, or else each new largest size would need a new plan


class BudgetedPlan(FusedPlan):
    """Its programs are not cached, though their kernels are. Python loops stay unrolled, for the planner's sake."""

    is_cached = rolls_loops = False

    def __init__(self, trace: Trace, budget: Budget, **settings: Any) -> None:
        self.budget, self.memory = budget, None
        self.numbers = {region: number for number, region in enumerate(trace.backwards)}
        super().__init__(trace, **settings)

    memory: MemoryPlan | None  # None if the usual programs fit
    peak: int

    def partition(self, region: Region) -> Partition:
        usual = super().partition(region)
        return self.memory.partition(self.numbers[region], usual) if self.memory else usual

    def unchecked(self, region: Region) -> list[int]:
        """The planner computes values again from any other, so overwriting that must be an error."""
        positions, volatile = super().unchecked(region), volatile_inputs(self.trace)
        return [at for at in positions if not self.memory or self.saved[region][at] in volatile]

    def _lower_forward(self) -> None:
        step, threads = whole_step(self), torch.get_num_threads()
        usual, budget = UsualMemory(step, threads, MAX_HELD_BYTES), 0 if self.budget == "min" else self.budget
        limit, varying = budget - min(RESERVE_BYTES, int(MAX_RESERVE_SHARE * budget)), usual.varying_sizes
        self.peak, self.target = usual.peak, int(limit / ROOM_TO_GROW) if varying else limit
        graph, whole = step.partition.forward, None
        if usual.peak > self.target and not self.trace.regions and prims.has_barrier(graph.nodes):
            schedule, peak = plan_within(graph, step.updates, threads, self.target)
            self.peak, whole = (peak, schedule) if peak < usual.peak else (usual.peak, None)
        elif usual.peak > self.target and (memory := MemoryPlan(step, threads, self.target)).peak < usual.peak:
            self.peak, self.memory = memory.peak, memory
        has_collectives = any(map(is_collective, step.joint.graph.nodes))
        self.spare_bytes = max(self.target - self.peak, 0) * has_collectives
        if self.budget != "min":
            if self.peak > budget:
                raise self._refusal()
            most = max(self.peak + self.spare_bytes, 1)
            self.conditions = self._bounds(varying, (limit if self.peak < limit else budget) / most)
        log.info("The step is planned to take %d bytes at its peak.", self.peak)
        if not (forward := self.memory.forward() if self.memory else whole):
            super()._lower_forward()
            return
        extra = forward.graph.outputs[len(self.trace.forward.outputs) :]
        self.inputs, self.outputs = forward.graph.inputs, (*self.trace.forward.outputs, *extra)
        self.saved = {region: [*self.partition(region).saved.values()] for region in self.trace.regions}
        self.forward = executing(self._written(self.trace.forward, forward, step.updates, ()))

    def _bounds(self, sizes: Sequence[Formula], growth: float) -> list[Formula]:
        """If no buffer grows by more than some factor, neither does the peak."""
        known = (size for size in sizes if not self.trace.symbols.depends_on_data(size))
        bounds = (compare("<=", size, math.floor(evaluate(size) * growth)) for size in known)
        return [bound for bound in bounds if isinstance(bound, Formula)]

    def _refusal(self) -> MemoryBudgetError:
        problem = f"begins a step that cannot keep within the memory budget of {bytes_as_text(int(self.budget))}."
        remedy = (
            f'The smallest that it can keep is "{bytes_as_text(self.peak)}". Give that or "min", or a smaller batch.'
        )
        return MemoryBudgetError(at_line(self.trace.first_line, problem, remedy))

    def _final(self, region: Region, backward: Backward, seeds: list[Value]) -> Final:
        if not self.memory:
            return super()._final(region, backward, seeds)
        if backward is self.trace.backwards[region] and seeds == backward.all_seeds:
            planned = self.memory.backward(self.numbers[region])
        else:
            part = backward_part(self, region, self._lowered_backward(region, backward), seeds)
            planned = self.memory.other_backward(self.numbers[region], part, max(self.target, self.peak))
            if self.budget != "min" and planned.peak > self.budget:
                warnings.warn(
                    f"This backward takes {bytes_as_text(planned.peak)}, which is above foregrad's memory budget. The "
                    "forward was planned for a gradient of every output. Return only the loss, or lower the budget.",
                    stacklevel=2,
                )
        program = self._written(backward.graph, planned.schedule, {}, planned.private)
        return self._guarded(region, backward, executing(program), planned.saved, self._is_scaled(region, backward))

    def _written(
        self, traced: Graph, schedule: Schedule, updates: Mapping[int, Value], private: Sequence[Value]
    ) -> Executable:
        schedule = overlap_collectives(schedule, self.spare_bytes)
        self.programs.append(program := write_program(schedule, updates, {*private}, self._watch(traced), self.backend))
        return self.link(program)
