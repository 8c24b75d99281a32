"""Runs a graph with no pass at all, one ATen call after another.

It serves a backward that our passes failed on, and one whose tangents no kernel can take: dual tensors, subclasses
and the tensors of `torch.func`. Those need not lie in memory as their types say, so they only meet pure operators.
"""

import contextlib
from typing import Any

import torch
from torch import Tensor

from foregrad import torch_compat
from foregrad.backends import reference, support
from foregrad.capture.inputs import is_plain
from foregrad.capture.subclasses import is_wrapper
from foregrad.ir import prims
from foregrad.ir.graph import Graph, Node, Scalar, Value
from foregrad.ir.sizes import Values, evaluate
from foregrad.ir.types import TensorType
from foregrad.tensor_types import allocate, reinterpret, tensors_in, to_torch_dtype, type_of


def run_nodes(graph: Graph, inputs: list[Tensor], sizes: Values) -> list[Tensor]:
    """As a program does, it empties `inputs`, and drops each tensor after its last use."""
    tensors: dict[Value, Any] = dict(zip(graph.inputs, inputs, strict=True))
    inputs.clear()
    last_reader: dict[Value, Node | None] = {value: node for node in graph.nodes for value in node.inputs}
    last_reader |= dict.fromkeys(graph.outputs)

    def given(item: Any) -> Any:
        if type(item) is Scalar:
            return reference.scalar(evaluate(item.value, sizes), to_torch_dtype(item.dtype))
        if type(item) is tuple:
            return [*map(given, item)]
        return tensors[item] if type(item) is Value else evaluate(item, sizes)

    with torch.no_grad(), torch_compat.no_autocast():
        for node in graph.nodes:
            arguments = {key: given(item) for key, item in (*enumerate(node.args), *node.kwargs.items())}
            is_transformed = any(map(torch_compat.is_transformed, tensors_in([*arguments.values()])))
            with contextlib.nullcontext() if is_transformed else torch_compat.outside_transforms():
                is_call = node.op == prims.CALL or node.op not in prims.ALL
                if node.op == prims.SCAN:
                    results = _scan(sizes, *arguments.values())
                elif node.op == prims.WHILE:
                    results = _while_loop(sizes, *arguments.values())
                else:
                    results = _call(node, arguments) if is_call else [_primitive(node, [*arguments.values()], sizes)]
            tensors |= {value: got for value, got in zip(node.outputs, results, strict=False) if value in last_reader}
            for value in {value for value in node.inputs if last_reader[value] is node}:
                del tensors[value]
        with torch_compat.outside_transforms():
            outputs = {value: _laid_out(tensors[value], evaluate(value.type, sizes)) for value in graph.outputs}
    return [outputs[value] for value in graph.outputs]


def run_forward(graph: Graph, inputs: list[Tensor], sizes: Values) -> list[Tensor]:
    """Views of these results are taken by their strides, so even a subclass must have those of its type."""
    pairs = zip(run_nodes(graph, inputs, sizes), (evaluate(value.type, sizes) for value in graph.outputs), strict=True)
    with torch.no_grad():
        return [
            tensor
            if tensor is None or _has_memory(tensor) or type_of(tensor) == type
            else _memory(tensor, type).as_strided(*type[:2])
            for tensor, type in pairs
        ]


def _laid_out(tensor: Any, type: TensorType) -> Any:
    is_settled = tensor is None or not _has_memory(tensor) or type_of(tensor) == type
    return tensor if is_settled else support.conform(tensor, type, addressed=False)


def _has_memory(tensor: Tensor) -> bool:
    return is_plain(tensor) and not is_wrapper(tensor)


def _call(node: Node, arguments: dict[Any, Any]) -> list[Any]:
    arguments |= {key: torch_compat.map_tensors(torch.clone, arguments[key]) for key in node.writes}
    written = support.flatten([arguments[key] for key in node.writes])
    function = arguments.pop(0) if node.op == prims.CALL else torch_compat.callable_for(node.op, node.args)
    function = support.with_generator(function) if "generator" in node.writes else function
    args = [item for key, item in arguments.items() if isinstance(key, int)]
    # oneDNN's LSTM makes the workspace for its backward only in grad mode.
    with torch.set_grad_enabled(node.op == "aten.mkldnn_rnn_layer.default"):
        results = function(*args, **{name: arguments[name] for name in node.kwargs})
    if node.op.startswith(("_c10d_functional", "_dtensor")):
        support.finished(results)
    return [*support.flatten(results)[: len(node.outputs) - len(written)], *written]


def _while_loop(sizes: Values, body: Graph, goes_on: Tensor, carries: Any, shared: Any) -> Any:
    trips = 0
    while goes_on:
        (*carries, goes_on), trips = run_nodes(body, [*carries, *shared], sizes), trips + 1
    return [*(carry.clone() for carry in carries), torch.tensor(trips, device=goes_on.device)]


def _scan(sizes: Values, body: Graph, length: int, is_reversed: bool, carries: Any, sequences: Any, shared: Any) -> Any:
    order, count, history, rows = -1 if is_reversed else 1, len(carries), [carries], []
    for time in range(length)[::order]:
        results = run_nodes(body, [*history[-1], *(sequence[time] for sequence in sequences), *shared], sizes)
        history.append(results[:count])
        rows.append(results[count:])
    return [
        *history[-1],
        *(torch.stack(column) for kind in (history, rows) for column in zip(*kind[::order], strict=True)),
    ]


def _primitive(node: Node, args: list[Any], sizes: Values) -> Tensor:
    type = evaluate(node.output.type, sizes)
    if node.op == prims.VIEW:
        return _view(args[0], evaluate(node.args[0].type, sizes), type, args[1])
    if node.op == prims.WRITE:
        root, source, region, offset = args
        memory = _as_dtype(_memory(root, type), source.dtype)
        memory = memory.index_put((_places(region, offset),), source)
        return _as_dtype(memory, root.dtype).as_strided(type.shape, type.strides)
    if node.op == prims.COPY:
        return args[0].expand(type.shape).to(type.device, to_torch_dtype(type.dtype), copy=True)
    if node.op in (prims.CONSTANT, prims.DUPLICATE):
        return args[0].clone()
    return allocate(type) if node.op == prims.EMPTY else reference.primitive(node.op, type, *args)


def _view(root: Tensor, root_type: TensorType, type: TensorType, offset: int) -> Tensor:
    if _has_memory(root):
        return reinterpret(_laid_out(root, root_type), type, offset)
    shape = tuple(size if stride else min(size, 1) for size, stride in zip(type.shape, type.strides, strict=True))
    packed = type._replace(shape=shape)
    if packed.is_dense and root_type.is_dense and (packed.dtype, packed.numel) == (root_type.dtype, root_type.numel):
        order = packed.dim_order  # a subclass is likelier to know these operators than `as_strided`
        reshaped = root.permute(root_type.dim_order).reshape([shape[dim] for dim in order])
        return reshaped.permute([*map(order.index, range(len(order)))]).expand(type.shape)
    return _as_dtype(_memory(root, root_type), to_torch_dtype(type.dtype)).as_strided(type.shape, type.strides, offset)


def _memory(tensor: Tensor, type: TensorType) -> Tensor:
    """A new vector, with each element where the type puts it."""
    if type.is_dense:
        return tensor.permute(type.dim_order).clone(memory_format=torch.contiguous_format).view(-1)
    return tensor.new_zeros(type.extent).index_put((_places(type, 0),), tensor)


def _places(type: TensorType, offset: int) -> Tensor:
    return torch.arange(offset, offset + type.extent, device=type.device).as_strided(type.shape, type.strides)


def _as_dtype(memory: Tensor, dtype: torch.dtype) -> Tensor:
    """`view(dtype)` has no derivative."""
    if memory.is_complex() and dtype == memory.dtype.to_real():
        return torch.view_as_real(memory).view(-1)
    if dtype.is_complex and memory.dtype == dtype.to_real():
        return torch.view_as_complex(memory.view(-1, 2))
    return memory if dtype == memory.dtype else memory.view(dtype)
