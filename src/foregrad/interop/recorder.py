"""Writes the ATen calls that are made on fake tensors into an FX graph."""

import contextlib
import linecache
import operator
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, fx

from foregrad import torch_compat
from foregrad.capture import repeats
from foregrad.capture.operators import facts_of
from foregrad.capture.shapes import corrected
from foregrad.capture.symbols import SMALLEST, Symbols
from foregrad.ir import sizes
from foregrad.ir.graph import Source
from foregrad.ir.sizes import Formula
from foregrad.ir.types import TensorType
from foregrad.symbolic import SYMBOLIC, from_torch, to_torch
from foregrad.tensor_types import allocate, from_torch_dtype, type_of

Decompositions = Mapping[Any, Callable[..., Any]]
_SYMBOLIC_FUNCTIONS = {"float": torch.sym_float, "max": torch.sym_max, "min": torch.sym_min}
repeats.register_for_fx()


class Fakes:
    """A fake mode whose symbols stand for a trace's. Whatever is assumed of them ends up in `conditions`."""

    def __init__(self, symbols: Symbols) -> None:
        self.symbols, self.fake = symbols, torch_compat.SymbolicFakeMode()
        self.mode, self.stand_ins, self.assumed = self.fake.mode, dict[str, Any](), list[Formula]()
        self.mode.allow_non_fake_inputs = True
        with symbols.sending(self.assumed.append):
            for name in [name for name in symbols.readings if name not in symbols.replacements | symbols.in_state]:
                symbol = symbols.atom(name, type(symbols.values[name]))
                if symbol.kind is int and symbol >= SMALLEST:
                    self.stand_ins[name] = self.fake.size_for(to_torch(symbol), symbols.values[name])
                else:
                    self.stand_ins[name] = sizes.pin(symbol)

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        dispatcher = torch_compat.taking_symbolic_sizes if self.symbols.has_integers else contextlib.nullcontext
        with self.mode, dispatcher(), torch.inference_mode(False), torch.no_grad(), torch_compat.no_autocast():
            yield

    def number(self, item: Any) -> Any:
        return sizes.evaluate(item, _SYMBOLIC_FUNCTIONS | self.stand_ins)

    def tensor(self, type: TensorType) -> Tensor:
        return allocate(self.number(type))

    def meaning_of(self, number: Any) -> Any:
        with self.symbols.sending(self.assumed.append):
            return from_torch(self.fake.meaning_of(number))

    def type_of(self, fake: Tensor) -> TensorType:
        shape, strides = (tuple(map(self.meaning_of, numbers)) for numbers in (fake.shape, fake.stride()))
        return TensorType(shape, strides, from_torch_dtype(fake.dtype), str(fake.device))

    def conditions(self) -> list[Formula]:
        with self.symbols.sending(self.assumed.append):
            for assumption in self.fake.assumptions():
                bool(assumption)  # asking is assuming
        return [*dict.fromkeys(self.assumed)]

    def annotate(self, module: fx.GraphModule) -> None:
        """Works out `meta["val"]` again, in a graph that someone has edited."""
        with self.active():
            inputs = [node.meta["val"] for node in module.graph.find_nodes(op="placeholder")]
            interpreter = _Interpreter(module, garbage_collect_values=False)
            interpreter.run(*inputs, enable_io_processing=False)
        for node, value in interpreter.env.items():
            if node.op.startswith("call"):
                _describe(node, value)


class _Interpreter(fx.Interpreter):
    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        return corrected(target, args, target(*args, **kwargs))


class Recorder(torch_compat.DispatchMode):
    def __init__(self, fakes: Fakes, decompositions: Decompositions) -> None:
        super().__init__()
        self.fakes, self.decompositions = fakes, decompositions
        self.graph, self.root = fx.Graph(), torch.nn.Module()
        self.meta: dict[str, Any] = {}  # for the nodes that come next
        self.nodes: dict[Any, fx.Node] = {}  # by the identity of a tensor, or the text of a number
        self.proxies: dict[Any, fx.Proxy] = {}  # for each symbol

    def placeholder(self, name: str, value: Any) -> fx.Node:
        return self._track(self.graph.placeholder(name), value)

    def bind_symbol(self, node: fx.Node) -> None:
        proxy = fx.Proxy(node, fx.proxy.GraphAppendingTracer(self.graph))
        self.proxies.setdefault(torch_compat.symbol_of(node.meta["val"]), proxy)

    def constant(self, real: Tensor) -> Tensor:
        name = f"_tensor_constant{len([*self.root.named_buffers(remove_duplicate=False)])}"
        self.root.register_buffer(name, real)
        with torch_compat.only_mode(self.fakes.mode):
            fake = self.fakes.tensor(type_of(real))
        self._track(self.graph.create_node("get_attr", name), fake)
        return fake

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op.namespace == "prim":  # it asks a fake tensor for its device
            return op(*args, **kwargs)
        with self:
            if op in self.decompositions and (result := self.decompositions[op](*args, **kwargs)) is not NotImplemented:
                return result
            if facts_of(op).is_composite:
                return torch_compat.call_composite(op, args, kwargs)
        if op is torch.ops.aten.lift_fresh.default:
            op = torch.ops.aten.lift_fresh_copy.default
        args = torch_compat.map_tensors(lambda item: item if id(item) in self.nodes else self.constant(item), args)
        return self.call(op, args, kwargs, corrected(op, args, op(*args, **kwargs))).meta["val"]

    def call(self, target: Any, args: Any, kwargs: Mapping[str, Any], result: Any) -> fx.Node:
        name = getattr(target, "overloadpacket", target).__name__
        operands = self.argument(tuple(args)), {key: self.argument(item) for key, item in kwargs.items()}
        return self._track(self.graph.create_node("call_function", target, *operands, name=name), result)

    def argument(self, item: Any) -> Any:
        if isinstance(item, Tensor):
            return self.nodes[id(item)]
        if isinstance(item, SYMBOLIC):
            return self._number(item)
        if isinstance(item, list | tuple):
            return (tuple if type(item) is tuple else list)(map(self.argument, item))
        return item

    def _number(self, number: Any) -> Any:
        if str(number) not in self.nodes:
            result = torch_compat.worked_out(number, self.proxies)
            if not isinstance(result, fx.Proxy):
                return result
            self._evaluate(result.node)
            self.nodes[str(number)] = result.node
        return self.nodes[str(number)]

    def _evaluate(self, node: Any) -> Any:
        if "val" not in node.meta:
            node.meta = {**self.meta, "val": node.target(*fx.map_arg(node.args, self._evaluate))}
        return node.meta["val"]

    def _track(self, node: fx.Node, value: Any) -> fx.Node:
        node.meta = dict(self.meta)
        _describe(node, value)
        if isinstance(value, Tensor):
            self.nodes[id(value)] = node
        elif isinstance(value, list | tuple):
            for position, part in enumerate(value):
                if isinstance(part, Tensor | list | tuple):
                    self._track(self.graph.call_function(operator.getitem, (node, position)), part)
        return node


def _describe(node: fx.Node, value: Any) -> None:
    node.meta["val"] = value
    if isinstance(value, Tensor) and value.layout == torch.strided:
        node.meta["tensor_meta"] = torch_compat.tensor_meta(value)


def stack_trace(source: Source) -> str:
    code = linecache.getline(source.file, source.line).strip()
    return f'  File "{source.file}", line {source.line}, in forward\n    {code}\n'
