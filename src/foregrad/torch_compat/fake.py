"""Fake tensors and symbolic sizes."""

import contextlib
import functools
import logging
import math
import operator
import threading
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental import sym_node

_C: Any = torch._C
SymNode: Any = sym_node.SymNode


@contextlib.contextmanager
def taking_symbolic_sizes() -> Iterator[None]:
    """Some composite operators, such as matmul, take them only in their Python versions. FakeTensor's cache, which
    DTensor's shape rules go through, takes only torch's own kind."""
    from torch._dynamo import config

    with _C._EnablePythonDispatcher(), config.patch(fake_tensor_cache_enabled=False):
        yield


_thread = threading.local()
logging.getLogger(FakeTensorMode.__module__).addFilter(lambda record: not getattr(_thread, "is_quiet", False))


@contextlib.contextmanager
def without_logged_errors() -> Iterator[None]:
    """FakeTensor logs the traceback of a shape rule that raises. Eager is about to raise in better words."""
    _thread.is_quiet = True
    try:
        yield
    finally:
        _thread.is_quiet = False


def fake_mode() -> Any:
    """This thread's own, as a mode keeps state while it runs an operator."""
    if not hasattr(_thread, "mode"):
        _thread.mode = FakeTensorMode()
        # Its callers remember the answers, and making its keys takes a third of the time.
        _thread.mode.cache_enabled = False
    return _thread.mode


def forget_fake_mode() -> None:
    vars(_thread).clear()


class SymbolicFakeMode:
    """Runs torch's shape rules on sizes that stand for `SymInt`s of another kind, and translates what they conclude."""

    def __init__(self) -> None:
        from torch.fx.experimental.symbolic_shapes import ShapeEnv

        self.env = ShapeEnv(duck_shape=False, allow_scalar_outputs=False, allow_dynamic_output_shape_ops=False)
        self.mode, self.meanings = FakeTensorMode(shape_env=self.env), dict[Any, Any]()
        self.mode.cache_enabled = False

    def size_for(self, meaning: Any, value: int) -> Any:
        """`value` must be 2 or more, which the rules take for granted."""
        from torch._dynamo.source import ConstantSource
        from torch.fx.experimental.symbolic_shapes import DimDynamic

        symbol = self.env.create_symbol(value, ConstantSource(f"size{len(self.meanings)}"), DimDynamic.DYNAMIC)
        self.meanings[symbol] = meaning
        return self.env.create_symintnode(symbol, hint=value)

    def meaning_of(self, number: Any) -> Any:
        return self._translate(number.node.expr) if hasattr(number, "node") else number

    def assumptions(self) -> Iterator[Any]:
        asserted = (check for checks in self.env.deferred_runtime_asserts.values() for check in checks)
        guards: Any = (*self.env.guards, *asserted)
        return (self._translate(guard.expr) for guard in guards)

    def _translate(self, expression: Any) -> Any:
        return _interpret(expression, self.meanings)


def worked_out(number: Any, operands: Mapping[Any, Any]) -> Any:
    """One of torch's symbolic numbers, computed from a stand-in for each of its symbols."""
    return _interpret(number.node._expr, operands) if hasattr(number, "node") else number


def _interpret(expression: Any, operands: Any) -> Any:
    from torch.utils._sympy.interp import sympy_interp

    return sympy_interp(_python_arithmetic(), operands, expression)


@functools.cache
def _python_arithmetic() -> Any:
    from torch.utils._sympy.reference import PythonReferenceAnalysis

    # The inherited ones do not take every stand-in for a number.
    rounding = {"trunc": torch.sym_int, "floor": math.floor, "ceil": math.ceil, "round": round}
    methods = {
        f"{name}_to_int": staticmethod(functools.partial(_rounded, function)) for name, function in rounding.items()
    }
    return type("Arithmetic", (PythonReferenceAnalysis,), {"int_truediv": staticmethod(operator.truediv), **methods})


def _rounded(function: Any, number: Any, dtype: torch.dtype) -> Any:
    if isinstance(number, torch.fx.Proxy):
        return number.tracer.create_proxy("call_function", function, (number,), {})
    return function(number)


def backed_symbol(name: str) -> Any:
    """torch tells by a symbol's first letters whether it depends on data."""
    import sympy  # type: ignore[import-untyped]

    hash(symbol := sympy.Symbol(f"s({name})"))  # which it stores, and a trace must not see it do so
    return symbol


def symbol_of(number: Any) -> Any:
    return number.node._expr


def hint_of(number: Any) -> int:
    return (number.node.hint or 1) if isinstance(number, torch.SymInt) else number


def tensor_meta(tensor: Tensor) -> Any:
    """What FX's passes find in a node's meta. Asking about contiguity would assume things of symbolic sizes."""
    from torch.fx.passes.shape_prop import _extract_tensor_metadata

    return _extract_tensor_metadata(tensor, include_contiguity=False)


def outside_fake_mode() -> Any:
    from torch._subclasses.fake_tensor import unset_fake_temporarily

    return unset_fake_temporarily()


def in_fake_mode() -> bool:
    return _C._get_dispatch_mode(_C._TorchDispatchModeKey.FAKE) is not None


def is_data_dependent(error: Exception) -> bool:
    from torch._subclasses import fake_tensor

    return isinstance(error, fake_tensor.DataDependentOutputException | fake_tensor.DynamicOutputShapeException)
