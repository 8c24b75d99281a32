"""The kernels that stand between autograd and an operator registered from Python."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from foregrad import torch_compat
from foregrad.errors import ForegradError
from foregrad.tensor_types import tensors_in
from foregrad.toolkit import schemas
from foregrad.torch_compat import Operator, dispatcher, tree_flatten, tree_unflatten

Kernel = Callable[..., Any]


class MissingDerivative(ForegradError, NotImplementedError):
    """An operator is differentiated in a way that it has no rule for."""


class Rules(NamedTuple):
    backward: Kernel | None = None
    setup_context: Kernel | None = None
    jvp: Kernel | None = None


def versioned(op: Operator, kernel: Kernel | None = None) -> Kernel:
    """Counts a new version of each written argument, which a write through raw memory would not. Then it calls
    `kernel`, or with None takes the call's dispatch keys first and passes the call on."""
    schema = torch_compat.schema_of(op)
    names = schemas.written(schema)
    # Views that the kernel takes share their base's counter only while torch's own counting is on.
    has_views = any(result.alias_info and not schemas.is_written(result) for result in schema.returns)
    counted_once = contextlib.nullcontext if has_views else torch_compat.below_autograd

    def count(args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        arguments = schemas.given(schema, args, kwargs)
        torch.autograd.graph.increment_version(list(tensors_in([arguments.get(name) for name in names])))

    def before_kernel(*args: Any, **kwargs: Any) -> Any:
        assert kernel
        count(args, kwargs)
        return kernel(*args, **kwargs)

    def passing_on(keys: Any, /, *args: Any, **kwargs: Any) -> Any:
        count(args, kwargs)
        with counted_once():
            return dispatcher.call_after_versioning(op, keys, args, kwargs)

    return torch_compat.hidden_from_dynamo(before_kernel if kernel else passing_on)


def recorded(op: Operator, rules: Rules) -> Kernel:
    """The Autograd kernel. It records a node even with no rules, so that differentiating raises."""
    function = type(op.name().replace("::", "_").replace(".", "_"), (_Node,), {})

    def kernel(keys: Any, /, *args: Any, **kwargs: Any) -> Any:
        is_recorded = torch.is_grad_enabled() and dispatcher.any_requires_grad(*args, **kwargs)
        if is_recorded or torch_compat.in_forward_mode():
            return _Call(op, rules, keys).apply(function, args, kwargs)
        return dispatcher.call_after_autograd(op, keys, args, kwargs)

    return torch_compat.hidden_from_dynamo(kernel)


class _Call:
    """Translates between a schema's nested arguments and a Function's flat ones.

    Its outputs are the results, and then each written argument that is not one: that has a new history too.
    """

    def __init__(self, op: Operator, rules: Rules, keys: Any) -> None:
        self.op, self.rules, self.keys, self.schema = op, rules, keys, torch_compat.schema_of(op)
        self.modes = torch.is_grad_enabled(), dispatcher.is_forward_grad_enabled()
        self.written = schemas.written(self.schema)
        self.before: dict[str, Any] = {}

    def apply(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        arguments = torch_compat.bind(str(self.op), args, kwargs)
        for name in self.written:
            if self.modes[0] and any(map(_is_trained_leaf, tensors_in(arguments[name]))):
                raise ForegradError(
                    f"{self.op.name()} writes to {name!r}, which is a leaf that requires grad, or a view of one. "
                    "Pass a clone, or call it under torch.no_grad()."
                )
            if self.rules.setup_context:  # a derivative is a function of the values that the call was given
                self.before[name] = torch_compat.map_tensors(Tensor.clone, arguments[name])
        self.names, self.positional = list(arguments), len(args)
        self.keywords = list(kwargs)
        leaves, self.inputs = tree_flatten(list(arguments.values()))
        self.lengths = [len(item) if isinstance(item, list) else None for item in arguments.values()]
        flat = dispatcher.apply_at_this_level(function, self, *leaves)
        return _one_or_all(tree_unflatten(flat, self.outputs)[: len(self.schema.returns)])

    def forward(self, ctx: Any, leaves: Sequence[Any]) -> tuple[Any, ...]:
        arguments = dict(zip(self.names, tree_unflatten(leaves, self.inputs), strict=True))
        args, kwargs = list(arguments.values())[: self.positional], {name: arguments[name] for name in self.keywords}
        with contextlib.ExitStack() as modes:
            if torch_compat.in_func_transform():  # a Function turns both off, but outer levels have yet to record
                modes.enter_context(torch.set_grad_enabled(self.modes[0]))
                modes.enter_context(dispatcher.forward_grad_mode(self.modes[1]))
            outputs = schemas.results_of(self.schema, dispatcher.call_after_autograd(self.op, self.keys, args, kwargs))
        returned = {name for result in self.schema.returns for name in schemas.sources(self.schema, result)}
        outputs += [arguments[name] for name in self.written if name not in returned]
        dirty = {id(tensor): tensor for name in self.written for tensor in tensors_in(arguments[name])}
        if dirty.keys() - {*map(id, tensors_in(outputs))}:
            raise ForegradError(f"The kernel of {self.op.name()} must return the very argument that it writes to.")
        ctx.mark_dirty(*dirty.values())
        if self.rules.setup_context:
            self.rules.setup_context(ctx, tuple((arguments | self.before).values()), _one_or_all(outputs))
        self.before = {}
        flat, self.outputs = tree_flatten(outputs)
        positions = {id(leaf): position for position, leaf in enumerate(leaves) if id(leaf) in dirty}
        self.overwrites = [positions.get(id(output)) for output in flat]
        return tuple(flat)

    def backward(self, ctx: Any, grads: Sequence[Any]) -> list[Any]:
        if not self.rules.backward:
            raise MissingDerivative(
                f"{self.op.name()} has no backward. Register one with Library.backward, or detach its arguments."
            )
        needs, ctx.needs_input_grad = (
            ctx.needs_input_grad,
            tuple(tree_unflatten(ctx.needs_input_grad[1:], self.inputs)),
        )
        try:
            returned = self.rules.backward(ctx, *tree_unflatten(grads, self.outputs))
        finally:
            ctx.needs_input_grad = needs
        items = list(returned) if isinstance(returned, tuple) else [returned]
        tensors = [at for at, argument in enumerate(self.schema.arguments) if "Tensor" in str(argument.type)]
        if not tensors[-1] < len(items) <= len(self.names):
            raise ForegradError(
                f"The backward of {self.op.name()} returned {len(items)} gradients. Return a tuple with a gradient "
                f"or None for each of: {', '.join(self.names[: tensors[-1] + 1])}."
            )
        items += [None] * (len(self.names) - len(items))
        flat: list[Any] = []
        for name, length, item in zip(self.names, self.lengths, items, strict=True):
            if length is not None and item is not None and (isinstance(item, Tensor) or len(item) != length):
                raise ForegradError(f"The backward of {self.op.name()} must give {name!r} a list of {length}, or None.")
            flat += [item] if length is None else item or [None] * length
        return flat

    def jvp(self, ctx: Any, tangents: Sequence[Any]) -> tuple[Any, ...]:
        if not self.rules.jvp:
            raise MissingDerivative(
                f"{self.op.name()} has no forward derivative. Pass jvp= to Library.backward, or use reverse mode."
            )
        if dispatcher.forward_mode_depth() > 1:  # torch would run the rule with the outer level off, and give zeros
            raise MissingDerivative(
                f"{self.op.name()} does not support forward mode inside forward mode. Use jacfwd(jacrev(f))."
            )
        nested = tree_unflatten(tangents, self.inputs)
        flat = tree_flatten([self.rules.jvp(ctx, *nested)])[0]
        if len(flat) != len(self.overwrites):
            raise ForegradError(
                f"The jvp of {self.op.name()} returned {len(flat)} tangents. Return {len(self.overwrites)}."
            )
        # The tangent of a written argument is written too. A result may be another's old tangent, so copy first.
        if any(position is not None for position in self.overwrites):
            flat = torch_compat.map_tensors(Tensor.clone, flat)
        return tuple(
            new if position is None or new is None or tangents[position] is None else tangents[position].copy_(new)
            for position, new in zip(self.overwrites, flat, strict=True)
        )


class _Node(dispatcher.SingleLevelFunction):
    @staticmethod
    def forward(ctx: Any, call: _Call, *leaves: Any) -> Any:
        ctx.foregrad_call = call
        return call.forward(ctx, leaves)

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        return None, *ctx.foregrad_call.backward(ctx, grads)

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Any) -> Any:
        return ctx.foregrad_call.jvp(ctx, tangents)


def _is_trained_leaf(tensor: Tensor) -> bool:
    base = torch_compat.base_of(tensor)
    return tensor.requires_grad and (tensor if base is None else base).is_leaf


def _one_or_all(items: list[Any]) -> Any:
    return tuple(items) if len(items) > 1 else next(iter(items), None)
