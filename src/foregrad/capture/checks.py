"""`if not tensor: raise ...` and `assert tensor`, as in the argument checks of `torch.distributions`.

The trace takes the side that does not raise, and the program checks that. A call that fails is made again eagerly,
which raises the user's own error.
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
from foregrad.ir.graph import Phase

_HANDING_ON = "__torch_function__", "handle_torch_function"
_PASSED_OVER = "COMPARE_OP", "TO_BOOL", "EXTENDED_ARG", "NOT_TAKEN"  # since 3.13 the first two ask for the truth
_LEAVING = "RETURN_VALUE", "RETURN_CONST", "YIELD_VALUE"


def truth(tracer: Tracer, tensor: Tensor, caller: FrameType) -> bool:
    while caller.f_code.co_name in _HANDING_ON and caller.f_back:
        caller = caller.f_back
    expected = _outcome_that_goes_on(caller.f_code, caller.f_lasti)
    if expected is not None and _is_checkable(tracer, tensor):
        _check(tracer, tensor, expected)
        return expected
    # Any other branch on computed data would go either way from call to call, so it is not worth assuming.
    tracer.may_measure = False
    try:
        return bool(tensor)
    finally:
        tracer.may_measure = True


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
