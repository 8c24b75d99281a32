"""Tests an operator against what its schema, its shape rule and its derivatives claim."""

import itertools
import re
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from foregrad import torch_compat
from foregrad.errors import ForegradError
from foregrad.tensor_types import tensors_in
from foregrad.toolkit import check_derivatives, schemas, tables
from foregrad.toolkit import check_examples as examples
from foregrad.toolkit.check_derivatives import FORWARD, REVERSE
from foregrad.toolkit.check_examples import Example, copied, is_strided, run, tensors_by_name
from foregrad.toolkit.lookup import overloads_of
from foregrad.torch_compat import Operator, registry

_SCHEMA, _SHAPES, _LAYOUTS, _BODY = "schema", "shape rule", "layouts", "body"
_PARTS = (_SCHEMA, _SHAPES, _LAYOUTS, REVERSE, FORWARD)


def check(op: Any, /, *args: Any, derivatives: bool = True, **kwargs: Any) -> str:
    """Raises a `ForegradError` that lists what is wrong with an operator. Else it says what was checked.

    `op` is an overload, a packet, a `torch.library.custom_op` or a name like "myops::scale". The other arguments are
    an example call, and are left unchanged. Without any, examples are made from the schema.
    Pass `derivatives=False` if they are wrong on purpose, as a straight-through estimator's are.
    """
    reports = [_Report(overload) for overload in overloads_of(op)]
    with torch.random.fork_rng(devices=[]), torch.inference_mode(False), torch.no_grad(), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # those of examples that the user never wrote
        for report in reports:
            schema = torch_compat.schema_of(report.op)
            if not (args or kwargs):
                report.examine(examples.made_for(report.op), derivatives)
            elif len(args) > sum(not argument.kwarg_only for argument in schema.arguments):
                report.rejection = "it takes fewer positional arguments"
            elif repeated := schemas.given(schema, args, {}).keys() & kwargs.keys():
                report.rejection = f"{min(repeated)!r} is given twice"
            else:
                report.examine([schemas.given(schema, args, kwargs)], derivatives)
    rejected = [f"{report.op.name()}: {report.rejection}" for report in reports if not report.accepted]
    if len(rejected) == len(reports):
        what = "the example" if args or kwargs else "every example made from its schema"
        remedy = "Pass arguments that it takes, as in check(op, torch.randn(3, 4))."
        raise ForegradError("\n".join([f"The operator rejected {what}. {remedy}", *rejected]))
    if faulty := [report.failure() for report in reports if report.problems]:
        raise ForegradError("\n".join(faulty))
    for report in reports:
        if report.drops_tangents:
            warnings.warn(
                f"{report.op.name()} has no forward derivative, and torch.func.jvp silently gives zeros for it. "
                "With foregrad.ops.Library it can have one, and raises if it has none.",
                stacklevel=2,
            )
    return "\n".join(report.summary() for report in reports)


class _Report:
    def __init__(self, op: Operator) -> None:
        self.op, self.schema = op, torch_compat.schema_of(op)
        self.accepted, self.rejection = 0, ""
        self.checked: set[str] = set()
        self.problems: dict[str, str] = {}  # by their opening words, so that each is told once
        self.views_seen: dict[int, bool] = {}  # for each result that is declared a view, whether it ever was one
        self.drops_tangents = False
        self.loses_writes = False  # it returns another tensor for a written one, which autograd cannot record

    def examine(self, given: Iterable[Example], derivatives: bool) -> None:
        for example in given:
            arguments = copied(example)
            try:
                run(self.op, copied(arguments))
            except Exception as error:
                if not self.rejection:
                    self.rejection = f"{type(error).__name__}: {_first_line(error)} ({examples.describe(arguments)})"
                continue
            self.accepted += 1
            self._examine_layouts(arguments)
            if derivatives and not self.loses_writes:
                self._examine_derivatives(arguments, _differentiated(self.schema, example))
        # An operator like `reshape` copies where it must. Compilers see only the calls that it makes.
        for position, was_view in self.views_seen.items() if not torch_compat.is_composite(self.op) else ():
            if not was_view:
                names = " or ".join(map(repr, schemas.sources(self.schema, self.schema.returns[position])))
                result = examples.result_name(self.schema.returns, position)
                self._note(f"{result} is declared to alias {names}, but never shares its memory", None)

    def failure(self) -> str:
        count = f"{len(self.problems)} problem{'s' * (len(self.problems) > 1)}"
        return "\n".join([f"{self.schema} has {count}:", *(f"- {text}" for text in self.problems.values())])

    def summary(self) -> str:
        if not self.accepted:
            return f"{self.op.name()} was not checked: {self.rejection}"
        passed, others = ([part for part in _PARTS if (part in self.checked) is wanted] for wanted in (True, False))
        passed += [_BODY] * (_BODY in self.checked)
        text = f"{self.op.name()} passed on {self.accepted} example{'s' * (self.accepted > 1)}: {', '.join(passed)}."
        return f"{text} Not checked: {', '.join(others)}." if others else text

    def _note(self, problem: str, example: Example | None) -> None:
        kind = re.split(r" is wrong| raises|, and the kernel| \[| torch\.", problem)[0]
        self.problems.setdefault(kind, f"{problem}\n    with {examples.describe(example)}" if example else problem)

    def _examine_layouts(self, example: Example) -> None:
        plain, others = examples.layouts(example)
        expected = self._examine_call(plain)
        if expected is not None:
            self._examine_body(plain, expected)
        for other in others:
            outputs = self._examine_call(other)
            # Random numbers are drawn in the order of memory.
            if expected is None or outputs is None or torch.Tag.nondeterministic_seeded in self.op.tags:
                continue
            self.checked.add(_LAYOUTS)
            for (name, wanted), (_, actual) in zip(expected, outputs, strict=False):
                if not _is_close(actual, wanted):
                    self._note(f"{name} has other values than with contiguous arguments", other)

    def _examine_body(self, example: Example, outputs: list[tuple[str, Tensor]]) -> None:
        """A table's kernels run eagerly and its body when compiled, so the two must agree."""
        if not (body := tables.body_beside_kernels(self.op)):
            return
        try:
            results = [*tensors_in(body(copied(example)))]
        except Exception as error:
            return self._note(
                f"the body raises {type(error).__name__} where the kernel runs: {_first_line(error)}", example
            )
        self.checked.add(_BODY)
        for (name, actual), wanted in zip(outputs, results, strict=False):
            if not _is_close(actual, wanted):
                self._note(f"the body gives {name} other values than the kernel, and so will compiled code", example)

    def _examine_call(self, example: Example) -> list[tuple[str, Tensor]] | None:
        """Its outputs, or None if it refuses this layout."""
        arguments, before = copied(example), copied(example)
        versions = [torch_compat.version_of(tensor) for _, tensor in tensors_by_name(arguments)]
        try:
            results = run(self.op, arguments)
        except Exception:
            return None
        self.checked.add(_SCHEMA)
        for problem in itertools.chain(
            self._writes(arguments, before, versions),
            self._aliases(arguments, results),
            self._shapes(before, arguments, results),
        ):
            self._note(problem, example)
        return examples.outputs_by_name(self.op, arguments, results)

    def _writes(self, after: Example, before: Example, versions: list[int]) -> Iterator[str]:
        declared = schemas.written(self.schema)
        for (name, new), (_, old), version in zip(
            tensors_by_name(after), tensors_by_name(before), versions, strict=True
        ):
            is_changed, is_counted = not _is_same(new, old), torch_compat.version_of(new) != version
            if name not in declared and (is_changed or is_counted):
                yield f"it writes to {name!r}, which the schema does not declare. Declare it as Tensor(a!)"
            elif is_changed and not is_counted:
                yield f"it writes to {name!r} without bumping its version counter, so gradients can be silently wrong"

    def _aliases(self, example: Example, results: list[Any]) -> Iterator[str]:
        fresh: list[tuple[str, Tensor]] = []
        for position, (declared, item) in enumerate(zip(self.schema.returns, results, strict=True)):
            result, sources = examples.result_name(results, position), schemas.sources(self.schema, declared)
            for tensor in tensors_in(item):
                shared = [
                    (name, argument) for name, argument in tensors_by_name(example) if _share_memory(tensor, argument)
                ]
                for name, argument in shared:
                    if name not in sources:
                        yield f"{result} shares memory with {name!r}, which the schema does not declare. Return a clone"
                    elif not _share_versions(tensor, argument):
                        yield f"{result} is a view of {name!r} with a version counter of its own"
                if schemas.is_written(declared):
                    if not any(tensor is argument for name, argument in tensors_by_name(example) if name in sources):
                        self.loses_writes = True
                        yield f"{result} is declared to be {' or '.join(map(repr, sources))}, but is another tensor"
                elif sources and is_strided(tensor) and tensor.numel():
                    self.views_seen[position] = self.views_seen.get(position, False) or bool(shared)
                elif not sources and not shared:
                    for other in (name for name, earlier in fresh if _share_memory(tensor, earlier)):
                        yield f"{result} shares memory with {other}, which the schema does not declare"
                    fresh.append((result, tensor))

    def _shapes(self, before: Example, after: Example, results: list[Any]) -> Iterator[str]:
        mode = torch_compat.fake_mode()
        try:
            fakes = torch_compat.map_tensors(mode.from_tensor, before)
            with mode:
                predicted = examples.outputs_by_name(self.op, fakes, run(self.op, fakes))
        except Exception as error:
            if not (registry.lacks_shape_rule(error) or torch_compat.is_data_dependent(error)):
                yield f"the shape rule raises {type(error).__name__} where the kernel runs: {_first_line(error)}"
            return
        self.checked.add(_SHAPES)
        actual = examples.outputs_by_name(self.op, after, results)
        if len(predicted) != len(actual):
            yield f"the shape rule gives {len(predicted)} tensors, and the kernel {len(actual)}"
            return
        # The layout of an `out` that had to be resized is the kernel's choice.
        outs = [after.get(argument.name) for argument in self.schema.arguments if argument.is_out]
        for (name, real), (_, fake) in zip(actual, predicted, strict=True):
            for quality in ("dtype", "device", "layout", "shape")[: 3 if real.is_nested else 4]:
                if (claim := getattr(fake, quality)) != (truth := getattr(real, quality)):
                    claim, truth = (list(value) if quality == "shape" else value for value in (claim, truth))
                    yield f"the shape rule gives {name} the {quality} {claim}, and the kernel {truth}"
                    break
            else:
                is_promised = is_strided(real) and not any(real is out for out in tensors_in(outs))
                if is_promised and _telling_strides(fake) != _telling_strides(real):
                    claim, truth = list(fake.stride()), list(real.stride())
                    yield f"the shape rule gives {name} the strides {claim}, and the kernel {truth}"

    def _examine_derivatives(self, example: Example, wanted: set[str]) -> None:
        for verdict in check_derivatives.verdicts(self.op, example, wanted):
            if verdict.is_dropped:  # torch.library gives an author no way to mend this
                self.drops_tangents = True
                continue
            self.checked.add(verdict.part)
            if verdict.problem:
                self._note(f"the {verdict.part} {verdict.problem}", example)


def _differentiated(schema: Any, example: Example) -> set[str]:
    """The arguments that require grad, or all if none does."""
    marked = {name for name, tensor in tensors_by_name(example) if tensor.requires_grad}
    return marked or {argument.name for argument in schema.arguments if not argument.is_out}


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0][:300]


def _dense(tensor: Tensor) -> Tensor:
    if tensor.is_nested:
        return tensor.to_padded_tensor(0)
    return tensor.dequantize() if tensor.is_quantized else tensor.to_dense()


def _is_same(new: Tensor, old: Tensor) -> bool:
    if is_strided(old) and new.stride() != old.stride():
        return False
    new, old = _dense(new), _dense(old)
    return new.shape == old.shape and bool(((new == old) | ((new != new) & (old != old))).all())


def _is_close(actual: Tensor, expected: Tensor) -> bool:
    actual, expected = _dense(actual), _dense(expected)
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return False
    if not (expected.numel() and (expected.is_floating_point() or expected.is_complex())):
        return torch.equal(actual, expected)
    # Another layout may add in another order, and what cancels leaves an error the size of the terms.
    tolerance = torch.finfo(expected.dtype).eps ** 0.6
    actual, expected = (
        tensor.cpu().to(torch.complex128 if tensor.is_complex() else torch.float64) for tensor in (actual, expected)
    )
    scale = float(expected.abs().nan_to_num(0, 0, 0).mean())
    return torch.allclose(actual, expected, tolerance, tolerance * scale, equal_nan=True)


def _share_memory(first: Tensor, second: Tensor) -> bool:
    """By address, since a view taken through NumPy has a storage of its own."""
    if not (is_strided(first) and is_strided(second)) or first.device != second.device:
        return first is second
    one, other = first.untyped_storage(), second.untyped_storage()
    start = max(one.data_ptr(), other.data_ptr())
    return 0 < start < min(one.data_ptr() + one.nbytes(), other.data_ptr() + other.nbytes())


def _share_versions(view: Tensor, base: Tensor) -> bool:
    before = torch_compat.version_of(base)
    torch.autograd.graph.increment_version(view)
    return torch_compat.version_of(base) != before


def _telling_strides(tensor: Tensor) -> list[int]:
    return [stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size > 1 and tensor.numel()]
