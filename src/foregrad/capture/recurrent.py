"""`nn.LSTM`, `nn.GRU` and `nn.RNN` as scans, and the packing of sequences without reading their lengths one by one.

ATen reads a packed sequence's `batch_sizes` straight from memory, so it must never be given a placeholder for them.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from foregrad import torch_compat
from foregrad.capture.cells import gru_gates, lstm_gates
from foregrad.capture.numbers import undisguised
from foregrad.capture.scan import can_scan, scan, unrolled
from foregrad.capture.tracer import Tracer
from foregrad.device_types import device_type
from foregrad.symbolic import SYMBOLIC

Cell = Callable[[Tensor, Tensor, Sequence[Tensor]], Sequence[Tensor]]  # of both projections, and the states
MIN_LENGTH = 2


def _layers(cell: Cell, tracer: Tracer, x: Tensor, *args: Any) -> Any:
    batch_sizes, args = (args[0], (*args[1:], False)) if isinstance(args[2], list | tuple) else (None, args)
    states, parameters, has_biases, layers, dropout, training, is_bidirectional, is_batch_first = args
    states = [states] if isinstance(states, Tensor) else [*states]
    tensors, steps = (x, *states, *parameters), x.transpose(0, 1) if is_batch_first else x
    is_uniform = all(tensor.dtype == x.dtype for tensor in tensors) and not torch_compat.any_autocast()
    is_fused = batch_sizes is None and device_type(x).has_fused_recurrent_layers()
    is_scanned, places = is_uniform and not is_fused and can_scan(tracer, tensors), None
    if batch_sizes is not None:
        _refuse_in_checkpoint(tracer)
        is_cast, whole = torch.is_autocast_enabled(x.device.type), (batch_sizes.shape[0], states[0].shape[1])
        # cuDNN has its own masks and dtypes
        if (is_cast or (dropout and training and layers > 1)) and not device_type(x).follows_equations:
            raise tracer.refuse("gives a packed sequence to a recurrent layer with dropout or autocast on a GPU.")
        if is_cast and len(states) == 2 and torch_compat.UNPACKS_FOR_ONEDNN and x.shape[0] == whole[0] * whole[1]:
            steps, *last = torch.lstm(x.unflatten(0, whole), *args)
            return steps.flatten(0, 1), *last
        places = _places(batch_sizes, states[0].shape[1], x.shape[0]).to(x.device)
    elif not is_scanned or steps.shape[0] < MIN_LENGTH or isinstance(dropout, SYMBOLIC):
        return NotImplemented
    count, finals = len(parameters) // (layers * (1 + is_bidirectional)), list[Any]()
    for layer in range(layers):
        outputs = []
        for is_reversed in (False, True)[: 1 + is_bidirectional]:
            weights = parameters[len(finals) * count :][:count]
            biases, projection = weights[2:4] if has_biases else (None, None), weights[-1] if count % 2 else None
            project: Any = functools.partial(linear, weight=weights[0], bias=biases[0])
            # A chunk of time steps then projects only its own inputs.
            fresh, project = (steps, project) if tracer.checkpoints_time else (project(steps), None)
            sequences = [fresh] if places is None else [_padded(fresh, places, 0), places[..., None] < x.shape[0]]
            step = functools.partial(_step, cell, project, weights[1], biases[1], projection)
            loop = step, [state[len(finals)] for state in states], sequences, is_reversed
            done = (is_scanned and scan(tracer, *loop)) or unrolled(*loop)
            finals.append(done.carries)
            outputs.append(done.results[0] if places is None else _packed(done.results[0], places, x.shape[0]))
        steps = torch.cat(outputs, -1) if is_bidirectional else outputs[0]
        steps = torch.dropout(steps, dropout, True) if dropout and training and layer < layers - 1 else steps
    return steps.transpose(0, 1) if is_batch_first else steps, *map(torch.stack, zip(*finals, strict=True))


def _step(
    cell: Cell, project: Any, weight: Tensor, bias: Any, projection: Any, states: list[Tensor], elements: list[Tensor]
) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
    hidden, *others = cell(project(elements[0]) if project else elements[0], linear(states[0], weight, bias), states)
    new = [hidden if projection is None else linear(hidden, projection), *others]
    for goes_on in elements[1:]:
        new = [torch.where(goes_on, made, old.to(made.dtype)) for made, old in zip(new, states, strict=True)]
    return new, new[:1]


def _refuse_in_checkpoint(tracer: Tracer) -> None:
    """It would replay its function outside the mode that keeps `batch_sizes` from ATen."""
    if torch_compat.has_saved_tensor_hooks() or torch_compat.in_custom_forward():
        raise tracer.refuse("uses a packed sequence in a checkpoint, or in something that may be one.")


def _places(batch_sizes: Tensor, batch: Any, rows: Any) -> Tensor:
    """For each time step and sequence, its row among the packed ones, or their count if it has ended."""
    sequence, starts = torch.arange(batch, device=batch_sizes.device), batch_sizes.cumsum(0) - batch_sizes
    return torch.where(sequence < batch_sizes[:, None], starts[:, None] + sequence, rows)


def _padded(rows: Tensor, places: Tensor, padding: Any) -> Tensor:
    rows = torch.cat([rows, rows.new_full((1, *rows.shape[1:]), padding)])
    return rows.index_select(0, places.flatten()).view(*places.shape, *rows.shape[1:])


def _packed(padded: Tensor, places: Tensor, rows: Any) -> Tensor:
    positions = torch.arange(places.numel(), device=places.device)
    sources = places.new_zeros(rows + 1).scatter(0, places.flatten(), positions)[:-1]
    return padded.flatten(0, 1).index_select(0, sources)


def _pack(tracer: Tracer, x: Tensor, lengths: Tensor, batch_first: bool) -> Any:
    _refuse_in_checkpoint(tracer)
    x = x.transpose(0, 1) if batch_first else x
    do_fit = lengths.shape == (x.shape[1],) and lengths.dtype == torch.int64 and device_type(lengths).is_host
    if x.numel() == 0 or not do_fit:
        raise tracer.refuse("packs a sequence with lengths that do not fit it.")
    longest, rows = (undisguised(number.item()) for number in (lengths[0], lengths.sum()))
    are_valid = (lengths > 0).all() & (lengths[:-1] >= lengths[1:]).all() & (lengths[0] <= x.shape[0])
    torch_compat.assert_later(
        are_valid, "The lengths must be positive, sorted in decreasing order, and within the input."
    )
    batch_sizes = (torch.arange(longest, device=lengths.device)[:, None] < lengths).sum(1)
    return _packed(x, _places(batch_sizes, x.shape[1], rows).to(x.device), rows), batch_sizes


def _pad(tracer: Tracer, rows: Tensor, batch_sizes: Tensor, batch_first: bool, padding: Any, length: Any) -> Any:
    _refuse_in_checkpoint(tracer)
    if 0 < length < batch_sizes.shape[0]:
        raise tracer.refuse("pads a packed sequence to less than its length.")
    if length > batch_sizes.shape[0]:
        batch_sizes = torch.cat([batch_sizes, batch_sizes.new_zeros(length - batch_sizes.shape[0])])
    places = _places(batch_sizes, undisguised(batch_sizes[0].item()), rows.shape[0])
    padded = _padded(rows, places.to(rows.device), padding)
    return padded.transpose(0, 1) if batch_first else padded, (places < rows.shape[0]).sum(0)


RECURRENT: dict[Any, Callable[..., Any]] = {
    torch.lstm: functools.partial(_layers, lambda fresh, carried, states: lstm_gates(carried + fresh, states[1])),
    torch.gru: functools.partial(_layers, lambda fresh, carried, states: [gru_gates(fresh, carried, *states)]),
    torch.rnn_tanh: functools.partial(_layers, lambda fresh, carried, states: [(carried + fresh).tanh()]),
    torch.rnn_relu: functools.partial(_layers, lambda fresh, carried, states: [(carried + fresh).relu()]),
    torch_compat.pack_padded_sequence: _pack,
    torch_compat.pad_packed_sequence: _pad,
}
