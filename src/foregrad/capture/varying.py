"""The function mode that keeps symbolic sizes from changing what a function does."""

import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from foregrad import torch_compat
from foregrad.capture.numbers import disguised, shown_to
from foregrad.device_types import device_type

# Under the Python dispatcher these become decompositions, which round, alias or lay out unlike their kernels.
_DROPOUTS = frozenset({F.dropout, torch.dropout})
_SHRINKS = frozenset({F.hardshrink, torch.Tensor.hardshrink, F.softshrink})
# So do these, whose kernels take no symbols. They work on a contiguous copy.
_CONTIGUOUS = frozenset({F.multi_margin_loss, F.multilabel_margin_loss})
_RECURRENT = frozenset({torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu})
_GIVE_NUMBERS = frozenset({torch.sym_max, torch.sym_min, torch.sym_int, torch.sym_float, torch.sym_sum})


class VaryingSizes(TorchFunctionMode):
    def __init__(self, for_fx: bool) -> None:
        """FX graphs need torch's shape rules, and those of the shrinks' derivatives take no symbols."""
        super().__init__()
        self.kept_in_cpp = _DROPOUTS if for_fx else _DROPOUTS | _SHRINKS

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in self.kept_in_cpp:
            with torch_compat.no_python_dispatcher():
                return function(*args, **kwargs or {})
        if function in _RECURRENT:
            return _recurrent(function, args, kwargs)
        if function in _CONTIGUOUS:
            args = args[0].contiguous(), *args[1:]
        result = function(*args, **kwargs or {})
        if function is F.multilabel_margin_loss and args[0].dim() < 2:  # its decomposition leaves a dimension
            return result.reshape(())
        return disguised(result) if function in _GIVE_NUMBERS else shown_to(sys._getframe(), result)


def _recurrent(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """torch's versions for symbolic sizes leave out the dropout between layers, and autocast's dtypes for oneDNN."""
    is_plain = not (kwargs or torch_compat.any_autocast())
    if is_plain:
        is_packed = not isinstance(args[3], bool)
        x, *lengths = args[: 1 + is_packed]
        states, parameters, has_biases, layers, dropout, training, is_bidirectional, *layout = args[1 + is_packed :]
        if not (training and layers > 1 and dropout):
            return function(*args)
    if not is_plain or not device_type(x).follows_equations:  # cuDNN draws its own masks
        with torch_compat.no_python_dispatcher():
            return function(*args, **kwargs or {})
    x, finals = x.transpose(0, 1) if any(layout) else x, []
    count, directions = len(parameters) // layers, 1 + is_bidirectional
    for layer in range(layers):
        with torch_compat.no_python_dispatcher():
            x = torch.dropout(x, dropout, True) if layer else x
        rows = slice(layer * directions, (layer + 1) * directions)
        first = states[rows] if isinstance(states, torch.Tensor) else [state[rows] for state in states]
        settings = has_biases, 1, 0.0, True, is_bidirectional, *[False] * len(layout)
        x, *last = function(x, *lengths, first, parameters[layer * count :][:count], *settings)
        finals.append(last)
    return x.transpose(0, 1) if any(layout) else x, *map(torch.cat, zip(*finals, strict=True))
