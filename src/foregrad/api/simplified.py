"""`aot_module_simplified`, with which users build a `torch.compile` backend around compilers of their own."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import fx, nn

from foregrad import torch_compat
from foregrad.api.backend import compile_whole
from foregrad.api.direct import aot_function
from foregrad.api.toolchains import Partitioner, toolchain_for
from foregrad.interop.plan import Compiler
from foregrad.interop.recorder import Decompositions
from foregrad.options import parse_options


def aot_module_simplified(
    mod: nn.Module,
    args: Sequence[Any],
    fw_compiler: Compiler | None = None,
    bw_compiler: Compiler | None = None,
    partition_fn: Partitioner | None = None,
    decompositions: Decompositions | None = None,
    keep_inference_input_mutations: bool = False,
    inference_compiler: Compiler | None = None,
    *,
    pre_grad_passes: Callable[[fx.GraphModule, Sequence[Any]], fx.GraphModule] | None = None,
    options: Mapping[str, Any] | None = None,
) -> Callable[..., Any]:
    """Compiles the graph that Dynamo gives a backend, or any other module, when the result is first called."""
    module: Any = mod
    nodes = module.graph.nodes if isinstance(mod, fx.GraphModule) else ()
    is_dynamos = any(torch_compat.example_value(node) is not None for node in nodes)
    if nodes and pre_grad_passes:
        module = pre_grad_passes(module, args)
    tools, keeps = (fw_compiler, bw_compiler, partition_fn, decompositions), keep_inference_input_mutations
    compiled: Any
    if is_dynamos:
        settings = parse_options(options)
        compiled = compile_whole(module, settings, toolchain_for(*tools, keeps, inference_compiler, settings), args)
    else:
        compiled = aot_function(module, *tools, 0, keeps, inference_compiler, options=options)
    for name in ("zero_grad", "named_parameters", "named_buffers"):
        setattr(compiled, name, getattr(module, name))
    return compiled
