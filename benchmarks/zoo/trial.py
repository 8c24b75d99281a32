"""Trains one model for two steps, eagerly and compiled, and compares them."""

import copy
import statistics
import time
import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

import foregrad
from foregrad.backends.program import Program
from foregrad.runtime import usage
from zoo import Builder, Specimen
from zoo.kinks import ever_nearer

ENTRIES: dict[str, Callable[..., Any]] = {
    "compile": foregrad.compile,
    "backend": lambda model, options: torch.compile(model, backend="foregrad", options=options),
}
NOT_BUILT, RIGHT, WRONG, RAISES, AS_DYNAMO = "not built", "right", "wrong", "raises", "fails with Dynamo alone"
TOLERANCE, NUDGES = 2e-3, 6  # of a tensor's norm, beyond twice the most that so many nudges, or float64, move eager's
ROUNDS = 5


@dataclass
class Outcome:
    status: str
    detail: str = ""
    fallbacks: list[str] = field(default_factory=list)
    recompiles: list[str] = field(default_factory=list)
    outside: float = 0.0  # the share of the forward's time that is not in compiled calls. The backward is divided alike
    left_to_aten: dict[str, float] = field(default_factory=dict)  # with its share of the kernels' time, if profiled
    compile_s: float = 0.0
    step_ms: dict[str, float] = field(default_factory=dict)


def describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"


def _step(specimen: Specimen, model: nn.Module, batch: tuple[Any, ...]) -> Tensor:
    model.zero_grad()
    (loss := specimen.loss(model, *batch)).backward()
    return loss.detach()


def _observe(specimen: Specimen, model: nn.Module, batches: list[Any]) -> dict[str, Tensor | None]:
    seen: dict[str, Tensor | None] = {}
    for number, batch in enumerate(batches):
        torch.manual_seed(number)
        np.random.seed(number)
        seen[f"loss {number}"] = _step(specimen, model, copy.deepcopy(batch))
        original = getattr(model, "_orig_mod", model)
        seen |= {f"{name}.grad {number}": parameter.grad for name, parameter in original.named_parameters()}
        seen |= {f"{name} {number}": buffer.clone() for name, buffer in original.named_buffers()}
    return seen


def _nudged(specimen: Specimen, batches: list[Any], seed: int) -> dict[str, Tensor | None]:
    """Eager's results once each weight has moved by about its last bit, which can flip a ReLU as rounding does."""
    model, generator = copy.deepcopy(specimen.model), torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for weight in model.parameters():
            weight.mul_(1 + 2**-24 * torch.randn(weight.shape, generator=generator))
    return _observe(specimen, model, batches)


def _in_float64(specimen: Specimen, batches: list[Any]) -> dict[str, Tensor | None]:
    def widened(tensor: Tensor) -> Tensor:
        return tensor.double() if tensor.is_floating_point() else tensor

    try:
        return _observe(specimen, copy.deepcopy(specimen.model).double(), tree_map_only(Tensor, widened, batches))
    except Exception:
        return {}


def _plain(tensor: Tensor) -> Tensor:
    return tensor.detach().to_dense().double().nan_to_num(7, 8, 9)


def _difference(want: dict[str, Any], got: dict[str, Any], others: Sequence[dict[str, Any]] = ()) -> str:
    """A gradient that should be zero holds only rounding, so each is also allowed a millionth of the largest.

    `others` are runs of eager that differ from `want` only by rounding.
    """
    largest = max(float(x.nan_to_num().norm()) for name, x in want.items() if ".grad" in name and x is not None)
    for name, expected in want.items():
        if expected is None or got[name] is None:
            if expected is not got[name]:
                return f"only one has {name}"
            continue
        expected, actual = _plain(expected), _plain(got[name])
        allowed = TOLERANCE * expected.norm() + 1e-6 * largest * (".grad" in name)
        allowed += 2 * max(((expected - _plain(other[name])).norm() for other in others if other), default=0)
        if (error := (expected - actual).norm()) > allowed:
            return f"{name} is off by {error:.2g} of {expected.norm():.2g}"
    return ""


def _verdict(specimen: Specimen, batches: list[Any], want: dict[str, Any], got: dict[str, Any]) -> tuple[str, str]:
    if not _difference(want, got):
        return RIGHT, ""
    others = [*(_nudged(specimen, batches, seed) for seed in range(NUDGES)), _in_float64(specimen, batches)]
    if not (difference := _difference(want, got, others)):
        return RIGHT, ""

    def distance(seen: dict[str, Any]) -> float:
        return sum(float((_plain(x) - _plain(got[name])).norm()) ** 2 for name, x in seen.items() if name in both)

    both = {name for name, x in want.items() if x is not None and got[name] is not None}
    for count, flipped in ever_nearer(lambda: _observe(specimen, copy.deepcopy(specimen.model), batches), distance):
        if not _difference(flipped, got):
            return RIGHT, f"once {count} ReLU inputs that are next to zero have changed their sign in eager"
    return WRONG, difference


def _behind_dynamo_alone(specimen: Specimen, batches: list[Any]) -> dict[str, Tensor | None] | None:
    torch.compiler.reset()
    try:
        return _observe(specimen, torch.compile(copy.deepcopy(specimen.model), backend="eager"), batches)
    except Exception:
        return None


def _milliseconds(specimen: Specimen, models: dict[str, Any], batch: Any) -> dict[str, float]:
    """Interleaved, after a round that is not timed."""
    samples: dict[str, list[float]] = {name: [] for name in models}
    for _ in range(ROUNDS + 1):
        for name, model in models.items():
            start = time.perf_counter()
            _step(specimen, model, batch)
            samples[name].append(1e3 * (time.perf_counter() - start))
    return {name: statistics.median(times[1:]) for name, times in samples.items()}


def _share_outside(specimen: Specimen, compiled: nn.Module, batch: Any) -> float:
    usage.current, start = (used := usage.Usage()), time.perf_counter()
    loss = specimen.loss(compiled, *batch)
    share = 1 - used.seconds[usage.CALLS] / (time.perf_counter() - start - used.seconds[usage.COMPILING])
    loss.backward()
    return share


@torch._dynamo.config.patch(use_numpy_random_stream=True)  # or Dynamo draws other numbers than NumPy would
def trial(build: Builder, entry: str, is_realistic: bool, profile: bool, with_inductor: bool) -> Outcome:
    torch.manual_seed(0)
    try:
        specimen = build(is_realistic)
        batches = [specimen.batch(variant) for variant in range(1 if is_realistic else 2)]
        want = _observe(specimen, eager := copy.deepcopy(specimen.model.train()), batches)
    except Exception as error:
        return Outcome(NOT_BUILT, describe(error))
    usage.current, programs, link = (used := usage.Usage()), list[Program](), Program.link
    with (
        warnings.catch_warnings(record=True) as caught,
        mock.patch.object(Program, "link", lambda self, *args: programs.append(self) or link(self, *args)),
    ):
        warnings.simplefilter("always")
        try:
            compiled = ENTRIES[entry](copy.deepcopy(specimen.model), options={"profile": profile})
            got = _observe(specimen, compiled, batches)
        except Exception as error:
            return Outcome(RAISES if _behind_dynamo_alone(specimen, batches) else AS_DYNAMO, describe(error))
    status, detail = _verdict(specimen, batches, want, got)
    if status == WRONG and entry == "backend" and not _difference(_behind_dynamo_alone(specimen, batches) or want, got):
        return Outcome(AS_DYNAMO, detail)
    outcome = Outcome(status, detail, compile_s=used.seconds[usage.COMPILING])
    outcome.fallbacks = [describe(each.message) for each in caught if each.category is foregrad.FallbackWarning]
    outcome.recompiles = [" ".join(reason.split())[:300] for function in used.calls for reason in function.history]
    outcome.left_to_aten = {name: 0.0 for program in programs for name, _ in program.operators.values()}
    models = {"eager": eager, "foregrad": compiled}
    models |= {"inductor": torch.compile(copy.deepcopy(specimen.model))} if with_inductor else {}
    outcome.step_ms = _milliseconds(specimen, models, batches[-1])
    foregrad.kernel_times()
    outcome.outside = statistics.median(_share_outside(specimen, compiled, batches[-1]) for _ in range(3))
    if rows := foregrad.kernel_times():
        shares, total = Counter[str](), sum(row.seconds for row in rows)
        for row in (row for row in rows if row.kernel.startswith("aten")):
            shares[row.kernel.partition("[")[0]] += row.seconds / total  # type: ignore[assignment]
        outcome.left_to_aten = dict(shares)
    return outcome
