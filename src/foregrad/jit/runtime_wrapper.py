"""Writes the function that runs a pure forward, and then makes its results look as eager's would.

It writes changed inputs back, gives outputs their history and rebuilds views. Each such adjustment is a line or two of
generated code, written only where the trace's metadata calls for it, and placed after whatever it depends on.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from foregrad import torch_compat
from foregrad.backends import support
from foregrad.backends.source import SourceWriter
from foregrad.capture.inputs import Edge, Input
from foregrad.capture.metadata import InputInfo, OutputInfo
from foregrad.capture.placeholder import ViewCall
from foregrad.capture.regions import Region, is_leaf
from foregrad.capture.subclasses import put_together
from foregrad.errors import Unsupported
from foregrad.ir.graph import Value
from foregrad.ir.printer import Names
from foregrad.jit.backward import BackwardCompiler
from foregrad.plans.joint import Parent
from foregrad.plans.plan import Plan
from foregrad.runtime.autograd_node import attach
from foregrad.runtime.region_runner import RegionRunner, Route


def write_call(plan: Plan, parent: Parent | None = None) -> Callable[..., list[Tensor]]:
    """`parent` is the region whose backward the plan's trace is. What that region saved then comes before the inputs,
    and the values of the symbols are a second argument."""
    return _Writer(plan, parent).function()


class _Writer(SourceWriter):
    def __init__(self, plan: Plan, parent: Parent | None) -> None:
        super().__init__()
        self.plan, self.parent, self.trace = plan, parent, (trace := plan.trace)
        self.values = Names()
        self.inputs = {info.input: info for info in trace.metadata.inputs}
        self.done: dict[Any, str] = {}  # the variable for each tensor, finished input and region so far
        self.region_of = {node: region for region in trace.regions for node in region.nodes}
        saved = {value for values in plan.saved.values() for value in values}
        self.fresh = {plan.outputs[position] for position in getattr(plan.forward, "fresh", ())} - saved
        # For each edge that some tensor of the caller's has, how to get that tensor.
        self.carriers: dict[Edge | None, Callable[[], str]] = {}

    def function(self) -> Callable[..., list[Tensor]]:
        values, plan, parent = self.values, self.plan, self.parent
        taken = [values[info.input.value] for info in self.trace.metadata.inputs]
        if parent:
            histories = [f"history{position}" for position in range(len(parent.edges))]
            self.carriers |= {edge: name.__str__ for edge, name in zip(parent.edges, histories, strict=True)}
            taken = [*(values[value] for value in parent.partition.saved), *histories, "parent", *taken]
        self.lines.append(f"[{', '.join(taken)}] = inputs")
        symbols = self.trace.symbols
        if symbols.in_use and not parent:
            self.read_symbols(symbols.readings if symbols.enabled else {}, taken)
        arguments = ", ".join(values[value] for value in plan.inputs)
        results = ", ".join(values[value] for value in plan.outputs)
        self.lines.append(f"[{results}] = {self.bind(plan.forward)}([{arguments}], sizes)")
        self._find_carriers()
        # Writes come before anything is saved, since they may advance a version counter that a saved tensor shares.
        changed = [info for info in self.trace.metadata.inputs if info.is_mutated]
        for info in changed:
            self._keep_original(info)
        for info in changed:
            self._write_back(info)
        if bumped := [self.values[info.input.value] for info in changed if info.bumps_version and not info.history]:
            self.lines.append(f"{self.bind(torch_compat.increment_versions)}([{', '.join(bumped)}])")
        for region in self.trace.regions:
            self._attach(region)
        for info in changed:
            self._finished_input(info.input)
        self.lines.append(f"return [{', '.join([self._tensor(info) for info in self.trace.metadata.outputs])}]")
        return self.define("call")

    def _assign(self, key: Any, expression: str) -> str:
        self.done[key] = f"t{len(self.done)}"
        self.lines.append(f"{self.done[key]} = {expression}")
        return self.done[key]

    def _with_grad(self, enabled: bool, expression: str) -> str:
        if enabled == self.trace.grad_enabled[0]:
            return expression
        return f"{self.bind(_in_grad_mode)}({enabled}, lambda: {expression})"

    def _find_carriers(self) -> None:
        for info in self.trace.metadata.tensors:
            self.carriers[info.edge] = lambda info=info: self._tensor(info)  # type: ignore[misc]
        for added, change in self.inputs.items():
            self.carriers[change.edge] = lambda added=added: self._finished_input(added)  # type: ignore[misc]
        for edge, added in [*((added.edge, added) for added in self.inputs), *self.trace.real_edges.items()]:
            self.carriers[edge] = lambda added=added: self.done.get((added, "history"), self.values[added.value])  # type: ignore[misc]

    def _keep_original(self, info: InputInfo) -> None:
        added, name = info.input, self.values[info.input.value]
        self.values[added.live] = name
        if info.restrides or info.rebound:
            self._assign(added.value, f"{name}.detach()")
        if added.edge and info.edge != added.edge:
            self._assign((added, "history"), self._with_grad(True, f"{self.bind(support.KeepHistory.apply)}({name})"))

    def _write_back(self, info: InputInfo) -> None:
        name = self.values[info.input.value]
        if info.detached:
            self.lines.append(f"{name}.detach_()")
        for call in info.restrides:
            self.lines.append(self._view_call(name, call))
        if info.data and (info.restrides or not info.history):
            memory, contents = self.done.get(info.input.value, name), self.values[info.data]
            self.lines.append(f"if {contents} is not {memory}: {self.bind(support.write_back)}({memory}, {contents})")
        if info.rebound:
            self.lines.append(f"{name}.data = {self._memory(info.rebound)}")
        if info.requires_grad is not None:
            self.lines.append(f"{name}.requires_grad_({info.requires_grad})")

    def _finished_input(self, added: Input) -> str:
        name, history = self.values[added.value], self.inputs[added].history
        if history and added not in self.done:
            self._assign(added, self._with_grad(True, f"{name}.copy_({self._tensor(history)})"))
        return name

    def _memory(self, info: OutputInfo) -> str:
        if info.wraps:
            shell, parts = self.bind(info.wraps[0]), ", ".join(map(self._tensor, info.wraps[1]))
            return f"{self.bind(put_together)}({shell}, iter([{parts}]))"
        assert info.place
        root, offset = info.place
        name = self.done.get(root) or self.values[root]
        if (root.type._replace(sparse=False), offset) == (info.type, 0):
            return f"{name}.detach()"
        return f"{self.bind(support.alias)}({name}, {self.bind(info.type)}, {offset})"

    def _output(self, info: OutputInfo) -> str:
        """The program's own tensor can be given a history, if nothing else holds it."""
        if info.place and (root := info.place[0]) in self.fresh and (root.type, 0) == (info.type, info.place[1]):
            self.fresh.remove(root)
            return self.values[root]
        return self._memory(info)

    def _view_call(self, source: str, call: ViewCall) -> str:
        function = self.bind(call.op or support.restride)
        return self._with_grad(
            call.grad_enabled, f"{function}({source}, *{self.bind(call.args)}, **{self.bind(call.kwargs)})"
        )

    def _tensor(self, info: OutputInfo) -> str:
        if info in self.done:
            return self.done[info]
        if info.input:
            self.done[info] = self._finished_input(info.input)
        elif info.view:
            source, call = self._tensor(info.view[0]), info.view[1]
            key = source, id(call.kwargs)  # the pieces of one split share their call
            views = self.done.get(key) or self._assign(key, self._view_call(source, call))
            self._assign(info, views if call.position is None else f"{views}[{call.position}]")
        elif info.edge and not is_leaf(info.edge):
            self._attach(self.region_of[info.edge.node])
            return self.done[info]
        else:
            self._assign(info, self._memory(info) + ".requires_grad_()" * bool(info.edge))
        self._retain_grad(info)
        return self.done[info]

    def _retain_grad(self, info: OutputInfo) -> None:
        if info.retains_grad:
            self.lines.append(f"{self.done[info]}.retain_grad()")

    def _attach(self, region: Region) -> str:
        """Makes the region's autograd node, and gives its token."""
        if region in self.done:
            return self.done[region]
        runner, carriers, tokens = (
            BackwardCompiler(self.plan, region, write_call).runner(),
            list[str](),
            dict[str, int](),
        )
        for edge in region.exits:
            if edge in self.carriers:
                runner.routes[edge] = Route(len(carriers), is_side_channel=False)
                carriers.append(self.carriers[edge]())
            elif token := self._token_for(edge):
                if token not in tokens:
                    tokens[token] = len(carriers)
                    carriers.append(token)
                runner.routes[edge] = Route(tokens[token], is_side_channel=True)
        if not carriers:  # the region depends only on leaves that the caller never sees
            carriers.append(self.bind(torch.empty(0, device="cpu", requires_grad=True)))
        runner.carriers = len(carriers)
        outputs = ", ".join(self._output(info) for info in runner.saved.outputs)
        names = [self._saved(value, runner) for value in runner.saved.values]
        # A write to a wrapper advances its own version counter, and not those of its parts.
        wrappers = (added for added in self.inputs if any(part.live in runner.saved.values for part in added.parts))
        watched = [self.values[added.value] for added in wrappers]
        saved, visible = ", ".join(names), ", ".join([*(names[at] for at in runner.saved.visible), *watched])
        state = f"{self.bind(runner)}, [{outputs}], [{saved}], [{', '.join(watched)}], [{visible}], sizes"
        call = f"{self.bind(attach)}(({state}), {', '.join(carriers)})"
        names = [self.done.setdefault(key, f"t{len(self.done)}") for key in (*runner.saved.outputs, region)]
        self.lines.append(f"[{', '.join(names)}] = {self._with_grad(True, call)}")
        for info in runner.saved.outputs:
            if info.is_lone_view:  # a write to a view replaces its history, hooks and all
                self.lines.append(f"{self.done[info]} = {self._with_grad(True, f'{self.done[info]}[...]')}")
            self._retain_grad(info)
        return self.done[region]

    def _saved(self, value: Value, runner: RegionRunner) -> str:
        """If eager saves an input that was pointed at this memory, the backward sees where it points by then."""
        for added, info in self.inputs.items() if value in runner.saved.as_objects else ():
            if info.rebound and info.rebound.place == (value, 0) and info.rebound.type == value.type:
                return self.values[added.value]
        return self.values[value]

    def _token_for(self, edge: Edge) -> str | None:
        """Of the region whose side channel takes this edge's gradient. None if nobody can see that gradient."""
        if edge.node in self.region_of:
            return self._attach(self.region_of[edge.node])
        if self.parent and (edge.node in self.parent.region.nodes or edge in self.parent.region.exits):
            return "parent"
        if is_leaf(edge) and edge not in self.trace.input_edges:
            return None
        raise Unsupported("Under create_graph, a backward uses a tensor that its own forward was not given.")


def _in_grad_mode(enabled: bool, action: Callable[[], Any]) -> Any:
    with torch.set_grad_enabled(enabled):
        return action()
