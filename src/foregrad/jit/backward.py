"""Compiles a region's backward when it first meets a kind of tangents. Until then nobody knows what eager would run."""

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from foregrad import backends, torch_compat
from foregrad.backends.program import Executable
from foregrad.capture.backward import Types, nodes_to_run
from foregrad.capture.inputs import Edge
from foregrad.capture.regions import Region
from foregrad.capture.saves import saves_tensors
from foregrad.capture.subclasses import WrapperType
from foregrad.capture.variants import Differentiable
from foregrad.ir.sizes import Formula, Values, checker, evaluate
from foregrad.jit.compiling import compiling
from foregrad.plans.joint import Parent
from foregrad.plans.plan import Final, InterpretedPlan, Plan
from foregrad.runtime.layouts import TangentLayouts
from foregrad.runtime.region_runner import BackwardVariant, RegionRunner
from foregrad.runtime.saved_tensors import SavedTensors, Use
from foregrad.runtime.tangents import Gradients
from foregrad.tensor_types import allocate, type_of


class BackwardCompiler:
    def __init__(self, plan: Plan, region: Region, write_call: Callable[[Plan, Parent], Executable]) -> None:
        self.plan, self.region, self.write_call = plan, region, write_call
        self.is_for_one_use, self.tangents = False, TangentLayouts(plan.variants[region])
        held = plan.saved[region], plan.visible(region), plan.unchecked(region)
        self.saved = SavedTensors(plan.trace, region, *held, plan.has_spare_inputs)

    def runner(self) -> RegionRunner:
        backward = self.plan.trace.backwards.get(self.region)
        shown = [info.type for info in self.saved.outputs]
        streams = backends.backward_streams(backward.graph if backward else None, shown)
        return RegionRunner(self.plan.trace, self.region, self.saved, self.tangents, streams, self)

    def for_one_use(self) -> "BackwardCompiler":
        compiler = copy.copy(self)
        compiler.is_for_one_use = True
        return compiler

    def compiled(self, seeds: Gradients, exits: set[Edge], sizes: Values) -> BackwardVariant:
        create_graph = torch.is_grad_enabled()
        with self.plan.trace.symbols.with_hints(sizes), compiling("a backward"), torch_compat.outside_transforms():
            types = {edge: self.tangents.type_of(edge, tangent, sizes) for edge, tangent in seeds.items()}
            if create_graph:
                return self._differentiable(self.plan.nest, seeds, types, exits)
            return self._final(self.plan.final, types, exits)

    def interpreted(self, seeds: Gradients, exits: set[Edge], sizes: Values) -> BackwardVariant:
        create_graph = torch.is_grad_enabled()
        with self.plan.trace.symbols.with_hints(sizes), torch_compat.outside_transforms():
            types = {edge: self.tangents.dense_type(edge, tangent) for edge, tangent in seeds.items()}
            if create_graph:
                return self._differentiable(InterpretedPlan, seeds, types, exits)
            return self._final(self.plan.interpreted, types, exits)

    def _final(
        self, make: Callable[[Region, Types, set[Edge]], Final], types: Types, exits: set[Edge]
    ) -> BackwardVariant:
        make = self.plan.recorded_afresh if self.is_for_one_use else make
        final, handover = make(self.region, types, exits), self.plan.trace.handover
        shells = [type if isinstance(type, WrapperType) else None for type in final.gradients.values()]
        is_joined = not self.is_for_one_use and self.plan.is_joined(self.region, types)
        use = self._use(final, [handover.edge] if handover and is_joined else [*types], exits)
        applies = self._checker(final.conditions)
        return BackwardVariant(final.run, tuple(final.gradients), final.saved, applies, shells * any(shells), use)

    def _use(self, final: Final, seeds: Sequence[Edge], wanted: set[Edge]) -> Use:
        region = self.region
        if not self.plan.trace.tracer:  # a file does not hold the edges between nodes
            return Use(final.saved, final.reads, final.checks, frozenset(), ())
        frees = frozenset(filter(saves_tensors, nodes_to_run(region, seeds, wanted)))
        runnable = nodes_to_run(region, self.saved.edges, region.exits, avoided=frees)
        spares = self.plan.needed_by(region, runnable, final) if any(map(saves_tensors, runnable)) else ()
        return Use(final.saved, final.reads, final.checks, frees, spares)

    def _differentiable(
        self, nest: Callable[[Differentiable, Parent], Plan], seeds: Gradients, types: Types, exits: set[Edge]
    ) -> BackwardVariant:
        parent = self.plan.parent_for(self.region, tuple(self.saved.edges[at] for at in self.saved.of_outputs))
        need_grad = frozenset(edge for edge, tangent in seeds.items() if tangent.requires_grad)
        found = self.plan.variants[self.region].differentiable(types, need_grad, exits)
        run = self.write_call(nest(found, parent), parent)
        if found.writes:
            run = _writing(run, {self.plan.position_of(self.region, written): bumps for written, bumps in found.writes})
        if [*found.tangents.items()] != [*types.items()]:
            run = _rearranging(run, [*types], found.tangents)
        return BackwardVariant(run, found.exits, range(self.saved.count), self._checker(found.trace.conditions))

    def _checker(self, conditions: Sequence[Formula]) -> Callable[[Values], bool]:
        guarded = set(self.plan.trace.conditions)
        return checker(condition for condition in conditions if condition not in guarded)


def _writing(run: Executable, writes: Mapping[int, bool]) -> Executable:
    """The last results are new contents for the saved tensors at these positions, whose versions advance or not."""

    def writing(inputs: list[Tensor], sizes: Values) -> list[Tensor]:
        results = run(inputs, sizes)
        for (position, bumps), contents in zip(writes.items(), results[-len(writes) :], strict=True):
            (inputs[position].detach() if bumps else inputs[position].data).copy_(contents)
        return results

    return writing


def _rearranging(run: Executable, given: Sequence[Edge], taken: Any) -> Executable:
    """Copies tangents into the order and the layouts that a backward from a file takes."""

    def rearranging(inputs: list[Tensor], sizes: Values) -> list[Tensor]:
        tangents = dict(zip(given, inputs[-len(given) :], strict=True))
        for position, (edge, type) in enumerate(taken.items(), -len(given)):
            type, tangent = evaluate(type, sizes), tangents[edge]
            inputs[position] = tangent if type_of(tangent) == type else allocate(type).copy_(tangent)
        return run(inputs, sizes)

    return rearranging
