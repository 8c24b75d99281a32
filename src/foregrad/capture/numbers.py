"""The symbolic numbers that the user's code is given: a size or an argument that varies, or the result of `.item()`."""

import inspect
import operator
from collections.abc import Callable
from numbers import Number
from typing import Any

import numpy as np
import torch

from foregrad.ir import sizes
from foregrad.symbolic import SYMBOLIC, from_torch, to_torch

_OPERATORS = "add sub mul truediv floordiv mod divmod pow lshift rshift and or xor eq ne lt le gt ge"
_LIKE_USERS = ("torch.distributions", "torch.nn.modules", "torch.nn.utils", "torch.optim", "torch.ao")
_WRAPPED = frozenset(SYMBOLIC)


def disguised(number: Any, is_numpys: bool = False) -> Any:
    """It passes for the plain kind, or for NumPy's, and so do the results of arithmetic on it."""
    if is_numpys and type(number) in _AS_NUMPYS:
        return _AS_NUMPYS[type(number)](number)
    if type(number) is torch.SymBool:
        return bool(number)  # nothing else could pass `is True`
    if type(number) not in _DISGUISES or number.node.is_nested_int():
        return number
    return _DISGUISES[type(number)](number.node)


def shown_to(caller: Any, answer: Any) -> Any:
    """What a tensor's method gives to the code in that frame. Ours and torch's internals know symbols, and would
    assume needless things of disguised ones."""
    is_tuple = type(answer) in (tuple, torch.Size)
    if _WRAPPED.isdisjoint(map(type, answer if is_tuple else (answer,))):
        return answer
    while caller.f_code.co_name == "__torch_function__" and caller.f_back:
        caller = caller.f_back
    module = caller.f_globals.get("__name__", "")
    if module.partition(".")[0] in ("torch", "foregrad") and not module.startswith(_LIKE_USERS):
        return answer
    return type(answer)([*map(disguised, answer)]) if is_tuple else disguised(answer)


def undisguised(number: Any) -> Any:
    return _WRAPPERS[type(number)](number.node) if type(number) in _WRAPPERS else number


def is_numpy_float(number: Any) -> bool:
    return type(number) in (np.float64, _NUMPY_FLOAT)


def plain(item: Any) -> Any:
    """The hint of a symbolic number, which is assumed from now on. Anything else stays as it is."""
    return disguised(sizes.pin(from_torch(item)), is_numpy_float(item)) if issubclass(type(item), SYMBOLIC) else item


def _on_plain(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args, **kwargs: function(*map(plain, args), **kwargs)


def _delegate(method: Callable[..., Any], stays_numpys: bool) -> Callable[..., Any]:
    """torch's own arithmetic would take the disguise for a constant."""
    return lambda *numbers: disguised(method(*map(undisguised, numbers)), stays_numpys and is_numpy_float(numbers[0]))


def _binary(function: Callable[[Any, Any], Any], symbolic: Callable[..., Any] | None) -> Callable[..., Any]:
    """Only Python's own real numbers can be part of a formula."""

    def method(number: Any, other: Any) -> Any:
        if isinstance(other, torch.Tensor):
            return NotImplemented
        is_real, result = type(other) in (int, float, bool, np.float64) or isinstance(other, SYMBOLIC), NotImplemented
        if symbolic and is_real:
            result = _unless_it_raises(symbolic, number, float(other) if type(other) is np.float64 else other)
            result = disguised(result, is_numpy_float(number) or is_numpy_float(other))
        is_number = is_real or isinstance(other, Number | np.generic | np.ndarray)
        return _on_plain(function)(number, other) if result is NotImplemented and is_number else result

    return method


def _unless_it_raises(symbolic: Callable[..., Any], *numbers: Any) -> Any:
    """Otherwise the plain numbers must give Python's error here, where the function may catch it, or NumPy's inf."""
    try:
        result = undisguised(symbolic(*map(undisguised, numbers)))
        sizes.evaluate(from_torch(result))
    except ArithmeticError:
        return NotImplemented
    return result


def _reflected(function: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    return lambda right, left: function(left, right)


def _dividing(function: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    """Formulas of integers cancel, which holds only for a divisor other than zero."""

    def divide(dividend: Any, divisor: Any) -> Any:
        is_zero = type(divisor) is not torch.SymFloat and divisor == 0
        return NotImplemented if is_zero else to_torch(function(*from_torch((dividend, divisor))))

    return divide


def _power(base: Any, exponent: Any) -> Any:
    """torch's takes no base below zero. With a fractional exponent that gives a complex number, or NumPy's NaN."""
    kinds = [sizes.kind_of(from_torch(number)) for number in (base, exponent)]
    if float not in kinds:
        return base**exponent
    if kinds[1] is float and not (type(exponent) is float and exponent.is_integer()) and not base >= 0:
        return NotImplemented
    return to_torch(sizes.apply("(({}) ** ({}))", float, *from_torch((base, exponent))))


def _round(number: Any, digits: Any = None) -> Any:
    """torch ignores the digits of an integer, and NumPy has its own way."""
    if digits is not None and (type(digits) is not int or number.__class__ is not float):
        return round(plain(number), plain(digits))
    return disguised(round(undisguised(number), digits))


def _disguise(wrapper: type, kind: type) -> type:
    """What torch cannot do with a symbol, or would do in another way than Python, is done with the plain number."""
    methods: dict[str, Any] = {
        name: _delegate(item, stays_numpys=name in ("__neg__", "__pos__", "__abs__"))
        for name, item in vars(wrapper).items()
        if inspect.isfunction(item) and name != "__init__"
    }
    # For floats torch rounds the true quotient down, which makes 10.0 of `1 // 0.1`.
    ours = {"floordiv": _dividing(operator.floordiv), "mod": _dividing(operator.mod), "pow": _power}
    for name in _OPERATORS.split():
        function = divmod if name == "divmod" else getattr(operator, f"__{name}__")
        for key, form in ((f"__{name}__", function), (f"__r{name}__", _reflected(function))):
            symbolic = ours.get(name)
            symbolic = (symbolic if form is function else _reflected(symbolic)) if symbolic else vars(wrapper).get(key)
            if hasattr(kind, key):
                methods[key] = _binary(form, symbolic)
    for name in ("repr", "str", "format", "hash", "invert"):
        if hasattr(kind, key := f"__{name}__"):
            methods[key] = _on_plain(getattr(kind, key))
    for name in dir(kind):
        if not name.startswith("_") and name != "is_integer":
            methods[name] = property(_on_plain(operator.attrgetter(name)))
    methods |= {
        "__class__": property(lambda number: kind),
        "__round__": _round,
        "__reduce_ex__": lambda number, protocol: (kind, (plain(number),)),
        "__copy__": lambda number: number,
        "__deepcopy__": lambda number, memo: number,
        "__array__": _on_plain(np.array),
        "__array_ufunc__": _on_plain(lambda _, ufunc, method, *args, **kwargs: getattr(ufunc, method)(*args, **kwargs)),
    }
    return type(wrapper.__name__, (wrapper,), methods)


_DISGUISES = {wrapper: _disguise(wrapper, kind) for wrapper, kind in ((torch.SymInt, int), (torch.SymFloat, float))}
_NUMPY_FLOAT = _disguise(torch.SymFloat, np.float64)
_WRAPPERS = {disguise: wrapper for wrapper, disguise in _DISGUISES.items()} | {_NUMPY_FLOAT: torch.SymFloat}
_AS_NUMPYS: dict[type, Callable[[Any], Any]] = {
    **dict.fromkeys((bool, torch.SymBool), lambda truth: np.bool_(bool(truth))),
    float: np.float64,
    torch.SymFloat: lambda number: _NUMPY_FLOAT(number.node),
}
