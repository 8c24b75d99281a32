"""Hand-written C kernels that stand in for `prim.dot` and ATen operators. Each is built once, and takes any sizes.

A rule takes the node and the operator's arguments in schema order. It returns the calls to run in its place, or None
to leave this one to ATen.
"""

from collections.abc import Sequence

from foregrad import torch_compat
from foregrad.backends.cpu.devices import is_ours
from foregrad.backends.cpu.library import attention, convolutions, cumulative_sum, matmul  # noqa: F401  (for RULES)
from foregrad.backends.cpu.library.registry import RULES
from foregrad.ir import prims
from foregrad.ir.schedule import Call, Kernel
from foregrad.targets import has_kernels


def replacement(call: Call) -> Sequence[Call]:
    if isinstance(call, Kernel) or call.op not in RULES:
        return [call]
    if not all(has_kernels(value.type) and is_ours(value.type.device) for value in (*call.inputs, *call.results)):
        return [call]
    args = call.args if call.op in prims.ALL else torch_compat.bind(call.op, call.args, call.kwargs).values()
    return RULES[call.op](call, *args) or [call]
