"""Turns the compilers, partitioner and decompositions that a user names into a toolchain."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import fx

from foregrad import torch_compat
from foregrad.capture.dynamo import run_graph
from foregrad.capture.trace import Division
from foregrad.interop.joint import JointGraph
from foregrad.interop.partitioners import OWN, default_partition, min_cut_rematerialization_partition
from foregrad.interop.plan import Compiler, Compilers, FxPlan
from foregrad.interop.recorder import Decompositions
from foregrad.interop.signature import Signature, announcing
from foregrad.jit.function import Compiled
from foregrad.jit.request import Capture, Toolchain
from foregrad.options import Options
from foregrad.plans.plan import Plan

Partitioner = Callable[..., tuple[fx.GraphModule, fx.GraphModule]]


def make_boxed_func(f: Callable[..., Any]) -> Callable[[list[Any]], Any]:
    """The function as one that takes its arguments in a list, which is how a compiler's result may take them."""

    @functools.wraps(f, updated=())
    def boxed(args: list[Any]) -> Any:
        return f(*args)

    return torch_compat.mark_as_boxed(boxed)


def compilers_for(
    fw_compiler: Compiler | None,
    bw_compiler: Compiler | None,
    partition_fn: Partitioner | None,
    inference_compiler: Compiler | None,
    options: Options,
) -> Compilers:
    given = {
        "fw_compiler": fw_compiler,
        "bw_compiler": bw_compiler,
        "partition_fn": partition_fn,
        "inference_compiler": inference_compiler,
    }
    for name, item in given.items():
        if not (item is None or callable(item)):
            raise TypeError(f"{name} must be a callable or None, not {item!r}.")
    forward = fw_compiler or functools.partial(_compile_ourselves, options)
    # Recomputing pays only where a compiler fuses it, and nothing says that another one does.
    partition: Any = partition_fn or (default_partition if fw_compiler else min_cut_rematerialization_partition)
    return Compilers(forward, bw_compiler or forward, inference_compiler or forward, partition, options.fallback)


def toolchain_for(
    fw_compiler: Compiler | None,
    bw_compiler: Compiler | None,
    partition_fn: Partitioner | None,
    decompositions: Decompositions | None,
    keeps_mutations: bool,
    inference_compiler: Compiler | None,
    options: Options,
) -> Toolchain:
    compilers = compilers_for(fw_compiler, bw_compiler, partition_fn, inference_compiler, options)
    rules = checked_decompositions(decompositions)
    if not (fw_compiler or bw_compiler or inference_compiler) and compilers.partition in OWN:
        partitioner = OWN[compilers.partition]
        return Toolchain(lambda captured: captured.fused_plan(partitioner), rules)

    refuse_budget(options)

    def plan(captured: Capture) -> Plan:
        return FxPlan(JointGraph(Signature(captured.trace, captured.results, keeps_mutations), rules), compilers)

    return Toolchain(
        plan,
        division=Division.COARSE,
        for_fx=True,
        prepared=lambda function: functools.partial(announcing, function, ()),
    )


def refuse_budget(options: Options) -> None:
    if options.memory_budget is not None:
        raise ValueError("memory_budget needs foregrad's own compiler and partitioner, and cannot bound FX graphs.")


def checked_decompositions(given: Decompositions | None) -> dict[Any, Callable[..., Any]]:
    """A key may be one overload, or an operator with all of its overloads."""
    if not isinstance(given, Mapping | None):
        raise TypeError(f"decompositions must map operators to functions, not be a {type(given).__name__}.")
    rules: dict[Any, Callable[..., Any]] = {}
    for key, rule in (given or {}).items():
        overloads = [getattr(key, name) for name in key.overloads()] if hasattr(key, "overloads") else [key]
        if not (callable(rule) and isinstance(overloads[0], torch_compat.Operator | torch_compat.HigherOrderOperator)):
            raise TypeError(f"decompositions must map operators such as aten.sin.default to functions, not {key!r}.")
        rules |= {overload: rule for overload in overloads if overload is key or overload not in given}  # type: ignore[operator]
    return rules


def _compile_ourselves(options: Options, module: fx.GraphModule, examples: list[Any]) -> Callable[..., Any]:
    sizes = (size for example in examples for size in getattr(example, "shape", [example]))
    dynamic = any(isinstance(size, torch.SymInt) for size in sizes)
    compiled = Compiled(functools.partial(run_graph, module), options, None, watches_state=False, dynamic=dynamic)
    return lambda *args: compiled.call(args, {})
