"""A plan whose steps come from the user's partitioner and compilers."""

import logging
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from foregrad import torch_compat
from foregrad.backends import support
from foregrad.backends.program import executing
from foregrad.capture.backward import Types, feeds_absence_to_python
from foregrad.capture.inputs import Edge
from foregrad.capture.regions import Region
from foregrad.capture.subclasses import WrapperType
from foregrad.errors import ForegradError, Unsupported, at_line
from foregrad.interop.joint import JointGraph
from foregrad.interop.partitioners import OWN, ancestors, default_partition, effects_of, extract, outputs_of
from foregrad.interop.saved import SavedGraphTensors
from foregrad.interop.translate import EFFECT
from foregrad.ir.graph import Value
from foregrad.ir.sizes import Values, evaluate
from foregrad.ir.types import TensorType
from foregrad.partition import Partition
from foregrad.passes.decompose import decompose
from foregrad.passes.failures import is_collective, is_effect, may_fail
from foregrad.pipeline import program_of
from foregrad.plans.faults import LateFallback, reporting_faults
from foregrad.plans.plan import Final, Plan, with_replay
from foregrad.tensor_types import reinterpret, to_torch_dtype, type_of

Compiler = Callable[[fx.GraphModule, list[Any]], Callable[..., Any]]
Boxed = Callable[[list[Any]], list[Any]]
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Compilers:
    forward: Compiler
    backward: Compiler
    inference: Compiler
    partition: Callable[..., tuple[fx.GraphModule, fx.GraphModule]]
    may_fall_back: bool  # to ATen, where our own kernels serve a backward that the graphs cannot


class _Backward(NamedTuple):
    step: Boxed
    numbers: tuple[Any, ...]  # its first arguments
    module: fx.GraphModule


class _Results(NamedTuple):
    """By their positions among a backward graph's outputs."""

    gradients: dict[Edge, list[int]]
    writes: dict[Value, int]


class FxPlan(Plan):
    def __init__(self, joint: JointGraph, compilers: Compilers, may_be_edited: bool = False) -> None:
        super().__init__(joint.trace)
        self.writes_twice = any(info.data and info.input.written_in_backward for info in self.trace.metadata.inputs)
        if self.writes_twice and compilers.partition in OWN:  # recomputing could read the buffer's later contents
            compilers = replace(compilers, partition=default_partition)
        self.joint, self.signature, self.fakes, self.compilers = joint, joint.signature, joint.fakes, compilers
        self.compiled_backwards: dict[Any, _Backward] = {}
        self.late_fallback = LateFallback() if compilers.may_fall_back else None
        self.is_edited = may_be_edited and joint.is_edited
        if self.is_edited:
            self._check_edits(joint.module)
        module = _copy_of(joint.module) if may_be_edited else joint.module  # a capture can be compiled again
        module = self._partition(module) if self.trace.regions else module
        self._find_saved(module)
        self.step = self._compile(compilers.forward if self.trace.regions else compilers.inference, module)
        if self.fakes.stand_ins:  # what a compiler assumes of sizes must be guarded before the forward runs
            for region in self.trace.regions:
                self._backward(region, frozenset(self.trace.backwards[region].seeds))
        self.conditions = self.fakes.conditions()
        self.forward = self._forward
        nodes = self.trace.forward.nodes
        # Nothing says how far another compiler's code got, so it may be started again only if it leaves no mark.
        leaves_mark = self.kept or any(is_effect(node) or is_collective(node) for node in nodes)
        self.may_restart = any(map(may_fail, nodes)) and not leaves_mark

    def _check_edits(self, module: fx.GraphModule) -> None:
        signature = self.signature
        counts = len(module.graph.find_nodes(op="placeholder")), len(outputs_of(module))
        expected = len(signature.primals + signature.tangents), len(signature.outputs + signature.gradients)
        if counts != expected:
            problem = "The graph was captured with {} inputs and {} outputs, and now has {} and {}."
            raise ForegradError(f"{problem.format(*expected, *counts)} An edit must keep them.")
        self.fakes.annotate(module)
        for (desc, item), node in zip(signature.outputs, outputs_of(module), strict=False):
            if type(item) is Value and not _fits(node, self.fakes.number(item.type)):
                raise ForegradError(f"The edited graph's {desc} is no longer {item.type}. An edit must keep that.")

    def _partition(self, module: fx.GraphModule) -> fx.GraphModule:
        count, examples, effects = len(self.signature.primals), _examples(module), _count_effects(module)
        forward, self.backward_module = self.compilers.partition(
            module,
            (examples[:count], examples[count:]),
            num_fwd_outputs=len(self.signature.outputs),
            static_lifetime_input_indices=[],
        )
        if _count_effects(forward) + _count_effects(self.backward_module) != effects:
            raise Unsupported("The partitioner dropped or repeated an operator that has a side effect.")
        if any("val" not in node.meta for node in outputs_of(forward) if isinstance(node, fx.Node)):
            self.fakes.annotate(forward)
        return forward

    def _find_saved(self, forward: fx.GraphModule) -> None:
        signature, nodes = self.signature, outputs_of(forward)
        self.inputs = [info.input.value for info in self.trace.metadata.inputs]
        places = {value: place for place, value in enumerate(self.inputs)}
        self.arguments = [places.get(item) if type(item) is Value else None for _, item in signature.primals]
        self.written = [
            places[info.input.value] for info in self.trace.metadata.inputs if info.changes_contents_or_layout
        ]
        self.kept = {info.data: places[info.input.value] for info in signature.kept}
        listed = {slot.item: place for place, slot in reversed([*enumerate(signature.outputs)])}
        self.results = [listed.get(value) for value in self.trace.forward.outputs]

        handed = [*enumerate(nodes)][len(signature.outputs) :]
        self.saved_nodes = {place: node for place, node in handed if isinstance(node.meta["val"], Tensor)}
        self.numbers = [
            self.fakes.meaning_of(node.meta["val"]) for place, node in handed if place not in self.saved_nodes
        ]
        shown = [*zip((slot.item for slot in signature.primals), _examples(forward), strict=True)]
        shown += [(value, nodes[listed[value]].meta["val"]) for value in self.trace.forward.outputs if value in listed]
        saves_reads = self.compilers.partition is default_partition and not self.is_edited
        if self.writes_twice and not saves_reads:
            problem = (
                "begins a function that updates a buffer in both passes, which this partitioner may not allow for."
            )
            raise Unsupported(at_line(self.trace.first_line, problem, "Use default_partition."))
        fakes, tensors = (
            [node.meta["val"] for node in self.saved_nodes.values()],
            (pair for pair in shown if type(pair[0]) is Value),
        )
        self.holders = SavedGraphTensors(self.joint, fakes, dict(tensors), saves_reads)
        self.outputs, self.has_spare_inputs = (
            (*self.trace.forward.outputs, *self.holders.results),
            bool(self.holders.spare),
        )
        self.saved = dict.fromkeys(self.trace.regions, self.holders.values)

    def unchecked(self, region: Region) -> list[int]:
        return self.holders.unchecked

    def needed_by(self, region: Region, nodes: Collection[Any], done: Final) -> Collection[int]:
        backward = self.trace.backwards[region]
        present = frozenset(edge for edge in backward.seeds if edge.node in nodes)
        exits = {edge for node in nodes for edge in region.nodes[node]}
        module, numbers = self._module_for(region, present)
        return self._reads(module, len(numbers), self._results(region, outputs_of(module), exits))

    def _compile(self, compiler: Compiler, module: fx.GraphModule) -> Boxed:
        with torch_compat.no_autocast():
            compiled = compiler(module, _examples(module))
        if not callable(compiled):
            raise TypeError(f"A compiler must return a callable, but {compiler!r} gave {compiled!r}.")

        def run(args: list[Any]) -> list[Any]:
            with torch.no_grad(), torch_compat.no_autocast():
                return support.flatten(compiled(args) if torch_compat.is_boxed(compiled) else compiled(*args))

        return run

    def _forward(self, inputs: list[Tensor], sizes: Values) -> list[Tensor]:
        effects_done = 0 if self.may_restart else None  # noqa: F841  `effects_before` reads it after an error
        for kept in self.kept.values():
            inputs[kept] = inputs[kept].data  # the epilogue advances the version, if eager would
        pairs = zip(self.arguments, self.signature.primals, strict=True)
        results = self.step([evaluate(slot.item, sizes) if place is None else inputs[place] for place, slot in pairs])
        # The inputs are about to be overwritten, so nothing may go on showing their memory.
        doomed = {torch_compat.storage_id(inputs[place]) for place in self.written}
        places, outputs = [*self.results, *self.saved_nodes], []
        for at, (value, place) in enumerate(zip(self.outputs, places, strict=True), -len(self.results)):
            tensor = inputs[self.kept[value]] if place is None else _conformed(results[place], value.type, sizes)
            is_doomed = place is not None and doomed and torch_compat.storage_id(tensor) in doomed
            outputs.append(support.duplicate(tensor) if is_doomed or at in self.holders.copied else tensor)
        return outputs

    def final(self, region: Region, tangents: Types, wanted: set[Edge]) -> Final:
        backward = self.trace.backwards[region]
        is_expected = all(
            edge in backward.seeds and _shell(type) == _shell(backward.tangents[edge])
            for edge, type in tangents.items()
        )
        if not is_expected or (not self.is_edited and self._python_could_tell(region, tangents)):
            # The joint graph has no place for the tangents of a second derivative, or of another subclass.
            return self._on_our_kernels(region, tangents, wanted)
        step, numbers, module = self._backward(region, frozenset(tangents))
        given = [value for edge in tangents for value in backward.seeds[edge]]
        taken = [(given.index(slot.item), slot.item.type) for slot in self.signature.tangents if slot.item in given]
        results = self._results(region, outputs_of(module), wanted)
        holders, count = self.holders, len(self.holders.values)
        positions = [position for places in results.gradients.values() for position in places]
        writes = [
            (self.position_of(region, written), written in backward.quiet, at) for written, at in results.writes.items()
        ]

        def run(inputs: list[Tensor], sizes: Values) -> list[Tensor]:
            for at, source in holders.live.items():
                inputs[at] = reinterpret(
                    inputs[source], *evaluate((holders.results[at].type, holders.places[at][1]), sizes)
                )
            args = [*evaluate(numbers, sizes), *inputs[: len(holders.results)]]
            args += [_conformed(inputs[count + place], type, sizes) for place, type in taken]
            targets = [(inputs[at].data if is_quiet else inputs[at], contents) for at, is_quiet, contents in writes]
            inputs.clear()
            outputs = step(args)
            for target, contents in targets:
                target.copy_(outputs[contents])
            return [outputs[position] for position in positions]

        reads, gradients = (
            self._reads(module, len(numbers), results),
            {edge: backward.gradients[edge] for edge in results.gradients},
        )
        return Final(run, gradients, range(count), reads, [at for at in reads if at >= len(holders.results)])

    def _python_could_tell(self, region: Region, tangents: Types) -> bool:
        """The joint graph does not show what a custom Function makes of an absent tangent, or of another layout."""
        backward, tracer = self.trace.backwards[region], self.trace.tracer
        if tracer and tracer.backward_reads_strides and not tangents.items() <= backward.tangents.items():
            return True
        return feeds_absence_to_python(region, backward.seeds, tangents)

    def _on_our_kernels(self, region: Region, tangents: Types, wanted: set[Edge]) -> Final:
        backward, partition = self.variants[region].final(tangents, wanted), self.partition(region)
        seeds = [value for edge in tangents for value in backward.seeds[edge]]
        try:
            with reporting_faults(self.trace.first_line):
                graph, saved = with_replay(partition, decompose(backward.graph), seeds)
                return self._finished(region, backward, executing(program_of(graph, {}).link()), saved)
        except Unsupported as error:
            if not self.late_fallback:
                raise
            final = self._on_aten(region, backward, seeds)
            self.late_fallback.warn(error)
            return final

    def _results(self, region: Region, outputs: Sequence[Any], wanted: Collection[Edge | None]) -> _Results:
        backward, remaining, gradients = self.trace.backwards[region], iter(self.signature.positions[region]), {}
        for edge, type in backward.gradients.items():
            positions = [next(remaining) for _ in getattr(type, "parts", [type])]
            if edge in wanted and outputs[positions[0]] is not None:
                gradients[edge] = positions
        pairs = zip(backward.written, [*remaining][1::2], strict=True)
        return _Results(gradients, {value: at for value, at in pairs if outputs[at] is not None})

    def _reads(self, module: fx.GraphModule, skipped: int, results: _Results) -> list[int]:
        """The positions of the saved tensors that the results depend on."""
        outputs, holders = outputs_of(module), self.holders
        positions = [*(at for places in results.gradients.values() for at in places), *results.writes.values()]
        used = ancestors([*(outputs[at] for at in positions), *effects_of(module)], ())
        inputs = module.graph.find_nodes(op="placeholder")[skipped : skipped + len(holders.results)]
        reads = [at for at, node in enumerate(inputs) if node in used]
        callers = {*(holders.places[at][0] for at in reads if at in holders.places), *results.writes}
        return [*reads, *(at for at, value in enumerate(holders.values) if value in callers)]

    def _module_for(self, region: Region, present: frozenset[Edge]) -> tuple[fx.GraphModule, tuple[Any, ...]]:
        """The backward for these tangents, and the numbers that it takes first."""
        seeds = {value for edge in present for value in self.trace.backwards[region].seeds[edge]}
        tangents = [slot.item in seeds for slot in self.signature.tangents]
        if all(tangents):
            return self.backward_module, tuple(self.numbers)
        # Zeros need sizes, and another partitioner passes only the symbols that its own backward needs.
        symbols = [symbol for symbol in self.fakes.stand_ins.values() if isinstance(symbol, torch.SymInt)]
        symbols = [symbol for symbol in symbols if self.fakes.meaning_of(symbol) not in self.numbers]
        module = _pruned(self.backward_module, tangents, self.signature.positions[region], symbols)
        return module, (*map(self.fakes.meaning_of, symbols), *self.numbers)

    def _backward(self, region: Region, present: frozenset[Edge]) -> _Backward:
        if (region, present) not in self.compiled_backwards:
            (module, numbers), before = self._module_for(region, present), self.fakes.conditions()
            step = self._compile(self.compilers.backward, _copy_of(module))
            if hasattr(self, "forward") and self.fakes.conditions() != before:
                log.info("A backward runs on ATen, since its compiler assumed more of the sizes than is guarded.")
                step = self._compile(lambda graph, examples: graph, module)
            self.compiled_backwards[region, present] = _Backward(step, numbers, module)
        return self.compiled_backwards[region, present]

    def partition(self, region: Region) -> Partition:
        if self.is_edited:
            raise Unsupported(
                "create_graph=True, or a tangent of an unexpected kind, needs the graph as it was traced. Leave out "
                "the edit, or take the first derivative inside the function."
            )
        with self.trace.symbols.lock:
            self._traced_partition = self._traced_partition or self.holders.partition()
            return self._traced_partition

    _traced_partition: Partition | None = None


def _copy_of(module: fx.GraphModule) -> fx.GraphModule:
    """A compiler or a partitioner may change the one that it is given."""
    copied = fx.GraphModule(module, torch_compat.copy_of_graph(module.graph))
    copied.meta.update(module.meta)
    return copied


def _pruned(
    module: fx.GraphModule, present: Sequence[bool], wanted: Sequence[int], symbols: Sequence[torch.SymInt]
) -> fx.GraphModule:
    """Drops what only absent tangents feed. Where such a value meets a present one, it counts as zeros.

    It takes the symbols before its other inputs.
    """
    module = _copy_of(module)
    with module.graph.inserting_before(next(iter(module.graph.nodes))):
        for symbol in symbols:
            module.graph.placeholder(f"size_{torch_compat.symbol_of(symbol)}").meta["val"] = symbol
    inputs = module.graph.find_nodes(op="placeholder")
    carrying = set(inputs[-len(present) :])
    absent = {node for node, is_given in zip(inputs[-len(present) :], present, strict=True) if not is_given}
    for node in [node for node in module.graph.nodes if node.op.startswith("call")]:
        sources = [source for source in node.all_input_nodes if source in carrying]
        carrying.update([node] if sources else ())
        if sources and absent.issuperset(sources):
            absent.add(node)
        for source in absent.intersection(sources) if node not in absent else ():
            node.replace_input_with(source, _zeros(node, source.meta["val"], inputs))
    outputs = [
        output if place in wanted and output not in absent else None for place, output in enumerate(outputs_of(module))
    ]
    effects = [node for node in effects_of(module) if node not in absent]
    return extract(module, [node for node in inputs if node not in absent], outputs, effects, None)


def _zeros(reader: fx.Node, like: Tensor, inputs: Sequence[fx.Node]) -> fx.Node:
    graph = reader.graph
    symbols = [node for node in inputs if isinstance(node.meta["val"], torch.SymInt)]
    tracer = fx.proxy.GraphAppendingTracer(graph)
    proxies = {torch_compat.symbol_of(node.meta["val"]): fx.Proxy(node, tracer) for node in symbols}
    with graph.inserting_before(reader):
        shape = [torch_compat.worked_out(size, proxies) for size in like.shape]
        args = [getattr(size, "node", size) for size in shape], 0
        node = graph.call_function(torch.ops.aten.full.default, args, {"dtype": like.dtype, "device": like.device})
    node.meta["val"] = like
    return node


def _examples(module: fx.GraphModule) -> list[Any]:
    return [node.meta.get("val") for node in module.graph.find_nodes(op="placeholder")]


def _fits(node: Any, type: TensorType) -> bool:
    fake = node.meta["val"] if isinstance(node, fx.Node) else None
    return isinstance(fake, Tensor) and (fake.shape, fake.dtype) == (type.shape, to_torch_dtype(type.dtype))


def _count_effects(module: fx.GraphModule) -> int:
    return sum(EFFECT in node.meta for node in module.graph.nodes if node.op != "placeholder")


def _shell(type: TensorType | WrapperType) -> Any:
    return type.shell if isinstance(type, WrapperType) else None


def _conformed(tensor: Tensor, type: TensorType, sizes: Values) -> Any:
    type = evaluate(type, sizes)
    return tensor if tensor is not None and type_of(tensor) == type else support.conform(tensor, type, addressed=False)
