"""Runs a function of the loop IR on tensors, as it stands after any of the passes for the CPU. Threads take turns."""

import functools
import itertools
import operator

import torch

from foregrad.backends import reference
from foregrad.ir import prims
from foregrad.ir.graph import Scalar
from foregrad.kernel import ir
from foregrad.tensor_types import to_torch_dtype

ON_INDICES = {
    **{"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.floordiv, "%": operator.mod},
    **{"<": operator.lt, "==": operator.eq, "&&": operator.and_, "min": min, "owner": operator.mod},
    "index": lambda vector: int(vector[0]),
}


def interpret(function, memory, threads=1):
    """`memory` has a flat tensor for each buffer. Any access outside one raises."""
    threads = min(threads, function.threads)
    run = Run(function, memory, torch.zeros(threads, function.scratch, dtype=torch.uint8).view(-1))
    for thread in range(threads):
        run.values = {ir.THREAD: thread, ir.THREADS: threads, ir.FINISHER: 0, ir.FINISHERS: 1}
        run.body(function.body)
    run.body(function.epilogue)


def apply(function, *operands):
    return reference.pointwise(f"prim.{function}", *operands)


class Run:
    def __init__(self, function, memory, scratch):
        self.lanes, self.memory, self.scratch, self.values = function.lanes, memory, scratch, {}

    def body(self, statements):
        for statement in statements:
            if all(map(self.value, getattr(statement, "when", ()))):
                getattr(self, f"do_{type(statement).__name__.lower()}")(*statement)

    def full(self, length, number, dtype):
        return torch.full((length,), number, dtype=to_torch_dtype(dtype.computed_in))

    def value(self, item):
        if isinstance(item, Scalar):
            return self.full(self.lanes, item.value, item.dtype)
        if not isinstance(item, ir.Op):
            return self.values[item] if isinstance(item, ir.Var) else item
        args = [*map(self.value, item.args)]
        if item.name in ON_INDICES:
            return ON_INDICES[item.name](*args)
        if item.name == "first_lanes":
            return torch.arange(self.lanes) < args[0]
        if item.name.startswith("reduce_"):
            return functools.reduce(functools.partial(apply, item.name[7:]), args[0]).expand(self.lanes)
        result = args[0] if item.name == "cast" else apply(item.name, *args)
        return result.to(to_torch_dtype(item.dtype)).to(to_torch_dtype(item.dtype.computed_in))

    def positions(self, place, offsets=None):
        start = getattr(place.memory, "offset", 0) + sum(self.value(factor) * stride for factor, stride in place.terms)
        positions = start + (torch.arange(self.value(place.lanes)) * place.step if offsets is None else offsets)
        assert positions.min() >= 0
        return positions

    def storage(self, place):
        return self.values[place.memory] if isinstance(place.memory, ir.Array) else self.memory[place.memory.value]

    def read(self, place):
        if isinstance(place, ir.Var):
            return self.values[place]
        positions, is_counter = self.positions(place), getattr(place.memory, "value", True) is None
        vector = self.full(self.lanes, 1, place.memory.dtype)  # so that a lane which ought to be masked shows
        vector[: len(positions)] = positions if is_counter else self.storage(place)[positions]
        return vector

    def write(self, place, vector):
        if isinstance(place, ir.Var):
            self.values[place] = vector
        else:
            storage, positions = self.storage(place), self.positions(place)
            storage[positions] = vector[: len(positions)].to(storage.dtype)

    def do_let(self, var, value):
        self.values[var] = self.value(value)

    def do_load(self, var, place, _):
        self.values[var] = self.read(place)

    do_finish = do_load

    def do_store(self, place, value, _):
        self.write(place, self.value(value))

    def do_declare(self, array, home):
        if home is None:
            self.values[array] = self.full(array.length, 1, array.dtype)
        else:
            data = self.scratch[self.value(home) :][: array.length * array.dtype.itemsize]
            self.values[array] = data.view(to_torch_dtype(array.dtype))

    def do_accumulator(self, total, function):
        length = total.length if isinstance(total, ir.Array) else self.lanes
        self.values[total] = self.full(length, prims.identity(function, total.dtype), total.dtype)

    def do_accumulate(self, into, function, value, _):
        old = self.read(into)
        self.write(into, apply(function, old, self.value(value).to(old.dtype)))

    def do_check(self, ok, error, _):
        apply("check", None, self.value(ok), error)

    def do_exclusive(self, key):
        pass

    def do_effect(self, name, args, _):
        assert name == "transpose"
        target, pitch, source, stride, rows, columns = map(self.value, args)
        row, column = torch.arange(rows)[:, None], torch.arange(columns)
        moved = self.storage(source)[self.positions(source, row * stride + column)]
        self.storage(target)[self.positions(target, column * pitch + row)] = moved

    def do_if(self, condition, body):
        self.body(body if self.value(condition) else ())

    def do_loop(self, ranges, body, *_):
        spans = (range(*map(self.value, span[1:])) for span in ranges)
        for counters in itertools.product(*spans):
            self.values |= zip((span.counter for span in ranges), counters, strict=True)
            self.body(body)
