"""What a call of a schedule costs: its time, and the memory that it uses beyond its operands and results."""

from foregrad.backends.registry import backend_of
from foregrad.ir import prims
from foregrad.ir.graph import Node, Value
from foregrad.ir.schedule import Call, Kernel, LibraryCall, Loop, Schedule, device_of
from foregrad.ir.sizes import Size, evaluate, is_symbolic
from foregrad.ir.stages import cost_of
from foregrad.operators.matmuls import ATEN_MATMULS, dot_on_aten
from foregrad.passes.lifetimes import Lifetimes

CALL_BYTES = 20_000  # time is counted in the bytes that could be read or written meanwhile
FLOPS_PER_BYTE = 8
ATEN_PASSES = 4  # over its operands and results, by an operator that we know nothing of
_CONVOLUTION, _CONVOLUTION_BACKWARD = "aten.convolution.default", "aten.convolution_backward.default"


def span_of(value: Value) -> Size:
    """In bytes. How much a sparse tensor holds is not known."""
    return 0 if value.type.sparse or value.type.device == "meta" else value.type.extent * value.type.dtype.itemsize


def time_of(call: Call) -> float:
    if isinstance(call, Kernel):
        work = sum(cost_of(member) * call.nest.likely_size(member.span) for member in call.nest.members)
        return CALL_BYTES + _bytes([*call.nest.reads, *call.stored]) + 2 * work / FLOPS_PER_BYTE
    traffic, flops = _bytes([*call.inputs, *call.results]), evaluate(_flops(call))
    return CALL_BYTES + (traffic + flops / FLOPS_PER_BYTE if flops else ATEN_PASSES * traffic)


def _flops(node: Node) -> Size:
    if (node := dot_on_aten(node)).op in ATEN_MATMULS:
        return 2 * node.output.type.numel * node.inputs[-1].type.shape[-2]
    if node.op == "aten._grouped_mm.default":  # each row of the result or step along K is in one group
        left, right = (operand.type.shape for operand in node.inputs[:2])
        return 2 * left[-2] * left[-1] * right[-1] * (left[0] if len(left) == len(right) == 3 else 1)
    if node.op in (_CONVOLUTION, _CONVOLUTION_BACKWARD):
        image, weight = (node.output, node.args[1]) if node.op == _CONVOLUTION else (node.args[0], node.args[2])
        return 2 * len(node.results) * image.type.numel * weight.type.numel // (weight.type.shape[0] or 1)
    if "attention" in node.op and len(node.inputs) >= 3 and len(node.inputs[2].type.shape) >= 2:
        return 4 * node.inputs[0].type.numel * node.inputs[2].type.shape[-2]
    return 0


def scratch_of_call(call: Call, threads: int) -> int:
    """Our own kernels keep a few blocks of the cache's size, which do not count."""
    if isinstance(call, Kernel):
        return 0
    if isinstance(call, LibraryCall):
        return backend_of(device_of(call)).scratch_bytes(call, threads)
    if isinstance(call, Loop):
        return _peak_of_body(call.schedule)
    if call.op in prims.ALL:
        return 0
    if call.op in (_CONVOLUTION, _CONVOLUTION_BACKWARD):  # the libraries copy each into a layout of their own
        return _bytes([*call.inputs, *call.results]) // (1 + (call.op == _CONVOLUTION))
    if call.op.startswith(("aten.sort", "aten.topk", "aten.linalg", "aten._linalg", "aten._fft")):
        return _bytes(call.results)
    return sum(evaluate(arg.type.nbytes) for arg in call.inputs if not arg.type.sparse and _is_copied(call, arg))


def _peak_of_body(body: Schedule) -> int:
    """Without what it shares with the loop's own operands and results."""
    lifetimes, alive, peak = Lifetimes(body, {}), set[Value](), 0
    given = {value for value in (*body.graph.inputs, *body.graph.outputs) if not is_symbolic(value.type.shape[:1])}
    for position, call in enumerate(body.calls):
        alive.update(buffer for buffer in body.buffers(call) if buffer not in given)
        peak = max(peak, _bytes([*alive]))
        alive.difference_update(lifetimes.freed_after[position])
    return peak


def _is_copied(node: Node, operand: Value) -> bool:
    return not operand.type.is_dense and "attention" not in node.op and 1 not in operand.type.strides[-2:]


def _bytes(values: list[Value]) -> int:
    return sum(evaluate(span_of(value)) for value in values)
