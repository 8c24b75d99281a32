"""Runs a graph from Dynamo under the tracer, with our own meaning for its higher-order operators."""

import contextlib
import functools
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils.checkpoint import CheckpointPolicy, SelectiveCheckpointContext

from foregrad import torch_compat
from foregrad.capture import triton_kernels
from foregrad.capture.control_flow import CONTROL_FLOW
from foregrad.capture.flex_attention import flex_attention
from foregrad.capture.operators import facts_of
from foregrad.capture.subclasses import parts_of
from foregrad.capture.traced_backwards import with_grad_mode_on
from foregrad.capture.tracer import Tracer, active_tracer
from foregrad.errors import Unsupported, at_line
from foregrad.ir.graph import Source
from foregrad.tensor_types import tensors_in

_FRAME = re.compile(r'File "(.*)", line (\d+)')
_WRITING_OPERATORS = ("iadd", "isub", "imul", "itruediv", "setitem")
_HAS_STATE = "foregrad_has_state"  # in the meta of a checkpoint's body
ASKED = "foregrad_asked_if_compiling"  # in a graph's meta
_TORCH = torch.__path__[0]


def run_graph(module: fx.GraphModule, *args: Any) -> Any:
    """With no tracer active, this is the eager fallback."""
    if module.meta.get(ASKED):
        torch.compiler.is_compiling()  # Dynamo answered it, and the tracer notes that it was asked
    return _Interpreter(module, garbage_collect_values=True).run(*args)


def higher_order_name(target: Any) -> str:
    return target.name() if isinstance(target, torch_compat.HigherOrderOperator) else ""


def trace_higher_order(tracer: Tracer, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """For one that the function calls itself, or whose bodies are no concern of ours."""
    if op.name() in CONTROL_FLOW:
        return CONTROL_FLOW[op.name()](*args, **kwargs)
    if op.name() == "auto_functionalized":
        return _on_copies(args[0], dict(kwargs))
    if op.name() == "flex_attention":
        return flex_attention(*args, **kwargs)
    if op.name() == "triton_kernel_wrapper_mutation":
        return triton_kernels.record_from_dynamo(tracer, **kwargs)
    if op.name() != "print":
        raise tracer.refuse(f"uses the higher-order operator {op.name()}, which is not compiled.")
    return tracer.call_later(op, args, kwargs)


def _on_copies(op: torch_compat.Operator, arguments: dict[str, Any]) -> tuple[Any, ...]:
    """How an FX graph calls another library's operator that writes: its results, then the written copies."""
    written = facts_of(op).written
    arguments |= {name: torch_compat.map_tensors(torch.clone, arguments[name]) for name in written}
    results = op(**arguments)
    return *(results if isinstance(results, tuple) else [results]), *map(arguments.get, written)


def _frames(node: fx.Node) -> list[tuple[str, int]]:
    return [(file, int(line)) for file, line in _FRAME.findall(node.meta.get("stack_trace") or "")]


def source_of(node: fx.Node, is_outermost: bool = False) -> Source | None:
    """The outermost line names a graph, since several may begin in one helper."""
    frames = _frames(node)
    users = [frame for frame in frames if not frame[0].startswith(_TORCH)] or frames
    return Source(*users[0 if is_outermost else -1]) if users else None


class _Interpreter(fx.Interpreter):
    def __init__(self, module: fx.GraphModule, garbage_collect_values: bool) -> None:
        super().__init__(module, garbage_collect_values)
        self.extra_traceback = False
        self.tracer = active_tracer()

    def run_node(self, node: fx.Node) -> Any:
        with self.tracer.unhooked if self.tracer else contextlib.nullcontext():
            if self.tracer and node.op.startswith("call"):
                self.tracer.source = source_of(node) or self.tracer.source
            args, kwargs = self.fetch_args_kwargs_from_env(node)
            name = higher_order_name(node.target)
        if name in _WITH_BODIES:
            return _WITH_BODIES[name](self.tracer, *args, **kwargs)
        if name == "flex_attention" and self.tracer:
            args = fx.node.map_aggregate(args, _runnable)
        if name in CONTROL_FLOW:
            args = tuple(map(_runnable, args))
            return CONTROL_FLOW[name](*args, **kwargs)
        if name and self.tracer and name not in PLAIN_PYTHON:
            return trace_higher_order(self.tracer, node.target, args, kwargs)
        return getattr(self, node.op)(node.target, args, kwargs)


def _runnable(item: Any) -> Any:
    return functools.partial(run_graph, item) if isinstance(item, fx.GraphModule) else item


def _checkpoint(tracer: Tracer | None, body: fx.GraphModule, *args: Any, **options: Any) -> Any:
    """Dynamo's own version forgets the random state, so its backward would draw another dropout mask."""
    contexts = torch_compat.checkpoint_contexts(body)
    if tracer is None:
        return torch.utils.checkpoint.checkpoint(run_graph, body, *args, use_reentrant=False)
    with torch_compat.no_function_modes():
        updated = _updated_inputs(body)
    if updated or body.meta.get(_HAS_STATE):  # eager's replay updates them again, and ours would not
        chosen = {name: options[name] for name in ("preserve_rng_state", "early_stop") if name in options}
        checked = (item for position, item in enumerate(args) if position not in updated)
        return torch.utils.checkpoint.checkpoint(
            lambda *_: run_graph(body, *args), *checked, use_reentrant=False, context_fn=contexts, **chosen
        )
    policy = getattr(contexts()[0], "policy_fn", None)

    def is_recomputed(op: torch_compat.Operator, args: Any, kwargs: Any) -> bool:
        choice = policy and policy(SelectiveCheckpointContext(is_recompute=False), op, *args, **kwargs)
        return choice not in (True, CheckpointPolicy.MUST_SAVE, CheckpointPolicy.PREFER_SAVE)

    outer, tracer.is_recomputed, calls = tracer.is_recomputed, is_recomputed, tracer.stateful_calls
    try:
        results = run_graph(body, *args)
    finally:
        tracer.is_recomputed = outer
    # A subclass may hide such a call from the graph, so it shows only now.
    if tracer.stateful_calls > calls and torch.is_grad_enabled():
        body.meta[_HAS_STATE] = tracer.symbols.has_learnt = True  # which has the function traced again
    if not outer:
        tracer.keep([tensor for tensor in tensors_in(results) if not torch_compat.is_transformed(tensor)])
    return results


def _updated_inputs(body: fx.GraphModule) -> set[int]:
    def writes(node: fx.Node) -> list[Any]:
        name = getattr(node.target, "__name__", str(node.target))
        if name in ("batch_norm", "instance_norm") and any(
            item is True for item in (*node.args, *node.kwargs.values())
        ):
            return [*node.args[1:3], node.kwargs.get("running_mean")]
        is_in_place = (name.endswith("_") and not name.endswith("__")) or name in _WRITING_OPERATORS
        return [node.kwargs.get("out"), *node.args[:is_in_place]]

    def memory_of(item: Any) -> list[int]:
        """A view of an input shows in the memory of Dynamo's examples."""
        example = torch_compat.example_value(item) if isinstance(item, fx.Node) else None
        if not isinstance(example, Tensor) or example.layout != torch.strided or torch_compat.is_transformed(example):
            return []
        return [*map(torch_compat.storage_id, parts_of(example))]

    nodes = (node for module in body.modules() if isinstance(module, fx.GraphModule) for node in module.graph.nodes)
    targets = (item for node in nodes if node.op.startswith("call") for item in writes(node))
    written = {storage for item in targets for storage in memory_of(item)}
    inputs = enumerate(body.graph.find_nodes(op="placeholder"))
    return {position for position, node in inputs if not written.isdisjoint(memory_of(node))}


def _custom_function(
    tracer: Tracer | None,
    forward_body: fx.GraphModule,
    backward_body: fx.GraphModule,
    *args: Any,
    non_differentiable_idx: Sequence[int] = (),
    dirty_idx: Sequence[int] = (),
    saved_for_backward_idx: Sequence[int] = (),
    **options: Any,
) -> Any:
    kept: list[Any] = []

    class Traced(torch.autograd.Function):
        generate_vmap_rule = True

        @staticmethod
        def forward(*inputs: Any) -> Any:
            results, kept[:] = run_graph(forward_body, *inputs)
            return results

        @staticmethod
        def setup_context(ctx: Any, inputs: Any, results: Any) -> None:
            results = results if isinstance(results, list | tuple) else [results]
            ctx.mark_dirty(*(results[position] for position in dirty_idx))
            ctx.mark_non_differentiable(*(results[position] for position in non_differentiable_idx))
            # Those that the user saved go through autograd, which notices if they are overwritten.
            ctx.checked = [position for position in saved_for_backward_idx if isinstance(kept[position], Tensor)]
            ctx.save_for_backward(*(kept[position] for position in ctx.checked))
            ctx.others = [None if position in ctx.checked else item for position, item in enumerate(kept)]
            kept.clear()

        @staticmethod
        def backward(ctx: Any, *tangents: Any) -> Any:
            saved = dict(zip(ctx.checked, ctx.saved_tensors, strict=True))
            others = [saved.get(*pair) for pair in enumerate(ctx.others)]
            if torch.is_grad_enabled() and (found := with_grad_mode_on(backward_body, _frames)):
                body, decorator = found
                return decorator(lambda _, *tangents: run_graph(body, *tangents, *others))(ctx, *tangents)
            if torch.is_grad_enabled() and not torch_compat.in_func_transform():
                raise _not_twice_differentiable(backward_body)
            return run_graph(backward_body, *tangents, *others)

    return Traced.apply(*args)


def _not_twice_differentiable(body: fx.GraphModule) -> Exception:
    return Unsupported(
        at_line(
            next(filter(None, map(source_of, body.graph.nodes)), None),
            "leads to a custom Function whose backward depends on grad mode. Dynamo traced that with the mode off, "
            "so it cannot run under create_graph=True.",
            "Call torch.compiler.allow_in_graph(TheFunction), or use foregrad.aot_function.",
        )
    )


_WITH_BODIES: dict[str, Callable[..., Any]] = {
    "tag_activation_checkpoint": _checkpoint,
    "wrap_activation_checkpoint": _checkpoint,
    "autograd_function_apply": _custom_function,
    "invoke_subgraph": lambda tracer, body, identifier, *args: run_graph(body, *args),
}
# These only call their body, in Python.
PLAIN_PYTHON = frozenset(
    {"custom_function_call", "register_hook", "wrap", "wrap_with_set_grad_enabled", "wrap_with_autocast"}
)
