"""Turns a sum of tensors that are each zero but for one range into a single tensor that is put together from those.

That is the gradient of `x[:, t]` in a loop, or of `qkv[0], qkv[1], qkv[2]`. Adding the terms takes quadratic time.
"""

import itertools
from typing import NamedTuple

from foregrad.ir import prims
from foregrad.ir.graph import Node, Value
from foregrad.operators.terms import Builder, Term
from foregrad.passes.rewriter import Context, rewrites


class _Piece(NamedTuple):
    start: int
    end: int
    value: Value


class _Padded(NamedTuple):
    dim: int
    pieces: list[_Piece]  # in order


@rewrites("prim.add", prims.COPY)
def assemble_padded_sum(node: Node, context: Context) -> list[Node] | None:
    padded = context.analysis(_padded_values).get(node.output)
    return _assembled(node, padded) if padded and len(padded.pieces) > 1 else None


def _padded_values(context: Context) -> dict[Value, _Padded]:
    zeros, padded = set[Value](), dict[Value, _Padded]()
    for node in context.graph.nodes:
        if prims.fills_with_zero(node):
            zeros.add(node.output)
        elif node.op == prims.ASSEMBLE and (piece := _only_piece(node, zeros)):
            padded[node.output] = piece
        elif padded and node.op in (prims.COPY, "prim.add") and (total := _combined(node, padded)):
            padded[node.output] = total
    return padded


def _only_piece(node: Node, zeros: set[Value]) -> _Padded | None:
    whole = node.output.type
    parts = [(value, offset) for value, offset in zip(*node.args, strict=True) if value not in zeros]
    if len(parts) != 1 or not whole.dtype.is_float:
        return None
    ((value, offset),) = parts
    dim = next((dim for dim, size in enumerate(whole.shape) if value.type.shape[dim] != size), None)
    if dim is None or value.type.dtype != whole.dtype:
        return None
    start, length = offset // whole.strides[dim], value.type.shape[dim]
    is_static = all(isinstance(operand, int) for operand in (start, length, whole.shape[dim]))
    return _Padded(dim, [_Piece(start, start + length, value)]) if is_static else None


def _combined(node: Node, padded: dict[Value, _Padded]) -> _Padded | None:
    """For an addition, or for one of the casts around that of 16-bit floats."""
    result = node.output.type
    if not all(operand in padded and operand.type.shape == result.shape for operand in node.args):
        return None
    terms = [padded[operand] for operand in node.args]
    pieces = sorted((piece for term in terms for piece in term.pieces), key=lambda piece: piece.start)
    are_apart = all(first.end <= second.start for first, second in itertools.pairwise(pieces))
    types = {(piece.value.type.dtype, piece.value.type.device) for piece in pieces}
    is_exact = all(result.dtype in (dtype, dtype.computed_in) and result.device == device for dtype, device in types)
    return _Padded(terms[0].dim, pieces) if terms[0].dim == terms[-1].dim and are_apart and is_exact else None


def _assembled(node: Node, padded: _Padded) -> list[Node]:
    whole, dim = node.output.type, padded.dim
    builder = Builder(node.origin, whole.device)
    parts = {piece.start: Term(builder, piece.value) + 0 for piece in padded.pieces}  # -0.0 becomes 0.0
    starts, ends = [piece.start for piece in padded.pieces], [piece.end for piece in padded.pieces]
    for end, start in zip([0, *ends], [*starts, whole.shape[dim]], strict=True):
        if start > end:
            parts[end] = builder.full((*whole.shape[:dim], start - end, *whole.shape[dim + 1 :]), 0, whole.dtype)
    args = tuple(part.value for part in parts.values()), tuple(start * whole.strides[dim] for start in parts)
    return [*builder.nodes, Node(prims.ASSEMBLE, args, node.outputs, node.origin)]
