"""Capturing and compiling as two stages, with the metadata and the joint graph open to view in between."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from torch import Tensor, fx

from foregrad import torch_compat
from foregrad.api.entry import definition
from foregrad.api.toolchains import Partitioner, checked_decompositions, compilers_for, refuse_budget
from foregrad.capture.metadata import InputInfo, OutputInfo
from foregrad.capture.trace import Division
from foregrad.descriptors import AOTInput, ClosureAOTInput, PlainAOTOutput
from foregrad.errors import ForegradError, at_line
from foregrad.interop.joint import JointGraph
from foregrad.interop.plan import Compiler, FxPlan
from foregrad.interop.recorder import Decompositions
from foregrad.interop.signature import Signature, announcing
from foregrad.ir.graph import Value
from foregrad.jit.fixed import Fixed, prepared_from
from foregrad.jit.function import Compiled
from foregrad.jit.request import Capture, Toolchain
from foregrad.jit.variant import assemble, with_capture
from foregrad.options import parse_options
from foregrad.runtime.guards import global_state
from foregrad.state.guard import Call


@dataclass(frozen=True)
class InputMetadata:
    desc: AOTInput
    requires_grad: bool
    mutates_data: bool
    mutates_metadata: bool
    mutations_under_no_grad: bool


@dataclass(frozen=True)
class OutputMetadata:
    desc: PlainAOTOutput
    requires_grad: bool
    kind: Literal["fresh", "input", "view_of_input", "view_of_intermediate"]
    base: AOTInput | PlainAOTOutput | None  # the input, or the first output, whose memory it shares


class Captured:
    """One call of a function, traced. `inputs` and `outputs` describe its tensors."""

    def __init__(
        self,
        function: Callable[..., Any],
        args: Sequence[Any],
        kwargs: Mapping[str, Any] | None,
        decompositions: Decompositions | None = None,
        keeps_mutations: bool = False,
        dynamic: bool = False,
        leading: Sequence[AOTInput] | None = None,
        origin: Any = None,
    ) -> None:
        """With `leading`, the descriptors of the first arguments, the graph takes no tensors but the arguments.
        `origin` is the user's function, if this one wraps it."""
        if isinstance(args, Tensor):
            raise TypeError("The arguments must be given in a tuple, as in (x,).")
        self._source, rules = definition(origin or function), checked_decompositions(decompositions)
        self._function = origin or function
        toolchain = Toolchain(division=Division.NONE, for_fx=True, exports=leading is not None)
        announced, strict = functools.partial(announcing, function, leading or ()), parse_options({"fallback": False})
        compiled = Compiled(announced, strict, self._source, True, dynamic, toolchain, len(leading or ()))
        arguments, tensors = compiled.take_apart(call := Call(tuple(args), dict(kwargs or {})))
        if obstacle := compiled.obstacle(tensors):
            raise obstacle

        def finish(captured: Capture) -> tuple[Capture, JointGraph]:
            signature = Signature(captured.trace, captured.results, keeps_mutations, takes_closures=leading is None)
            return captured, JointGraph(signature, rules, {} if leading is None else self._constants(signature))

        self._key, self._dynamic, self._keywords = (arguments, global_state()), dynamic, tuple(kwargs or ())
        self._capture, self._joint = with_capture(compiled.request(arguments, tensors, call), finish)
        if compiled.numbers.changed:  # a counter, which may vary from the second trace on
            self._capture, self._joint = with_capture(compiled.request(arguments, tensors, call), finish)
        signature, metadata = self._joint.signature, self._capture.trace.metadata
        changes = {info.input: info for info in metadata.inputs}
        self._changes = {desc: changes[added] for added, desc in signature.desc_of.items()}
        self.inputs = [_input_metadata(*pair) for pair in self._changes.items()]
        positions = (position for position, leaf in enumerate(self._capture.results.flat_leaves()) if leaf is None)
        self._owners: dict[Value, Any] = {added.value: desc for added, desc in signature.desc_of.items()}
        self.outputs = [*map(self._output_metadata, map(PlainAOTOutput, positions), metadata.outputs)]

    @property
    def graph_module(self) -> fx.GraphModule:
        """The joint graph, or the forward if there is nothing to differentiate. It may be edited or replaced."""
        return self._joint.module

    @graph_module.setter
    def graph_module(self, module: fx.GraphModule) -> None:
        self._joint.module = module

    @property
    def fake_mode(self) -> Any:
        """That of the tensors in `meta["val"]`."""
        return self._joint.fakes.mode

    def _constants(self, signature: Signature) -> dict[Value, Tensor]:
        tracer: Any = signature.tracer
        constants = {}
        for info, real in zip(signature.trace.metadata.inputs, tracer.reals, strict=True):
            if isinstance(signature.desc_of.get(info.input), ClosureAOTInput):
                if info.is_mutated or info.input.edge:
                    problem = "changes or trains a tensor that is no argument, parameter or buffer."
                    raise ForegradError(at_line(info.input.written_at or self._source, problem, "Make it one."))
                constants[info.input.value] = real
        return constants

    def _output_metadata(self, desc: PlainAOTOutput, info: OutputInfo) -> OutputMetadata:
        source = info
        while source.view:
            source = source.view[0]
        memory: Any = source.input.value if source.input else source.place[0] if source.place else source
        base, kind = self._owners.setdefault(memory, desc), info.kind.name.lower()
        return OutputMetadata(desc, bool(info.edge), kind, None if base is desc else base)  # type: ignore[arg-type]


def _input_metadata(desc: AOTInput, info: InputInfo) -> InputMetadata:
    is_written, added = bool(info.data), info.input
    is_restrided = bool(info.restrides or info.rebound)
    return InputMetadata(desc, bool(added.edge), is_written, is_restrided, is_written and not added.written_with_grad)


def aot_capture(
    fn: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None = None,
    *,
    decompositions: Decompositions | None = None,
    keep_inference_input_mutations: bool = False,
    dynamic: bool = False,
) -> Captured:
    """The first stage: traces `fn(*args, **kwargs)` and its backward. No tensor is changed."""
    return Captured(fn, args, kwargs, decompositions, keep_inference_input_mutations, bool(dynamic))


def aot_compile(
    captured: Captured,
    fw_compiler: Compiler | None = None,
    bw_compiler: Compiler | None = None,
    partition_fn: Partitioner | None = None,
    inference_compiler: Compiler | None = None,
    *,
    options: Mapping[str, Any] | None = None,
) -> Callable[..., Any]:
    """The second stage: compiles `captured.graph_module` as it now stands, for calls like the one that was captured."""
    if not isinstance(captured, Captured):
        raise TypeError(f"aot_compile needs the result of aot_capture, not a {type(captured).__name__}.")
    refuse_budget(settings := parse_options(options))
    compilers = compilers_for(fw_compiler, bw_compiler, partition_fn, inference_compiler, settings)
    capture, key = captured._capture, captured._key
    plan = FxPlan(captured._joint, compilers, may_be_edited=True)
    prepared = [prepared_from(capture, captured._function, key, key[0], plan)] if capture.is_plain else []
    wording = "The captured graph", "Capture it again for this one."
    compiled = Fixed(prepared, captured._dynamic, lambda tree: tree, [captured._keywords], *wording)
    compiled.variants[captured._key] = [assemble(capture, plan)]

    def call(*args: Any, **kwargs: Any) -> Any:
        return compiled.call(args, kwargs)

    return torch_compat.hidden_from_dynamo(call)
