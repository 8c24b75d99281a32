"""LSTM and GRU cells. torch asks any device but the CPU for these, so there is no kernel to fall back to.

They are written with differentiable operators, and so need no backward, nor the workspace that it would read.
"""

from torch import Tensor


def _biased(gates: Tensor, bias: Tensor | None) -> Tensor:
    return gates if bias is None else gates + bias


def lstm(
    from_input: Tensor, from_hidden: Tensor, cell: Tensor, bias: Tensor | None = None, hidden_bias: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    admit, keep, candidate, emit = (_biased(from_input, bias) + _biased(from_hidden, hidden_bias)).chunk(4, 1)
    cell = keep.sigmoid() * cell + admit.sigmoid() * candidate.tanh()
    return emit.sigmoid() * cell.tanh(), cell, cell.new_empty(0)


def gru(
    from_input: Tensor,
    from_hidden: Tensor,
    state: Tensor,
    bias: Tensor | None = None,
    hidden_bias: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    inputs, hiddens = _biased(from_input, bias).chunk(3, 1), _biased(from_hidden, hidden_bias).chunk(3, 1)
    reset, keep = (inputs[0] + hiddens[0]).sigmoid(), (inputs[1] + hiddens[1]).sigmoid()
    candidate = (inputs[2] + reset * hiddens[2]).tanh()
    return candidate + keep * (state - candidate), state.new_empty(0)
