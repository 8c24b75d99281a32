"""`nn.LSTMCell` and `nn.GRUCell` by their equations. On the CPU, ATen writes each gate into a part of one tensor, and
nothing fuses across such a write. Arguments that do not fit go to ATen, which has the errors for them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from foregrad.capture.subclasses import is_wrapper


def _fit(gates: int, x: Any, states: Sequence[Any], parameters: Sequence[Any]) -> bool:
    given = [own for own in (x, *states, *parameters) if own is not None]
    if len(parameters) != 4 or not all(isinstance(own, Tensor) and own.is_cpu and not is_wrapper(own) for own in given):
        return False
    if any(own is None or own.dim() != 2 for own in (x, *states, *parameters[:2])):
        return False
    (batch, features), width = x.shape, states[0].shape[1]
    shapes = (gates * width, features), (gates * width, width), (gates * width,), (gates * width,)
    are_sized = all(own is None or own.shape == shape for own, shape in zip(parameters, shapes, strict=True))
    return are_sized and width > 0 and all(own.shape == (batch, width) for own in states)


def lstm_cell(x: Tensor, states: Sequence[Tensor], *parameters: Any) -> Any:
    if len(states) != 2 or not _fit(4, x, states, parameters):
        return torch.lstm_cell(x, [*states], *parameters)
    (hidden, memory), of_input, of_hidden = states, parameters[::2], parameters[1::2]
    admit, keep, candidate, emit = (linear(hidden, *of_hidden) + linear(x, *of_input)).chunk(4, 1)
    memory = keep.sigmoid() * memory + admit.sigmoid() * candidate.tanh()
    return emit.sigmoid() * memory.tanh(), memory


def gru_cell(x: Tensor, hidden: Tensor, *parameters: Any) -> Any:
    if not _fit(3, x, [hidden], parameters):
        return torch.gru_cell(x, hidden, *parameters)
    fresh, carried = linear(x, *parameters[::2]).chunk(3, 1), linear(hidden, *parameters[1::2]).chunk(3, 1)
    reset, keep = ((carried[gate] + fresh[gate]).sigmoid() for gate in (0, 1))
    candidate = (fresh[2] + carried[2] * reset).tanh()
    return (hidden - candidate) * keep + candidate


CELLS: dict[Any, Any] = {torch.lstm_cell: lstm_cell, torch.gru_cell: gru_cell}
