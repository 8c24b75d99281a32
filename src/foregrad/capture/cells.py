"""`nn.LSTMCell` and `nn.GRUCell` by their equations. On the CPU, ATen writes each gate into a part of one tensor, and
nothing fuses across such a write. Arguments that do not fit go to ATen, which has the errors for them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from foregrad.capture.subclasses import is_wrapper
from foregrad.device_types import device_type


def _fit(gates: int, x: Any, states: Sequence[Any], parameters: Sequence[Any]) -> bool:
    given = [item for item in (x, *states, *parameters) if item is not None]
    if len(parameters) != 4 or not all(
        isinstance(item, Tensor) and device_type(item).follows_equations and not is_wrapper(item) for item in given
    ):
        return False
    if any(item is None or item.dim() != 2 for item in (x, *states, *parameters[:2])):
        return False
    (batch, features), width = x.shape, states[0].shape[1]
    shapes = (gates * width, features), (gates * width, width), (gates * width,), (gates * width,)
    are_sized = all(item is None or item.shape == shape for item, shape in zip(parameters, shapes, strict=True))
    return are_sized and width > 0 and all(item.shape == (batch, width) for item in states)


def lstm_cell(x: Tensor, states: Sequence[Tensor], *parameters: Any) -> Any:
    if len(states) != 2 or not _fit(4, x, states, parameters):
        return torch.lstm_cell(x, [*states], *parameters)
    (hidden, memory), of_input, of_hidden = states, parameters[::2], parameters[1::2]
    return lstm_gates(linear(hidden, *of_hidden) + linear(x, *of_input), memory)


def lstm_gates(gates: Tensor, memory: Tensor) -> tuple[Tensor, Tensor]:
    admit, keep, candidate, emit = gates.chunk(4, 1)
    memory = keep.sigmoid() * memory + admit.sigmoid() * candidate.tanh()
    return emit.sigmoid() * memory.tanh(), memory


def lstm(x: Tensor, states: Any, parameters: Sequence[Tensor], *settings: Any) -> Any:
    """Step by step, wherever ATen might call oneDNN: not with projections."""
    if not (device_type(x).follows_equations and x.numel() and states[0].shape == states[1].shape):
        return torch.lstm(x, states, parameters, *settings)  # type: ignore[call-overload]
    has_biases, layers, dropout, training, is_bidirectional, is_batch_first = settings
    steps, count, finals = x.transpose(0, 1) if is_batch_first else x, 2 + 2 * has_biases, list[Any]()
    for layer in range(layers):
        directions = []
        for order in (1, -1)[: 1 + is_bidirectional]:
            state, outputs = [initial[len(finals)] for initial in states], []
            weights = [*parameters[len(finals) * count :][:count], None, None][:4]
            for step in steps.unbind()[::order]:
                outputs.append((state := lstm_cell(step, state, *weights))[0])
            directions.append(torch.stack(outputs[::order]))
            finals.append(state)
        steps = torch.cat(directions, 2) if is_bidirectional else directions[0]
        steps = torch.dropout(steps, dropout, training and layer < layers - 1)
    return steps.transpose(0, 1) if is_batch_first else steps, *map(torch.stack, zip(*finals, strict=True))


def gru_cell(x: Tensor, hidden: Tensor, *parameters: Any) -> Any:
    if not _fit(3, x, [hidden], parameters):
        return torch.gru_cell(x, hidden, *parameters)
    return gru_gates(linear(x, *parameters[::2]), linear(hidden, *parameters[1::2]), hidden)


def gru_gates(of_input: Tensor, of_hidden: Tensor, hidden: Tensor) -> Tensor:
    fresh, carried = of_input.chunk(3, 1), of_hidden.chunk(3, 1)
    reset, keep = ((carried[gate] + fresh[gate]).sigmoid() for gate in (0, 1))
    candidate = (fresh[2] + carried[2] * reset).tanh()
    return (hidden - candidate) * keep + candidate


CELLS: dict[Any, Any] = {torch.lstm_cell: lstm_cell, torch.gru_cell: gru_cell}
