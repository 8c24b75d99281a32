"""Branches on a tensor.

For `if not tensor: raise ...` and `assert tensor`, as in `torch.distributions`, the trace takes the side that does not
raise, and the program checks that. A call that fails is made again eagerly, which raises the user's own error.
"""

import dis
import functools
from types import CodeType, FrameType

import torch
from torch import Tensor

from foregrad import torch_compat
from foregrad.capture.placeholder import Placeholder
from foregrad.capture.tracer import Tracer
from foregrad.ir import prims
from foregrad.ir.graph import Phase, producers

_HANDING_ON = "__torch_function__", "handle_torch_function"
_PASSED_OVER = "COMPARE_OP", "TO_BOOL", "EXTENDED_ARG", "NOT_TAKEN"  # since 3.13 the first two ask for the truth
MAX_MEASURED = 256  # numbers, before a branch that is assumed. More suggest a loop that runs until it converges
_RECENT = 4  # nodes
_LEAVING = "RETURN_VALUE", "RETURN_CONST", "YIELD_VALUE"


def truth(tracer: Tracer, tensor: Tensor, caller: FrameType) -> bool:
    while caller.f_code.co_name in _HANDING_ON and caller.f_back:
        caller = caller.f_back
    expected = _outcome_that_goes_on(caller.f_code, caller.f_lasti)
    if expected is not None and _is_checkable(tracer, tensor):
        _check(tracer, tensor, expected)
        return expected
    chance = _chance(tracer, tensor)
    if chance is not None and not 0 < chance < 1:
        return chance >= 1
    # Any other may go either way from call to call, so it is assumed only where Dynamo can take over.
    measured = len(tracer.symbols.measured)
    tracer.may_measure = tracer.assumes_branches and chance is None and measured < MAX_MEASURED
    try:
        return bool(tensor)
    finally:
        tracer.may_measure = True
        tracer.has_assumed_branch |= len(tracer.symbols.measured) > measured


def _chance(tracer: Tracer, tensor: Tensor) -> float | None:
    """If it is `torch.rand(()) < chance`, as for LayerDrop."""
    if type(tensor) is not Placeholder:
        return None
    with torch_compat.no_function_modes():
        made_by = producers(tracer.memory.nodes[-_RECENT:])
        comparison = made_by.get(tracer.memory.storage(tensor).root)
    if not (comparison and comparison.op == "aten.lt.Scalar" and type(comparison.args[1]) in (int, float)):
        return None
    drawing = made_by.get(comparison.args[0])
    return comparison.args[1] if drawing and drawing.op == "aten.rand.default" and tensor.numel() == 1 else None


def _is_checkable(tracer: Tracer, tensor: Tensor) -> bool:
    if type(tensor) is not Placeholder or tracer.phase != Phase.FORWARD or tracer.is_recomputed:
        return False
    is_given = tracer.memory.storage(tensor).root in tracer.constants or tracer.input_of(tensor)
    return tensor.numel() == 1 and not is_given


def _check(tracer: Tracer, tensor: Tensor, expected: bool) -> None:
    # A GPU could report a failure only by an assertion, after which nothing can go on. Eager waits for it here too.
    holds = (tensor.detach().bool() if expected else torch.logical_not(tensor)).cpu()
    if tracer.for_fx:
        torch_compat.assert_later(holds, prims.ERRORS["failed_check"][1])
        return
    with torch_compat.no_function_modes():
        value = tracer.memory.read(holds)
        tracer.memory.emit(prims.CHECK, (value, value, "failed_check"), value.type)


@functools.lru_cache(maxsize=1024)
def _outcome_that_goes_on(code: CodeType, offset: int) -> bool | None:
    """If the instruction branches, and all paths from exactly one of its sides raise: the truth value for the other."""
    listed = [*dis.get_instructions(code)]
    positions = {item.offset: position for position, item in enumerate(listed)}
    position = positions.get(offset, 0)
    while listed[position].opname in _PASSED_OVER:
        position += 1
    name = listed[position].opname
    if not (name.startswith("POP_JUMP") and name.endswith(("IF_TRUE", "IF_FALSE"))):
        return None

    def always_raises(start: int) -> bool:
        pending, seen = [start], set[int]()
        while pending:
            if (at := pending.pop()) not in seen and (item := listed[at]).opname not in ("RAISE_VARARGS", "RERAISE"):
                jumps = item.opcode in dis.hasjrel
                goes_round = jumps and item.argval <= offset  # a loop that holds the branch
                if item.opname in _LEAVING or goes_round:
                    return False
                seen.add(at)
                pending += [positions[item.argval]] if jumps else []
                pending += [at + 1] * (not item.opname.startswith(("JUMP_FORWARD", "JUMP_BACKWARD")))
        return True

    if_jumping, if_not = always_raises(positions[listed[position].argval]), always_raises(position + 1)
    return None if if_jumping == if_not else name.endswith("IF_TRUE") == if_not
