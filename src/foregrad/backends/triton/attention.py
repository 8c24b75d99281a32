"""Writes attention's launches: attention_kernels.py, with functions for one call's tensors and subgraphs."""

import math
from collections.abc import Sequence
from importlib import resources
from typing import Any

from foregrad.backends.gpu.launch import Launch
from foregrad.backends.triton.kernels import WARP, launch_of
from foregrad.backends.triton.render import EXACT, Triton
from foregrad.backends.triton.tiles import power_of_two_from
from foregrad.ir import prims
from foregrad.ir.graph import Graph, Scalar, Value
from foregrad.ir.schedule import LibraryCall, Schedule
from foregrad.ir.sizes import Size
from foregrad.ir.types import BOOL, FLOAT32, DType, Shape, TensorType, broadcast_strides, dense_strides
from foregrad.kernel import ir
from foregrad.kernel.ir import Buffer, Expression, Op, Place, Var
from foregrad.operators.attention import CHANGES, Numbers
from foregrad.passes.score_changes import bound_of_changes
from foregrad.passes.tile_functions import BLOCK

MIN_WIDTH = 16  # of `tl.dot`'s operands
MAX_BLOCK_BYTES, WARPS = 8192, 4  # so that a kernel fits the registers and the shared memory
_KERNELS = resources.files(__package__).joinpath("attention_kernels.py")
_POSITION = BATCH, HEAD, ROWS, COLUMNS = tuple(map(Var, ("batch", "head", "rows", "columns")))
SCORES, SLOPES, REACH = (Var(name, FLOAT32) for name in ("scores", "slopes", "reach"))


def launches(call: LibraryCall, schedule: Schedule) -> list[Launch]:
    return _Attention(call, schedule).launches()


def _real(number: float) -> Scalar:
    return Scalar(number, FLOAT32)


class _Functions:
    """Triton's functions of `given`, each of a few statements of the loop IR."""

    def __init__(self, schedule: Schedule, device: str) -> None:
        self.schedule, self.triton, self.statements = schedule, Triton(device), list[ir.Statement]()
        self.bodies: dict[str, list[str]] = {}  # by name and parameters

    def define(self, name: str, parameters: Sequence[Var], result: Any) -> None:
        """With the statements so far."""
        lines = [*self.triton.lines((*self.statements,)), f"return {self.triton.text(result)}"]
        self.bodies[f"{name}({''.join(f'{var.name}, ' for var in parameters)}given)"], self.statements = lines, []

    def definitions(self) -> list[str]:
        given = f"{', '.join(self.triton.parameters)}, batch, head = given"
        parts = (
            ("@triton.jit", f"def {head}:", *(f"    {x}" for x in (given, *body))) for head, body in self.bodies.items()
        )
        return [line for part in parts for line in part]

    def _buffer(self, tensor: Value, is_written: bool = False) -> Buffer:
        root, offset = self.schedule.views.get(tensor, (tensor, 0))
        return Buffer(root, tensor.type.dtype, offset, is_written)

    def matrix(self, name: str, tensor: Value, is_written: bool) -> None:
        batch, head, *strides = map(self.triton.stride, tensor.type.strides)
        address = f"{self.triton.pointer(self._buffer(tensor, is_written))} + batch * {batch} + head * {head}"
        self.define(name, (), ", ".join([address, *map(self.triton.text, tensor.type.shape[2:]), *strides]))

    def let(self, name: str, *args: Expression, dtype: DType = FLOAT32) -> Var:
        self.statements.append(ir.Let(var := Var(f"t{len(self.statements)}", dtype), Op(name, args, dtype)))
        return var

    def load(self, tensor: Value, shape: Shape) -> Var:
        strides = broadcast_strides(tensor.type, shape)
        terms = tuple((index, stride) for index, stride in zip(_POSITION, strides, strict=True) if stride)
        when = tuple(ir.below(_POSITION[dim], shape[dim]) for dim in (2, 3) if strides[dim])
        var = Var(f"t{len(self.statements)}", tensor.type.dtype)
        self.statements.append(ir.Load(var, Place(self._buffer(tensor), terms), when))
        return var

    def apply(self, body: Graph, tiles: Sequence[Var], operands: Sequence[Value], shape: Shape) -> Var:
        known = dict(zip(body.inputs, (*tiles, *(self.load(tensor, shape) for tensor in operands)), strict=True))
        for node in body.nodes:
            name = "cast" if node.op == prims.COPY else node.op.removeprefix("prim.")
            known[node.output] = self.let(name, *(known.get(x, x) for x in node.args), dtype=node.output.type.dtype)
        return known[body.outputs[0]]


class _Attention(_Functions):
    def __init__(self, call: LibraryCall, schedule: Schedule) -> None:
        self.query, self.key, self.value, self.mask, self.keep, *self.rest, numbers, self.is_safe = call.kwargs["args"]
        super().__init__(schedule, self.query.type.device)
        self.call, self.changes, self.numbers = call, call.kwargs[CHANGES], Numbers(*numbers)
        self.shape = (*self.query.type.shape[:3], self.key.type.shape[2])
        self.width = max(MIN_WIDTH, power_of_two_from(max(self.query.type.shape[3], self.value.type.shape[3])))
        self.block = min(BLOCK, MAX_BLOCK_BYTES // (self.width * self.query.type.dtype.itemsize))
        self.blocks, self.bounded = (
            (*self.shape[:2], *(ir.ceil_divide(length, block) for length in self.shape[2:]))
            for block in (self.block, BLOCK)
        )
        self.has_grad_scores = bool(self.rest and call.outputs[3])
        self.is_computed = type(self.mask) is tuple
        mask = self.mask[0].outputs[0] if self.is_computed else self.mask
        self.is_filled = bool(mask) and mask.type.dtype == BOOL
        self.scale = self.numbers.query * self.numbers.key * self.numbers.scores

    def launches(self) -> list[Launch]:
        self._define_matrices()
        self._define_tile_functions()
        (batch, heads, queries, keys), (by_query, by_key, by_scores, *_) = self.blocks, self.numbers
        constants: dict[str, Any] = {"BLOCK": self.block, "PARTS": BLOCK // self.block, "WIDTH": self.width}
        constants |= {"STAGES": 4 // self.query.type.dtype.itemsize, "SCALE": self.scale}
        constants |= {"QUERY_FACTOR": by_key * by_scores, "KEY_FACTOR": by_query * by_scores}
        constants |= {"IS_SAFE": self.is_safe, "HAS_GRAD_SCORES": self.has_grad_scores}
        grids = {"forward": queries}
        if self.rest:
            wanted = self.call.outputs
            grids = {"by_queries": queries} if wanted[0] or wanted[3] else {}
            grids |= {"by_keys": keys} if wanted[1] or wanted[2] else {}
        grids = {"survey": queries + keys} | grids
        texts = {size: self.triton.text(size) for size in (heads, *grids.values())}  # which may add parameters
        shared = [f"{name} = tl.constexpr({number!r})" for name, number in constants.items()]
        shared += [EXACT, _KERNELS.read_text(), *self.definitions()]

        def launch(kernel: str, count: Size) -> Launch:
            given = f"({', '.join(self.triton.parameters)}, matrix // {texts[heads]}, matrix % {texts[heads]})"
            arguments = f"program % {texts[count]}, {given}" + f", {bool(self.rest)}" * (kernel == "survey")
            body = [
                "program = tl.program_id(0).to(INDEX)",
                f"matrix = program // {texts[count]}",
                f"{kernel}({arguments})",
            ]
            source = self.triton.module(name := f"foregrad_attention_{kernel}", shared, body)
            return launch_of(self.triton, source, name, WARPS * WARP, (batch * heads * count, 1))

        return [launch(kernel, count) for kernel, count in grids.items()]

    def _scratch(self, *sizes: Size) -> Value:
        shape = (*self.shape[:2], *sizes)
        return Value(TensorType(shape, dense_strides(shape), FLOAT32, self.triton.device))

    def _define_matrices(self) -> None:
        tensors = self.query, self.key, self.value, *self.rest
        for name, tensor in zip(("query", "key", "value", "out", "statistics", "grad_out"), tensors, strict=False):
            self.matrix(name, tensor, False)
        written = {"of_queries": (self.blocks[2], 2), "of_keys": (self.blocks[3], 1)}
        results = {"out": (self.shape[2], self.value.type.shape[3]), "statistics": (self.shape[2], 2)}
        if self.rest:
            written["deltas"] = self.shape[2], 1
            results = {f"grad_{name}": getattr(self, name).type.shape[2:] for name in ("query", "key", "value")}
            results |= {"grad_scores": self.shape[2:]} if self.has_grad_scores else {}
        given = dict(zip(results, self.call.outputs, strict=False))
        for name, sizes in (written | results).items():
            self.matrix(name, given.get(name) or self._scratch(*sizes), True)

    def _mask(self) -> Var:
        return (
            self.apply(self.mask[0], (), self.mask[1], self.shape)
            if self.is_computed
            else self.load(self.mask, self.shape)
        )

    def _changed(self, position: int, *tiles: Var) -> Var:
        if position >= len(self.changes):
            return tiles[-1]
        body, operands, _ = self.changes[position]
        return self.apply(body, tiles, operands, self.shape)

    def _define_tile_functions(self) -> None:
        scores, fill = self._changed(0, SCORES), _real(self.numbers.fill)
        if self.mask:
            scores = (
                self.let("where", self._mask(), fill, scores)
                if self.is_filled
                else self.let("add", scores, self._mask())
            )
        self.define("masked", (SCORES, ROWS, COLUMNS), scores)

        slopes = self.let("where", self._mask(), _real(0.0), SLOPES) if self.is_filled else SLOPES
        self.define("unmasked", (SCORES, SLOPES, ROWS, COLUMNS), self._changed(1, SCORES, slopes))

        kept = SCORES
        if self.keep:
            factor = self.let("where", self.load(self.keep, self.shape), _real(self.numbers.kept), _real(0.0))
            kept = self.let("mul", SCORES, factor)
        self.define("dropped", (SCORES, ROWS, COLUMNS), kept)
        self.define("highest_score", (REACH, ROWS, COLUMNS), self._highest_score())

    def _highest_score(self) -> Expression:
        """In each block, given the product of the norms of its queries and keys. NaN has a block visited."""
        bound = bound_of_changes(self.changes, self.is_filled)
        if not (self.is_computed and bound) or self.has_grad_scores:
            return _real(math.nan)
        slope, offset = bound
        top = self.let("add", self.let("mul", REACH, _real(slope * abs(self.scale) * 1.01)), _real(offset))
        if not self.is_filled:
            return self.let("add", self.load(self.mask[3], self.bounded), top)
        is_hidden = self.let("eq", self.load(self.mask[2], self.bounded), _real(1.0), dtype=BOOL)
        fill = self.let("where", is_hidden, _real(self.numbers.fill), _real(math.nan))
        return self.let("add", fill, self.let("mul", top, _real(0.0)))
