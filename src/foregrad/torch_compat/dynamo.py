"""Dynamo and FX."""

import copy
import importlib
import inspect
import sys
from collections.abc import Callable
from pathlib import Path
from types import CodeType
from typing import Any, TypeVar

import torch
from torch import Tensor

from foregrad.torch_compat.tensors import tree_flatten

_C: Any = torch._C
Function = TypeVar("Function", bound=Callable[..., Any])


def without_dynamo(function: Callable[[], Any]) -> Any:
    """Like `torch.compiler.disable`, with no wrapper to make."""
    before = _C._dynamo.eval_frame.set_eval_frame(None)
    try:
        return function()
    finally:
        _C._dynamo.eval_frame.set_eval_frame(before)


def hidden_from_dynamo(function: Function) -> Function:
    """Like `torch.compiler.disable`, with no cost per call and no import of Dynamo."""
    frames = _C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    function._torchdynamo_disable = True  # type: ignore[attr-defined]
    return function


def only_hides_from_dynamo(function: Any) -> bool:
    """Whether it is the wrapper of `torch.compiler.disable`, which hands its arguments on untouched."""
    name = function.__globals__.get("__name__"), function.__code__.co_qualname.partition(".")[0]
    return name in (("torch._dynamo.eval_frame", "DisableContext"), ("torch._compile", "_disable_dynamo"))


def finish_hiding(function: Any) -> None:
    """torch's own such wrapper sets itself up in its first call, which a trace would take for a change of state."""
    if function.__globals__.get("__name__") == "torch._compile" and only_hides_from_dynamo(function):
        inner = function.__wrapped__
        if not hasattr(inner, "__dynamo_disable"):
            recursive = inspect.getclosurevars(function).nonlocals["recursive"]
            inner.__dynamo_disable = importlib.import_module("torch._dynamo").disable(inner, recursive, wrapping=False)


def take_two_lists(graph: Any, primals: int, tangents: int, outputs: Any) -> None:
    """Makes a flat graph's code take `primals, tangents`, and return its outputs nested like `outputs`."""
    from torch.fx.graph import _PyTreeCodeGen, _PyTreeInfo

    inputs = tree_flatten(([0] * primals, [0] * tangents))[1]
    graph.set_codegen(_PyTreeCodeGen(_PyTreeInfo(["primals", "tangents"], inputs, tree_flatten(outputs)[1])))


def copy_of_graph(graph: Any) -> Any:
    """A deep one, but for the specs of its arguments, which torch warns of copying."""
    plain = copy.copy(graph)
    plain._codegen = None
    copied = copy.deepcopy(plain)
    copied._codegen = copy.copy(graph._codegen)
    return copied


def is_boxed(function: Any) -> bool:
    return getattr(function, "_boxed_call", False)


def mark_as_boxed(function: Function) -> Function:
    function._boxed_call = True  # type: ignore[attr-defined]
    return function


def example_value(node: Any, default: Any = None) -> Any:
    """What Dynamo computed for a node of its graph, with fake tensors and its own symbols."""
    return node.meta.get("example_value", default)


def graph_break_of(graph: Any) -> tuple[Any, str] | None:
    """The user's frames and the cause, if Dynamo ended this graph before the end of the function."""
    reason = getattr(graph, "compile_subgraph_reason", None)
    return (reason.user_stack, reason.reason) if reason and reason.graph_break else None


def failed_dynamo_guards() -> list[str]:
    """Why Dynamo has had to compile again the function that it is compiling now."""
    from torch._dynamo import symbolic_convert, utils

    translator = getattr(symbolic_convert.tls, "current_tx", None)
    failures = utils.guard_failures.get(translator.f_code, ()) if translator else ()
    return [str(failure).partition("  #")[0].strip() for failure in failures]


def code_after_custom_forwards() -> list[list[CodeType]]:
    """The functions that Dynamo has inlined into the present graph after each custom Function's forward and before the
    next one, in the order in which they returned. So each list starts with those of a backward."""
    stretches: list[list[CodeType]] = [[]]
    for code in torch._guards.TracingContext.get_traced_code() or ():
        if ".fwd_trace_helper" in code.co_qualname:
            stretches.append([])
        else:
            stretches[-1].append(code)
    return [*filter(None, stretches[1:])]


def dynamo_seeing_more() -> Any:
    """A context in which it takes recurrent layers, notices new hooks, and leaves NumPy's generator to NumPy.

    Not `trace_autograd_ops`, with which a `backward()` after a graph break can do nothing at all.
    """
    config = importlib.import_module("torch._dynamo.config")
    names = "allow_rnn", "use_numpy_random_stream"
    # A library's decorator is one frame for all the functions that have it.
    others = {"recompile_limit": max(config.recompile_limit, 64), "skip_nnmodule_hook_guards": False}
    return config.patch({name: True for name in names if hasattr(config, name)} | others)


def is_forced_eager() -> bool:
    """By `torch.compiler.set_stance`."""
    stance = getattr(sys.modules.get("torch._dynamo.eval_frame"), "_stance", None)
    return stance is not None and getattr(stance, "shared", stance).stance == "force_eager"


def dynamo_gave_up_on() -> list[str]:
    """The first line of each reason that it has had in this process."""
    counters = importlib.import_module("torch._dynamo.utils").counters
    return [reason.partition("\n")[0] for kind in ("graph_break", "unimplemented") for reason in [*counters[kind]]]


def asked_if_compiling() -> bool:
    """Whether code outside torch did, of that which Dynamo has traced into the present graph."""
    traced, folder = torch._guards.TracingContext.get_traced_code() or (), Path(torch.__file__).parent
    asking = (code for code in traced if not {"is_compiling", "is_dynamo_compiling"}.isdisjoint(code.co_names))
    return any(not Path(code.co_filename).is_relative_to(folder) for code in asking)


def is_compiled_by_dynamo(function: Any) -> bool:
    is_disabled = getattr(function, "_torchdynamo_disable", False)
    is_wrapped = hasattr(function, "_torchdynamo_orig_callable") and not is_disabled
    return is_wrapped or module_inside(function) is not None or bool(getattr(function, "_compiled_call_impl", None))


def module_inside(compiled: Any) -> torch.nn.Module | None:
    """The one that was given to `torch.compile`."""
    return getattr(compiled, "_modules", {}).get("_orig_mod")


def is_torchbind_object(example: Any) -> bool:
    return isinstance(getattr(example, "real_obj", example), torch.ScriptObject)


def checkpoint_contexts(body: Any) -> Callable[[], Any]:
    """The `context_fn` of a checkpoint, which Dynamo leaves on the module that is its body."""
    return body.meta.get("_checkpoint_context_fn") or torch.utils.checkpoint.noop_context_fn


def dynamo_symbols(example: Any) -> list[str | None]:
    """For each size of a tensor, or for a number, its expression if Dynamo lets it vary."""
    numbers = example.shape if isinstance(example, Tensor) else [example]
    expressions = [
        getattr(number.node, "expr", None) if isinstance(number, torch.SymInt | torch.SymFloat) else None
        for number in numbers
    ]
    return [None if item is None or item.is_number else str(item) for item in expressions]


def triton_kernel_numbered(kernel: int, constants: int) -> tuple[Any, dict[str, Any]]:
    """A graph names a user's kernel, and those of its arguments that no graph can hold, by these numbers."""
    from torch._higher_order_ops.triton_kernel_wrap import kernel_side_table

    return kernel_side_table.get_kernel(kernel), kernel_side_table.get_constant_args(constants)
