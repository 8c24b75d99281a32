"""What autograd does with a C operator that states `.derivatives`, or writes to tensors that it does not return."""

import ast
import operator
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from foregrad import torch_compat
from foregrad.errors import suggestion
from foregrad.ir import python_text
from foregrad.toolkit.boxed import Kernel
from foregrad.torch_compat import dispatcher, registry

Formula = Callable[[Mapping[str, Any]], Any]

MAX_LENGTH = 2000
_ARITHMETIC = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv}


class Derivatives:
    """Reads "self: grad; other: alpha * grad". The formulas are interpreted, never executed."""

    def __init__(self, kernel: Kernel, namespace: str, operators: Collection[str]) -> None:
        self.kernel, self.namespace, self.operators = kernel, namespace, operators
        self.arguments = [argument.name for argument in kernel.schema.arguments]
        suffixes = [""] if len(kernel.homes) == 1 else range(len(kernel.homes))
        self.grads, self.results = ([f"{name}{suffix}" for suffix in suffixes] for name in ("grad", "result"))
        self.formulas: dict[str, Formula] = {}
        self.reads: dict[str, set[str]] = {}
        if kernel.written:
            raise kernel.error("an operator that writes to its arguments cannot have `.derivatives`.")
        if taken := {*self.arguments} & {*self.grads, *self.results}:
            raise kernel.error(f"`{taken.pop()}` has a meaning of its own in `.derivatives`. Rename the argument.")
        if len(kernel.derivatives) > MAX_LENGTH:
            raise kernel.error(f"`.derivatives` is longer than {MAX_LENGTH} characters.")
        tensors = [argument.name for argument in kernel.schema.arguments if "Tensor" in str(argument.type)]
        for part in filter(str.strip, kernel.derivatives.split(";")):
            name, _, text = map(str.strip, part.partition(":"))
            if name not in tensors:
                raise kernel.error(f"the derivative is for {name!r}, which is no tensor argument.")
            try:
                self.formulas[name] = self._read(
                    python_text.parse(text, mode="eval").body, self.reads.setdefault(name, set())
                )
            except (SyntaxError, RecursionError):
                raise kernel.error(f"the derivative {text!r} is not an expression.") from None

    def _read(self, node: ast.expr, reads: set[str]) -> Formula:
        match node:
            case ast.Constant(int() | float() | None as number):
                return lambda values: number
            case ast.Name(name):
                if name not in (known := (*self.arguments, *self.grads, *self.results)):
                    raise self.kernel.error(f"a derivative reads the unknown name {name!r}.{suggestion(name, known)}")
                reads.add(name)
                return operator.itemgetter(name)
            case ast.UnaryOp(ast.USub(), operand):
                negated = self._read(operand, reads)
                return lambda values: -negated(values)
            case ast.BinOp(left, sign, right) if type(sign) in _ARITHMETIC:
                a, b = self._read(left, reads), self._read(right, reads)
                return lambda values: _ARITHMETIC[type(sign)](a(values), b(values))
            case ast.Call(function, arguments, keywords) if all(keyword.arg for keyword in keywords):
                namespace, callee = self._callee(function)
                args = [self._read(argument, reads) for argument in arguments]
                kwargs = {str(keyword.arg): self._read(keyword.value, reads) for keyword in keywords}
                return lambda values: getattr(getattr(torch.ops, namespace), callee)(
                    *(arg(values) for arg in args), **{name: arg(values) for name, arg in kwargs.items()}
                )
        raise self.kernel.error(
            f"a derivative may have names, numbers, + - * / and calls of operators, but not `{ast.unparse(node)}`."
        )

    def _callee(self, node: ast.expr) -> tuple[str, str]:
        namespace, _, name = ast.unparse(node).rpartition(".")
        if not namespace and name in self.operators:
            return self.namespace, name
        namespace = namespace or self.namespace
        if f"{namespace}_{name}".isidentifier() and registry.is_operator(namespace, name):
            return namespace, name
        raise self.kernel.error(
            f"a derivative calls `{ast.unparse(node)}`, which is no operator.{suggestion(name, self.operators)} "
            "torch's own are written like `aten.mul`."
        )


def differentiating_kernel(op: torch_compat.Operator, derivatives: Derivatives) -> Callable[..., Any]:
    names, kernel = derivatives.arguments, derivatives.kernel
    positional = sum(not argument.kwarg_only for argument in kernel.schema.arguments)
    defaults = {argument.name: argument.default_value for argument in kernel.schema.arguments}

    def forward(ctx: Any, *args: Any) -> Any:
        with torch_compat.below_autograd():
            results = op(*args[:positional], **dict(zip(names[positional:], args[positional:], strict=True)))
        values = dict(zip(names, args, strict=True))
        values.update(zip(derivatives.results, results if isinstance(results, tuple) else [results], strict=True))
        wanted = [name for name, needed in zip(names, ctx.needs_input_grad, strict=True) if needed]
        read = [name for name in values if any(name in derivatives.reads.get(target, ()) for target in wanted)]
        ctx.tensor_names = [name for name in read if isinstance(values[name], Tensor)]
        ctx.others = {name: values[name] for name in read if name not in ctx.tensor_names}
        ctx.save_for_backward(*(values[name] for name in ctx.tensor_names))
        return results

    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        values = ctx.others | dict(
            zip((*ctx.tensor_names, *derivatives.grads), (*ctx.saved_tensors, *grads), strict=True)
        )
        wanted = [name for name, needed in zip(names, ctx.needs_input_grad, strict=True) if needed]
        if missing := [name for name in wanted if name not in derivatives.formulas]:
            raise NotImplementedError(f"{op.name()} states no derivative for `{missing[0]}` ({kernel.place}).")
        return tuple(derivatives.formulas[name](values) if name in wanted else None for name in names)

    title = "".join(map(str.title, kernel.schema.name.split("_")))
    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    function: Any = type(title, (torch.autograd.Function,), methods)

    def autograd(keys: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not _is_differentiated(op, args, kwargs):
            return _pass_on(op, keys, args, kwargs)
        return function.apply(*args, *(kwargs.get(name, defaults[name]) for name in names[len(args) :]))

    return autograd


def refusing_kernel(op: torch_compat.Operator) -> Callable[..., Any]:
    """Autograd sees a write only in a tensor that is returned, so a later backward could not tell that it is wrong."""

    def autograd(keys: Any, /, *args: Any, **kwargs: Any) -> Any:
        if _is_differentiated(op, args, kwargs):
            raise RuntimeError(
                f"{op.name()} writes to its arguments and has no derivative, but an argument requires grad. "
                "Call it under torch.no_grad(), or detach the argument."
            )
        return _pass_on(op, keys, args, kwargs)

    return autograd


def _pass_on(op: torch_compat.Operator, keys: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if dispatcher.are_plain_cpu_keys(keys):
        return dispatcher.call_cpu_kernel(op, *args, **kwargs)
    with torch_compat.below_autograd():
        return op(*args, **kwargs)


def _is_differentiated(op: torch_compat.Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    if torch_compat.in_forward_mode():
        tensors = (item for item in (*args, *kwargs.values()) if isinstance(item, Tensor))
        if any(forward_ad.unpack_dual(tensor).tangent is not None for tensor in tensors):
            raise NotImplementedError(f"{op.name()} has no forward-mode derivative.")
    return torch.is_grad_enabled() and dispatcher.any_requires_grad(*args, **kwargs)
