"""The fusable primitives on ATen, for a saved program that needs a kernel where there is no C compiler."""

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor

from foregrad.ir import prims
from foregrad.ir.graph import Graph, Node, Value
from foregrad.ir.types import TensorType
from foregrad.operators.attention import CHANGES, backward, forward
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
    if op == prims.DOT:
        left, right, addend = operands
        with_addend = torch.addmm if left.dim() == 2 else torch.baddbmm
        return result.copy_(left @ right if addend is None else with_addend(addend, left, right))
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
    if not (changes := node.kwargs.get(CHANGES)):
        return node
    return Node(prims.CALL, (attention, *plain_attention(node.args, changes)), node.outputs, node.origin, ordered=True)


def plain_attention(args: Sequence[Any], changes: Sequence[Any]) -> tuple[Any, Any]:
    """With tuples for the subgraphs. As a program evaluates them, they are the arguments of `attention`."""
    mask = _plain(*args[3][:2]) if type(args[3]) is tuple else args[3]
    return (*args[:3], mask, *args[4:]), tuple(_plain(body, operands) for body, operands, _ in changes)


def _plain(body: Graph, operands: Sequence[Value]) -> tuple[Any, ...]:
    numbers = {value: at for at, value in enumerate((*body.inputs, *(node.output for node in body.nodes)))}
    nodes = ((n.op, tuple(numbers.get(x, x) for x in n.args), to_torch_dtype(n.output.type.dtype)) for n in body.nodes)
    return tuple(nodes), operands, numbers[body.outputs[0]]


def attention(args: Sequence[Any], changes: Sequence[Any]) -> Sequence[Tensor]:
    query, key, value, mask, keep, *rest = args
    mask = _applied(query.device, *mask) if type(mask) is list else mask
    function: Any = forward if len(rest) == 2 else backward
    return function(query, key, value, mask, keep, *rest, [partial(_applied, query.device, *body) for body in changes])


def _applied(
    device: torch.device, nodes: Sequence[Any], operands: Sequence[Tensor], result: int, *tiles: Tensor
) -> Tensor:
    """A body is for one tile, but takes any sizes that broadcast. Tiles of float64 stay so."""
    known, wider = [*tiles, *operands], {torch.float32: tiles[0].dtype} if tiles else {}
    for op, args, dtype in nodes:
        given = [(known[item] if type(item) is int else item).to(device) for item in args]
        known.append((given[0] if op == prims.COPY else pointwise(op, *given)).to(wider.get(dtype, dtype)))
    return known[result].expand_as(tiles[0]) if tiles else known[result]


def reduction(op: str, x: Tensor, dims: Sequence[int]) -> Tensor:
    if op == prims.DEVIATIONS:
        op, x = "prim.sum", (x - reduction("prim.sum", x, dims) / math.prod(x.shape[dim] for dim in dims)).square()
    function = getattr(torch, op.removeprefix("prim."))
    return reduce(lambda x, dim: function(x, dim, keepdim=True), dims, x)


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
    "prim.truncdiv": partial(torch.div, rounding_mode="trunc"),
}
