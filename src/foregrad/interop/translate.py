"""Runs the nodes of a trace under a `Recorder`, which makes them a functional ATen graph."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils.checkpoint import CheckpointPolicy

from foregrad import torch_compat
from foregrad.backends.support import flatten
from foregrad.capture.decompositions import is_misshapen
from foregrad.capture.operators import facts_of, pure_overloads
from foregrad.capture.placeholder import ViewCall
from foregrad.capture.repeats import may_have_state
from foregrad.capture.rng import TAKE_STATE
from foregrad.errors import Unsupported, at_line
from foregrad.interop.recorder import Recorder, stack_trace
from foregrad.interop.views import Views, laid_out
from foregrad.ir import prims
from foregrad.ir.graph import Node, Phase, Value, map_values, producers
from foregrad.ir.types import TensorType, dense_strides
from foregrad.passes.failures import READ, WAIT, is_asynchronous
from foregrad.tensor_types import to_torch_dtype

aten = torch.ops.aten
EFFECT = "foregrad_effect"  # in the meta of a node that must run exactly once


class Translator:
    def __init__(
        self,
        recorder: Recorder,
        view_calls: Mapping[Value, list[ViewCall]],
        nodes: Sequence[Node],
        outputs: Sequence[Value],
    ) -> None:
        self.recorder, self.number, self.view_calls = recorder, recorder.fakes.number, view_calls
        self.tensors: dict[Value, Tensor] = {}
        self.views, self.made_by = Views(self.number), producers(nodes)
        self.uses = Counter([*(value for node in nodes for value in node.inputs), *outputs])

    def run(self, node: Node) -> None:
        origin, graph = node.origin, self.recorder.graph
        self.recorder.meta = {"partitioner_tag": f"is_{origin.phase.value}"}
        if origin.source:
            self.recorder.meta["stack_trace"] = stack_trace(origin.source)
        if origin.recompute and not node.ordered:
            self.recorder.meta |= {"recompute": CheckpointPolicy.PREFER_RECOMPUTE, "ac_graph_id": 0}
        # Another partitioner must not merge or move what a checkpoint's replay calls again.
        is_pinned = node.ordered and (origin.phase == Phase.BACKWARD or node.op == TAKE_STATE)
        if is_pinned:
            self.recorder.meta["partitioner_tag"] = f"must_be_in_{origin.phase.value}"
        last = _last_node(graph)
        try:
            with self.recorder:
                if node.op in prims.ALL:
                    result = self._primitive(node)
                    self.tensors[node.output] = result
                else:
                    self._operator(node)
        except NotImplementedError as error:
            raise Unsupported(at_line(origin.source, f"cannot be written as an FX graph: {error}.")) from error
        if is_pinned and may_have_state(node) and _last_node(graph) is not last:
            last.next.meta[EFFECT] = True
        if node.ordered and not node.results and _last_node(graph) is not last:
            _last_node(graph).meta |= {EFFECT: True, "partitioner_tag": f"must_be_in_{origin.phase.value}"}

    def _operator(self, node: Node) -> None:
        op = torch_compat.operator_named(node.op)
        args = self._operands(node.args)
        kwargs = {name: self._operands(item) for name, item in node.kwargs.items()}
        if node.op == READ:  # a composite operator that calls no other, so it would vanish
            self.recorder.call(op, args, kwargs, None)
            return
        if node.writes:
            results = (self._on_copies if facts_of(op).is_foreign else _purely)(op, args, kwargs)
            pairs = zip(node.results, [item for item in flatten(results) if item is not None], strict=True)
        else:
            results = flatten(torch_compat.callable_for(node.op, node.args)(*args, **kwargs))
            others = zip(node.outputs[1:], results[1:], strict=False)
            if any(value and self.uses[value] and is_misshapen(result, value.type) for value, result in others):
                results = flatten(self._as_it_is(op, args, kwargs))
            pairs = zip(node.outputs, results, strict=False)  # type: ignore[arg-type]
        for value, result in pairs:
            if value:
                result = torch_compat.operator_named(WAIT)(result) if is_asynchronous(node) else result
                self.tensors[value] = self._conform(result, value.type)

    def _operands(self, item: Any) -> Any:
        if isinstance(item, torch.ScriptObject | torch.Generator):
            raise NotImplementedError("it passes an object that has state")
        if type(item) is tuple:
            return [*map(self._operands, item)]
        return self.number(map_values(self.tensors.__getitem__, item))

    def _on_copies(self, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        facts, arguments = facts_of(op), torch_compat.bind(str(op), args, kwargs)
        if any(facts.returned):
            raise NotImplementedError(f"{op} returns an argument that it writes")
        return self._as_it_is(torch.ops.higher_order.auto_functionalized, [op], arguments)

    def _as_it_is(self, target: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Records the call, with no decomposition."""
        with torch_compat.only_mode(self.recorder.fakes.mode):
            results = target(*args, **kwargs)
        return self.recorder.call(target, args, kwargs, results).meta["val"]

    def _conform(self, tensor: Any, type: TensorType) -> Tensor:
        """Later views count on the layout, which a decomposition or a functional form may not keep."""
        wanted = self.number(type)
        if tensor is None or type.sparse or tensor.shape != wanted.shape or not type.is_dense or not type.numel:
            return tensor
        fits = all(size == 1 or a == b for size, a, b in zip(type.shape, tensor.stride(), wanted.strides, strict=True))
        return tensor if fits else laid_out(tensor, wanted, tensor.dtype)

    def _primitive(self, node: Node) -> Tensor:
        if node.op == prims.CALL:
            raise NotImplementedError("it calls Python")
        type = self.number(node.output.type)
        options = {"dtype": to_torch_dtype(type.dtype), "device": torch.device(type.device)}
        is_contiguous = node.output.type.strides == dense_strides(node.output.type.shape)
        match node.op:
            case prims.CONSTANT:
                return aten.lift_fresh_copy.default(self.recorder.constant(node.args[0]))
            case prims.EMPTY if is_contiguous:
                return aten.empty.memory_format(type.shape, **options)
            case prims.EMPTY:
                return aten.empty_strided.default(type.shape, type.strides, **options)
            case prims.DUPLICATE if node.args[0] not in self.made_by:
                return laid_out(self.tensors[node.args[0]], type, to_torch_dtype(type.dtype))
            case prims.DUPLICATE:  # the result of a checkpoint, which may be saved
                self.recorder.argument(self.tensors[node.args[0]]).meta.pop("recompute", None)
                return self.tensors[node.args[0]]
            case prims.VIEW:
                return self._view(node.args[0], node.output, node.args[1])
            case prims.WRITE:
                return self._write(node)
        operand, maker = node.args[0], self.made_by.get(node.args[0])
        if maker and maker.op == "aten.full.default" and is_contiguous and operand.type.dtype == type.dtype:
            return aten.full.default(type.shape, self.number(maker.args[1]), **options)
        if operand.type.same_layout(node.output.type) and operand.type[2:] == type[2:] and operand.type.is_dense:
            return self.tensors[operand] if self._is_spare(operand) else aten.clone.default(self.tensors[operand])
        return laid_out(self.tensors[operand], type, to_torch_dtype(type.dtype))

    def _view(self, root: Value, view: Value, offset: Any) -> Tensor:
        if view in self.view_calls:
            return self.views.chain(self.tensors[root], self.view_calls[view])[-1]
        if not offset and root.type.same_layout(view.type) and root.type.dtype == view.type.dtype:
            return self.tensors[root]
        return aten.as_strided.default(self._memory(root, view.type), *self.number((*view.type[:2], offset)))

    def _write(self, node: Node) -> Tensor:
        root, source, region, offset = node.args
        calls, contents = self.view_calls.get(node.output), self.tensors[source]
        written = None if calls is None else self.views.written(self.tensors[root], calls, contents)
        if written is None:
            geometry = self.number((*region[:2], offset))
            return aten.as_strided_scatter.default(self._memory(root, region), contents, *geometry)
        if torch_compat.storage_id(written) == torch_compat.storage_id(contents) and not self._is_spare(source):
            written = aten.clone.default(written)
        return self._conform(written, root.type)

    def _is_spare(self, value: Value) -> bool:
        """Nothing else shows its memory, so it can serve as its own copy."""
        maker = self.made_by.get(value)
        return bool(maker and maker.op not in (prims.VIEW, prims.DUPLICATE) and self.uses[value] == 1)

    def _memory(self, root: Value, seen_as: TensorType) -> Tensor:
        """The root, laid out so that strides and an offset can address it."""
        if root.type.dtype != seen_as.dtype or root.type.is_broadcast:
            raise NotImplementedError("it readdresses memory in a way that ATen's views cannot say")
        return laid_out(self.tensors[root], self.number(root.type), to_torch_dtype(root.type.dtype))


def _purely(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Calls the functional form of an operator that writes. It returns the new contents after its own results."""
    name, arguments = op.overloadpacket.__name__, torch_compat.bind(str(op), args, kwargs)
    if name == "native_batch_norm":
        return aten._native_batch_norm_legit_functional.default(*arguments.values())
    if op is aten.bernoulli_.float and not args[0].is_contiguous():  # it draws in the order of memory
        order = sorted(range(args[0].dim()), key=lambda dim: -torch_compat.hint_of(args[0].stride(dim)))
        drawn = aten.bernoulli.p(args[0].permute(order), arguments["p"])
        return drawn.permute(sorted(range(len(order)), key=order.__getitem__))
    stem = name.removesuffix("_")
    pure = next(iter(pure_overloads(op, f"{stem}_functional") + pure_overloads(op, stem)), None)
    if pure is None or facts_of(pure).written_keys(args, kwargs):
        raise NotImplementedError(f"{op} has no functional form")
    parameters = torch_compat.schema_of(op).arguments
    outs = [arguments[formal.name] for formal in parameters if formal.is_out]
    positional = [arguments[formal.name] for formal in parameters if not formal.kwarg_only]
    results = pure(
        *positional,
        **{
            formal.name: kwargs[formal.name]
            for formal in parameters
            if formal.name in kwargs and formal.kwarg_only and not formal.is_out
        },
    )
    if any(out.dtype != result.dtype for out, result in zip(flatten(outs), flatten(results), strict=False)):
        raise NotImplementedError(f"{op} is given an out of another dtype")
    return results


def _last_node(graph: fx.Graph) -> Any:
    return next(iter(reversed(graph.nodes)), None)  # in torch 2.11, what `reversed` gives is not an iterator
