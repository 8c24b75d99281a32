"""The process in which measurements are taken: ``worker.py REQUEST_AS_JSON ANSWER_FILE``.

The answer maps each backend to its readings, or to its failure. bench.py describes the method.
"""

import contextlib
import copy
import functools
import gc
import importlib
import itertools
import json
import logging
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch._dynamo
import whole_step
from machine import read_memory_mib, reset_peak_memory
from more_workloads import MORE_WORKLOADS
from other_models import OTHER_MODELS
from workloads import WORKLOADS, Built, Loss, burgers_residual, deep_llama

Step = Callable[[], torch.Tensor]  # gives the loss
Readings = dict[str, Any]

OPTIONS: dict[str, Any] = {"foregrad": {"fallback": False}}
SAMPLE_SECONDS = 0.25
STEADY_STEPS, FOLLOWED_STEPS = 2, 3

# Dynamo's own timers: its whole compilation of a frame, and the backend call within that.
FRAME_TIMER = "_compile.compile_inner"
BACKEND_TIMER = "OutputGraph.call_user_compiler"


def dynamo_durations(timer: str) -> list[float]:
    return torch._dynamo.utils.compilation_time_metrics.get(timer, [])


def prepare_dynamo(workload: str) -> None:
    config = torch._dynamo.config
    if workload == "pinn":
        config.trace_autograd_ops = True
    # Backends share each function's cache entries, and past the limit Dynamo would silently run it eagerly.
    config.recompile_limit = 64
    config.fail_on_recompile_limit_hit = True
    # Dynamo's first use loads much that no backend should be charged for.
    torch.compile(lambda x: x.sin().sum(), backend="eager")(torch.ones(2, requires_grad=True)).backward()


def unrelated_model() -> Built:
    """Compiling it does a backend's once-per-machine work, with sizes that no workload has."""

    def loss(convolution: torch.nn.Module, x: torch.Tensor) -> torch.Tensor:
        image = convolution(x).cos()
        heads = image.reshape(3, 2, 24, 196).transpose(2, 3).contiguous()
        attended = torch.nn.functional.scaled_dot_product_attention(heads, heads, heads)
        return torch.nn.functional.dropout(attended @ attended.mT, 0.3).sum()

    return Loss(torch.nn.Conv2d(48, 48, 3, padding=1), loss), (torch.randn(3, 48, 14, 14, requires_grad=True),)


def synchronize() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


def compile_with(backend: str, function: Callable[..., Any]) -> Callable[..., Any]:
    if backend == "uncompiled":
        return function
    if backend == "checkpointing":
        shared = {id(parameter): parameter for parameter in function.parameters()}
        (copied := copy.deepcopy(function, shared)).model.gradient_checkpointing_enable({"use_reentrant": False})
        return copied
    if backend == "foregrad.compile":
        return importlib.import_module("foregrad").compile(function, fullgraph=True, dynamic=False)
    if "@" in backend:
        return compile_within(function, *backend.split("@"))
    name, mode = backend.removesuffix("-dynamic").partition("-")[::2]
    # Static, or the shapes that one backend saw could make the next one's graphs dynamic.
    dynamic = backend.endswith("-dynamic")
    if mode and name in OPTIONS:  # torch.compile refuses a mode together with options
        with_options = functools.partial(torch._dynamo.lookup_backend(name), options=OPTIONS[name])
        return torch.compile(function, backend=with_options, dynamic=dynamic, mode=mode)
    return torch.compile(function, backend=name, dynamic=dynamic, mode=mode or None, options=OPTIONS.get(name))


def compile_within(function: Callable[..., Any], name: str, budget: str) -> Callable[..., Any]:
    """Inductor's budget is a fraction of the saved bytes."""
    if name == "foregrad":
        return torch.compile(function, backend=name, dynamic=False, options=OPTIONS[name] | {"memory_budget": budget})

    def inductor(graph: torch.fx.GraphModule, examples: list[Any]) -> Any:
        with torch._functorch.config.patch(activation_memory_budget=float(budget)):
            return torch._dynamo.lookup_backend(name)(graph, examples)

    return torch.compile(function, backend=inductor, dynamic=False)


def record_planned_peaks() -> list[int]:
    """In bytes, as foregrad logs them from now on."""
    peaks, logger = list[int](), logging.getLogger("foregrad.plans.budgeted")
    logger.setLevel(logging.INFO)
    logger.addFilter(lambda record: peaks.append(record.args[0]))
    return peaks


def leaves_of(built: Built) -> list[torch.Tensor]:
    module, args = built
    return [tensor for tensor in (*module.parameters(), *args) if tensor.requires_grad]


def optimizer_step(module: torch.nn.Module, backend: str) -> Step:
    """On parameters of its own, with fixed gradients."""
    parameters = [torch.nn.Parameter(own.detach().clone()) for own in module.parameters()]
    for parameter in parameters:
        parameter.grad = torch.randn_like(parameter)
    optimizer = torch.optim.AdamW(parameters)
    return compile_with(backend, lambda: optimizer.step())


def compile_step(built: Built, backend: str, autocast: torch.dtype | None = None, task: str = "train") -> Step:
    """Compiles the workload and takes its first step."""
    (module, args), leaves = built, leaves_of(built)
    forward = compile_with(backend, module)
    autocast = torch.bfloat16 if task == "autocast" else autocast
    precision = torch.autocast(args[0].device.type, autocast) if autocast else contextlib.nullcontext()

    def train() -> torch.Tensor:
        for leaf in leaves:
            leaf.grad = None
        with precision:
            loss = forward(*args)
        loss.backward()
        return loss

    step = train
    if task == "inference":
        module.eval()
        # A loss that takes derivatives itself needs grad mode even so.
        step = torch.set_grad_enabled(getattr(module, "loss", None) is burgers_residual)(lambda: forward(*args))
    elif task == "optimizer":
        step = optimizer_step(module, backend)
    graphs_before = len(dynamo_durations(BACKEND_TIMER))
    with torch._dynamo.config.patch(allow_rnn=backend.startswith("foregrad")):  # Inductor would unroll every time step
        step()
    is_dynamos = backend not in ("uncompiled", "checkpointing", "foregrad.compile")
    if is_dynamos and len(dynamo_durations(BACKEND_TIMER)) == graphs_before:
        raise RuntimeError("Dynamo gave the backend no graph")
    return step


def seconds_per_step(step: Step, count: int = 1) -> float:
    synchronize()
    start = time.perf_counter()
    for _ in range(count):
        step()
    synchronize()
    return (time.perf_counter() - start) / count


def measure_start(
    built: Built, backend: str, track_memory: bool, autocast: torch.dtype | None = None, task: str = "train"
) -> tuple[Step, Readings]:
    track_memory = track_memory and sys.platform == "linux"
    gc.collect()
    idle_mib = read_memory_mib("VmRSS") if track_memory else 0.0
    frames_before, graphs_before = len(dynamo_durations(FRAME_TIMER)), len(dynamo_durations(BACKEND_TIMER))
    planned = record_planned_peaks()

    start = time.perf_counter()
    step = compile_step(built, backend, autocast, task)
    synchronize()
    first_step = time.perf_counter() - start
    in_dynamo = sum(dynamo_durations(FRAME_TIMER)[frames_before:])
    backend_calls = dynamo_durations(BACKEND_TIMER)[graphs_before:]

    gc.collect()
    if track_memory:
        reset_peak_memory()
    steady_step = statistics.median(seconds_per_step(step) for _ in range(STEADY_STEPS))
    put_off = max(0.0, first_step - in_dynamo - steady_step)
    peak_mib = read_memory_mib("VmHWM") - idle_mib if track_memory else None
    return step, {
        "compile_s": sum(backend_calls) + put_off,
        "backend_call_s": sum(backend_calls),
        "dynamo_s": in_dynamo - sum(backend_calls),
        "first_step_s": first_step,
        "steady_step_s": steady_step,
        "graphs": len(backend_calls),
        "planned_mib": max(planned) / 2**20 if planned else None,
        "tensors_mib": allocated_mib(step, leaves_of(built)) if planned else None,
        "peak_mib": peak_mib,
    }


def allocated_mib(step: Step, leaves: list[torch.Tensor]) -> float:
    """The peak of what torch's allocator has given out during a step, with the block that foregrad keeps for all."""
    from foregrad.backends.cpu.memory import shared_blocks

    for leaf in leaves:
        leaf.grad = None
    with torch.profiler.profile(profile_memory=True) as profiler:
        step()
    events = [own for own in profiler.profiler.kineto_results.events() if own.name() == "[memory]"]
    peak = max(itertools.accumulate(own.nbytes() for own in sorted(events, key=lambda own: own.start_ns())))
    return (peak + sum(size for _, size, _ in shared_blocks().idle)) / 2**20


def count_steps_in_sample(step: Step, seconds: float = SAMPLE_SECONDS) -> int:
    """Also the warm-up: it runs the step for as long as a sample lasts."""
    count, deadline = 0, time.perf_counter() + seconds
    while time.perf_counter() < deadline:
        seconds_per_step(step)
        count += 1
    return count


def measure_steps(built: Built, backends: list[str], rounds: int, task: str) -> dict[str, Readings]:
    answer: dict[str, Readings] = {}
    steps: dict[str, Step] = {}
    for backend in backends:
        try:
            step = compile_step(built, backend, task=task)
            answer[backend] = {"steps_per_sample": count_steps_in_sample(step), "samples_ms": []}
            steps[backend] = step
        except Exception as error:
            answer[backend] = describe_failure(error)
    take_samples(steps, answer, rounds)
    if task == "train" and "foregrad" in steps:
        from ceilings import shares  # it imports foregrad, which must count in the time of a start

        answer["foregrad"] |= shares(built, statistics.median(answer["foregrad"]["samples_ms"]) / 1e3)
    return answer


def measure_whole_steps(workload: str, built: Built, ways: list[str], rounds: int) -> dict[str, Readings]:
    answer, steps, losses = dict[str, Readings](), dict[str, Step](), dict[str, list[float]]()
    for way in ways:
        try:
            if way == "jax":
                import jax_steps

                step = jax_steps.make_step(workload, built, whole_step.LR, whole_step.DECAY)
            else:
                step = whole_step.make_step(built, way)
            torch.manual_seed(0)
            losses[way] = [float(step()) for _ in range(FOLLOWED_STEPS)]
            if way in ("jax", "foregrad"):
                torch.testing.assert_close(losses[way], losses[ways[0]], rtol=1e-3, atol=1e-5)
            answer[way], steps[way] = {"steps_per_sample": count_steps_in_sample(step), "samples_ms": []}, step
        except Exception as error:
            answer[way] = describe_failure(error)
    take_samples(steps, answer, rounds)
    return answer


def take_samples(steps: dict[str, Step], answer: dict[str, Readings], rounds: int) -> None:
    # Otherwise a full collection of what the compilers left behind lands in some backend's sample.
    gc.collect()
    gc.freeze()
    order = list(steps)
    for _ in range(rounds):
        for backend in order:
            readings = answer[backend]
            readings["samples_ms"].append(1e3 * seconds_per_step(steps[backend], readings["steps_per_sample"]))
        order = order[1:] + order[:1]


def describe_failure(error: Exception) -> Readings:
    cause = getattr(error, "inner_exception", error)  # Dynamo wraps what a backend raises
    first_paragraph = str(cause).strip().partition("\n\n")[0]
    return {"failure": f"{type(cause).__name__}: {first_paragraph}"}


def serve(
    job: str, workload: str, backends: list[str], track_memory: bool, task: str, rounds: int = 0
) -> dict[str, Readings]:
    torch.manual_seed(0)
    builders = WORKLOADS | MORE_WORKLOADS | OTHER_MODELS | {"deep_llama": deep_llama}
    built = unrelated_model() if job == "prime" else builders[workload]()
    prepare_dynamo(workload)
    if job == "steps":
        return measure_steps(built, backends, rounds, task)
    if job == "whole":
        return measure_whole_steps(workload, built, backends, rounds)
    (backend,) = backends
    try:
        if job == "start":
            return {backend: measure_start(built, backend, track_memory, task=task)[1]}
        compile_step(built, backend, task=task)
        return {backend: {}}
    except Exception as error:
        return {backend: describe_failure(error)}


if __name__ == "__main__":
    request, answer_file = sys.argv[1:]
    Path(answer_file).write_text(json.dumps(serve(**json.loads(request))))
