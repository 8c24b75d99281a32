"""The fusable primitives on ATen, for a saved program that needs a kernel where there is no C compiler."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from foregrad.ir import prims
from foregrad.ir.graph import Graph, Node, Scalar
from foregrad.ir.types import TensorType
from foregrad.operators import attention
from foregrad.tensor_types import allocate, reinterpret, to_torch_dtype, type_of

_WORD = 2**32 - 1


def scalar(number: Any, dtype: torch.dtype) -> Tensor:
    return torch.scalar_tensor(number, dtype=dtype, device="cpu")


def primitive(op: str, type: TensorType, *operands: Any) -> Tensor:
    result = allocate(type)
    if op == prims.ASSEMBLE:
        for piece, offset in zip(*operands, strict=True):
            reinterpret(result, type._replace(shape=type_of(piece).shape), offset).copy_(piece)
        return result
    if op == prims.IOTA:
        return result.copy_(torch.arange(type.numel, device=type.device).view(type.shape))
    if op == prims.GATHER:
        return result.copy_(torch.take_along_dim(operands[0], operands[1].long(), operands[2]))
    if op == prims.SCATTER:
        x, index, addends, dim = operands
        sizes = [*map(min, x.shape, torch.broadcast_shapes(index.shape, addends.shape))][::-1]
        place = [torch.arange(size, device=type.device).view(-1, *[1] * later) for later, size in enumerate(sizes)]
        place[-1 - dim] = index
        return result.copy_(x).index_put_(tuple(place[::-1]), addends, accumulate=True)
    if op in prims.REDUCTIONS:
        return result.copy_(reduction(op, *operands))
    return result.copy_(
        pointwise(op, *(item.to(type.device) if isinstance(item, Tensor) else item for item in operands))
    )


def pointwise(op: str, *operands: Any) -> Tensor:
    return (_OWN.get(op) or getattr(torch, op.removeprefix("prim.")))(*operands)


def attention_as_call(node: Node) -> Node:
    """One that changes its scores, whose subgraphs no operator could be given."""
    if not (changes := node.kwargs.get(attention.CHANGES)):
        return node
    function: Any = attention.forward if node.op == attention.FORWARD else attention.backward
    bodies = [body for body, _, _ in changes]
    scalars = [item for body in bodies for part in body.nodes for item in part.args if isinstance(item, Scalar)]

    def call(numbers: Any, operands: Any, *args: Any) -> Any:
        known = {x: scalar(number, to_torch_dtype(x.dtype)) for x, number in zip(scalars, numbers, strict=True)}
        pairs = zip(bodies, operands, strict=True)
        return function(*args, [functools.partial(_changed, known, *pair) for pair in pairs])

    given = tuple(item.value for item in scalars), tuple(operands for _, operands, _ in changes)
    return Node(prims.CALL, (call, *given, *node.args), node.outputs, node.origin, ordered=True)


def _changed(scalars: dict[Any, Tensor], body: Graph, operands: Sequence[Tensor], *scores: Tensor) -> Tensor:
    """The body is for one tile, but takes any sizes that broadcast."""
    known = scalars | dict(zip(body.inputs, (*scores, *operands), strict=True))
    for node in body.nodes:
        args = [known[item] for item in node.args]
        result = args[0] if node.op == prims.COPY else pointwise(node.op, *args)
        known[node.output] = result.to(to_torch_dtype(node.output.type.dtype))
    return known[body.outputs[0]].expand_as(scores[0])


def reduction(op: str, x: Tensor, dims: Sequence[int]) -> Tensor:
    if op == prims.DEVIATIONS:
        op, x = "prim.sum", (x - reduction("prim.sum", x, dims) / math.prod(x.shape[dim] for dim in dims)).square()
    reduce = getattr(torch, op.removeprefix("prim."))
    return functools.reduce(lambda x, dim: reduce(x, dim, keepdim=True), dims, x)


def _check(x: Tensor, ok: Tensor, error: str) -> Tensor:
    if not ok.all():
        kind, message = prims.ERRORS[error]
        raise kind(message)
    return x


def _philox(counter: Tensor, stream: Tensor, key: Tensor) -> Tensor:
    """As in native/c/philox.h."""
    first, second, key = (word.long() & _WORD for word in (counter, stream, key))
    for _ in range(10):
        product = first * 0xD256D193
        first, second, key = (product >> 32 & _WORD) ^ key ^ second, product & _WORD, (key + 0x9E3779B9) & _WORD
    return first


_OWN: dict[str, Callable[..., Tensor]] = {
    prims.CHECK: _check,
    prims.PHILOX: _philox,
    "prim.fma": lambda a, b, c: torch.addcmul(c, a, b),
    "prim.truncdiv": functools.partial(torch.div, rounding_mode="trunc"),
}
