"""A trace as one FX graph: its forward, and the backward of each region."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, fx

from foregrad import torch_compat
from foregrad.capture.operators import facts_of
from foregrad.errors import DataDependentError, at_line
from foregrad.interop.recorder import Decompositions, Fakes, Recorder
from foregrad.interop.signature import Signature
from foregrad.interop.translate import EFFECT, Translator
from foregrad.ir import prims
from foregrad.ir.graph import Value
from foregrad.ir.sizes import Undecided
from foregrad.passes.failures import with_unused_checks

EXPOSED = "foregrad_exposed"  # in the meta of an input that eager does not save, so that saving it takes a copy


class JointGraph:
    def __init__(
        self, signature: Signature, decompositions: Decompositions, constants: Mapping[Value, Tensor] | None = None
    ) -> None:
        """`constants` are the inputs that the signature leaves out. They become attributes of the module."""
        self.signature, self.trace, self.fakes = signature, signature.trace, Fakes(signature.trace.symbols)
        self.recorder, tracer = Recorder(self.fakes, decompositions), self.trace.tracer
        assert tracer
        if fence := next((node for node in tracer.recordings[0] if node.op in prims.FENCES), None):
            problem = "needs a number that depends on data, which foregrad hands to no other compiler."
            raise DataDependentError(at_line(fence.origin.source, problem, "Use torch.where, or a fixed size."))
        self.backward_nodes = [node for backward in self.trace.backwards.values() for node in backward.graph.nodes]
        slots = [*signature.outputs, *signature.gradients]
        results: list[Any] = [
            *(slot.item for slot in slots if type(slot.item) is Value),
            *(info.data for info in signature.kept),
        ]
        self.current: dict[Value, Any] = {
            info.input.live: info.data for info in self.trace.metadata.inputs if info.input.live is not info.input.value
        }
        needed = [*results, *(value for node in self.backward_nodes for value in node.inputs), *self.current.values()]
        self.forward_nodes = with_unused_checks(tracer.recordings[0], needed)
        nodes = [*self.forward_nodes, *self.backward_nodes]
        self.translator = Translator(
            self.recorder, tracer.memory.view_calls or {}, nodes, [*results, *self.current.values()]
        )
        with self.fakes.active():
            self._take_inputs(constants or {})
            self._translate()
        output = self.recorder.graph.output(tuple(self._result(slot.item) for slot in slots))
        output.meta["desc"] = [slot.desc for slot in slots]
        self._remove_unused()
        self._mark_exposed()
        if self.trace.regions:
            nesting = [0] * len(signature.outputs), [0] * len(signature.gradients)
            torch_compat.take_two_lists(self.recorder.graph, len(signature.primals), len(signature.tangents), nesting)
        self.module = fx.GraphModule(self.recorder.root, self.recorder.graph)
        self._as_made = [*self.module.graph.nodes], self.module.code

    @property
    def is_edited(self) -> bool:
        self.module.recompile()
        return ([*self.module.graph.nodes], self.module.code) != self._as_made

    def _take_inputs(self, constants: Mapping[Value, Tensor]) -> None:
        signature, recorder, tensors = self.signature, self.recorder, self.translator.tensors
        pattern = "primals_{1}" if self.trace.regions else "arg{0}_1"
        names = [pattern.format(position, position + 1) for position in range(len(signature.primals))]
        names += [f"tangents_{position + 1}" for position in range(len(signature.tangents))]
        for name, (desc, item) in zip(names, [*signature.primals, *signature.tangents], strict=True):
            value = self.fakes.tensor(item.type) if type(item) is Value else self.fakes.number(item)
            node = recorder.placeholder(name, value)
            node.meta["desc"] = desc
            if type(item) is Value:
                tensors.setdefault(item, value)
            elif isinstance(value, torch.SymInt) and item.text in self.fakes.stand_ins:
                recorder.bind_symbol(node)
        recorder.meta = {"partitioner_tag": "is_forward"}
        tensors |= {value: recorder.constant(real) for value, real in constants.items()}
        for name, symbol in self.fakes.stand_ins.items():
            position, method, dim = self.trace.symbols.readings[name]
            if isinstance(symbol, torch.SymInt) and torch_compat.symbol_of(symbol) not in recorder.proxies:
                source = self.trace.metadata.inputs[position].input.value
                if method == "item":
                    raise Undecided(f"the number {name}, which no argument holds")
                target = getattr(torch.ops.aten, f"sym_{method}").int
                recorder.bind_symbol(recorder.call(target, (tensors[source], dim), {}, symbol))

    def _translate(self) -> None:
        tensors = self.translator.tensors
        for node in self.forward_nodes:
            self.translator.run(node)
        tensors |= {live: tensors[data] for live, data in self.current.items() if data}
        for node in self.backward_nodes:
            self.translator.run(node)
        for info in self.signature.kept:
            operands = tensors[info.input.value], tensors[info.data or info.input.value]
            self.recorder.call(torch.ops.aten.copy_.default, operands, {}, None).meta |= {
                EFFECT: True,
                "val": operands[0],
            }

    def _result(self, item: Any) -> Any:
        return self.recorder.argument(self.translator.tensors[item]) if type(item) is Value else item

    def _mark_exposed(self) -> None:
        kept = {value for backward in self.trace.backwards.values() for value in backward.graph.inputs}
        for node, (_, item) in zip(
            self.recorder.graph.find_nodes(op="placeholder"), self.signature.primals, strict=False
        ):
            if self.trace.regions and type(item) is Value and item not in kept:
                node.meta[EXPOSED] = True

    def _remove_unused(self) -> None:
        symbols = {proxy.node for proxy in self.recorder.proxies.values()}
        self.recorder.graph.eliminate_dead_code(lambda node: node in symbols or must_run(node))


def must_run(node: fx.Node) -> bool:
    """Whether or not anything reads it."""
    if node.op in ("placeholder", "output") or EFFECT in node.meta:
        return True
    if not isinstance(node.target, torch_compat.Operator):
        return node.target is torch.ops.higher_order.auto_functionalized or node.is_impure()
    facts = facts_of(node.target)
    return bool(facts.written) or facts.uses_rng(node.args, node.kwargs)
