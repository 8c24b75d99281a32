"""What a step of a schedule costs: its time, and the memory that it uses beyond its operands and results."""

import math

from foregrad.codegen.cpu.chains import scratch_of
from foregrad.codegen.fuse import Kernel
from foregrad.codegen.labels import name_of
from foregrad.codegen.stages import cost_of
from foregrad.ir import prims
from foregrad.ir.graph import Node, Value
from foregrad.ir.sizes import Size, evaluate

CALL_BYTES = 20_000  # time is counted in the bytes that could be read or written meanwhile
FLOPS_PER_BYTE = 8
ATEN_PASSES = 4  # over its operands and results, by an operator that we know nothing of
_PRODUCTS = frozenset(f"aten.{name}.default" for name in ("mm", "addmm", "bmm", "baddbmm"))
_CONVOLUTION, _CONVOLUTION_BACKWARD = "aten.convolution.default", "aten.convolution_backward.default"


def span_of(value: Value) -> Size:
    """In bytes. How much a sparse tensor holds is not known."""
    return 0 if value.type.sparse or value.type.device == "meta" else value.type.extent * value.type.dtype.itemsize


def time_of(step: Kernel | Node) -> float:
    if isinstance(step, Kernel):
        work = sum(cost_of(member) * step.nest.likely_size(member.span) for member in step.nest.members)
        return CALL_BYTES + _bytes([*step.nest.reads, *step.stored]) + 2 * work / FLOPS_PER_BYTE
    traffic, flops = _bytes([*step.inputs, *step.results]), evaluate(_flops(step))
    return CALL_BYTES + (traffic + flops / FLOPS_PER_BYTE if flops else ATEN_PASSES * traffic)


def _flops(node: Node) -> Size:
    if node.op in _PRODUCTS:
        return 2 * node.output.type.numel * node.inputs[-1].type.shape[-2]
    if node.op in (_CONVOLUTION, _CONVOLUTION_BACKWARD):
        image, weight = (node.output, node.args[1]) if node.op == _CONVOLUTION else (node.args[0], node.args[2])
        return 2 * len(node.results) * image.type.numel * weight.type.numel // (weight.type.shape[0] or 1)
    if "attention" in node.op and len(node.inputs) >= 3 and len(node.inputs[2].type.shape) >= 2:
        return 4 * node.inputs[0].type.numel * node.inputs[2].type.shape[-2]
    return 0


def scratch_of_step(step: Kernel | Node, threads: int) -> int:
    """Our own kernels keep a few blocks of the cache's size, which do not count."""
    if isinstance(step, Kernel):
        return 0
    if chain := step.kwargs.get("chain") if step.op == prims.ROUTINE else None:
        return scratch_of(chain).size * (1 if chain.takes_turns else min(threads, chain.count))
    if step.op == prims.ROUTINE and name_of(step).startswith("foregrad_attention"):  # each thread packs one head
        return 16 * threads * evaluate(math.prod(step.inputs[1].type.shape[2:]))
    if step.op in prims.ALL:
        return 0
    if step.op in (_CONVOLUTION, _CONVOLUTION_BACKWARD):  # the libraries copy each into a layout of their own
        return _bytes([*step.inputs, *step.results]) // (1 + (step.op == _CONVOLUTION))
    if step.op.startswith(("aten.sort", "aten.topk", "aten.linalg", "aten._linalg", "aten._fft")):
        return _bytes(step.results)
    return sum(evaluate(own.type.nbytes) for own in step.inputs if not own.type.sparse and _is_copied(step, own))


def _is_copied(node: Node, operand: Value) -> bool:
    return not operand.type.is_dense and "attention" not in node.op and 1 not in operand.type.strides[-2:]


def _bytes(values: list[Value]) -> int:
    return sum(evaluate(span_of(value)) for value in values)
