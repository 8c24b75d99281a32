"""Exports a module or a function as one functional FX graph, with what PyTorch's entry points of these names give."""

import contextlib
import functools
import inspect
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, fx, nn

from foregrad import descriptors as d
from foregrad import torch_compat
from foregrad.api.stages import Captured, aot_compile
from foregrad.api.toolchains import Partitioner
from foregrad.backends.support import KeepHistory
from foregrad.capture.overlap import may_overlap
from foregrad.capture.subclasses import is_wrapper
from foregrad.errors import DataDependentError, ForegradError, Unsupported, at_line
from foregrad.interop.exported import guarded
from foregrad.interop.partitioners import effects_of, extract, outputs_of
from foregrad.interop.plan import Compiler
from foregrad.interop.recorder import Decompositions
from foregrad.interop.signature import Named, named_state
from foregrad.interop.translate import EFFECT
from foregrad.state.kinds import ABSENT, Kind, kind_of
from foregrad.state.observer import active_observer
from foregrad.state.places import ITEM, Place
from foregrad.tensor_types import offset_of, type_of


@dataclass
class BackwardSignature:
    gradients_to_parameters: dict[str, str]
    gradients_to_user_inputs: dict[str, str]
    loss_output: str


@dataclass
class GraphSignature:
    """The graph takes parameters, buffers and user inputs, and returns new contents, user outputs and gradients."""

    parameters: list[str]
    buffers: list[str]
    user_inputs: list[str]
    user_outputs: list[str]
    inputs_to_parameters: dict[str, str]
    inputs_to_buffers: dict[str, str]
    buffers_to_mutate: dict[str, str]
    parameters_to_mutate: dict[str, str]
    user_inputs_to_mutate: dict[str, str]
    in_spec: Any
    out_spec: Any
    backward_signature: BackwardSignature | None
    input_tokens: list[str] = field(default_factory=list)  # effects keep their order without any
    output_tokens: list[str] = field(default_factory=list)
    inputs_mutated_in_backward: list[str] = field(default_factory=list)  # the graph itself writes to them


class JointWithDescriptors(Captured):
    """A captured call of a module, as a function of its parameters, its buffers and then its arguments."""

    def __init__(
        self,
        module: Callable[..., Any],
        args: Sequence[Any],
        kwargs: Mapping[str, Any] | None,
        decompositions: Decompositions | None,
        keeps_mutations: bool = False,
        dynamic: bool = False,
    ) -> None:
        if isinstance(args, Tensor):
            raise TypeError("The arguments must be given in a tuple, as in (x,).")
        state = named_state(module) if isinstance(module, nn.Module) else []
        names = [vars(desc)["target"] for desc, _ in state]
        self.params_spec = [name for name, (desc, _) in zip(names, state, strict=True) if desc.is_param()]
        self.buffers_spec = names[len(self.params_spec) :]
        self._names = _argument_names(module, args, kwargs or {})

        counts = Counter(id(tensor) for _, tensor in state)
        self._tied = {desc for desc, tensor in state if counts[id(tensor)] > 1}
        pure = _Pure(module, state)
        function = functools.partial(pure.call, module)  # in which a trace finds the module, and watches it
        with torch_compat.outside_fake_mode():
            # Tied parameters get a gradient each, as in PyTorch. Tied buffers must see each other's writes.
            pairs = zip(pure.places, state, strict=True)
            keys = [place.identity if desc.is_param() else id(tensor) for place, (desc, tensor) in pairs]
            tied: dict[Any, Tensor] = {}
            flat = [tied.setdefault(key, _stand_in(tensor)) for key, (_, tensor) in zip(keys, state, strict=True)]
            args, kwargs = torch_compat.map_leaves(_stand_in, (tuple(args), dict(kwargs or {})))
            settings = decompositions, keeps_mutations, dynamic, [desc for desc, _ in state], module
            super().__init__(function, (*flat, *args), kwargs, *settings)
            if pure.assigned:
                pure.written = frozenset(pure.assigned)
                super().__init__(function, (*flat, *args), kwargs, *settings)
        self._forbid_constants_that_vary(pure)
        problem = "writes to {}, which shares memory with another parameter or buffer."
        self._forbid(lambda arg: arg.mutates_data and _overlaps(arg.desc, dict(state)), problem, "Clone one of them.")
        self.in_spec = torch_compat.tree_flatten(([*flat, *args], kwargs))[1]
        self.out_spec = self._capture.results.spec
        self._flat = (*flat, *args), kwargs

    def _forbid_constants_that_vary(self, pure: "_Pure") -> None:
        """An exported graph checks no tensor's contents."""
        trace, owners = self._capture.trace, self._joint.signature.desc_of
        for position, method, _ in trace.symbols.readings.values():
            desc = owners.get(trace.metadata.inputs[position].input)
            if method == "item" and desc and not isinstance(desc, d.ClosureAOTInput):
                problem = f"needs the value of the input {self._name_of(desc)!r}, which an exported graph cannot read."
                raise DataDependentError(at_line(self._source, problem, "Compute with the tensor, or use torch.where."))
        for constant in self._joint.recorder.root.buffers():
            if name := pure.replaced.get(id(constant)):
                problem = f"reads and then assigns the tensor {name!r}, which is no argument, parameter or buffer."
                raise ForegradError(at_line(self._source, problem, "Make it one."))

    def _name_of(self, desc: Any) -> str:
        return self._names[desc.idx] if isinstance(desc, d.PlainAOTInput) else getattr(desc, "target", desc.expr())

    def _forbid(self, is_forbidden: Callable[[Any], Any], problem: str, remedy: str) -> None:
        for metadata in filter(is_forbidden, self.inputs):
            added = self._changes[metadata.desc].input
            source = (metadata.mutates_metadata and added.restrided_at) or added.written_at or self._source
            raise ForegradError(at_line(source, problem.format(repr(self._name_of(metadata.desc))), remedy))


class _Pure:
    """A module as a function of its parameters, its buffers and its arguments, which leaves the module as it was."""

    def __init__(self, module: Any, state: Sequence[Named]) -> None:
        self.places: list[Place] = []
        for desc, _ in state:
            owner, _, key = vars(desc)["target"].rpartition(".")
            table = torch_compat.tensor_tables(module.get_submodule(owner))[desc.is_buffer()]
            self.places.append(Place(ITEM, table, key))
        self.assigned: set[int] = set()  # the positions of those that the module was seen to assign
        self.written: frozenset[int] = frozenset()  # of those whose assignment becomes a write to the input
        self.replaced: dict[int, str] = {}  # the other attributes that it assigned, by the identity of what they held

    def call(self, module: Any, /, *flat: Any, **keywords: Any) -> Any:
        modules = module.modules() if isinstance(module, nn.Module) else ()
        tables = [(table, dict(table)) for submodule in modules for table in torch_compat.tensor_tables(submodule)]
        before = {id(table): contents for table, contents in tables}
        try:
            for position, (_, table, key) in enumerate(self.places):
                # What the module held before an assignment may still be returned, or saved for the backward.
                table[key] = flat[position].clone() if position in self.written else flat[position]
                if observer := active_observer():
                    observer.inputs.substitute(flat[position], before[id(table)][key], table[key])
            results = module(*flat[len(self.places) :], **keywords)
            held = [table.get(key) for _, table, key in self.places]
        finally:
            for table, contents in tables:
                for key in {**contents, **table}:
                    self._put_back(Place(ITEM, table, key), contents.get(key, ABSENT))
        for position, (place, old, new) in enumerate(zip(self.places, flat, held, strict=False)):
            if new is None or (new.shape, new.dtype) != (old.shape, old.dtype):
                raise Unsupported(f"The module gives {place.key!r} another shape or dtype, which no graph can express.")
            if position in self.written:
                old.copy_(new)
            elif new is not old:
                self.assigned.add(position)
        return results

    def _put_back(self, place: Place, old: Any) -> None:
        """A plain value that the module assigned is left for the trace to take back, and for each call to repeat."""
        is_plain = kind_of(place.get()) in (Kind.VALUE, Kind.SYMBOLIC) and not isinstance(old, Tensor)
        if place.get() is old or is_plain:
            return
        if all(place.identity != known.identity for known in self.places):
            self.replaced[id(old)] = place.key
        place.put(old)
        if observer := active_observer():
            observer.heap.writes.forget(place)


def _overlaps(desc: Any, state: Mapping[Any, Tensor]) -> bool:
    """The graph takes them to be apart, unless they are one tensor."""
    if (written := state.get(desc)) is None or is_wrapper(written):
        return False
    memory = torch_compat.storage_id(written)
    others = (item for item in state.values() if item is not written and not is_wrapper(item))
    place = type_of(written), offset_of(written) * written.itemsize
    return any(
        torch_compat.storage_id(other) == memory
        and may_overlap(*place, type_of(other), offset_of(other) * other.itemsize)
        for other in others
    )


def _stand_in(tensor: Any) -> Any:
    """A real tensor that overlaps no other, so that the graph holds for any inputs. Its memory is seldom touched.

    Dynamo's examples may be symbolic. `int` makes it guard on the size hint.
    """
    if isinstance(tensor, torch.SymInt):
        return int(tensor)
    if not isinstance(tensor, Tensor) or is_wrapper(tensor) or tensor.layout != torch.strided:
        return tensor
    shape, strides, device = [*map(int, tensor.shape)], [*map(int, tensor.stride())], tensor.device
    blank = torch.empty_strided(shape, strides, dtype=tensor.dtype, device="cpu" if device.type == "meta" else device)
    if isinstance(tensor, nn.Parameter):
        return nn.Parameter(blank, tensor.requires_grad)
    # A later call may pass a tensor with a history, which may be written to.
    return _with_history(blank) if tensor.requires_grad else blank


def _with_history(blank: Tensor) -> Tensor:
    with torch.enable_grad():
        return KeepHistory.apply(blank.requires_grad_())


def _argument_names(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[str]:
    """One for each flat argument."""
    named: list[str] = []
    with contextlib.suppress(ValueError):  # a built-in may have no signature
        parameters = inspect.signature(getattr(function, "forward", function)).parameters.values()
        named = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    named = [*named, *(f"args[{position}]" for position in range(len(named), len(args)))]
    return [
        name + torch_compat.key_text(path)
        for name, item in (*zip(named, args, strict=False), *kwargs.items())
        for path, _ in torch_compat.tree_flatten_with_path(item)[0]
    ]


def aot_export_joint_with_descriptors(
    stack: contextlib.ExitStack,
    mod: nn.Module,
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None = None,
    *,
    decompositions: Decompositions | None = None,
    keep_inference_input_mutations: bool = False,
) -> JointWithDescriptors:
    """Captures the joint graph, whose inputs and outputs carry `meta["desc"]`. Nothing is left open on `stack`."""
    return JointWithDescriptors(mod, args, kwargs, decompositions, keep_inference_input_mutations)


def aot_compile_joint_with_descriptors(
    jd: JointWithDescriptors,
    *,
    partition_fn: Partitioner | None = None,
    fw_compiler: Compiler | None = None,
    bw_compiler: Compiler | None = None,
    options: Mapping[str, Any] | None = None,
) -> Callable[..., Any]:
    """Compiles `jd.graph_module` as it now stands. The result takes the parameters, the buffers and the arguments."""
    return aot_compile(jd, fw_compiler, bw_compiler, partition_fn, options=options)


def aot_export_joint_simple(
    func: Callable[..., Any],
    args: Sequence[Any],
    *,
    trace_joint: bool,
    num_params_buffers: int = 0,
    decompositions: Decompositions | None = None,
) -> fx.GraphModule:
    """The graph of a function from flat tensors to flat fresh tensors. A joint one takes `primals, tangents`."""
    with torch.set_grad_enabled(trace_joint and torch.is_grad_enabled()):
        joint = JointWithDescriptors(func, args, None, decompositions)
    remedy = "Use aot_export_module or aot_export_joint_with_descriptors."
    problem = "changes the input {}, which aot_export_joint_simple does not allow."
    joint._forbid(lambda arg: arg.mutates_data or arg.mutates_metadata, problem, remedy)
    if alias := next((output for output in joint.outputs if output.base), None):
        problem = f"returns an alias of an input or of another output, as output {alias.desc.idx}."
        raise ForegradError(at_line(joint._source, problem, f"Clone it. {remedy}"))
    if not (_is_flat(joint.out_spec) and _is_flat(torch_compat.tree_flatten(tuple(args))[1])):
        raise ForegradError(
            at_line(joint._source, "must take flat arguments, and return a flat tuple or list.", remedy)
        )
    return guarded(joint.graph_module, joint._joint)


def _is_flat(spec: Any) -> bool:
    return spec.num_nodes == spec.num_leaves + 1


def aot_export_module(
    mod: nn.Module,
    args: Sequence[Any],
    *,
    decompositions: Decompositions | None = None,
    trace_joint: bool,
    output_loss_index: int | None = None,
    pre_dispatch: bool = False,
    dynamic_shapes: bool | None = None,
    kwargs: Mapping[str, Any] | None = None,
) -> tuple[fx.GraphModule, GraphSignature]:
    """With `trace_joint`, the graph also returns the gradients of the scalar output at `output_loss_index`."""
    if pre_dispatch:
        raise ForegradError("foregrad exports below autograd only. For a pre-dispatch graph, use torch.export.export.")
    if trace_joint and output_loss_index is None:
        raise ForegradError("With trace_joint=True, output_loss_index must say which output is the scalar loss.")
    with torch.set_grad_enabled(trace_joint):
        joint = JointWithDescriptors(mod, args, kwargs, decompositions, dynamic=bool(dynamic_shapes))
    problem = "changes the shape, strides or storage of the input {}, which an exported graph cannot express."
    joint._forbid(lambda arg: arg.mutates_metadata, problem, "Use the out-of-place operator, or clone the input first.")
    module, loss = joint.graph_module, None
    if output_loss_index is not None and trace_joint:
        problem = "writes to the input {}, which requires grad. A joint graph cannot express that."
        needs_grad = {desc for desc, info in joint._changes.items() if info.edge or info.input.edge}
        joint._forbid(lambda arg: arg.mutates_data and arg.desc in needs_grad, problem, "Clone the input first.")
        module, loss = _with_gradients(joint, output_loss_index)
    signature = _signature(joint, module, loss)
    return guarded(module, joint._joint), signature


def _with_gradients(joint: JointWithDescriptors, index: int) -> tuple[fx.GraphModule, fx.Node]:
    """The graph in which the loss has the tangent 1, and that loss."""
    module, count = joint.graph_module, joint.out_spec.num_leaves
    if not -count <= index < count:
        raise ForegradError(f"output_loss_index is {index}, but the module has {count} outputs.")
    wanted, descs = d.PlainAOTOutput(index % count), module.graph.output_node().meta["desc"]
    differentiable = [output.desc for output in joint.outputs if output.requires_grad]
    if wanted not in differentiable:
        raise ForegradError(at_line(joint._source, f"returns a loss at index {index} that does not require grad."))
    if other := next((desc for desc in differentiable if desc != wanted), None):
        problem = f"returns an output at index {other.idx} that requires grad, and is not the loss."
        raise ForegradError(at_line(joint._source, problem, "Call detach() on it."))
    results = dict(zip(descs, outputs_of(module), strict=True))
    loss, (*primals, tangent) = results[wanted], module.graph.find_nodes(op="placeholder")
    if loss.meta["val"].numel() != 1 or tangent.meta["desc"] != d.TangentAOTInput(wanted):
        raise ForegradError(
            at_line(joint._source, f"returns a loss at index {index} that is no newly computed scalar.")
        )
    with module.graph.inserting_after(loss):
        ones = module.graph.create_node("call_function", torch.ops.aten.ones_like.default, (loss,), name="ones_like")
    ones.meta = {**loss.meta, "val": tangent.meta["val"]}
    tangent.replace_all_uses_with(ones)
    outputs: dict[Any, Any] = {
        desc: node for desc, node in results.items() if isinstance(desc, d.InputMutationAOTOutput | d.PlainAOTOutput)
    }
    differentiable_values = {added.value for added in joint._joint.signature.desc_of if added.edge}
    for (desc, item), primal in zip(joint._joint.signature.primals, primals, strict=True):
        if item in differentiable_values:
            outputs[d.GradAOTOutput(desc)] = results.get(d.GradAOTOutput(desc)) or _no_gradient(joint, primal)
    names = [f"arg{position}_1" for position in range(len(primals))]
    _keep_backward_writes(joint)
    exported = extract(module, primals, [*outputs.values()], effects_of(module), [*outputs], names)
    return exported, outputs_of(exported)[[*outputs].index(wanted)]


def _keep_backward_writes(joint: JointWithDescriptors) -> None:
    """The joint graph ends by returning each input that its backward writes, and the new contents."""
    graph, outputs = joint.graph_module.graph, outputs_of(joint.graph_module)
    count = 2 * sum(info.input.written_in_backward for info in joint._joint.trace.metadata.inputs)
    pairs = outputs[len(outputs) - count :]
    for target, contents in zip(pairs[::2], pairs[1::2], strict=True):
        if target.op != "placeholder":
            problem = "writes in the backward to an input that the forward wrote, or to a tensor that is no input."
            raise ForegradError(at_line(joint._source, problem, "Give the backward a buffer of its own."))
        with graph.inserting_before(graph.output_node()):
            write = graph.call_function(torch.ops.aten.copy_.default, (target, contents))
        write.meta = {**contents.meta, EFFECT: True, "val": target.meta["val"]}


def _no_gradient(joint: JointWithDescriptors, primal: fx.Node) -> fx.Node:
    """The gradients for all names of one parameter add up to eager's, so a name that is not used has zeros."""
    graph, name = primal.graph, joint._name_of(primal.meta["desc"])
    if primal.meta["desc"] not in joint._tied:
        problem = f"returns a loss that does not depend on {name!r}, which requires grad."
        raise ForegradError(at_line(joint._source, problem, "Call requires_grad_(False) on it."))
    with graph.inserting_before(graph.output_node()), joint.fake_mode:
        zeros = graph.create_node("call_function", torch.ops.aten.zeros_like.default, (primal,), name="zeros_like")
        zeros.meta["val"] = torch.zeros_like(primal.meta["val"])
    return zeros


def _signature(joint: JointWithDescriptors, module: fx.GraphModule, loss: fx.Node | None) -> GraphSignature:
    graph = module.graph
    inputs = {node.meta["desc"]: node.name for node in graph.find_nodes(op="placeholder")}
    listed = zip(graph.output_node().meta["desc"], outputs_of(module), strict=True)
    outputs = {desc: output for desc, output in listed if isinstance(desc, _EXPORTED)}
    _give_distinct_names(graph, outputs)
    graph.output_node().args, graph.output_node().meta["desc"] = (tuple(outputs.values()),), [*outputs]
    module.recompile()

    def mapping(wrapper: type | None, *kinds: type) -> dict[str, str]:
        """From the name of each such input, or of the output that `wrapper` makes of it, to the input's own name."""
        found = {desc: getattr(desc, "target", name) for desc, name in inputs.items() if isinstance(desc, kinds)}
        if wrapper is None:
            return {inputs[desc]: name for desc, name in found.items()}
        return {outputs[wrapper(desc)].name: name for desc, name in found.items() if wrapper(desc) in outputs}

    state, plain = (d.ParamAOTInput, d.BufferAOTInput), d.PlainAOTInput
    writes = graph.find_nodes(op="call_function", target=torch.ops.aten.copy_.default)
    return GraphSignature(
        joint.params_spec,
        joint.buffers_spec,
        [*mapping(None, plain)],
        [getattr(output, "name", output) for desc, output in outputs.items() if isinstance(desc, d.PlainAOTOutput)],
        mapping(None, d.ParamAOTInput),
        mapping(None, d.BufferAOTInput),
        mapping(d.InputMutationAOTOutput, d.BufferAOTInput),
        mapping(d.InputMutationAOTOutput, d.ParamAOTInput),
        mapping(d.InputMutationAOTOutput, plain),
        torch_compat.tree_flatten(joint._flat)[1],
        joint.out_spec,
        BackwardSignature(mapping(d.GradAOTOutput, *state), mapping(d.GradAOTOutput, plain), loss.name)
        if loss
        else None,
        inputs_mutated_in_backward=[name for node in writes if (name := node.args[0].name) in inputs.values()],
    )


_EXPORTED = (d.InputMutationAOTOutput, d.PlainAOTOutput, d.GradAOTOutput)


def _give_distinct_names(graph: fx.Graph, outputs: dict[Any, Any]) -> None:
    """The signature is keyed by name, so two inputs that have one gradient need a node each."""
    seen = set()
    for desc, node in outputs.items():
        if isinstance(desc, d.GradAOTOutput) and node in seen:
            with graph.inserting_before(graph.output_node()):
                outputs[desc] = graph.create_node("call_function", torch.ops.aten.clone.default, (node,), name="clone")
            outputs[desc].meta = dict(node.meta)
        seen.add(node if isinstance(desc, d.GradAOTOutput) else None)
