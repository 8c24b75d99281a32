"""The functions of torch that a trace runs in its own way. Their arguments are placeholders already.

A replacement takes the tracer, the function and its arguments. It may give NotImplemented, to leave a call to torch.
"""

import math
from collections.abc import Callable
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from foregrad import torch_compat
from foregrad.capture.attention_masks import ATTENTION, attention
from foregrad.capture.cells import CELLS, lstm
from foregrad.capture.dropout import dropout
from foregrad.capture.fast_paths import EQUATIONS
from foregrad.capture.fused_optimizers import UNFUSED
from foregrad.capture.gradient_layouts import REFLECTS, reflect
from foregrad.capture.numbers import disguised, undisguised
from foregrad.capture.overlap import overlaps_itself
from foregrad.capture.placeholder import Placeholder
from foregrad.capture.recurrent import RECURRENT
from foregrad.capture.resizing import interpolate
from foregrad.capture.subclasses import is_wrapper
from foregrad.capture.symbolic_arguments import KEEP_SYMBOLS
from foregrad.capture.tracer import Tracer
from foregrad.device_types import device_type
from foregrad.errors import NotSetUp
from foregrad.tensor_types import type_of

MAX_LISTED = 256  # elements that `tolist` turns into a symbol each
Replacement = Callable[..., Any]
REPLACEMENTS: dict[Any, Replacement] = {}


def _replaces(*functions: Any) -> Callable[[Replacement], Replacement]:
    def register(replacement: Replacement) -> Replacement:
        REPLACEMENTS.update(dict.fromkeys(functions, replacement))
        return replacement

    return register


_replaces(ATTENTION)(lambda tracer, _, /, *args, **kwargs: attention(tracer, *args, **kwargs))
_replaces(F.dropout)(lambda tracer, _, /, *args, **kwargs: dropout(tracer, *args, **kwargs))
_replaces(*KEEP_SYMBOLS)(lambda _, function, /, *args, **kwargs: KEEP_SYMBOLS[function](*args, **kwargs))
_replaces(*CELLS)(lambda _, function, /, *args, **kwargs: NotImplemented if kwargs else CELLS[function](*args))
_replaces(*EQUATIONS)(lambda _, function, /, *args, **kwargs: NotImplemented if kwargs else EQUATIONS[function](*args))
_replaces(Tensor.item)(lambda _, function, tensor: disguised(function(tensor)))


@_replaces(*RECURRENT)
def _recurrent(tracer: Tracer, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """oneDNN's LSTM gives what the backward needs only in grad mode, which another compiler's graph does not run in."""
    if kwargs:
        return NotImplemented
    made = RECURRENT[function](tracer, *args)
    is_spelt_out = made is NotImplemented and function is torch.lstm and tracer.for_fx and torch.is_grad_enabled()
    return lstm(*args) if is_spelt_out else made


@_replaces(*UNFUSED)
def _optimizer(tracer: Tracer, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    is_plain = not tracer.for_fx and all(type(item) is Placeholder for item in args[0])
    return UNFUSED[function](*args, **kwargs) if is_plain else NotImplemented


@_replaces(*REFLECTS)
def _reflection(tracer: Tracer, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    return NotImplemented if "out" in kwargs else reflect(function, args, kwargs)


@_replaces(F.interpolate)
def _interpolation(tracer: Tracer, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    return interpolate(tracer, *args, **kwargs) if tracer.symbols.has_integers else NotImplemented


@_replaces(F.batch_norm)
def _batch_norm(tracer: Tracer, function: Any, /, input: Tensor, *running: Any, momentum: Any, **options: Any) -> Any:
    """ATen takes a constant momentum, and that of a cumulative average changes in each call."""
    if type(momentum) is not torch.SymFloat or not options["training"] or input.numel() == 0:
        return NotImplemented
    if not all(type(item) is Placeholder and item.dtype.itemsize >= 4 and not item.requires_grad for item in running):
        return NotImplemented
    latest, share = [*map(torch.zeros_like, running)], cast(float, momentum)
    result = function(input, *latest, momentum=1.0, **options)
    for old, new in zip(running, latest, strict=True):
        old.data.copy_(share * new + (1 - share) * old)  # ATen advances no version either
    return result


@_replaces(F.instance_norm)
def _instance_norm(tracer: Tracer, function: Any, /, input: Tensor, **options: Any) -> Any:
    """ATen folds the batch into the channels, which an image that is kept channels-last would need two copies for."""
    given = [options[name] for name in ("weight", "bias") if options[name] is not None]
    is_plain = all(type(item) is Placeholder and item.dtype == input.dtype for item in (input, *given))
    is_plain = is_plain and all(device_type(item).follows_equations for item in (input, *given))
    keeps_statistics = options["running_mean"] is not None or options["running_var"] is not None
    if tracer.for_fx or not is_plain or keeps_statistics or not options["use_input_stats"] or len(given) == 1:
        return NotImplemented
    if input.dim() != 4 or input.numel() == 0 or input.shape[2] * input.shape[3] == 1:
        return NotImplemented
    weight, bias = [item.clone() for item in given] or (None, None)  # ATen saves copies too
    return torch.group_norm(input.contiguous(), input.shape[1], weight, bias, options["eps"])


@_replaces(torch.empty, torch.empty_like, torch.empty_strided, torch.empty_permuted)
@_replaces(Tensor.new_empty, Tensor.new_empty_strided)
def _empty(tracer: Tracer, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """With deterministic algorithms, ATen fills new memory."""
    if not torch.are_deterministic_algorithms_enabled():
        return NotImplemented
    if type(result := function(*args, **kwargs)) is Placeholder and not overlaps_itself(type_of(result)):
        is_inexact = result.is_floating_point() or result.is_complex()
        result.data.fill_(math.nan if is_inexact else result.dtype == torch.bool or torch.iinfo(result.dtype).max)
    return result


@_replaces(F.linear)
def _linear(tracer: Tracer, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Where ATen adds the bias by itself, it does so in place for all but placeholders."""
    result, input = function(*args, **kwargs), args[0] if args else kwargs["input"]
    is_plain = all(type(item) is Placeholder for item in (*args, *kwargs.values()) if item is not None)
    is_promoted = is_plain and result.dtype != input.dtype and not torch_compat.any_autocast()
    return result.to(input.dtype) if is_promoted else result


@_replaces(F.max_pool1d, torch.max_pool1d)
def _max_pool(tracer: Tracer, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Where no gradient is needed, ATen has another kernel for the CPU."""
    result = function(*args, **kwargs)
    is_dense = type(result) is Placeholder and device_type(result).pools_densely and not result.requires_grad
    return result.contiguous() if is_dense else result


@_replaces(F.ctc_loss)
def _ctc_loss(tracer: Tracer, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """ATen would write lengths that are numbers into a tensor's memory."""
    if not all(type(item) in (tuple, list) for item in args[2:4]):
        return NotImplemented
    lengths = [torch.stack([torch.full((), n, dtype=torch.int64, device="cpu") for n in item]) for item in args[2:4]]
    return function(*args[:2], *lengths, *args[4:], **kwargs)


@_replaces(torch.linalg.pinv)
def _pseudoinverse(tracer: Tracer, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Autocast reaches the matmul inside its kernel, and so decides the result's dtype."""
    if torch_compat.any_autocast():
        raise tracer.refuse("takes a pseudoinverse under autocast.", "Turn autocast off around it.")
    return NotImplemented


@_replaces(torch.fused_moving_avg_obs_fake_quant)
def _observe(tracer: Tracer, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Its kernel resizes the observer's buffers when it first sees how many channels there are."""
    if kwargs or args[3].numel() == 0:
        raise tracer.refuse("sets up an observer for quantization.", "Call it once eagerly.", NotSetUp)
    return NotImplemented


@_replaces(Tensor.dequantize, torch.dequantize)
def _dequantize(tracer: Tracer, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Its schema promises a new tensor, but its kernel gives float32 back as it is."""
    is_plain = args and type(args[0]) is Placeholder and not args[0].requires_grad
    return args[0].float() if is_plain else NotImplemented


@_replaces(F.smooth_l1_loss)
def _smooth_l1_loss(tracer: Tracer, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not kwargs.get("beta", 1) >= 0:  # which only the kernel checks
        raise RuntimeError("smooth_l1_loss does not support negative values for beta.")
    return NotImplemented


@_replaces(F.one_hot)
def _one_hot(tracer: Tracer, function: Any, /, input: Tensor, num_classes: int = -1) -> Tensor:
    """For a placeholder torch leaves out its check, and a bad class would give a row of zeros."""
    result = function(input, num_classes)
    if is_wrapper(input) or torch_compat.is_transformed(input):
        return result
    result = result.contiguous()
    if device_type(input).checks_classes:
        is_known = (input >= 0) & (input < result.shape[-1])
        torch_compat.assert_later(is_known.all(), "Class values must be from 0 to num_classes - 1.")
    return result


@_replaces(Tensor.tolist)
def _to_list(tracer: Tracer, function: Any, tensor: Tensor) -> Any:
    return _listed(tensor, disguised) if tensor.numel() <= MAX_LISTED else NotImplemented


@_replaces(torch.tensor_split, Tensor.tensor_split)
def _split(tracer: Tracer, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """ATen would read the memory of the indices directly."""
    if len(args) < 2 or not isinstance(args[1], Tensor):
        return NotImplemented
    return function(args[0], _listed(args[1], undisguised), *args[2:], **kwargs)


def _listed(tensor: Tensor, shown: Callable[[Any], Any]) -> Any:
    return [_listed(part, shown) for part in tensor.detach().unbind()] if tensor.dim() else shown(tensor.item())
